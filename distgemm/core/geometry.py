"""Boxes of indices, and the strides of the memory that holds them."""

import itertools
import math
from collections.abc import Iterator, Sequence, Sized
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

Shape: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[range, ...]  # the indices on each axis, in steps of 1

# Tensor cores want rows that start on 16 bytes. Short rows stay packed, because a copy engine
# moves short pitched rows slowly and the padding would be a large share of them.
_ROW_ALIGNMENT_BYTES, _SHORTEST_PADDED_ROW = 16, 256
# 16-bit products are up to 1.6 times faster again where rows start on lines of the GPU's cache.
_CACHE_LINE_BYTES, _SHORTEST_LINE_ALIGNED_ROW = 128, 512

# A job asks for the same few layouts at every step.
_cached = lru_cache(maxsize=1024)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def shape_of(box: Sequence[Sized]) -> Shape:
    return tuple(map(len, box))


def index(box: Box) -> Any:
    """Return the subscript that selects `box` as a view, even from an array of no axes."""
    return (*(slice(r.start, r.stop) for r in box), ...)


def within(part: Box, box: Box) -> Box:
    """Translate `part`, which counts from the corner of `box`, to the coordinates of the array."""
    return tuple(whole[inner.start : inner.stop] for inner, whole in zip(part, box, strict=True))


def relative(part: Box, box: Box) -> Box:
    """Translate `part` of an array so that it counts from the corner of `box`; undoes `within`."""
    pairs = zip(part, box, strict=True)
    return tuple(
        range(inner.start - whole.start, inner.stop - whole.start) for inner, whole in pairs
    )


def swap_last(items: Sequence[int]) -> Shape:
    """Return a shape or strides with the last two axes exchanged."""
    return (*items[:-2], items[-1], items[-2])


def row_bytes(length: int, itemsize: int) -> int:
    """Return the size of a row with its padding. A longer row never takes less."""
    if length < _SHORTEST_PADDED_ROW:
        return length * itemsize
    line_aligned = itemsize == 2 and length >= _SHORTEST_LINE_ALIGNED_ROW
    return round_up(length * itemsize, _CACHE_LINE_BYTES if line_aligned else _ROW_ALIGNMENT_BYTES)


@_cached
def layout(shape: Shape, itemsize: int, transposed: bool = False, padded: bool = False) -> Shape:
    """Return byte strides for `shape` in C order, or with the last two axes stored swapped.

    If `padded`, rows are `row_bytes` apart.
    """
    if transposed:
        return swap_last(layout(swap_last(shape), itemsize, padded=padded))
    strides = [itemsize] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        if padded and axis == len(shape) - 2:
            strides[axis] = row_bytes(shape[-1], itemsize)
        else:
            strides[axis] = strides[axis + 1] * shape[axis + 1]
    return tuple(strides)


@_cached
def ordered_layout(shape: Shape, itemsize: int, order: Shape) -> Shape:
    """Return byte strides for `shape` with its axes stored in `order`, outermost first."""
    strides = layout(tuple(shape[axis] for axis in order), itemsize)
    return tuple(strides[order.index(axis)] for axis in range(len(shape)))


def padded_bytes(shape: Shape, itemsize: int) -> int:
    """Return a size that holds the padded `layout` of `shape`, transposed or not."""
    if len(shape) < 2:
        return math.prod(shape) * itemsize
    rows, columns = shape[-2:]
    matrix = max(rows * row_bytes(columns, itemsize), columns * row_bytes(rows, itemsize))
    return math.prod(shape[:-2]) * matrix


def is_transposed(shape: Shape, strides: Shape) -> bool:
    """Whether the matrices of the last two axes are stored by columns."""
    return len(shape) >= 2 and min(shape[-2:]) > 1 and 0 < abs(strides[-2]) < abs(strides[-1])


@_cached
def span_bytes(shape: Shape, strides: Shape, itemsize: int) -> int:
    """Return the distance from the first byte of a non-empty array to the end of its last."""
    return itemsize + sum((n - 1) * abs(s) for n, s in zip(shape, strides, strict=True))


def overlaps_itself(shape: Shape, strides: Shape, itemsize: int) -> bool:
    """Whether two elements of an array may share memory.

    It errs towards True: it is False only if each axis steps past all that the axes of smaller
    stride cover.
    """
    if 0 in shape:
        return False
    covered = itemsize
    for stride, length in sorted((abs(s), n) for s, n in zip(strides, shape, strict=True) if n > 1):
        if stride < covered:
            return True
        covered += (length - 1) * stride
    return False


def split(shape: Shape, max_elements: int, transposed: bool = False) -> Iterator[Box]:
    """Cut `shape` into boxes of at most `max_elements`, each contiguous in its `layout`."""
    if transposed:
        yield from ((*box[:-2], box[-1], box[-2]) for box in split(swap_last(shape), max_elements))
        return
    if math.prod(shape) <= max_elements:
        yield tuple(map(range, shape))
        return
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= max_elements)
    length, inner = shape[axis], shape[axis + 1 :]
    edge = ceil_div(length, ceil_div(length, max_elements // math.prod(inner)))
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, length, edge):
            indices = range(start, min(start + edge, length))
            yield (*(range(i, i + 1) for i in outer), indices, *map(range, inner))


@_cached
def coalesce(shape: Shape, *strides: Shape) -> tuple[tuple[int, Shape], ...]:
    """Merge the axes along which several arrays of one shape are all contiguous.

    Returns (length, the stride in each array) pairs, ordered as the first array lies in memory,
    outermost first. Axes of length 1 are dropped, so one element gives none.
    """
    axes = [(n, tuple(s[i] for s in strides)) for i, n in enumerate(shape) if n != 1]
    axes.sort(key=lambda axis: -abs(axis[1][0]))
    merged: list[tuple[int, Shape]] = []
    for length, axis_strides in axes:
        if merged and merged[-1][1] == tuple(length * stride for stride in axis_strides):
            length *= merged.pop()[0]
        merged.append((length, axis_strides))
    return tuple(merged)


def batches(
    batch: Shape, arrays: Sequence[tuple[Shape, Shape]]
) -> tuple[list[tuple[int, Shape]], tuple[int, Shape]]:
    """Divide the batch axes of matrices into those to loop over, and the longest.

    The longest is for one strided-batched call. `arrays` are (shape, strides) pairs that broadcast
    to `batch`, and the axes returned are as `coalesce` gives them.
    """
    batch_strides = (broadcast_strides(shape[:-2], strides[:-2]) for shape, strides in arrays)
    *loops, longest = sorted(coalesce(batch, *batch_strides)) or [(1, (0,) * len(arrays))]
    return loops, longest


def offsets(axes: Sequence[tuple[int, Shape]], starts: Shape) -> list[Shape]:
    """Return the address in each array of every index of `coalesce`d axes, from `starts` on."""
    addresses = [starts]
    for length, strides in axes:
        addresses = [
            tuple(at + i * stride for at, stride in zip(position, strides, strict=True))
            for position in addresses
            for i in range(length)
        ]
    return addresses


@_cached
def broadcast_strides(shape: Shape, strides: Shape) -> Shape:
    """Return `strides` with 0 on the axes of length 1, so that they serve any length there."""
    return tuple(0 if n == 1 else s for n, s in zip(shape, strides, strict=True))


class Strided(NamedTuple):
    """The shape and strides of an array, without its memory."""

    shape: Shape
    strides: Shape

    def swapped(self) -> "Strided":
        """Return those of the view with the last two axes exchanged."""
        return Strided(swap_last(self.shape), swap_last(self.strides))
