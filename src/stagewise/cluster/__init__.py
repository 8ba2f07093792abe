"""Dask collections as `Parts`. Nothing imports this package until it is given one."""
