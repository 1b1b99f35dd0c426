"""An operand as a worker sees it."""

from typing import Protocol

from distgemm.dtypes import HostArray
from distgemm.geometry import Box
from distgemm.regions import Region
from distgemm.storage.borrower import Borrower


class Access(Protocol):
    """An open operand. Several threads may use it at once.

    `read` and `write` are fastest with a view of a staging buffer, which is a `Segment`.
    """

    def window(self, box: Box) -> HostArray | None:
        """`box` in place, if it lies in memory that the device can copy by itself."""

    def read(self, region: Region, target: HostArray) -> None: ...

    def write(self, box: Box, source: HostArray) -> None: ...

    def close(self) -> None:
        """Raises if what was read or written cannot be trusted."""


class Store(Protocol):
    """Says where an operand is. It is small, and travels with each task."""

    @property
    def transposed(self) -> bool:
        """Whether the last two axes are stored swapped."""

    def open(self, borrower: Borrower) -> Access: ...
