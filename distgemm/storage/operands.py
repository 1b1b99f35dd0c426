"""Operands as the client holds them."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from distgemm import dtypes
from distgemm.chunks import Chunks
from distgemm.dtypes import HostArray, Spec
from distgemm.errors import InvalidInput
from distgemm.geometry import is_transposed, span_bytes
from distgemm.locations import Location, Road
from distgemm.storage import memmaps, weak
from distgemm.storage.allocation import check_fits
from distgemm.storage.arrays import ArrayAccess
from distgemm.storage.base import Access, Store
from distgemm.storage.files import FileStore
from distgemm.storage.lender import Lender, Loan
from distgemm.storage.lent import EitherStore, LentStore, OnDemand, SharedView
from distgemm.storage.origins import Origin, stamp_of
from distgemm.storage.pieces import PiecesStore
from distgemm.storage.segments import Segment, owner_of
from distgemm.units import shown

if TYPE_CHECKING:
    from distributed import Client

_LONGEST_PATH = 1 << 14  # or URL


class Tracker(Protocol):
    """Looks after the operands that are in pieces on the workers."""

    def track(self, locate: Callable[[], PiecesStore]) -> PiecesStore: ...

    def mend(self, subject: str, holding: Any) -> PiecesStore: ...


class Source(NamedTuple):
    """A way to have an operand again, which does not keep its memory."""

    recall: "Callable[[], Operand | None]"
    depth: int = 0  # of the results that might have to be computed again first


@dataclass(frozen=True)
class Desk:
    """What a job gives an operand, so that it can offer itself to the workers."""

    lender: Lender
    client: "Client"
    check: Callable[[], None]  # raises if the job has been cancelled
    tracker: Tracker
    cells: Chunks | None = None  # as in `LentStore`


class Span(NamedTuple):
    """Bytes of a memory, a file or a store."""

    space: Hashable
    bytes: range


class Operand(ABC):
    spec: Spec
    location = Location()
    transposed = False
    spans: Sequence[Span] = ()
    directory: str | None = None  # that holds it

    @abstractmethod
    def open(self, writable: bool = False) -> Access:
        """In this process."""

    def direct(self, writable: bool = False) -> Store | None:
        """How workers may be able to reach it without the client."""
        return None

    def portable(self) -> Store:
        """For tasks that run at any later time, and perhaps without the client."""
        return self.direct() or ArrayAccess(self.load())

    def stamp(self) -> str | None:
        """What changes with its contents. None if they must be read, and empty if they cannot."""
        return None

    def source(self) -> Source | None:
        return None

    def tiled(self, tiling: Chunks) -> "Operand":
        """Itself, as a result that workers write in these boxes."""
        return self

    def frozen(self) -> "Operand":
        """For a result that is computed later. What is in memory is copied, as Dask does."""
        if self.location.road in (Road.FILE, Road.RESIDENT):
            return self
        check_fits("a copy of an operand for a lazy result", self.spec, "make it a Dask array")
        return ArrayOperand("a", np.array(self.load()))

    def reserved(self) -> contextlib.AbstractContextManager[object]:
        """It is not freed before the block ends."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def offer(self, desk: Desk, writable: bool = False) -> Iterator[Store]:
        """Let workers reach it until the block ends."""
        with (
            contextlib.closing(OnDemand(lambda: self.open(writable))) as access,
            desk.lender.lend(Loan(access, self.spec.dtype, writable)) as loan,
        ):
            lent = LentStore(self.transposed, loan, self.location.grain, desk.cells)
            direct = self.direct(writable)
            yield lent if direct is None else EitherStore(direct, lent)

    def load(self) -> Any:
        """All of it, in this process."""
        array = np.empty(self.spec.shape, self.spec.dtype)
        if array.size:
            with contextlib.closing(self.open()) as access:
                access.read(tuple(map(range, array.shape)), array)
        return array

    def meets(self, spans: Sequence[Span]) -> bool:
        """Whether writing there might change this operand."""
        pairs = ((x.bytes, y.bytes) for x in self.spans for y in spans if x.space == y.space)
        return any(max(x.start, y.start) < min(x.stop, y.stop) for x, y in pairs)


def as_path(name: str, value: "str | os.PathLike[Any]") -> str:
    if not isinstance(value, str | bytes | os.PathLike):
        raise InvalidInput(f"{name} is a {type(value).__name__}; give a path")
    path = os.fsdecode(value)
    if not 0 < len(path) <= _LONGEST_PATH or "\0" in path:
        raise InvalidInput(f"{name} is {shown(path)}, which is not a path; give the name of a file")
    return path


def unknown_kind(name: str, value: Any, wanted: str) -> InvalidInput:
    kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
    hint = ". A sparse matrix is only the first operand of spmm" * (".sparse." in kind)
    return InvalidInput(f"{name} is a {kind}; give {wanted}{hint}")


class ArrayOperand(Operand):
    """A NumPy array. If it maps a file, workers use the file."""

    def __init__(self, name: str, value: Any) -> None:
        if not isinstance(value, np.ndarray):
            raise unknown_kind(name, value, "a NumPy array")
        if isinstance(value, np.ma.MaskedArray):
            raise InvalidInput(f"{name} is a masked array; choose its hidden values with .filled()")
        self.spec = Spec(value.shape, dtypes.supported(name, value.dtype))
        array = self.array = np.asarray(value).view(dtypes.as_stored(value.dtype))
        self.transposed = is_transposed(array.shape, array.strides)
        mapping = self._mapping = memmaps.find_mapping(array)
        self.file = memmaps.as_file(array, mapping) if mapping else None
        if self.file is not None:
            self.location, self.directory = Location(Road.FILE), os.path.dirname(self.file.path)
        elif isinstance(owner_of(array), Segment) and array.size:
            self.location = Location(Road.DIRECT)
        low, high = np.lib.array_utils.byte_bounds(array)
        self.spans = [Span("memory", range(low, high))] if array.size else []
        if mapping is not None:
            shift = mapping.offset - array.ctypes.data
            self.spans.append(Span(mapping.inode, range(low + shift, high + shift)))

    @property
    def whereabouts(self) -> Hashable:
        return (self.array.ctypes.data, self.array.shape, self.array.strides, self.array.dtype)

    def stamp(self) -> str | None:
        """A mapping that can be written may hold changes that its file's times do not show."""
        return None if self.file is None or self.array.flags.writeable else _stamp(self.file)

    def source(self) -> Source | None:
        if self.file is not None and not self.array.flags.writeable:
            mapped = FileOperand(self.file)
            if mapped.stamp() is not None:
                return Source(lambda: mapped)
        recall = weak.recall_of(self.array)
        return Source(lambda: None if (array := recall()) is None else ArrayOperand("a", array))

    def open(self, writable: bool = False) -> Access:
        if self.file is not None and self.file.modified_ns is not None:
            return self.file.open()  # which notices a change
        return ArrayAccess(self.array)

    def direct(self, writable: bool = False) -> Store | None:
        if self.file is None or self._mapping is None or self._mapping.owner is None:
            return None
        self._mapping.owner.flush()  # workers on other hosts see only what has left this one
        return _findable(replace(self.file, writable=writable))

    @contextlib.contextmanager
    def offer(self, desk: Desk, writable: bool = False) -> Iterator[Store]:
        array, owner = self.array, owner_of(self.array)
        if isinstance(owner, Segment) and array.size:
            view = (array.shape, array.dtype, owner.offset_of(array), array.strides)
            with desk.lender.lend(Loan(self.open(), self.spec.dtype, writable, owner)) as loan:
                yield LentStore(
                    self.transposed, loan, None, desk.cells, SharedView(owner.token, view)
                )
            return
        with super().offer(desk, writable) as store:
            yield store
        if writable and self.file is not None:
            self.file.open().close()  # a network file system drops stale pages at an open

    def load(self) -> HostArray:
        return self.array


class FileOperand(Operand):
    """A strided array in a file."""

    location = Location(Road.FILE)

    def __init__(self, store: FileStore) -> None:
        self._store, self.transposed = store, store.transposed
        self.spec = Spec(store.shape, store.dtype)
        size = span_bytes(store.shape, store.strides, store.dtype.itemsize)
        self.spans = [Span(store.inode, range(store.offset, store.offset + size))]

    def stamp(self) -> str | None:
        return _stamp(self._store)

    def source(self) -> Source | None:
        return Source(lambda: self)

    def open(self, writable: bool = False) -> Access:
        return replace(self._store, writable=writable).open()

    def direct(self, writable: bool = False) -> Store | None:
        return _findable(replace(self._store, writable=writable))


def _stamp(store: FileStore) -> str | None:
    store.open().close()  # which raises if it is not the file that it was
    stamp = stamp_of(store.path)
    return stamp and f"{stamp} {store.offset} {store.shape} {store.strides} {store.dtype.str}"


def _findable(store: FileStore) -> FileStore | None:
    origin = Origin.of(store.path, store.writable)
    return None if origin is None else replace(store, origin=origin)
