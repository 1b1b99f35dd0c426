"""The kernel and the checker of each kind of operation."""

from collections.abc import Callable
from typing import Any

from distgemm.backends.base import Array
from distgemm.kernels.base import Kernel, Setting
from distgemm.kernels.checkers import Checker, ConvChecker, GemmChecker, SpmmChecker
from distgemm.kernels.conv import conv_kernel
from distgemm.kernels.gemm import GemmKernel
from distgemm.kernels.spmm import SpmmKernel
from distgemm.ops.base import Op
from distgemm.ops.conv import Conv
from distgemm.ops.gemm import Gemm
from distgemm.ops.spmm import Spmm

_KERNELS: dict[type, Callable[[Any, Setting], Kernel]] = {
    Gemm: GemmKernel,
    Conv: conv_kernel,
    Spmm: SpmmKernel,
}
_CHECKERS: dict[type, Callable[..., Checker]] = {
    Gemm: GemmChecker,
    Conv: ConvChecker,
    Spmm: SpmmChecker,
}


def make_checker(op: Op, setting: Setting, weights: Array, scratch: Array) -> Checker:
    return _CHECKERS[type(op)](op, setting, weights, scratch)


def make_kernel(op: Op, setting: Setting) -> Kernel:
    return _KERNELS[type(op)](op, setting)
