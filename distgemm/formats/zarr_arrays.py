"""Zarr arrays of format 2 or 3, in any store."""

import contextlib
import copy
import math
import os
import pickle
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from distgemm import dtypes, limits
from distgemm.chunks import Chunks
from distgemm.dtypes import HostArray, Spec
from distgemm.errors import InvalidInput, JobFailed
from distgemm.formats.assembly import Assembler
from distgemm.formats.cells import CellReader, cell_edges
from distgemm.formats.extras import no_such_name, require
from distgemm.geometry import Box, Shape, index
from distgemm.locations import Location, Road
from distgemm.storage import replacing
from distgemm.storage.base import Access, Store
from distgemm.storage.lent import EitherStore, LentStore
from distgemm.storage.operands import Desk, Operand, Source, Span
from distgemm.storage.origins import Origin, stamp_of
from distgemm.storage.site import Site
from distgemm.units import GiB, MiB, format_bytes

METADATA = {3: "zarr.json", 2: ".zarray"}
# Under these, a URL means the same on every host, unless it names the host itself.
_WORLDWIDE = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "adl", "oci", "http", "https"}
_THIS_HOST = re.compile(r"localhost|//127\.|//0\.0\.0\.0|\[::1?\]", re.IGNORECASE)
_PICKLE = re.compile("pickle", re.IGNORECASE)
MOST_CHUNK_BYTES, _MOST_METADATA_BYTES = 64 * GiB, 256 * MiB


def library(what: str) -> Any:
    zarr = require("zarr", "zarr", what)
    if int(zarr.__version__.partition(".")[0]) < 3:
        raise InvalidInput(
            f"{what} needs zarr 3, which also reads format 2, but {zarr.__version__} is installed; "
            "run: pip install 'distgemm[zarr]'"
        )
    return zarr


def opened(name: str, path: str) -> "ZarrOperand":
    """`path` is a directory or a URL."""
    source = f"{name}: {path}"
    zarr = library(source)
    for file in (os.path.join(path, name) for name in (*METADATA.values(), ".zattrs")):
        if os.path.exists(file) and not (
            os.path.isfile(file) and os.path.getsize(file) <= _MOST_METADATA_BYTES
        ):
            limit = format_bytes(_MOST_METADATA_BYTES)
            raise InvalidInput(f"{name}: {file} is not a file of at most {limit}; write it again")
    try:
        found = zarr.open(store=path, mode="r")
    except Exception as error:
        parent, _, wanted = path.rstrip("/").rpartition("/")
        names = None
        with contextlib.suppress(Exception):
            names = _arrays(zarr, zarr.open_group(store=parent, mode="r"))
        if names is not None and wanted not in names:
            raise no_such_name(f"{name}: {parent}", wanted, "Zarr array", names, "") from None
        advice = "install what it names" if isinstance(error, ImportError) else "check the path"
        raise InvalidInput(
            f"{source} cannot be opened as a Zarr array ({type(error).__name__}: {error}); {advice}"
        ) from None
    if not isinstance(found, zarr.Array):
        raise no_such_name(source, "", "Zarr array", _arrays(zarr, found), f"{path}/NAME")
    return ZarrOperand(name, found)


def _arrays(zarr: Any, group: Any) -> list[str]:
    return [key for key, node in group.members(max_depth=None) if isinstance(node, zarr.Array)]


def local_directory(array: Any) -> str | None:
    root = (
        getattr(array.store, "root", None) if type(array.store).__name__ == "LocalStore" else None
    )
    return None if root is None else os.path.realpath(os.path.join(root, array.path))


def span_of(array: Any) -> Span:
    """Equal for two handles of one array. One in a store of unknown kind may be any other."""
    store, inner = array.store, array.path
    kind, protocols = type(store).__name__, _protocols(store)
    if kind == "LocalStore":
        name = local_directory(array)
    elif kind == "MemoryStore":
        name = str(array.store_path)
    elif protocols & {"file", "memory", *_WORLDWIDE}:
        name = f"{store.path.rstrip('/')}/{inner}".rstrip("/")
        name = os.path.realpath(name) if "file" in protocols else name
    else:
        return Span("zarr", range(-sys.maxsize - 1, sys.maxsize + 1))
    return Span("zarr", range(hash(name), hash(name) + 1))


def is_seen_by_all(array: Any, client: Any) -> bool:
    """Whether every worker reads the same from this very object. Zarr itself would not tell."""
    store = ZarrOperand("a", array).direct()
    root = getattr(array.store, "root", "/")
    directory = None if os.path.isabs(root) else os.getcwd()
    return store is not None and not any(
        client.run(_probe, store, directory, on_error="return").values()
    )


def _probe(store: Any, directory: str | None) -> bool:
    """True, or an error, if it is not."""
    store.open(None).close()
    return directory not in (None, os.getcwd())


def _check_safe(source: str, array: Any) -> None:
    """Reading a chunk would run what its codecs ask for, and allocate what its shape says."""
    metadata = array.metadata.to_dict()
    if _PICKLE.search(repr([metadata.get(key) for key in ("filters", "compressor", "codecs")])):
        raise InvalidInput(
            f"{source} is encoded with pickle, which could run any code; if you trust it, read it "
            "with Zarr and store it with another codec"
        )
    with contextlib.suppress(NotImplementedError):
        chunk_bytes = math.prod(array.chunks) * array.dtype.itemsize
        index_bytes = (
            16 * math.prod(array.shards or array.chunks) // max(1, math.prod(array.chunks))
        )
        if max(chunk_bytes, index_bytes) > MOST_CHUNK_BYTES:
            raise InvalidInput(
                f"{source} has chunks of {format_bytes(chunk_bytes)}, or shards whose index is as "
                f"large as {format_bytes(index_bytes)}; the limit for each is "
                f"{format_bytes(MOST_CHUNK_BYTES)}"
            )


def _protocols(store: Any) -> set[str]:
    protocol = getattr(getattr(store, "fs", None), "protocol", ())
    return {protocol} if isinstance(protocol, str) else set(protocol)


class ZarrOperand(Operand):
    def __init__(self, name: str, array: Any, written: bool = False) -> None:
        self._source = f"{name}, the Zarr array {array.store_path},"
        limits.check_shape(self._source, array.shape)
        _check_safe(self._source, array)
        self.spec = Spec(array.shape, dtypes.supported(name, array.dtype))
        if written and array.read_only:
            raise InvalidInput(f"{self._source} is read-only; open it in mode 'r+'")
        try:
            chunk = (array.shards if written else None) or array.chunks
        except NotImplementedError:
            raise InvalidInput(f"{self._source} has uneven chunks; use regular ones") from None
        self._array, self._path, self._tiling = array, local_directory(array), None
        self._chunk: Shape = tuple(max(1, edge) for edge in chunk)
        self.location, self.spans = Location(Road.FILE, self._chunk), [span_of(array)]
        self._origin = None
        if self._path is not None:
            self.directory = os.path.dirname(self._path)
            self._origin = Origin.of(os.path.join(self._path, METADATA[array.metadata.zarr_format]))
            if not os.path.isabs(array.store.root):  # the workers have other working directories
                store = type(array.store)(os.path.abspath(array.store.root), read_only=not written)
                path = type(array.store_path)(store, array.path)
                inner = array._async_array
                self._array = type(array)(type(inner)(inner.metadata, path))

    def stamp(self) -> str | None:
        if self._path is None:
            return None
        stamps = [stamp_of(path) for path in sorted(replacing.files_in(self._path))]
        return None if None in stamps else repr((self.spec.shape, stamps))

    def source(self) -> Source | None:
        return None if self._path is None else Source(lambda: self)

    def tiled(self, tiling: Chunks) -> Operand:
        found = copy.copy(self)
        found._tiling = tiling  # type: ignore[assignment]
        return found

    def open(self, writable: bool = False) -> Access:
        return _access(self._array, self._source, self._chunk, self._origin, writable, None)

    def direct(self, writable: bool = False) -> Store | None:
        array, origin, nearby = self._array, self._origin, False
        if _protocols(array.store) & _WORLDWIDE:
            nearby = bool(_THIS_HOST.search(f"{array.store.path} {array.store.fs.storage_options}"))
        elif origin is None:
            return None
        try:
            return _ZarrStore(pickle.dumps(array), self._source, self._chunk, origin, nearby)
        except (pickle.PicklingError, TypeError, AttributeError):
            return None

    @contextlib.contextmanager
    def offer(self, desk: Desk, writable: bool = False) -> Iterator[Store]:
        with super().offer(desk, writable) as store:
            if writable and isinstance(store, EitherStore):
                assert isinstance(store.direct, _ZarrStore) and self._tiling is not None
                store = replace(
                    store, direct=replace(store.direct, client=(self._tiling, store.lent))
                )
            yield store


@dataclass(frozen=True)
class _ZarrStore:
    array: bytes  # pickled apart, so that a worker without Zarr can turn to the client
    source: str
    chunk: Shape
    origin: Origin | None
    nearby: bool  # whether its URL holds only on the client's host
    client: tuple[Chunks, LentStore] | None = None  # of a result
    transposed: bool = False

    def open(self, site: Site) -> Access:
        array = pickle.loads(self.array)
        if self.origin is not None:
            self.origin.check()
        else:  # Zarr reads a chunk that it cannot find as the fill value
            if self.nearby and not (site and site.borrower.reaches_client):
                raise JobFailed(f"{self.source} is on the client's host")
            form = {"path": array.path, "zarr_format": array.metadata.zarr_format}
            seen = library(self.source).open_array(store=array.store, mode="r", **form)
            if (seen.shape, seen.chunks, seen.dtype) != (array.shape, array.chunks, array.dtype):
                raise JobFailed(f"{self.source} is another array on this host")
        client = self.client and (self.client[0], self.client[1].open(site))
        return _access(array, self.source, self.chunk, self.origin, client is not None, client)


def _access(
    array: Any,
    source: str,
    chunk: Shape,
    origin: Origin | None,
    writable: bool,
    client: tuple[Chunks, Access] | None,
) -> Access:
    def store(box: Box, values: HostArray) -> None:
        try:
            array[index(box)] = values.view(array.dtype) if array.dtype.kind == "V" else values
        except OSError as error:
            raise JobFailed(f"{source} cannot be written: {replacing.advised(error)}") from None
        finally:
            if origin is not None and not os.path.exists(origin.path):
                # Zarr makes missing directories, so a killed job's task has brought its draft back.
                replacing.remove_if_partial(os.path.dirname(origin.path))
                check()

    def check() -> None:
        if origin is not None:
            origin.check_unchanged()

    check()
    if writable:
        return Assembler(Chunks.regular(array.shape, chunk), store, client, local_directory(array))
    edges = cell_edges(Spec(array.shape, array.dtype), chunk)
    return CellReader(
        source, Chunks.regular(array.shape, edges), lambda box: array[index(box)], check
    )
