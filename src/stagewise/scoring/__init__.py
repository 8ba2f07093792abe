"""Scorers on held-out rows: what chooses the best round, and a classifier's threshold.

`scorers` calls any of scikit-learn's. Such a call takes a millisecond or more, so `formulas` and
`ranks` compute the common ones. `rounds` scores each round, and `threshold` finds the best cut.
"""
