"""The command line. Its modules import Dask and NumPy only once a command runs."""
