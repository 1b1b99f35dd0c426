"""Contractions of resident operands by the wall clock, beside `torch.einsum` or `numpy.einsum`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from distgemm.api.engine import Engine
from distgemm.bench.checking import Reference, for_each_box, random_array
from distgemm.bench.recorder import Bench, Recorder
from distgemm.bench.results import Timing
from distgemm.core import dtypes
from distgemm.core.dtypes import DType, HostArray
from distgemm.core.geometry import Box, index

_TARGET = 0.85  # of PyTorch's speed on a GPU
_QUICK_DIVISOR = 16


@dataclass(frozen=True)
class Row:
    """An einsum, with the length of each letter by back end."""

    subscripts: str
    lengths: Mapping[str, Mapping[str, int]]
    # Returns batches of matrices whose product is the result, given the operands.
    as_matrices: Callable[..., Sequence[HostArray]]


# On a GPU each is over 35 TFLOP, which takes 50 ms at the rate of the planner's profile of an H100.
ROWS = (
    Row(
        "bhqd,bhkd->bhqk",
        {
            "cuda": {"b": 5, "h": 16, "q": 8192, "k": 8192, "d": 4096},
            "cpu": {"b": 2, "h": 4, "q": 2048, "k": 2048, "d": 512},
        },
        lambda q, k: (q, k.mT),
    ),
    Row(
        "bqd,de,bke,bkv->bqv",
        {
            "cuda": {"b": 8, "q": 16384, "k": 16384, "d": 8192, "e": 8192, "v": 8192},
            "cpu": {"b": 4, "q": 2048, "k": 2048, "d": 1024, "e": 1024, "v": 1024},
        },
        lambda q, w, k, v: (q, np.broadcast_to(w, (len(q), *w.shape)), k.mT, v),
    ),
)


def measure_einsum(engine: Engine, bench: Bench) -> None:
    """Time float16 beside PyTorch on a GPU, and else float32, which NumPy has a BLAS for."""
    for row in ROWS:
        with bench.optional(f"einsum {row.subscripts}"):
            _measure(engine, bench, row)


def _measure(engine: Engine, bench: Bench, row: Row) -> None:
    on_gpu, divisor = engine.backend == "cuda", _QUICK_DIVISOR if bench.quick else 1
    lengths = {x: max(2, n // divisor) for x, n in row.lengths[engine.backend].items()}
    dtype = dtypes.FLOAT16 if on_gpu else dtypes.FLOAT32
    arrays = _operands(row.subscripts, lengths, dtype)
    work = f"{dtype} {row.subscripts}, {' '.join(f'{x}={n}' for x, n in lengths.items())}"
    recorder = bench.recorder(work, partial(_Reference, *row.as_matrices(*arrays)))
    peer = None
    with bench.optional("PyTorch" if on_gpu else "NumPy"):
        peer = (_time_torch if on_gpu else _time_numpy)(recorder, row.subscripts, arrays)
    operands = [row.subscripts, *map(engine.put, arrays)]
    ours = recorder.time_job("distgemm, resident", engine, "einsum", operands, keep=True)
    if peer is not None:
        recorder.compare(ours, peer, _TARGET if on_gpu else None)


def _operands(subscripts: str, lengths: Mapping[str, int], dtype: DType) -> list[HostArray]:
    """Return normal values that are scaled to give a result of variance 1, which float16 holds."""
    inputs, output = subscripts.split("->")
    terms = inputs.split(",")
    summed = math.prod(length for letter, length in lengths.items() if letter not in output)
    scale = dtype.type(summed ** (-0.5 / len(terms)))

    def scaled(seed: int, term: str) -> HostArray:
        array = random_array(tuple(lengths[letter] for letter in term), dtype, seed)

        def scale_box(_: int, box: Box) -> None:
            array[index(box)] *= scale

        for_each_box(array.shape, scale_box)
        return array

    return [scaled(seed, term) for seed, term in enumerate(terms)]


def _time_numpy(recorder: Recorder, subscripts: str, arrays: Sequence[HostArray]) -> Timing:
    return recorder.time("NumPy", partial(np.einsum, subscripts, *arrays, optimize=True))


def _time_torch(recorder: Recorder, subscripts: str, arrays: Sequence[HostArray]) -> Timing:
    from distgemm.bench import torch_peers

    with torch_peers.resident_einsum(subscripts, arrays) as einsum:
        return recorder.time("PyTorch, resident", einsum)


class _Reference(Reference):
    """The check of a result that may be a Resident or a tensor on a GPU, which it fetches."""

    def error(self, result: Any) -> float:
        return super().error(result.cpu() if hasattr(result, "cpu") else result)
