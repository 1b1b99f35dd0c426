"""Arrays in the client's memory: lent box by box, or mapped whole if they are shared."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from distgemm import dtypes
from distgemm.dtypes import DType, HostArray
from distgemm.geometry import Box, Shape, index, is_transposed
from distgemm.regions import Region, copy_region
from distgemm.storage.base import Store
from distgemm.storage.borrower import Borrower, Mapped
from distgemm.storage.lender import Lender
from distgemm.storage.segments import Segment, owner_of


@contextlib.contextmanager
def offer(array: HostArray, lender: Lender, writable: bool) -> Iterator[Store]:
    """Let the workers of this host reach `array` until the block ends."""
    transposed, owner = is_transposed(array.shape, array.strides), owner_of(array)
    with lender.lend(array, writable) as loan:
        if isinstance(owner, Segment) and array.size:
            view = (array.shape, array.dtype, owner.offset_of(array), array.strides)
            yield SharedStore(transposed, loan, owner.token, view)
        else:
            yield LentStore(transposed, loan)


@dataclass(frozen=True)
class LentStore:
    transposed: bool
    loan: int

    def open(self, borrower: Borrower) -> "_LentAccess":
        return _LentAccess(borrower, self.loan)


@dataclass(frozen=True)
class _LentAccess:
    borrower: Borrower
    loan: int

    def window(self, box: Box) -> None:
        return None

    def read(self, region: Region, target: HostArray) -> None:
        self.borrower.read(self.loan, region, target)

    def write(self, box: Box, source: HostArray) -> None:
        self.borrower.write(self.loan, box, source)

    def close(self) -> None:
        pass


@dataclass(frozen=True)
class SharedStore:
    transposed: bool
    loan: int
    token: str
    view: tuple[Shape, DType, int, Shape]  # the arguments of `Segment.array`

    def open(self, borrower: Borrower) -> "_SharedAccess":
        mapped = borrower.map(self.token, self.loan)
        return _SharedAccess(mapped, mapped.segment.array(*self.view))


@dataclass(frozen=True)
class _SharedAccess:
    mapped: Mapped
    array: HostArray

    def window(self, box: Box) -> HostArray | None:
        return self.array[index(box)] if self.mapped.locked else None

    def read(self, region: Region, target: HostArray) -> None:
        copy_region(target, self.array, region)

    def write(self, box: Box, source: HostArray) -> None:
        dtypes.copy_elements(self.array[index(box)], source)

    def close(self) -> None:
        pass
