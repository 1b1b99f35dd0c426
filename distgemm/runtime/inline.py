"""Problems too small to be worth dispatching: the same kernel, on one tile, in this process."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distgemm.backends.cpu import CpuBackend
from distgemm.dtypes import HostArray
from distgemm.geometry import shape_of
from distgemm.kernels.base import Setting
from distgemm.kernels.table import make_kernel
from distgemm.ops.base import Op
from distgemm.regions import Region, copy_region
from distgemm.units import MiB

# About what one core does in the time that a job takes to reach a worker and come back.
_MOST_FLOPS = 500e6
_MOST_BYTES = 16 * MiB


def is_small(op: Op) -> bool:
    size = sum(port.nbytes for port in (*op.inputs, op.output))
    return size <= _MOST_BYTES and op.method(CpuBackend.abilities).flops <= _MOST_FLOPS


def compute(op: Op, inputs: Sequence[Any]) -> HostArray:
    out = np.empty(op.output.shape, op.output.dtype)
    if not out.size:
        return out
    backend, terms = CpuBackend(), max(1, op.depth)
    sizes = op.footprint(backend.abilities, op.space, terms)
    scratch = [backend.allocate(size) for size in sizes.scratch]
    setting = Setting(backend.abilities, op.space, terms, backend, backend.calculator(), scratch)
    kernel, tile = make_kernel(op, setting), tuple(map(range, op.space))

    def panel(number: int, region: Region | None) -> Any:
        if region is None:
            return None
        copy = np.empty(shape_of(region), op.inputs[number].dtype)  # to be prepared in place
        copy_region(copy, inputs[number], region)
        return kernel.prepare(number, copy, backend.allocate(sizes.prepared[number]))

    for step in kernel.steps(tile, inputs):
        kernel.step(step, out, [panel(*numbered) for numbered in enumerate(step.regions)])
    return out
