"""Pictures of a fitted model, in Matplotlib."""
