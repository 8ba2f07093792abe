"""The back end for rows in this process's memory.

`backend` bins the rows and builds a `workspace`, whose threads run the compiled `tree_loop`. That
loop calls the kernels in `gradients`, `partition`, `histogram_tasks` and `leaves`.
"""
