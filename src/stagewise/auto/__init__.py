"""The default model: a blend of several presets of trees, each bagged over folds.

1. `fold_data` target-encodes each fold's training rows.
2. `pilot` fits a quick model to one fold. From it, `features` chooses derived inputs, and
   `planning` the learning rate and the number of rounds.
3. `halving` trains every preset on every fold, and drops those that fall behind.
4. `blender` weighs the presets by their held-out loss, and `assembly` adds them up as one forest.

`fit.fit_auto` runs these steps. The manual and the model file call a preset a *style*.
"""
