"""Compiling the kernels in csrc/, and packing the arguments that they share.

Each kernel has one parameter, a struct, which Python packs as bytes. Most include a *walk*: a table
from which each thread works out the offsets of its elements in every operand. A thread takes a
*run* of a few elements along one axis. A *word* is what is loaded or stored at once, up to 16
bytes.
"""

import math
import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import cupy
from cupy.cuda import driver

from distgemm.backends.arguments import Activation
from distgemm.backends.base import Array
from distgemm.backends.cuda import sources
from distgemm.core import dtypes
from distgemm.core.geometry import Shape, broadcast_strides, ceil_div, coalesce

THREADS = 256
MOST_AXES, _ELEMENTWISE_RUN = 32, 4  # as in elementwise.cu
_TYPE_NUMBERS = {dtype: number for number, dtype in enumerate(dtypes.SUPPORTED)}  # `enum Type`
_ACTIVATIONS = (None, *Activation)


class Walk(NamedTuple):
    """The mapping of a launch's threads to the elements of its operands."""

    threads: int
    packed: bytes  # `struct Walk`

    @property
    def blocks(self) -> int:
        return ceil_div(self.threads, THREADS)


@cache
def kernel(file: str, name: str, shared_bytes: int = 0, **macros: int) -> Any:
    """Return a kernel of `file`, compiled on first use with these macros.

    Its `ptr` is what a stream launches, with up to `shared_bytes` of dynamic shared memory.
    """
    function = _module(file, **macros).get_function(name).kernel
    if shared_bytes:
        limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.funcSetAttribute(function.ptr, limit, shared_bytes)
    return function


@cache
def _module(file: str, **macros: int) -> Any:
    options = ("--std=c++17", *(f"-D{key}={int(value)}" for key, value in macros.items()))
    if sources.needs_hopper(file):
        options += ("--gpu-architecture=sm_90a",)
    return cupy.RawModule(code=sources.text(file), options=options)


def walk(axes: Sequence[tuple[int, Shape]], run_axis: int, run: int, max_axes: int) -> Walk:
    """Return the walk over `axes`: (length, stride in each operand) pairs, outermost first.

    Each thread takes up to `run` elements along `run_axis`. `max_axes` is the AXES of the struct.
    """
    length, strides = axes[run_axis]
    runs = ceil_div(length, run)
    lengths = [runs if number == run_axis else n for number, (n, _) in enumerate(axes)]
    threads = math.prod(lengths)
    words = [threads, len(axes), len(axes) - 1 - run_axis, length, *(runs * s for s in strides)]
    for n, (_, axis_strides) in zip(lengths[::-1], axes[::-1], strict=True):
        words += [*divisor(n), *axis_strides]
    words += [0] * (max_axes - len(axes)) * (3 + len(strides))
    return Walk(threads, unsigned(words))


def elementwise(shape: Shape, arrays: Sequence[Array]) -> Walk:
    """Return the walk through arrays that broadcast to `shape`, in the order of the first."""
    return strided_walk(shape, *(strides_of(array, len(shape)) for array in arrays))


@lru_cache(maxsize=1024)
def strided_walk(shape: Shape, *strides: Shape) -> Walk:
    """Return the walk through `shape` with each of these strides, in the order of the first."""
    axes = coalesce(shape, *strides) or ((1, (0,) * len(strides)),)
    # Runs along the innermost axis would break up the stretches that neighbouring threads share.
    long = [n for n, (length, _) in enumerate(axes[:-1]) if length >= 8 * _ELEMENTWISE_RUN]
    run_axis = long[0] if long else max(range(len(axes)), key=lambda n: axes[n][0])
    return walk(axes, run_axis, _ELEMENTWISE_RUN, MOST_AXES)


@lru_cache(maxsize=1024)
def divisor(value: int) -> Shape:
    """Return the fields of a `struct Divisor`, by Granlund and Montgomery's method."""
    shift = (value - 1).bit_length()
    return value, (((1 << shift) - value) << 32) // value + 1, shift


def unsigned(words: Sequence[int]) -> bytes:
    """Pack integers as uint32. Negative ones wrap around."""
    return struct.pack(f"{len(words)}I", *(word % 2**32 for word in words))


def address(array: Array) -> int:
    """Return the device address of an array, or 0 for None."""
    return 0 if array is None else int(array.data.ptr)


def type_number(dtype: dtypes.DType) -> int:
    """Return the value of `enum Type` in elements.cuh for `dtype`."""
    return _TYPE_NUMBERS[dtype]


def type_of(array: Array) -> int:
    """Return the `type_number` of an array, or 0 for None."""
    return 0 if array is None else _TYPE_NUMBERS[array.dtype]


def activation_number(activation: Activation | None) -> int:
    """Return the value of `enum Activation` in activations.cuh."""
    return _ACTIVATIONS.index(activation)


def activation_macros(activation: Activation | None) -> dict[str, int]:
    """Return the macro that makes a kernel activate its own sums, or none."""
    return {} if activation is None else {"ACTIVATION": activation_number(activation)}


def finishes_in_single(alpha: complex, bias: Array) -> bool:
    """Whether float32 has the range of `alpha`, and holds every value of any `bias`."""
    in_range = alpha == 0 or 2.0**-126 <= abs(alpha) <= 2.0**127
    return in_range and (bias is None or bias.dtype in (*dtypes.HALVES, dtypes.FLOAT32))


def strides_of(array: Array, rank: int) -> Shape:
    """Return strides that serve any shape to which `array` broadcasts, or zeros for None."""
    return (0,) * rank if array is None else broadcast_strides(array.shape, array.strides)


def widest_word(max_bytes: int, array: Array, axis: int, itemsize: int) -> int:
    """Return the bytes of the widest aligned word in which a contiguous `axis` can be moved."""
    others = (s for i, s in enumerate(array.strides) if i != axis and array.shape[i] > 1)
    return math.gcd(max_bytes, array.data.ptr, array.shape[axis] * itemsize, *others)
