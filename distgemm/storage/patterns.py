"""The pattern of a sparse matrix as an operand, of which a worker reads only its strips."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from distgemm.dtypes import DType, HostArray
from distgemm.geometry import Box
from distgemm.ops.pattern import Pattern
from distgemm.regions import Region, copy_region
from distgemm.storage.base import Access, Store
from distgemm.storage.borrower import Borrower
from distgemm.storage.lender import Lender
from distgemm.storage.operands import ArrayOperand


class PatternOperand:
    staged = True

    def __init__(self, pattern: Pattern, arrays: Sequence[ArrayOperand]) -> None:
        """`arrays` are its starts, its columns, and its places if it has them."""
        self._pattern, self._arrays = pattern, arrays
        self.spec = arrays[1].spec
        self.needs_client = any(array.needs_client for array in arrays)

    @contextlib.contextmanager
    def offer(self, lender: Lender) -> Iterator[Store]:
        with contextlib.ExitStack() as offered:
            stores = tuple(offered.enter_context(array.offer(lender)) for array in self._arrays)
            yield PatternStore(stores, tuple(array.spec.dtype for array in self._arrays))

    def load(self) -> Pattern:
        return self._pattern

    def overlaps(self, other: ArrayOperand) -> bool:
        return any(array.overlaps(other) for array in self._arrays)


@dataclass(frozen=True)
class PatternStore:
    stores: tuple[Store, ...]
    dtypes: tuple[DType, ...]
    transposed: bool = False

    def open(self, borrower: Borrower) -> "_PatternAccess":
        with contextlib.ExitStack() as opened:
            arrays = [
                opened.enter_context(contextlib.closing(store.open(borrower)))
                for store in self.stores
            ]
            return _PatternAccess(arrays, self.dtypes, opened.pop_all())


@dataclass(frozen=True)
class _PatternAccess:
    """Its panels are the tables that the worker makes of its strips."""

    arrays: Sequence[Access]
    dtypes: tuple[DType, ...]
    opened: contextlib.ExitStack

    def starts_of(self, rows: range) -> HostArray:
        return self._values(0, range(rows.start, rows.stop + 1))

    def columns_of(self, blocks: range) -> HostArray:
        return self._values(1, blocks)

    def located(self, blocks: range) -> HostArray:
        return self._values(2, blocks) if self.arrays[2:] else np.arange(blocks.start, blocks.stop)

    def window(self, box: Box) -> None:
        return None

    def read(self, region: Region, target: HostArray) -> None:
        copy_region(target, target, region)

    def write(self, box: Box, source: HostArray) -> None:
        raise AssertionError("a pattern is an input")

    def close(self) -> None:
        self.opened.close()

    def _values(self, number: int, cut: range) -> HostArray:
        values = np.empty(len(cut), self.dtypes[number])
        self.arrays[number].read((cut,), values)
        return values
