"""Data-parallel training on a Dask cluster, and lazy prediction.

`inputs` aligns the arguments of `fit`, and `partitions` runs preprocessing on them as Dask tasks.
`shards` then bins the rows and gives each worker one shard, in proportion to its threads. Each of
those workers runs a Dask actor that holds a `WorkerState`, and the actors form a tree. The actor at
the root also holds the `Coordinator`. To grow a tree:

1. The client (`backend`) sends the coordinator one message.
2. The coordinator runs the same grower as the CPU back end. For each batch of nodes, it broadcasts
   the new splits. Every worker partitions its rows and builds the histograms of the batch.
3. The histograms are summed on their way up (`tree_reduce`), and the coordinator searches them.
4. One more reduction gives the leaf values, and the finished tree returns to the client.

This is XGBoost's histogram all-reduce, except that only the root needs the sum. Gradients are
quantized to integers, so sums are exact and the model does not depend on how rows are divided. If a
worker is lost, the client rebalances the rows, starts new actors and replays its trees on them.
"""
