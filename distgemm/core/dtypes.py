"""The element types, and the shape and type of an operand."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from distgemm.core.errors import InvalidInput
from distgemm.core.units import parse_count, shown

DType: TypeAlias = np.dtype[Any]
HostArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
E5M2: DType = np.dtype(ml_dtypes.float8_e5m2)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX64: DType = np.dtype(np.complex64)
COMPLEX128: DType = np.dtype(np.complex128)

HALVES = (FLOAT16, BFLOAT16)
FLOAT8 = (E4M3, E5M2)  # only ever the factors of a matrix product, and never a result
INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
SUPPORTED = (*HALVES, FLOAT32, FLOAT64, COMPLEX64, COMPLEX128, *INTEGERS, BOOL, *FLOAT8)
# Integers of the size of each type that neither NumPy nor CuPy has for itself.
BITS_OF: dict[DType, Any] = {BFLOAT16: np.uint16, E4M3: np.uint8, E5M2: np.uint8}
_SENT_E5M2 = np.dtype([(E5M2.name, UINT8)])  # Dask sends a type's code, and NumPy lacks "f1"
# Looking a type up here also turns C's aliases, such as `long long`, into one spelling.
_CANONICAL = {dtype: dtype for dtype in SUPPORTED}


def as_stored(dtype: DType) -> DType:
    """Return the type that a file's elements stand for: NumPy saves bfloat16 as two-byte voids."""
    bare_void = dtype.type is np.void and dtype.names is None and dtype.subdtype is None
    if dtype == _SENT_E5M2:
        return E5M2
    return BFLOAT16 if bare_void and dtype.itemsize == 2 else dtype


def for_dask(array: HostArray) -> HostArray:
    """Return a view that Dask can send and spill, and whose type `as_stored` restores."""
    return array.view(_SENT_E5M2) if array.dtype == E5M2 else array


def supported(name: str, dtype: Any) -> DType:
    """Return `dtype` in this machine's byte order, or raise InvalidInput about operand `name`."""
    try:
        stored = as_stored(np.dtype(dtype))
        return _CANONICAL[stored if stored.isnative else stored.newbyteorder("=")]
    except (TypeError, ValueError, SyntaxError, KeyError, RecursionError):
        given = shown(dtype) if isinstance(dtype, list | tuple | dict) else str(dtype)[:200]
        raise InvalidInput(
            f"{name} has the unsupported type {given}; convert it to one of "
            + ", ".join(map(str, SUPPORTED))
        ) from None


def check_not_float8(name: str, dtype: DType) -> DType:
    """Return the type of `name`, or raise InvalidInput if it is FP8."""
    if dtype in FLOAT8:
        raise InvalidInput(
            f"{name} is {dtype}, which only a and b of matmul and gemm can be; use a wider type, "
            "such as float16"
        )
    return dtype


def restrided(array: HostArray, shape: tuple[int, ...], strides: tuple[int, ...]) -> HostArray:
    """Do as NumPy's `as_strided`, which cannot describe the types of `ml_dtypes`."""
    bits = array.view(BITS_OF.get(array.dtype, array.dtype))
    return np.lib.stride_tricks.as_strided(bits, shape, strides).view(array.dtype)


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_exact(dtype: DType) -> bool:
    """Whether it is an integer type or bool, whose arithmetic has no rounding and no NaN."""
    return dtype.kind in "iub"


def exact_sum_type(result: DType) -> DType:
    """Return the type in which the sums of an exact result are formed.

    Integers may wrap early, with the same bits in the end. The sum of a bool counts its true terms,
    and must not wrap to zero.
    """
    return INT64 if result == BOOL else result


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def can_hold(result: DType, product: DType) -> bool:
    """Whether `result` keeps the values, fractions and imaginary parts of `product`."""
    if result == BOOL:
        return product == BOOL
    return (is_complex(result) or not is_complex(product)) and (
        is_exact(product) or not is_integer(result)
    )


def promote(*dtypes: DType) -> DType:
    """Return `numpy.result_type`, with float32 standing in for FP8.

    It also stands in for bfloat16 where that has no common type with the others.
    """
    dtypes = tuple(FLOAT32 if d in FLOAT8 else d for d in dtypes)
    try:
        return _CANONICAL[np.result_type(*dtypes)]
    except TypeError:
        return _CANONICAL[np.result_type(*(FLOAT32 if d == BFLOAT16 else d for d in dtypes))]


@dataclass(frozen=True, init=False)
class Spec:
    """The shape and type of an operand, which `Engine.plan` takes in place of its data.

    Parameters
    ----------
    shape : int or sequence of int
        The length of each axis. One integer means a vector.
    dtype : dtype-like
        float16, bfloat16 (of `ml_dtypes`), float32, float64, complex64, complex128, an integer
        type, bool, or float8_e4m3fn or float8_e5m2 (of `ml_dtypes`). Any other raises
        `InvalidInput`.

    Examples
    --------
    >>> spec = dg.Spec((64, 32), "float32")
    >>> print(spec, spec.nbytes)
    (64, 32) float32 8192
    >>> plan = engine.plan("matmul", spec, dg.Spec((32, 8), "float32"))
    >>> plan(np.ones((64, 32), "float32"), np.ones((32, 8), "float32")).shape
    (64, 8)
    """

    shape: tuple[int, ...]
    dtype: DType

    def __init__(self, shape: int | Iterable[int], dtype: Any) -> None:
        lengths = tuple(shape) if isinstance(shape, tuple | Iterable) else (shape,)
        if not set(map(type, lengths)) <= {int} or min(lengths, default=0) < 0:
            lengths = tuple(parse_count("a length of the shape", n, least=0) for n in lengths)
        object.__setattr__(self, "shape", lengths)
        object.__setattr__(self, "dtype", supported("the array", dtype))

    @property
    def nbytes(self) -> int:
        """The size of such an array in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        # Receipts record this text, so it must not change.
        return f"{self.shape} {self.dtype}"


def copy_elements(target: HostArray, source: HostArray) -> None:
    """Copy and cast like `numpy.copyto`, which would hold the GIL for the types of `ml_dtypes`."""
    if target.dtype == source.dtype and (bits := BITS_OF.get(source.dtype)):
        target, source = target.view(bits), source.view(bits)
    np.copyto(target, source, casting="unsafe")
