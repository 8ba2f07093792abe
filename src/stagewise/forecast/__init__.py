"""Forecasting: what the default model does when its table has a time column.

1. `time_column` finds the column, and `relevance` checks that time matters.
2. `search` tries recipes in a `backtest` on each forward fold. A recipe says which inputs trees may
   split, how much more recent rows weigh, and which `trend` is taken out first and extrapolated.
   `smoothing` fits a trend's curves, and `series` finds the columns that name a row's series.
3. `planning` fits the best recipe's trend to all the rows, and collects its forward `errors`.
4. `stages` trains the trees, and `trend_trees` adds the trend to them.

`fit.fit_default` runs these steps.
"""
