"""How one tree grows, wherever its rows are."""
