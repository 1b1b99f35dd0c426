"""Problems too small to be worth dispatching: the same kernel, on one tile, in this process."""

from collections.abc import Sequence

import numpy as np

from distgemm.backends.cpu import CpuBackend
from distgemm.dtypes import HostArray
from distgemm.kernels.table import make_kernel
from distgemm.ops.base import Op
from distgemm.units import MiB

# About what one core does in the time that a job takes to reach a worker and come back.
_MOST_FLOPS = 500e6
_MOST_BYTES = 16 * MiB


def is_small(op: Op) -> bool:
    size = sum(port.nbytes for port in (*op.inputs, op.output))
    return size <= _MOST_BYTES and op.method(CpuBackend.abilities).flops <= _MOST_FLOPS


def compute(op: Op, inputs: Sequence[HostArray]) -> HostArray:
    out = np.empty(op.output.shape, op.output.dtype)
    if not out.size:
        return out
    backend, step = CpuBackend(), max(1, op.depth)
    sizes = op.footprint(backend.abilities, op.space, step)
    scratch = [backend.allocate(size) for size in sizes.scratch]
    kernel = make_kernel(op, step, backend.abilities, backend, backend.calculator(), scratch)
    panels = [
        # Always a copy, because a kernel may prepare a panel in place.
        kernel.prepare(number, np.array(array, port.dtype, order="C"), backend.allocate(size))
        if array.size
        else None
        for number, (port, array, size) in enumerate(
            zip(op.inputs, inputs, sizes.prepared, strict=True)
        )
    ]
    kernel.step(out, panels, first=True, last=True)
    return out
