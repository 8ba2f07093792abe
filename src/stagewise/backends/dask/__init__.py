"""Dask collections as `Partitions`. Nothing imports this package until it is given one."""
