"""The fitted model as plain arrays, and prediction from it."""
