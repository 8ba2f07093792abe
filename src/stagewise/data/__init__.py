"""From users' tables, targets and weights to the arrays that training reads."""
