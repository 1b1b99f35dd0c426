"""Operands under other coordinates, or under a guard."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from distgemm.backends.base import Array
from distgemm.dtypes import DType, HostArray
from distgemm.geometry import Box, Shape, relative
from distgemm.ops.parts import Narrowing
from distgemm.regions import Region, resolved
from distgemm.storage.base import Access, Fragment, Store
from distgemm.storage.site import Site


@dataclass(frozen=True)
class NarrowedStore:
    """A factor as one part of the sum sees it."""

    whole: Store
    narrowing: Narrowing

    @property
    def transposed(self) -> bool:
        return self.whole.transposed

    def open(self, site: Site) -> Access:
        return Narrowed(self.whole.open(site), self.narrowing)


@dataclass(eq=False)
class Narrowed(Access):
    whole: Access
    narrowing: Narrowing

    def read(self, region: Region, target: HostArray) -> None:
        self.whole.read(self.narrowing.widened(region), target)

    def window(self, box: Box) -> HostArray | None:
        wider, picking = resolved(self.narrowing.widened(box))
        return None if picking else self.whole.window(wider)

    def fragments(self, region: Region) -> Iterator[Fragment] | None:
        return self.whole.fragments(self.narrowing.widened(region))

    def close(self) -> None:
        self.whole.close()


@dataclass(eq=False)
class Guarded(Access):
    """A result that is written only with leave."""

    sink: Access
    permit: Callable[[], None]

    def __post_init__(self) -> None:
        self.grain = self.sink.grain

    def read(self, region: Region, target: HostArray) -> None:
        raise AssertionError("a result is not read")

    def write(self, box: Box, source: HostArray) -> None:
        self.permit()
        self.sink.write(box, source)

    def window(self, box: Box) -> HostArray | None:
        self.permit()
        return self.sink.window(box)

    def room(self, box: Box, dtype: DType, strides: Shape) -> Array:
        return self.sink.room(box, dtype, strides)

    def filled(self, box: Box) -> None:
        self.permit()
        self.sink.filled(box)

    def sync(self) -> None:
        self.sink.sync()


@dataclass(eq=False)
class Block(Access):
    """One box of a result, in an array of its own. It is its own `Store`."""

    box: Box
    access: Access
    transposed: bool = False

    def open(self, site: object = None) -> Access:
        return self

    def read(self, region: Region, target: HostArray) -> None:
        raise AssertionError("a result is not read")

    def write(self, box: Box, source: HostArray) -> None:
        self.access.write(relative(box, self.box), source)
