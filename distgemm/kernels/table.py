"""The kernel of each kind of operation."""

from collections.abc import Callable, Sequence
from typing import Any

from distgemm.backends.base import Array, Backend, Calculator
from distgemm.kernels.base import Kernel
from distgemm.kernels.gemm import GemmKernel
from distgemm.ops.base import Abilities, Op
from distgemm.ops.gemm import Gemm

_KERNELS: dict[
    type, Callable[[Any, int, Abilities, Backend, Calculator, Sequence[Array]], Kernel]
] = {
    Gemm: GemmKernel,
}


def make_kernel(
    op: Op,
    step: int,
    abilities: Abilities,
    backend: Backend,
    calculator: Calculator,
    scratch: Sequence[Array],
) -> Kernel:
    """`scratch` holds the buffers that the operation's footprint asked for."""
    return _KERNELS[type(op)](op, step, abilities, backend, calculator, scratch)
