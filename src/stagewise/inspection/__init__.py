"""What a fitted model has learnt: its trees, partial dependence and interactions."""
