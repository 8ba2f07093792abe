"""Reads the model files of LightGBM and XGBoost, without either library.

1. `detection` tells the formats apart.
2. `lightgbm` or `xgboost` restates a file as a `ForeignModel`, in which every split means the same.
3. `assembly` makes that an ordinary model. `categories` restates sets of any size, and `layout`
   puts the nodes in a forest's order.
"""
