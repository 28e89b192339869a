"""Running tasks, on local workers or on Dask."""
