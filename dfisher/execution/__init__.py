"""Running tasks on Dask, and recording the stages that they belong to."""
