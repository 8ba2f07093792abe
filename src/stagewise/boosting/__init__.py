"""The boosting loop, and one model in training."""
