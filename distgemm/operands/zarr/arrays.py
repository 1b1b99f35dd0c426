"""Zarr arrays of format 2 or 3, in any store, as operands."""

import contextlib
import copy
import errno
import math
import os
import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from distgemm.core import dtypes, limits
from distgemm.core.chunks import Chunks
from distgemm.core.dtypes import Spec
from distgemm.core.errors import DistgemmError, InvalidInput, JobFailed
from distgemm.core.geometry import Box, Shape, index, round_up
from distgemm.core.locations import Location, MemoryKind
from distgemm.core.units import GiB, format_bytes
from distgemm.core.urls import without_secrets
from distgemm.core.views import View
from distgemm.operands.common import snapshots
from distgemm.operands.common.base import Operand, Source, Span
from distgemm.operands.common.extras import require
from distgemm.operands.common.fingerprints import digest
from distgemm.operands.common.viewing import ViewOperand
from distgemm.operands.common.wrapping import Wrapper
from distgemm.operands.files import objects, replacing
from distgemm.operands.files.origins import Origin
from distgemm.operands.files.stamps import stamps_of
from distgemm.operands.zarr import stores
from distgemm.operands.zarr.stores import ANY_CHUNK, METADATA, local_directory
from distgemm.operands.zarr.writing import open_writer
from distgemm.transport.base import OperandRef
from distgemm.transport.chunk_reader import ChunkReader, decoded_chunk_shape
from distgemm.transport.handle import OperandHandle
from distgemm.transport.task_io import TaskIO

_PICKLE = re.compile("pickle", re.IGNORECASE)
MOST_CHUNK_BYTES = 64 * GiB


def require_zarr(needed_by: str) -> Any:
    """Import and return Zarr, or raise InvalidInput if it is missing or too old."""
    zarr = require("zarr", "zarr", needed_by)
    if int(zarr.__version__.partition(".")[0]) < 3:
        raise InvalidInput(
            f"{needed_by} needs zarr 3, which also reads format 2, but {zarr.__version__} is "
            "installed; run: pip install 'distgemm[zarr]'"
        )
    return zarr


def from_array(name: str, array: Any) -> Operand:
    """Return the operand for an open `zarr.Array`. Its stored numbers are not decoded."""
    require_zarr(name)
    return ZarrOperand(name, array)


def zarr_target(out: Any) -> Operand:
    """Return the operand through which an open `zarr.Array` is written in place."""
    require_zarr("out")
    return ZarrOperand("out", out, written=True)


def is_readable_by_workers(array: Any, client: Any) -> bool:
    """Whether every worker would read the client's data from this `zarr.Array` object.

    A worker that cannot see the store would silently read fill values.
    """
    ref = ZarrOperand("a", array).direct_ref()
    root = getattr(array.store, "root", "/")
    directory = None if os.path.isabs(root) else os.getcwd()
    return ref is not None and not any(
        client.run(_is_other_for_worker, ref, directory, on_error="return").values()
    )


def _is_other_for_worker(ref: Any, directory: str | None) -> bool:
    """Check an array on a worker. Raise if it cannot be opened there.

    Return True if its path is relative to `directory` and the worker is in another.
    """
    ref.open(None).close()
    return directory not in (None, os.getcwd())


def _check_safe(label: str, array: Any) -> None:
    """Refuse an array whose chunks would run code, or need too much memory, when read."""
    metadata = array.metadata.to_dict()
    if _PICKLE.search(repr([metadata.get(key) for key in ("filters", "compressor", "codecs")])):
        raise InvalidInput(
            f"{label} is encoded with pickle, which could run any code; if you trust it, read it "
            "with Zarr and store it with another codec"
        )
    with contextlib.suppress(NotImplementedError):
        chunk_bytes = math.prod(array.chunks) * array.dtype.itemsize
        index_bytes = (
            16 * math.prod(array.shards or array.chunks) // max(1, math.prod(array.chunks))
        )
        if max(chunk_bytes, index_bytes) > MOST_CHUNK_BYTES:
            raise InvalidInput(
                f"{label} has chunks of {format_bytes(chunk_bytes)}, or shards whose index is as "
                f"large as {format_bytes(index_bytes)}; the limit for each is "
                f"{format_bytes(MOST_CHUNK_BYTES)}"
            )


class ZarrOperand(Operand):
    """The stored numbers of a `zarr.Array`. If it is `written`, a shard counts as one chunk."""

    def __init__(
        self, name: str, array: Any, written: bool = False, has_stored_metadata: bool = False
    ) -> None:
        """`has_stored_metadata` says that it has just been opened, so its store must agree."""
        self._label = f"{name}, the Zarr array {without_secrets(str(array.store_path))},"
        self._name, self._must_compare_metadata = name, has_stored_metadata
        limits.check_shape(self._label, array.shape)
        _check_safe(self._label, array)
        self.spec = Spec(array.shape, dtypes.supported(name, array.dtype))
        if written and array.read_only:
            raise InvalidInput(f"{self._label} is read-only; open it in mode 'r+'")
        try:
            chunk = (array.shards if written else None) or array.chunks
        except NotImplementedError:
            raise InvalidInput(f"{self._label} has uneven chunks; use regular ones") from None
        self._array, self._path = array, local_directory(array)
        self._chunk: Shape = tuple(max(1, edge) for edge in chunk)
        self.location, self.place = Location(MemoryKind.FILE, self._chunk), stores.place_of(array)
        self.in_memory = type(stores.store_of(array)).__name__ == "MemoryStore"
        self._viewed_box: Box | None = None  # of the base of a view: all that is read of it
        self._origin = None
        if self._path is not None:
            self._origin = Origin.of(os.path.join(self._path, METADATA[array.metadata.zarr_format]))
        if not os.path.isabs(getattr(array.store, "root", "/")):
            # The workers have other working directories.
            store = type(array.store)(os.path.abspath(array.store.root), read_only=not written)
            self._array = with_store(array, store, array.path)

    @cached_property
    def spans(self) -> Sequence[Span]:
        return stores.spans_of(self._array)

    def files(self) -> list[str]:
        entries = stores.walk(self._path) if self._path else ()
        return sorted(entry.path for _, entry in entries if entry.is_file())

    def stamp(self) -> str | None:
        if self._path is None:
            return self._remote_stamp()
        if self._viewed_box is not None:
            has_stamps = self._origin is not None and stamps_of([self._origin.path]) is not None
            return self.version() if has_stamps else None
        if (stamps := stamps_of(self.files())) is None:
            return None
        return repr((self.spec.shape, stamps)) + " ".join(self._renamed_directories(self._path))

    def _remote_stamp(self) -> str | None:
        """Return the tags of all its objects as a digest, or None unless each can be relied on."""
        if not objects.is_on_network(getattr(stores.store_of(self._array), "fs", None)):
            return None
        listing = self._listing()
        if listing is None or not all(info.is_reliable for info in listing.values()):
            return None
        versions = sorted((key, x.size, x.tag, x.time) for key, x in listing.items())
        return digest(objects.without_user(self.place or ""), self.spec.shape, versions)

    def _renamed_directories(self, path: str) -> list[str]:
        """Return the directories of chunks that have changed more recently than any chunk.

        If chunks are absent, renaming a directory can move the others without changing their stamps
        or their order.
        """
        entries = [(key, entry) for key, entry in stores.walk(path) if ANY_CHUNK.fullmatch(key)]
        times = [entry.stat().st_ctime_ns for _, entry in entries if entry.is_file()]
        if len(times) == stores.chunk_count(self._array):
            return []
        newest = max(times, default=0)
        return sorted(
            key for key, entry in entries if entry.stat(follow_symlinks=False).st_ctime_ns > newest
        )

    def version(self) -> str | None:
        if self.in_memory:
            return ""
        if archive := stores.archive_of(self._array):
            return next(iter(stamps_of([archive]) or ()), None)
        listing = self._listing()
        return None if listing is None else digest(sorted(listing.items()))

    def pinned(self, name: str) -> Operand | None:
        if (ref := self.direct_ref()) is None or (listing := self._listing()) is None:
            return None
        tags = {key: info.tag for key, info in listing.items()}
        assert isinstance(ref, _ZarrRef)
        return _PinnedOperand(self, replace(ref, chunk_tags=_ChunkTags(name, tags)))

    def own_view(self, view: View) -> Operand:
        """Return a view whose version is that of its own chunks, however many the array has."""
        base = copy.copy(self)
        box = view.bounding_box() if view.size else (range(0),) * len(self.spec.shape)
        # A read decodes several small chunks at a time, and may check them all.
        edges = zip(box, decoded_chunk_shape(self.spec, self._chunk), self.spec.shape, strict=True)
        box = tuple(range(x.start // e * e, min(n, round_up(x.stop, e))) for x, e, n in edges)
        base._viewed_box = None if box == tuple(map(range, self.spec.shape)) else box
        return ViewOperand(base, view)

    def _listing(self) -> dict[str, stores.FileInfo] | None:
        try:
            listing = stores.listing(self._label, self._array, self._viewed_box)
            if self._must_compare_metadata and self._path is None and listing is not None:
                self._compare_metadata()
            return listing
        except (DistgemmError, OSError):
            raise
        except Exception as error:  # each remote store has errors of its own
            raise OSError(f"{type(error).__name__}: {error}") from None

    def _compare_metadata(self) -> None:
        """Raise if the array was replaced between its opening and its first listing.

        Its new chunks would be decoded by the old metadata. Later changes show in the listings.
        """
        if repr(_reopened(self._array, self._label).metadata) != repr(self._array.metadata):
            raise snapshots.changed_error(self._name, self.place)
        self._must_compare_metadata = False

    def reserve_space(self) -> None:
        if self._path is not None:
            needed_bytes = self.spec.nbytes - sum(map(os.path.getsize, self.files()))
            if not replacing.has_space(self._path, needed_bytes):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def source(self) -> Source | None:
        return None if self._path is None else Source(lambda: self)

    def open(self, writable: bool = False) -> OperandHandle:
        check = self._origin.check_unchanged if self._origin else lambda: None
        if writable:
            return open_writer(self._array, self._label, self._chunk, check)
        return _open_reader(self._array, self._label, self._chunk, check, None)

    def direct_ref(self, writable: bool = False) -> OperandRef | None:
        """Return a reference by which workers read the array themselves, if they can.

        Only the client writes it, since a worker that was given up could not be stopped.
        """
        if writable or (pickled := PickledArray.of(self._array)) is None:
            return None
        if self._path is not None and self._origin is None:
            return None
        return _ZarrRef(pickled, self._label, self._chunk, self._origin)


@dataclass(frozen=True)
class PickledArray:
    """A `zarr.Array` that stays pickled until a worker opens it.

    So a worker without Zarr still gets its task, fails to open this, and reads through the client.
    """

    pickled: bytes = field(repr=False)  # which may hold the store's credentials
    is_host_local: bool  # whether its URL names a server on the client's loopback interface

    @classmethod
    def of(cls, array: Any) -> "PickledArray | None":
        """Pickle the array, or return None if other processes cannot reach its store."""
        store, is_host_local = array.store, False
        if stores.protocols(store) & objects.NETWORK_PROTOCOLS:
            is_host_local = objects.is_on_this_host(store.fs, store.path)
        elif type(store).__name__ != "LocalStore":
            return None
        try:
            return cls(pickle.dumps(array), is_host_local)
        except (pickle.PicklingError, TypeError, AttributeError):
            return None

    def unpickle(self, label: str, task_io: TaskIO | None) -> Any:
        """Return the array. Raise JobFailed if its URL means something else on this host."""
        if self.is_host_local and task_io is not None and not task_io.ipc_client.reaches_client:
            raise JobFailed(f"{label} is on the client's host")
        return pickle.loads(self.pickled)


@dataclass(frozen=True)
class _ChunkTags:
    """The tag that each chunk had when a lazy result was made."""

    name: str
    tags: Mapping[str, str | None]

    def check(self, array: Any, box: Box) -> None:
        """Raise InputChanged if a chunk in the box has another tag now."""
        keys = list(stores.keys_in(array, box))
        current = {key: info.tag for key, info in stores.file_infos(array, keys).items()}
        if any(current.get(key) != self.tags.get(key) for key in keys):
            raise snapshots.changed_error(self.name, stores.place_of(array))


@dataclass(frozen=True)
class _ZarrRef:
    """A reference by which any process opens a Zarr array for reading."""

    pickled_array: PickledArray
    label: str
    chunk: Shape
    origin: Origin | None
    chunk_tags: _ChunkTags | None = None
    transposed: bool = False

    def open(self, task_io: TaskIO | None) -> OperandHandle:
        array = self.pickled_array.unpickle(self.label, task_io)
        if self.origin is not None:
            return _open_reader(
                array, self.label, self.chunk, self.origin.check_unchanged, self.chunk_tags
            )
        # Zarr reads a chunk that it cannot find as the fill value, so check that the array is here.
        reopened = _reopened(array, self.label)
        expected = (array.shape, array.chunks, array.dtype)
        if (reopened.shape, reopened.chunks, reopened.dtype) != expected:
            raise JobFailed(f"{self.label} is another array on this host")
        return _open_reader(array, self.label, self.chunk, lambda: None, self.chunk_tags)


class _PinnedOperand(Wrapper):
    """A Zarr array for a lazy result, whose every read checks the tags of its chunks."""

    def __init__(self, operand: Operand, ref: _ZarrRef) -> None:
        super().__init__(operand)
        self._ref = ref

    def open(self, writable: bool = False) -> OperandHandle:
        return self._ref.open(None)

    def direct_ref(self, writable: bool = False) -> OperandRef | None:
        return self._ref


def with_store(array: Any, store: Any, path: str = "", config: Any = None) -> Any:
    """Return an array with the same metadata in another store, without touching that store."""
    zarr = require_zarr("it")
    return zarr.Array(zarr.AsyncArray(array.metadata, zarr.storage.StorePath(store, path), config))


def _reopened(array: Any, label: str) -> Any:
    """Return the array with the metadata that its store has now."""
    options = {"path": array.path, "zarr_format": array.metadata.zarr_format}
    return require_zarr(label).open_array(store=array.store, mode="r", **options)


def _open_reader(
    array: Any, label: str, chunk: Shape, check: Callable[[], None], chunk_tags: _ChunkTags | None
) -> OperandHandle:
    """Open an array for reading. `check` raises if it has gone, and is called first and last."""

    def read(box: Box) -> Any:
        try:
            return array[index(box)]
        finally:
            if chunk_tags is not None:
                chunk_tags.check(array, box)

    check()
    edges = decoded_chunk_shape(Spec(array.shape, array.dtype), chunk)
    return ChunkReader(label, Chunks.regular(array.shape, edges), read, check)
