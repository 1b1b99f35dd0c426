"""Results as Dask arrays."""
