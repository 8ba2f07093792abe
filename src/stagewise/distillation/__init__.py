"""Distillation (Bucilă, Caruana and Niculescu-Mizil, 2006): a small *student* learns a *teacher*.

1. `synthetic` makes many rows like the user's, and the teacher scores them.
2. `pruning` averages the folds' target statistics, and keeps the inputs that a pilot uses most,
   with as many levels and tokens as there are bytes for.
3. `student` boosts the trees, which are rounded and then cut to the size that is allowed.
4. `recalibration` widens the teacher's intervals and sets by what the student misses.

`distil.distil` runs these steps.
"""
