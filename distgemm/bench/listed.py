"""A list of shapes as jobs from host memory to host memory, each beside a peer."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from distgemm import dtypes
from distgemm.bench.checking import BOUNDS, Check, Reference, random_array, relative_error
from distgemm.bench.recorder import Bench
from distgemm.bench.results import Comparison
from distgemm.bench.shape_lists import Case
from distgemm.dtypes import HostArray, Spec
from distgemm.engine import Engine
from distgemm.errors import DoesNotFit
from distgemm.storage.allocation import check_fits

_COPIES = 3  # of the operands and the result, with the peer's and the check's


def run(engine: Engine, bench: Bench, cases: Sequence[Case]) -> None:
    for case in cases:
        try:
            _measure(engine, bench, case)
        except DoesNotFit as error:
            bench.skip(f"{case.label} ({error})")
    comparisons = bench.results.comparisons
    for peer in dict.fromkeys(comparison.peer for comparison in comparisons):
        own = [comparison for comparison in comparisons if comparison.peer == peer]
        speeds, contender = [comparison.speedup for comparison in own], own[0].contender
        for work, figure in (("geometric mean", statistics.geometric_mean), ("worst", min)):
            comparisons.append(
                Comparison(f"{work} of {len(own)}", contender, peer, figure(speeds), None)
            )


def _measure(engine: Engine, bench: Bench, case: Case) -> None:
    specs = [Spec(shape, case.dtype) for shape in case.shapes]
    result = engine.plan(case.op, *specs, **case.options).op.output
    size = _COPIES * (result.nbytes + sum(spec.nbytes for spec in specs))
    check_fits("the row", Spec(size, np.uint8), "use a larger machine")
    a, b = (random_array(shape, case.dtype, seed) for seed, shape in enumerate(case.shapes))
    left = a.swapaxes(-1, -2) if case.options.get("trans_a") else a
    right = b.swapaxes(-1, -2) if case.options.get("trans_b") else b
    check: Callable[[], Check] = partial(Reference, left, right)
    if case.op == "conv":
        check = partial(_MixedFilter, a, b, **case.options)
    record = bench.recorder(case.label, check)
    ours = record.job(f"distgemm, {engine.backend}", engine, case.op, (a, b), **case.options)
    name = "PyTorch" if case.op == "conv" else "CuPy" if engine.backend == "cuda" else "NumPy"
    with bench.optional(name):
        if case.op == "conv":
            peer = partial(_by_pytorch, a, b, engine.backend, **case.options)
        else:
            peer = partial(_by_array_library, left, right, engine.backend)
        record.compare(ours, record.time(name, peer))


def _by_array_library(a: HostArray, b: HostArray, backend: str) -> Any:
    if backend == "cuda" and a.dtype != dtypes.BFLOAT16:
        from distgemm.bench.peers import cupy_matmul

        return cupy_matmul(a, b)
    if backend == "cuda":
        raise RuntimeError("CuPy has no bfloat16 product")
    wide = dtypes.promote(a.dtype, dtypes.FLOAT32)  # NumPy's 16-bit product is far slower
    return (a.astype(wide, copy=False) @ b.astype(wide, copy=False)).astype(a.dtype, copy=False)


def _by_pytorch(
    x: HostArray, w: HostArray, backend: str, pads: Sequence[int], strides: Sequence[int]
) -> Any:
    import torch

    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    kind = getattr(torch, x.dtype.name)
    tensors = (torch.from_numpy(y.view(np.uint8)).view(kind).to(backend) for y in (x, w))
    found = torch.nn.functional.conv2d(*tensors, stride=strides, padding=pads[:2])
    return found.contiguous().cpu().view(torch.uint8).numpy().view(x.dtype)


class _MixedFilter:
    """A random mix of a result's channels is the convolution with that mix of the filters."""

    def __init__(
        self, x: HostArray, w: HostArray, pads: Sequence[int], strides: Sequence[int]
    ) -> None:
        self.bound, wide = BOUNDS[x.dtype], dtypes.promote(x.dtype, dtypes.FLOAT64)
        self._mix = np.random.default_rng(0).standard_normal(len(w))
        mixed = np.tensordot(self._mix, w.astype(wide), 1)
        padded = np.pad(x, [(0, 0), (0, 0), pads[0::2], pads[1::2]])
        windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[2:], (2, 3))
        windows = windows[:, :, :: strides[0], :: strides[1]]
        self._expected = np.zeros((len(x), *windows.shape[2:4]), wide)
        for image, i, j in itertools.product(*map(range, (len(x), *w.shape[2:]))):
            self._expected[image] += np.tensordot(
                mixed[:, i, j], windows[image, ..., i, j].astype(wide), 1
            )

    def error(self, result: HostArray) -> float:
        wide = self._expected.dtype
        mixed = np.stack([np.tensordot(self._mix, image.astype(wide), 1) for image in result])
        return relative_error(mixed, self._expected)
