"""Problems too small to be worth dispatching: the same kernel, on one tile, in this process."""

from collections.abc import Sequence

import numpy as np

from distgemm.backends.cpu import CpuBackend
from distgemm.dtypes import HostArray
from distgemm.geometry import index
from distgemm.kernels.base import Setting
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
    setting = Setting(backend.abilities, op.space, step, backend, backend.calculator(), scratch)
    kernel, tile = make_kernel(op, setting), tuple(map(range, op.space))

    def panel(number: int) -> HostArray | None:
        port = op.inputs[number]
        part = inputs[number][index(op.region(port, tile, range(op.depth)))]
        if not part.size:
            return None
        copy = np.array(part, port.dtype, order="C")  # a kernel may prepare a panel in place
        prepared: HostArray = kernel.prepare(number, copy, backend.allocate(sizes.prepared[number]))
        return prepared

    kernel.step(tile, out, list(map(panel, range(len(inputs)))), first=True, last=True)
    return out
