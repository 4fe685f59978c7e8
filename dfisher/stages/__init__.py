"""The pipeline on Dask. Each stage finds what is missing, makes it, and records it."""
