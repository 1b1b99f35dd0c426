"""`distgemm bench cublas-function`: single cuBLAS calls, timed as SuperBench times them."""
