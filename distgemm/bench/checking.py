"""Random operands, and a check of whole results that costs far less than their product."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np

from distgemm.backends.host_limits import core_count
from distgemm.core import dtypes
from distgemm.core.dtypes import DType, HostArray
from distgemm.core.geometry import Box, Shape, index, shape_of, split

ERROR_BOUNDS = {dtypes.BFLOAT16: 8e-3, dtypes.FLOAT16: 1e-3, dtypes.FLOAT32: 1e-5}
ERROR_BOUNDS |= {dtypes.COMPLEX64: 1e-5, dtypes.FLOAT64: 1e-12, dtypes.COMPLEX128: 1e-12}
_BOX_ELEMENTS = 1 << 20


def for_each_box(shape: Shape, work: Callable[[int, Box], None]) -> None:
    """Cut `shape` into boxes, and call `work` with each one's number and box, on every core.

    Only a vector is cut along its last axis.
    """
    boxes = list(split(shape, max(_BOX_ELEMENTS, shape[-1] if shape[1:] else 1)))
    with ThreadPoolExecutor(core_count()) as pool:
        list(pool.map(work, range(len(boxes)), boxes))


def random_array(shape: Shape, dtype: DType, seed: int) -> HostArray:
    """Return an array of standard normal values, filled on every core."""
    array = np.empty(shape, dtype)

    def fill(number: int, box: Box) -> None:
        generator = np.random.default_rng([seed, number])
        array[index(box)] = generator.standard_normal(shape_of(box), np.float32)
        if dtypes.is_complex(dtype):
            array[index(box)].imag = generator.standard_normal(shape_of(box), np.float32)

    for_each_box(shape, fill)
    return array


def assign(target: HostArray, values: HostArray | float) -> None:
    """Do `target[...] = values` on every core."""
    source = np.broadcast_to(np.asarray(values, target.dtype), target.shape)
    for_each_box(target.shape, lambda _, box: np.copyto(target[index(box)], source[index(box)]))


class Check(Protocol):
    """A way to estimate a result's relative error, which must stay under `bound`."""

    bound: float

    def error(self, result: HostArray) -> float: ...


class Reference:
    """The check of a product: it compares `result @ x` with `a @ (b @ x)` in float64.

    x is a random vector. Every element of a result counts in `result @ x`, and the relative error
    of that vector estimates the relative error of the result. There may be more than two factors.
    """

    def __init__(self, *factors: HostArray) -> None:
        self.bound = ERROR_BOUNDS[factors[0].dtype]
        self._expected = self._x = np.random.default_rng(0).standard_normal(factors[-1].shape[-1])
        for factor in reversed(factors):
            self._expected = matvec(factor, self._expected)

    def error(self, result: Any) -> float:
        result = np.asarray(result)  # which fetches a Resident
        return projected_error(result, matvec(result, self._x), self._expected, self.bound)


def projected_error(
    result: HostArray, projection: HostArray, expected: HostArray, bound: float
) -> float:
    """Return the relative error of `result`, from its projection onto standard normal weights.

    The projection of a result with few rows or a low rank can be small by chance, which inflates
    the error. Its expected norm is that of the whole result, so an error over `bound` is measured
    again against that norm.
    """
    error = relative_error(projection, expected)
    if not bound <= error < np.inf:
        return error
    squares = []

    def add(_: int, box: Box) -> None:
        squares.append(np.square(abs(result[index(box)].astype(projection.dtype))).sum())

    for_each_box(result.shape, add)
    return error / max(1.0, float(np.sqrt(sum(squares)) / np.linalg.norm(expected.ravel())))


def relative_error(actual: HostArray, expected: HostArray) -> float:
    return float(np.linalg.norm((actual - expected).ravel()) / np.linalg.norm(expected.ravel()))


def matvec(matrices: HostArray, vectors: HostArray) -> HostArray:
    """Return `matrices @ vectors` in double precision, widening one box at a time."""
    spread = np.broadcast_to(vectors, (*matrices.shape[:-2], matrices.shape[-1]))
    product = np.empty(matrices.shape[:-1], dtypes.promote(matrices.dtype, dtypes.FLOAT64))

    def multiply(_: int, box: Box) -> None:
        block = matrices[index(box)].astype(product.dtype)
        product[index(box[:-1])] = np.einsum("...ij,...j->...i", block, spread[index(box[:-2])])

    for_each_box(matrices.shape, multiply)
    return product
