"""`--scheduler`: the pipeline on Dask distributed."""
