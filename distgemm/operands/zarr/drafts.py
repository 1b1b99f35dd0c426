"""The draft of a Zarr result: the hidden array that a job fills, and then puts in place.

Unlike a Zarr array of the caller's, workers may write it directly, as no other job ever uses it.
"""

import contextlib
import math
import statistics
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from distgemm.core import dtypes
from distgemm.core.chunks import Chunks, grow_edges
from distgemm.core.dtypes import Spec
from distgemm.core.errors import DistgemmError, JobFailed
from distgemm.core.geometry import Box, Shape, ceil_div
from distgemm.core.units import KiB, MiB
from distgemm.operands.common.base import ExportContext
from distgemm.operands.files.store_errors import StoreError
from distgemm.operands.zarr.arrays import PickledArray, ZarrOperand, require_zarr
from distgemm.operands.zarr.stores import chunk_count, keys_in
from distgemm.operands.zarr.writing import open_writer
from distgemm.transport.base import OperandRef
from distgemm.transport.handle import OperandHandle
from distgemm.transport.selection import ExportedRef
from distgemm.transport.task_io import TaskIO
from distgemm.transport.via.file import FileTransport
from distgemm.transport.views import LazyHandle

CONFIG = {"write_empty_chunks": True}  # looking for empty chunks costs a pass over the data
_CHUNK_BYTES = (64 * KiB, 8 * MiB)  # least and most
_FINEST_DIVISION = 16  # a tile's edge is cut into at most this many chunks to line them up


class Marker(Protocol):
    """A file that is there for as long as a draft is being filled."""

    def check_visible(self) -> None:
        """Raise unless this process sees the very file that the client does."""

    def check_present(self) -> None:
        """If the file has gone, remove what a late write has created again, and raise."""


class ZarrDraft(ZarrOperand):
    """A draft that is written in the tiles of `tiling`."""

    def __init__(self, array: Any, tiling: Chunks, marker: Marker) -> None:
        super().__init__("out", array, written=True)
        self._tiling, self._marker = tiling, marker

    def open(self, writable: bool = False) -> OperandHandle:
        return open_writer(self._array, self._label, self._chunk, self._marker.check_present)

    @contextlib.contextmanager
    def export(self, export_context: ExportContext, writable: bool = False) -> Iterator[OperandRef]:
        """Let workers write the store themselves, and else through the client."""
        with super().export(export_context, writable) as via_client:
            assert isinstance(via_client, ExportedRef)
            if (pickled_array := PickledArray.of(self._array)) is None:
                yield via_client
                return
            ref = _DraftRef(
                pickled_array, self._label, self._chunk, self._marker, self._tiling, via_client
            )
            yield replace(via_client, transports=(FileTransport(ref), *via_client.transports))


@dataclass(frozen=True)
class _DraftRef:
    """Opens a draft on a worker, which stores the chunks that lie within one of its tiles."""

    pickled_array: PickledArray
    label: str
    chunk: Shape
    marker: Marker
    tiling: Chunks
    via_client: OperandRef  # for the chunks that several tiles share, which the client assembles
    transposed: bool = False

    def open(self, task_io: TaskIO) -> OperandHandle:
        array = self.pickled_array.unpickle(self.label, task_io)
        self.marker.check_visible()
        client = (self.tiling, LazyHandle(partial(self.via_client.open, task_io)))
        return open_writer(array, self.label, self.chunk, self.marker.check_present, client)


@contextlib.contextmanager
def failing(place: str) -> Iterator[None]:
    """Turn any error of a store, each of which has its own kinds, into `JobFailed`."""
    try:
        yield
    except Exception as error:
        is_explained = isinstance(error, DistgemmError | StoreError)
        cause = str(error) if is_explained else f"{type(error).__name__}: {error}"
        raise JobFailed(f"out: {place} cannot be written: {cause}") from None


def has_chunks_of(array: Any, stored_keys: Iterable[str], boxes: Iterable[Box]) -> bool:
    """Whether the keys include those of every chunk of the array that these boxes touch."""
    stored = set(stored_keys)
    return all(stored.issuperset(keys_in(array, box)) for box in boxes)


def check_filled(place: str, array: Any, chunk_keys: Iterable[str]) -> None:
    """Raise JobFailed unless these are all its chunks. Zarr would read a missing one as zeros."""
    if (stored := sum(1 for _ in chunk_keys)) != (expected := chunk_count(array)):
        raise JobFailed(f"{place} has only {stored} of its {expected} chunks")


def create(store: Any, spec: Spec, tiling: Chunks, form: int) -> Any:
    """Create the array in Zarr format `form`. bfloat16 becomes two-byte voids, as in .npy."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*does not have a Zarr V3 specification")
        return require_zarr("out").create_array(
            store,
            shape=spec.shape,
            dtype=np.dtype("V2") if spec.dtype == dtypes.BFLOAT16 else spec.dtype,
            chunks=chunk_shape(spec, tiling),
            zarr_format=form,
            config=CONFIG,
        )


def chunk_shape(spec: Spec, tiling: Chunks) -> Shape:
    """Return a chunk shape of a handy size that divides the tiles where it can.

    A worker can store a chunk by itself only if the chunk lies within one tile.
    """
    edges, unaligned = [], []  # by axis
    for starts, lengths in zip(tiling.starts, tiling.lengths, strict=True):
        usual, common = int(statistics.median_high(lengths or [1])), math.gcd(*starts)
        unaligned.append(common * _FINEST_DIVISION < usual)
        if not unaligned[-1]:
            edges.append(common)
        else:  # `common` is 0 if the axis has only one tile
            edges.append(ceil_div(usual, _FINEST_DIVISION) if common else usual)
    least, most = (size // spec.dtype.itemsize for size in _CHUNK_BYTES)
    while math.prod(edges) > most:
        outer = [axis for axis, edge in enumerate(edges[:-2]) if edge > 1]
        axis = outer[0] if outer else max(range(len(edges)), key=edges.__getitem__)
        divisor = next((n for n in range(2, 8) if not edges[axis] % n), 2)
        edges[axis] = ceil_div(edges[axis], 2 if unaligned[axis] else divisor)
    return tuple(
        max(1, n) for n in map(min, grow_edges(tuple(edges), spec.shape, least), spec.shape)
    )
