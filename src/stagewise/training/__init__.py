"""The boosting loop, tree growth and split finding."""
