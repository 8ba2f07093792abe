"""Updating: brings a fitted model up to date from new rows alone.

1. `columns` gives the new rows a schema of their own, with the model's kinds of column.
2. `levels` lists the levels of both, and restates the model for them.
3. `training` boosts the new rows from the model's scores, as the default model would, on the
   forward folds of `period` if they are later than the model's, and on random folds.
4. `gain` tests whether held-out rows gained, and `scope` keeps the trees from other rows.
5. `merging` appends them to the model, `assembly` measures the result, and `record` describes it.

`fit.update_model` runs these steps.
"""
