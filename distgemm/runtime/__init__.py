"""Running plans on Dask: clusters, the driver, and the pipeline inside each worker."""
