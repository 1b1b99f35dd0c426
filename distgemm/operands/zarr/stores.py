"""Where a Zarr array is stored, and what its store tells about its files without reading them.

Zarr reads a chunk that it cannot find as the fill value. So only a listing can tell that a chunk
has gone, or that a link to one is broken.
"""

import asyncio
import contextlib
import itertools
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distgemm.core.errors import InvalidInput
from distgemm.core.geometry import Box, ceil_div
from distgemm.operands.common.base import Span
from distgemm.operands.files import objects
from distgemm.operands.files.objects import NETWORK_PROTOCOLS
from distgemm.operands.files.stamps import stamps_of, times_of
from distgemm.operands.files.store_errors import request_async

METADATA = {3: "zarr.json", 2: ".zarray"}  # by format: the file that makes a directory an array
DOCUMENTS = (*METADATA.values(), ".zattrs")  # all of an array's files but its chunks
ANY_CHUNK = re.compile(r"(c|\d+)([./]\d+)*")  # a chunk's key in any encoding, or its directory
# What fsspec's file systems call a file's version, best first.
_TAG_FIELDS = (*objects.TAG_FIELDS, "mtime", "created")
_REQUESTS_AT_ONCE = 64
_LISTED_PER_REQUEST = 16  # keys of a listing that take as long as asking for one object


class FileInfo(NamedTuple):
    """The size and version of one file or object of an array."""

    size: int | None
    tag: str | None  # changes when the file is written, as an ETag does. None if the store has none
    time: str = ""  # reveals a change that was undone, after which an ETag is the same again
    is_reliable: bool = False  # whether the tag is an ETag or the like, which a later run can trust


def store_of(array: Any) -> Any:
    """Return the array's store, without the wrappers that are known to change no request."""
    store = array.store
    while type(store).__name__ in ("WrapperStore", "LoggingStore", "LatencyStore"):
        store = store._store
    return store


def protocols(store: Any) -> set[str]:
    """Return the fsspec protocols of a store, or none if it does not use fsspec."""
    return objects.protocols_of(getattr(store, "fs", None))


def store_at(place: str, read_only: bool = False) -> Any:
    """Return what Zarr takes as the store of a directory or a URL. Zarr must be installed."""
    if not objects.is_url(place):
        return Path(place)  # Zarr would take a string that has "::" for a chain of URLs
    from distgemm.operands.zarr.url_stores import RetryingStore

    store = RetryingStore.from_url(place, read_only=read_only)
    _forget_listings(store.fs)
    return store


def local_directory(array: Any) -> str | None:
    """Return the array's directory, or None if it is not in a local file system."""
    store = store_of(array)
    if type(store).__name__ == "LocalStore":
        return os.path.realpath(f"{store.root}/{array.path}")
    if "file" in protocols(store):
        return os.path.realpath(f"{store.path}/{array.path}")
    return None


def archive_of(array: Any) -> str | None:
    """Return the path of the zip file that holds the array, if that is opened read-only."""
    store = store_of(array)
    is_archive = type(store).__name__ == "ZipStore" and store.read_only
    return os.fspath(store.path) if is_archive and os.path.isfile(store.path or "") else None


def place_of(array: Any) -> str | None:
    """Return the array's directory or URL, or None if it has neither."""
    if not (names := protocols(store_of(array))) or "file" in names:
        return local_directory(array)
    return f"{min(names)}://{_remote_path(array).partition('://')[2] or _remote_path(array)}"


def spans_of(array: Any) -> list[Span]:
    """Return spans that overlap those of any array with which this one shares a chunk.

    An array in an unknown store may be any other, so it overlaps all Zarr arrays.
    """
    store, place = store_of(array), place_of(array)
    if type(store).__name__ == "MemoryStore":
        place = f"{id(store._store_dict)}/{array.path}"
    elif place is None or not (
        os.path.isabs(place) or protocols(store) & {"memory", *NETWORK_PROTOCOLS}
    ):
        return [Span("zarr", range(-sys.maxsize - 1, sys.maxsize + 1))]
    inodes = set()
    if (directory := local_directory(array)) is not None:
        for _, entry in walk(directory):
            if entry.is_dir():
                inodes.add(entry.stat().st_ino)
            elif entry.is_symlink() and entry.is_file():
                inodes.add(os.stat(os.path.dirname(os.path.realpath(entry.path))).st_ino)
        inodes |= {os.stat(directory).st_ino} if os.path.isdir(directory) else set()
    place_span = Span("zarr", range(hash(place), hash(place) + 1))
    return [place_span, *(Span(("directory", inode), range(1)) for inode in inodes)]


def walk(directory: str) -> Iterator[tuple[str, "os.DirEntry[str]"]]:
    """Yield the key and entry of everything under a directory, following links as Zarr does."""
    pending = [("", directory, frozenset[int]())]
    while pending:
        prefix, path, ancestor_inodes = pending.pop()
        try:
            inode, entries = os.stat(path).st_ino, list(os.scandir(path))
        except OSError:
            if ANY_CHUNK.fullmatch(prefix[:-1]) and os.path.isdir(path):
                raise
            continue
        for entry in entries if inode not in ancestor_inodes else ():
            yield (key := prefix + entry.name), entry
            if entry.is_dir() and (not entry.is_symlink() or ANY_CHUNK.fullmatch(key)):
                pending.append((f"{key}/", entry.path, ancestor_inodes | {inode}))


def chunk_count(array: Any) -> int:
    """Return how many chunks, or shards if it has them, the array stores when none is absent."""
    return math.prod(map(ceil_div, array.shape, _stored_shape(array)))


def keys_in(array: Any, box: Box) -> Iterator[str]:
    """Return the keys of the chunks, or the shards, that overlap the box."""
    axes = zip(box, _stored_shape(array), strict=True)
    numbers = (range(extent.start // edge, ceil_div(extent.stop, edge)) for extent, edge in axes)
    return map(array.metadata.encode_chunk_key, itertools.product(*numbers))


def listing(label: str, array: Any, box: Box | None = None) -> dict[str, FileInfo] | None:
    """Return the array's metadata files and chunks by key, or None if changes cannot be seen.

    With a `box`, it has only the chunks that overlap that.
    Raise InvalidInput if the metadata is missing, a link is broken or a chunk is truncated.
    """
    store, directory = store_of(array), local_directory(array)
    metadata = METADATA[array.metadata.zarr_format]
    if directory is not None:
        entries = walk(directory) if box is None else _entries_at(directory, keys_in(array, box))
        infos = _local_listing(label, entries)
    elif not protocols(store):
        return None
    elif protocols(store) & {"http", "https"}:  # these servers cannot list a directory
        infos = file_infos(
            array, [metadata, *keys_in(array, box or tuple(map(range, array.shape)))]
        )
    elif box is None:
        infos = _remote_listing(array)
    elif len(keys := set(keys_in(array, box))) * _LISTED_PER_REQUEST < chunk_count(array):
        infos = file_infos(array, [*DOCUMENTS, *keys])
    else:
        infos = {k: x for k, x in _remote_listing(array).items() if k in keys or k in DOCUMENTS}
    if metadata not in infos:
        raise InvalidInput(f"{label} has lost its {metadata}; write it again")
    for key, info in infos.items():
        if ANY_CHUNK.fullmatch(key) and _is_truncated(array, key, info.size):
            raise InvalidInput(f"{label} has a chunk, {key}, that is cut short; write it again")
    return infos if all(info.tag for info in infos.values()) else None


def file_infos(array: Any, keys: Iterable[str]) -> dict[str, FileInfo]:
    """Return the size and version of those of the keys that exist now."""
    infos = {}
    if (directory := local_directory(array)) is not None:
        for key in keys:
            if os.path.exists(path := os.path.join(directory, key)):
                infos[key] = FileInfo((status := os.stat(path)).st_size, times_of(status))
        return infos
    fs, root, remaining_keys = store_of(array).fs, _remote_path(array), iter(keys)

    async def request_remaining() -> None:
        for key in remaining_keys:
            try:
                info = await request_async(partial(fs._info, f"{root}/{key}"))
                infos[key] = _remote_info(fs, info)
            except FileNotFoundError:
                continue

    async def request_concurrently() -> None:
        await asyncio.gather(*(request_remaining() for _ in range(_REQUESTS_AT_ONCE)))

    _forget_listings(fs)
    run_on_zarr_loop(request_concurrently())
    return infos


def _entries_at(directory: str, keys: Iterable[str]) -> Iterator[tuple[str, Path]]:
    """Do as `walk`, for only the metadata files, these chunks and the directories above them."""
    above = (itertools.accumulate(key.split("/"), "{}/{}".format) for key in keys)
    for key in dict.fromkeys(itertools.chain(DOCUMENTS, *above)):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.lstat(path := os.path.join(directory, key))
            yield key, Path(path)


def _local_listing(
    label: str, entries: Iterable[tuple[str, "os.DirEntry[str] | Path"]]
) -> dict[str, FileInfo]:
    paths = {}
    for key, entry in entries:
        if not (key in DOCUMENTS or ANY_CHUNK.fullmatch(key)) or entry.is_dir():
            continue
        if entry.is_symlink() and not entry.is_file():
            raise InvalidInput(
                f"{label} has a link, {key}, to {os.readlink(entry)}, which is missing; "
                "restore that"
            )
        paths[key] = os.fspath(entry)
    stamps_of(list(paths.values()))  # from here on, any write moves their times
    statuses = {key: os.stat(path) for key, path in paths.items()}
    return {key: FileInfo(status.st_size, times_of(status)) for key, status in statuses.items()}


def _remote_listing(array: Any) -> dict[str, FileInfo]:
    fs, root = store_of(array).fs, _remote_path(array)
    _forget_listings(fs)
    prefix = fs._strip_protocol(root).rstrip("/") + "/"
    listed = run_on_zarr_loop(request_async(partial(fs._find, root, detail=True))).items()
    infos = {path.removeprefix(prefix): _remote_info(fs, info) for path, info in listed}
    return {key: x for key, x in infos.items() if key in DOCUMENTS or ANY_CHUNK.fullmatch(key)}


def _remote_info(fs: Any, info: Mapping[str, Any]) -> FileInfo:
    tag = next((str(info[name]) for name in _TAG_FIELDS if info.get(name)), None)
    is_reliable = objects.reliable_tag(fs, info) is not None
    time = info.get("LastModified") or info.get("Last-Modified", "")  # of S3, and of HTTP
    return FileInfo(info.get("size"), tag, str(time), is_reliable)


def _is_truncated(array: Any, key: str, size: int | None) -> bool:
    """Whether a chunk is truncated in a way that Zarr does not notice.

    That is an empty file, or a shard that ends before its index says.
    """
    if not size:
        return size == 0
    sharding = array.metadata.codecs[0] if array.shards else None
    if sharding is None or sharding.to_dict()["configuration"]["index_location"] == "end":
        return False
    from zarr.abc.store import RangeByteRequest

    index_bytes = 16 * math.prod(array.shards) // math.prod(array.chunks)
    index = run_on_zarr_loop(
        (array.store_path / key).get(byte_range=RangeByteRequest(0, index_bytes))
    )
    if index is None or len(index) < index_bytes:
        return True
    is_big = "big" in repr(sharding.index_codecs[0].endian)
    offsets, lengths = np.frombuffer(index.to_bytes(), ">u8" if is_big else "<u8").reshape(-1, 2).T
    return bool(np.any((offsets + lengths > size) & (offsets != 2**64 - 1)))


def _stored_shape(array: Any) -> list[int]:
    return [max(1, edge) for edge in array.shards or array.chunks]


def _remote_path(array: Any) -> str:
    return f"{store_of(array).path.rstrip('/')}/{array.path}".rstrip("/")


def _forget_listings(fs: Any) -> None:
    getattr(fs, "sync_fs", fs).invalidate_cache()


def run_on_zarr_loop(coroutine: Any) -> Any:
    """Run a coroutine on the event loop to which the connections of Zarr's stores belong."""
    from zarr.core.sync import sync

    return sync(coroutine)
