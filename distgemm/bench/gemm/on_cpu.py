"""Products that need no GPU: a tiny job, and CPU workers from file to file."""

import os
import tempfile
from dataclasses import replace
from functools import partial

import numpy as np

from distgemm.api.engine import Engine
from distgemm.bench.checking import Reference, random_array
from distgemm.bench.recorder import Bench
from distgemm.core import dtypes

_TINY_SECONDS, _REPEATED_SECONDS, _TINY_REPEATS = 0.020, 0.0025, 50
_FILE_EDGE, _QUICK_FILE_EDGE, _NUMPY_TARGET = 6000, 600, 1 / 1.15


def measure_tiny_job(engine: Engine, bench: Bench) -> None:
    """Time a job so small that it shows only its overhead, between arrays and between Residents."""
    a = random_array((64, 64), dtypes.FLOAT32, seed=1)
    recorder = replace(
        bench.recorder("float32 64^3", partial(Reference, a, a)), repeats=_TINY_REPEATS
    )
    timing = recorder.time(f"distgemm, {engine.backend}", partial(engine.matmul, a, a))
    recorder.compare_seconds(timing, f"{_TINY_SECONDS * 1000:.0f} ms", _TINY_SECONDS, 1.0)
    with engine.put(a) as x:
        job = recorder.time_job("distgemm, resident", engine, "matmul", (x, x), keep=True)
    beyond = np.subtract(job.samples, job.details["kernel_samples"]).tolist()
    timing = recorder.add("distgemm, resident, beyond its kernels", beyond, None)
    recorder.compare_seconds(timing, f"{_REPEATED_SECONDS * 1000} ms", _REPEATED_SECONDS, 1.0)


def measure_gemm_on_cpu(engine: Engine, bench: Bench, parent: str | None) -> None:
    """Compare CPU workers with NumPy from file to file, in a directory under `parent`."""
    edge = _QUICK_FILE_EDGE if bench.quick else _FILE_EDGE
    operands = [random_array((edge, edge), dtypes.FLOAT32, seed) for seed in (1, 2)]
    recorder = bench.recorder(f"float32 {edge}^3, files", partial(Reference, *operands))
    with tempfile.TemporaryDirectory(prefix="distgemm-", dir=parent) as directory:
        a, b, ours, theirs = (os.path.join(directory, f"{name}.npy") for name in "abcd")
        for path, operand in zip((a, b), operands, strict=True):
            with open(path, "wb") as file:
                np.save(file, operand)
                os.fsync(file.fileno())  # or its writeback would fall into a timed run

        def by_numpy() -> str:
            np.save(theirs, np.load(a) @ np.load(b))
            return theirs

        peer = recorder.time("NumPy", by_numpy)
        os.unlink(theirs)
        timing = recorder.time(
            "distgemm, cpu", partial(engine.matmul, a, b, out=ours, progress=False)
        )
        recorder.compare(timing, peer, _NUMPY_TARGET)
