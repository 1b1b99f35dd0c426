"""The CUDA back end: CuPy for memory, streams and compiled kernels, and cuBLAS called directly."""
