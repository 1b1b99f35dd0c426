"""Telling whether an operand is what it was. The method is part of the journal's format."""

import contextlib
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xxhash
from dask.system import cpu_count

from distgemm.geometry import Box, index, is_transposed, shape_of, split
from distgemm.storage import wire
from distgemm.storage.arrays import ArrayAccess
from distgemm.storage.operands import Operand
from distgemm.units import MiB

_CHUNK_BYTES = 8 * MiB
_MOST_THREADS = 8


def digest(*values: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(values).encode(errors="backslashreplace"))


def of_all(operands: Sequence[Operand], check: Callable[[], None]) -> list[str]:
    """An array that is given twice is read once."""
    found: dict[object, str] = {}
    keys = [getattr(operand, "whereabouts", operand) for operand in operands]
    for key, operand in zip(keys, operands, strict=True):
        if key not in found:
            found[key] = of(operand, check)
    return [found[key] for key in keys]


def of(operand: Operand, check: Callable[[], None]) -> str:
    """Empty if it cannot be told. `check` raises if it is no longer wanted."""
    stamp, spec = operand.stamp(), operand.spec
    if stamp is not None:
        return stamp and digest(stamp)
    if not math.prod(spec.shape):
        return digest(spec.shape)
    with contextlib.closing(operand.open()) as access:
        array = access.array if isinstance(access, ArrayAccess) else None
        array = array if isinstance(array, np.ndarray) else None
        swapped = array is not None and is_transposed(array.shape, array.strides)

        def hashed(box: Box) -> int:
            check()
            if array is None:
                values = np.empty(shape_of(box), spec.dtype)
                access.read(box, values)
            else:
                values = array[index(box)].swapaxes(-1, -2) if swapped else array[index(box)]
            return xxhash.xxh3_128_intdigest(wire.as_bytes(np.ascontiguousarray(values)).data)

        boxes = list(split(spec.shape, _CHUNK_BYTES // spec.dtype.itemsize, swapped))
        if len(boxes) == 1:
            return digest(swapped, [hashed(boxes[0])])
        with ThreadPoolExecutor(min(_MOST_THREADS, cpu_count()), "distgemm-hash") as pool:
            return digest(swapped, list(pool.map(hashed, boxes)))
