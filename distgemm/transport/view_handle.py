"""Reading a view of an operand, by way of the handle of its base."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from distgemm.backends.base import Array, StreamEvent
from distgemm.core import dtypes
from distgemm.core.chunks import Chunks
from distgemm.core.dtypes import HostArray
from distgemm.core.geometry import Box, index, layout, shape_of, within
from distgemm.core.regions import (
    Indices,
    Region,
    as_box,
    bounding_box,
    copy_region,
    from_corner,
)
from distgemm.core.units import KiB, MiB
from distgemm.core.views import Piece, View
from distgemm.transport.arrays import view_array
from distgemm.transport.handle import (
    Fetched,
    Fragment,
    OperandHandle,
    OtherWorkersChunk,
    ReplicaTarget,
)

# A read takes up to twice what is wanted and so much more, where that saves making two.
_SPARE_BYTES = 64 * KiB
_STRETCH_BYTES = 2 * MiB  # the most that is read at once to pick scattered indices from


class ViewHandle(OperandHandle):
    """An open view. Chunks on workers are read where they lie, through strides of their own."""

    def __init__(self, whole: OperandHandle, view: View) -> None:
        self._whole, self._view = whole, view
        self.grain = whole.grain and view.grain(whole.grain)

    def read(self, region: Region, target: HostArray) -> None:
        box, indexed = as_box(region)
        if indexed is None:
            self._read_part(self._view.part(box), target)
        elif target.size:
            edges = list(self._view.shape)
            edges[indexed.axis] = max(1, _STRETCH_BYTES * len(indexed.indices) // target.nbytes)
            stretches = Chunks.regular(self._view.shape, tuple(edges))
            stretches.read(region, target, partial(self._read_stretch, stretches))

    def fragments(self, region: Region) -> Iterator[Fragment] | None:
        if (held := self._whole.held) is None or not all(map(len, region)):
            return None
        box = bounding_box(region)
        pieces = list(self._view.part(box).pieces(held.chunks, held.strides_of))
        if region != box and not all(piece.is_box for piece in pieces):
            return None
        fragments = (self._fragment(piece, from_corner(region, box)) for piece in pieces)
        return filter(None, fragments)

    def close(self) -> None:
        self._whole.close()

    def _read_part(self, part: View, target: HostArray) -> None:
        one_chunk = Chunks.regular(part.base_shape, part.base_shape)
        for piece in part.pieces(one_chunk, partial(layout, itemsize=1)):
            self._read_piece(piece, target)

    def _read_piece(self, piece: Piece, target: HostArray) -> None:
        filled, shape = view_array(target, piece.target), shape_of(piece.box)
        if (as_base := _as_base(filled, piece.source)) is not None:
            self._whole.read(piece.box, as_base)
        elif math.prod(shape) * target.itemsize <= 2 * filled.nbytes + _SPARE_BYTES:
            self._whole.read(piece.box, values := np.empty(shape, target.dtype))
            dtypes.copy_elements(filled, view_array(values, piece.source))
        else:
            for half in piece.halves():
                self._read_piece(half, target)

    def _read_stretch(
        self, stretches: Chunks, number: int, region: Region, target: HostArray
    ) -> None:
        box = bounding_box(region)
        values = np.empty(shape_of(box), target.dtype)
        self._read_part(self._view.part(within(box, stretches.box(number))), values)
        copy_region(target, values, from_corner(region, box))

    def _fragment(self, piece: Piece, region: Region) -> Fragment | None:
        """Return where a piece meets a region, which counts from the corner of its bounding box."""
        outer, inner = _overlap(region, piece.target.bounding_box())
        if not all(map(len, outer)):
            return None
        place = None if piece.is_box else piece.target
        inner = inner if piece.is_box else tuple(map(range, piece.target.shape))
        (base,) = self._whole.fragments(piece.box) or iter(())
        if base.remote is None:
            array = _view_of_box(base.array, base.inner, piece)
            return Fragment(outer, array, inner, None, place, base.origin)
        return Fragment(
            outer, None, inner, _RemotePiece(base.remote, base.inner, piece, inner), place
        )


@dataclass(frozen=True)
class _RemotePiece:
    """A piece of a view that lies in another worker's chunk."""

    chunk: OtherWorkersChunk
    in_chunk: Region
    piece: Piece
    wanted: Region  # of the piece

    @property
    def is_near(self) -> bool:
        return self.chunk.is_near

    def fetch(self, region: Region) -> Fetched | None:
        if (fetched := self.chunk.fetch(self.in_chunk)) is None:
            return None
        array = _view_of_box(fetched.array, fetched.region, self.piece)
        return None if array is None else Fetched(array, region, fetched.is_mapped)

    def replica(self) -> ReplicaTarget | None:
        """A replica records boxes of its chunk, so it takes only a read that fills one."""
        view = self.piece.source
        is_whole = self.wanted == tuple(map(range, view.shape))
        if not is_whole or _storage_order(view) is None or not (replica := self.chunk.replica()):
            return None
        array = _view_of_box(replica.array, self.in_chunk, self.piece)
        return None if array is None else _ReplicaPiece(array, replica, self.in_chunk)


@dataclass(frozen=True)
class _ReplicaPiece:
    """A box of a replica, in the shape of the piece that fills all of it."""

    array: Array
    replica: ReplicaTarget
    in_chunk: Region

    def fill(self, region: Region, end: StreamEvent | None) -> None:
        self.replica.fill(self.in_chunk, end)


def _view_of_box(array: Array, box: Region, piece: Piece) -> Array:
    """Return a piece's source, given that `array[box]` holds the piece's box of the base."""
    return view_array(array[index(as_box(box)[0])], piece.source)


def _storage_order(view: View) -> list[int] | None:
    """Return the order of axes in which a view is all its base in C order, if there is one."""
    order = sorted(range(len(view.shape)), key=lambda axis: -view.strides[axis])
    in_order = view.transposed(order)
    is_all = view.size == math.prod(view.base_shape)
    return order if is_all and in_order.strides == View.whole(in_order.shape).strides else None


def _as_base(target: HostArray, view: View) -> Array:
    """Return `target` in such a shape that filling it with the base gives it the view, or None."""
    if (order := _storage_order(view)) is None:
        return None
    in_order = target.transpose(order)
    return view_array(
        in_order, View.of(in_order.shape, view.base_shape, 0, layout(view.base_shape, 1))
    )


def _overlap(region: Region, box: Box) -> tuple[Region, Region]:
    """Return where a region meets a box within its bounds, counted in the one and in the other."""
    outer: list[range | Indices] = []
    inner: list[range | Indices] = []
    for wanted, span in zip(region, box, strict=True):
        if isinstance(wanted, range):
            outer.append(span)
            inner.append(range(len(span)))
        else:
            (places,) = np.nonzero((wanted.values >= span.start) & (wanted.values < span.stop))
            outer.append(Indices(places))
            inner.append(Indices(wanted.values[places] - span.start))
    return tuple(outer), tuple(inner)
