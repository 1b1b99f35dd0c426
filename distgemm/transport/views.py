"""Handles that forward to another: with shifted coordinates, or opening it on first use."""

import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from distgemm.backends.base import Array
from distgemm.core.dtypes import HostArray
from distgemm.core.geometry import Box, relative
from distgemm.core.regions import Narrowing, Region, as_box, bounding_box
from distgemm.core.views import View, is_stored_transposed
from distgemm.transport.base import OperandRef, form_of, replay_name_of
from distgemm.transport.handle import Fragment, OperandHandle
from distgemm.transport.task_io import TaskIO
from distgemm.transport.unpacking import UnpackedRef
from distgemm.transport.view_handle import ViewHandle


@dataclass(frozen=True)
class NarrowedRef:
    """The range of K of a factor that one part of a split-K product reads."""

    whole: OperandRef
    narrowing: Narrowing

    @property
    def transposed(self) -> bool:
        return self.whole.transposed

    def bounding_box(self, box: Box) -> Box:
        """Return a box of `whole` that holds a box of this, which is not empty."""
        return bounding_box(self.narrowing.widened(box))

    def open(self, task_io: TaskIO) -> OperandHandle:
        return NarrowedHandle(self.whole.open(task_io), self.narrowing)


@dataclass(frozen=True)
class ViewRef:
    """A slice, transpose or reshape of an operand."""

    whole: OperandRef
    view: View

    @property
    def transposed(self) -> bool:
        return is_stored_transposed(self.view, self.whole.transposed)

    @property
    def form(self) -> Hashable | None:
        whole = form_of(self.whole)
        return None if whole is None else (self.view, whole)

    @property
    def replay_name(self) -> str | None:
        return replay_name_of(self.whole)

    def bounding_box(self, box: Box) -> Box:
        """Return a box of `whole` that holds a box of this, which is not empty."""
        return self.view.part(box).bounding_box()

    def open(self, task_io: TaskIO) -> OperandHandle:
        return ViewHandle(self.whole.open(task_io), self.view)


# A ref that shows some of another, its `whole`.
PartialRef: TypeAlias = NarrowedRef | ViewRef | UnpackedRef


def base_of(ref: OperandRef) -> OperandRef:
    """Return the ref of the array that is stored, without any views or narrowings of it."""
    return base_of(ref.whole) if isinstance(ref, PartialRef) else ref


@dataclass(eq=False)
class NarrowedHandle(OperandHandle):
    """An open `NarrowedRef`. It translates the part's coordinates to the whole factor's."""

    whole: OperandHandle
    narrowing: Narrowing

    def read(self, region: Region, target: HostArray) -> None:
        self.whole.read(self.narrowing.widened(region), target)

    def pinned_view(self, box: Box) -> HostArray | None:
        wider, indexed = as_box(self.narrowing.widened(box))
        return None if indexed else self.whole.pinned_view(wider)

    def copies_on_device(self, array: Array) -> bool:
        return self.whole.copies_on_device(array)

    def read_on_device(self, region: Region, target: Array) -> None:
        self.whole.read_on_device(self.narrowing.widened(region), target)

    def fragments(self, region: Region) -> Iterator[Fragment] | None:
        return self.whole.fragments(self.narrowing.widened(region))

    def close(self) -> None:
        self.whole.close()


@dataclass(eq=False)
class BoxSink(OperandHandle):
    """A sink for one box of a result, whose `handle` has only that box. It is its own ref."""

    box: Box
    handle: OperandHandle
    transposed: bool = False

    def open(self, task_io: object = None) -> OperandHandle:
        return self

    def read(self, region: Region, target: HostArray) -> None:
        raise AssertionError("a result is not read")

    def write(self, box: Box, source: HostArray) -> None:
        self.handle.write(relative(box, self.box), source)


class LazyHandle(OperandHandle):
    """Opens a handle at the first read or write, and never if there is none."""

    def __init__(self, open: Callable[[], OperandHandle]) -> None:
        self._open, self._lock = open, threading.Lock()
        self._handle: OperandHandle | None = None

    def read(self, region: Region, target: HostArray) -> None:
        self._opened().read(region, target)

    def write(self, box: Box, source: HostArray) -> None:
        self._opened().write(box, source)

    def read_on_device(self, region: Region, target: Array) -> None:
        self._opened().read_on_device(region, target)

    def write_on_device(self, box: Box, source: Array) -> None:
        self._opened().write_on_device(box, source)

    def close(self) -> None:
        if self._handle is not None:
            self._handle.close()

    def _opened(self) -> OperandHandle:
        with self._lock:
            self._handle = self._handle or self._open()
            return self._handle
