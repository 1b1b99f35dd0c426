"""Hashes by which a later run recognises an operand.

Journals and receipts store them, so a change to the method is a change to their formats.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

import numpy as np
import xxhash

from distgemm.backends.host_limits import core_count
from distgemm.core.dtypes import HostArray, Spec
from distgemm.core.geometry import Box, index, shape_of, split, swap_last
from distgemm.core.units import MiB
from distgemm.transport import wire
from distgemm.transport.arrays import ArrayHandle
from distgemm.transport.handle import OperandHandle

T = TypeVar("T")

_CHUNK_BYTES = 8 * MiB
_MOST_THREADS = 8


class _Operand(Protocol):
    """What this module needs of `base.Operand`, which imports it."""

    spec: Spec

    @property
    def identity(self) -> Hashable: ...
    @property
    def hashed_transposed(self) -> bool: ...
    def open(self) -> OperandHandle: ...
    def fingerprint(self, check: Callable[[], None]) -> str: ...


class Repr:
    """Stands for a value in `digest`, and works out its `repr` only once."""

    def __init__(self, value: object) -> None:
        self._text = repr(value)

    def __repr__(self) -> str:
        return self._text


def digest(*values: object) -> str:
    """Return a hash of the values' `repr`, in hexadecimal."""
    return xxhash.xxh3_128_hexdigest(repr(values).encode(errors="backslashreplace"))


def of_all(operands: Sequence[_Operand], check: Callable[[], None]) -> list[str]:
    """Return the fingerprint of each operand. An array that is given twice is read once."""
    by_array: dict[object, str] = {}
    for operand in operands:
        if operand.identity not in by_array:
            by_array[operand.identity] = operand.fingerprint(check)
    return [by_array[operand.identity] for operand in operands]


def of_values(operand: _Operand, check: Callable[[], None]) -> str:
    """Return a hash of all the operand's values, in this machine's byte order.

    `check` is called before each chunk, and raises to cancel the work.
    """
    spec, swapped = operand.spec, operand.hashed_transposed
    if not math.prod(spec.shape):
        return digest(spec.shape)
    with contextlib.closing(operand.open()) as handle:
        array = handle.array if isinstance(handle, ArrayHandle) else None

        def hash_box(box: Box) -> int:
            check()
            if isinstance(array, np.ndarray):
                values = array[index(box)].swapaxes(-1, -2) if swapped else array[index(box)]
                return of_bytes(np.ascontiguousarray(values, spec.dtype))
            values = np.empty(swap_last(shape_of(box)) if swapped else shape_of(box), spec.dtype)
            handle.read(box, values.swapaxes(-1, -2) if swapped else values)
            return of_bytes(values)

        boxes = list(split(spec.shape, _CHUNK_BYTES // spec.dtype.itemsize, swapped))
        return digest(swapped, map_in_threads(hash_box, boxes))


def of_bytes(contiguous: HostArray) -> int:
    """Return a 128-bit hash of a C-contiguous array."""
    return xxhash.xxh3_128_intdigest(wire.as_bytes(contiguous).data)


def map_in_threads(hash_item: Callable[[T], int], items: Sequence[T]) -> list[int]:
    if len(items) <= 1:
        return list(map(hash_item, items))
    with ThreadPoolExecutor(min(_MOST_THREADS, core_count()), "distgemm-hash") as pool:
        return list(pool.map(hash_item, items))
