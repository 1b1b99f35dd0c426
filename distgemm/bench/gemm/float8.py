"""The kernels of a scaled FP8 product on a GPU, beside `torch._scaled_mm`."""

from functools import partial

import numpy as np

from distgemm.api.engine import Engine
from distgemm.bench.checking import Reference, random_array
from distgemm.bench.recorder import Bench
from distgemm.core import dtypes
from distgemm.core.dtypes import HostArray

_EDGE, _QUICK_EDGE = 16384, 1024
_SCALES = (0.25, 0.5)  # powers of two, so that the scaled factors are exact as float16
_TARGET = 0.9


def measure_float8(engine: Engine, bench: Bench) -> None:
    """Both contenders get factors whose terms are contiguous, as the peer needs them."""
    edge = _QUICK_EDGE if bench.quick else _EDGE
    a, b = (random_array((edge, edge), dtypes.E4M3, seed) for seed in (1, 2))
    recorder = bench.recorder(f"{a.dtype} {edge}^3 to float16", partial(_Reference, a, b))
    options = {
        "trans_b": True,
        "scale_a": _SCALES[0],
        "scale_b": _SCALES[1],
        "out_dtype": "float16",
    }
    with engine.put(a) as left, engine.put(b) as right:
        contender, operands = "distgemm, resident", (left, right)
        job = recorder.time_job(contender, engine, "gemm", operands, None, keep=True, **options)
    ours = recorder.add_kernels(job)
    with bench.optional("PyTorch"):
        from distgemm.bench import torch_peers

        peer = recorder.add_best("torch._scaled_mm", torch_peers.resident_scaled(a, b, *_SCALES))
        recorder.compare(ours, peer, _TARGET)


class _Reference(Reference):
    """The check of `a @ b.T` with the scales."""

    def __init__(self, a: HostArray, b: HostArray) -> None:
        super().__init__(a.astype(np.float16) * _SCALES[0], b.T.astype(np.float16) * _SCALES[1])
