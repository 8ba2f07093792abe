"""What is learnt from a dataset before the first tree: its schema and target encoding."""
