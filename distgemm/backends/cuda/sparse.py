"""The sparse primitives of `GpuOps`, as launches of the kernels in csrc/."""

import math
import struct
from functools import lru_cache
from typing import NamedTuple

from distgemm.backends.base import Array
from distgemm.backends.cuda import launch, tiles
from distgemm.backends.cuda.streams import DualStream
from distgemm.core.geometry import Shape, ceil_div, coalesce

_RUN = 4
_SEGMENTS_HEAD, _BLOCKS_ARGUMENTS = struct.Struct("4q2iI"), struct.Struct("6q6I")
_ENTRIES_ARGUMENTS, _ROWS_ARGUMENTS = struct.Struct("5q2i7I"), struct.Struct("6qi7I")
_WIDE_ARGUMENTS = struct.Struct("q2Iq2I2q2I")
_WIDE_EDGE, _CHUNK = 128, 64  # the TM of wide_blocks.cu, and the terms in its buffers
_WARP, _WORD_BYTES, _TERMS_OF_A_LANE = 32, 16, 2


class Tiling(NamedTuple):
    """The macros of blocks.cu. Each tiling fits in 99 KiB, the least shared memory of its GPUs."""

    TM: int
    TN: int
    TK: int
    WM: int
    WN: int
    STAGES: int

    @property
    def shared_bytes(self) -> int:
        return self.STAGES * 2 * self.TK * (self.TM + self.TN)


# By the largest of these edges that divides the block's.
_WIDE = {
    16: Tiling(16, 256, 16, 1, 4, 3),
    32: Tiling(32, 256, 32, 1, 4, 3),
    64: Tiling(64, 256, 64, 1, 4, 2),
    128: Tiling(128, 128, 64, 2, 2, 2),
}
_NARROW_COLUMNS, _NARROW_UP_TO = 64, 128  # the TN for a `b` of up to so many columns


def take(stream: DualStream, out: Array, x: Array, segments: Array, columns: Array) -> None:
    shape, strides, x_strides = list(out.shape), list(out.strides), [0, 0, *x.strides[1:]]
    word_bytes = itemsize = x.itemsize
    if strides[-1] == x_strides[-1] == itemsize:
        word_bytes = launch.widest_word(launch.widest_word(16, out, 3, itemsize), x, 2, itemsize)
        shape[-1], strides[-1], x_strides[-1] = (
            shape[-1] * itemsize // word_bytes,
            word_bytes,
            word_bytes,
        )
    walk = _walk(tuple(shape), tuple(strides), tuple(x_strides))
    _launch(stream, "take", word_bytes, walk, out, x, segments, columns)


def add_rows(stream: DualStream, out: Array, x: Array, segments: Array) -> None:
    x = x[:, None]
    walk = _walk(x.shape, x.strides, (0, 0, *out.strides[1:]))
    _launch(stream, "add_rows", 16, walk, x, out, segments, None)


def multiply_blocks(
    stream: DualStream,
    out: Array,
    blocks: Array,
    b: Array,
    segments: Array,
    columns: Array,
    add: bool,
) -> None:
    block, (rows, used_width), width, count = blocks.shape[-1], out.shape, b.shape[1], len(segments)
    tiling = _tiling(block, width)
    macros = {"BLOCK": block, "FACTOR": launch.type_of(b), "OUT_TYPE": launch.type_of(out)}
    macros["RAGGED"] = len(b) % block > 0
    kernel = launch.kernel(
        "blocks.cu", "multiply_blocks", tiling.shared_bytes, **macros, **tiling._asdict()
    )
    addresses = (*map(launch.address, (out, blocks, b, columns, segments)), stream.overflow.address)
    stream.launch(
        kernel.ptr,
        count * (block // tiling.TM) * ceil_div(width, tiling.TN),
        32 * tiling.WM * tiling.WN,
        _BLOCKS_ARGUMENTS.pack(*addresses, count, rows, len(b), width, used_width, add),
        tiling.shared_bytes,
    )


def has_wide_blocks(blocks: Array, b: Array) -> bool:
    """Whether these factors fill the tiles of wide_blocks.cu, which needs Hopper."""
    return not blocks.shape[-1] % _WIDE_EDGE and b.shape[1] > _NARROW_UP_TO


def multiply_wide_blocks(
    stream: DualStream,
    out: Array,
    blocks: Array,
    b: Array,
    segments: Array,
    columns: Array,
    add: bool,
) -> None:
    block, (rows, width) = blocks.shape[-1], out.shape
    target = tiles.Output(
        (1, 0), (len(segments) * block, out.strides[0]), (1, 0), (width, out.itemsize), out.dtype
    )
    arguments = _WIDE_ARGUMENTS.pack(
        *(launch.address(blocks), *blocks.strides[:2], launch.address(b), 0, b.strides[0]),
        *(launch.address(columns), launch.address(segments), rows, len(b)),
    )
    macros = {"FACTOR": launch.type_of(b), "TM": _WIDE_EDGE, "BLOCK": block}
    address, chunks = launch.address(out), range(block // _CHUNK)
    tiles.run(
        stream, "wide_blocks.cu", "product", macros, target, address, chunks, arguments, add=add
    )


def multiply_rows(
    stream: DualStream,
    out: Array,
    blocks: Array,
    b: Array,
    segments: Array,
    columns: Array,
    add: bool,
) -> None:
    (rows, width), edge = out.shape, blocks.shape[-1]
    run = launch.widest_word(_WORD_BYTES, b, 1, b.itemsize) // b.itemsize
    across = min(_WARP, 1 << (ceil_div(width, run) - 1).bit_length())
    usual_terms = max(1, len(blocks) * edge // len(segments) // _TERMS_OF_A_LANE)
    along = min(_WARP // across, 1 << usual_terms.bit_length() - 1)
    arguments = _ROWS_ARGUMENTS.pack(
        *(*map(launch.address, (out, blocks, b, columns, segments)), stream.overflow.address),
        *(launch.type_of(out), rows, width, out.strides[0], b.strides[0], across, along, add),
    )
    kernel = launch.kernel("rows.cu", "multiply_rows", FACTOR=launch.type_of(b), EDGE=edge, RUN=run)
    count = ceil_div(rows * across * along, launch.THREADS) * ceil_div(width, across * run)
    stream.launch(kernel.ptr, count, launch.THREADS, arguments)


def add_entries(
    stream: DualStream, out: Array, blocks: Array, b: Array, segments: Array, columns: Array
) -> None:
    block, width = blocks.shape[-1], out.shape[1]
    threads = len(segments) * block * width
    arguments = _ENTRIES_ARGUMENTS.pack(
        *map(launch.address, (out, blocks, b, columns, segments)),
        *map(launch.type_of, (out, b)),
        *(threads, block, width, out.strides[0], out.itemsize, b.strides[0], b.itemsize),
    )
    kernel = launch.kernel("entries.cu", "add_entries")
    stream.launch(kernel.ptr, ceil_div(threads, launch.THREADS), launch.THREADS, arguments)


def _tiling(block: int, width: int) -> Tiling:
    """Return the tiling for blocks of this edge and a `b` of `width` columns."""
    wide = _WIDE[math.gcd(block, max(_WIDE))]
    if width > _NARROW_UP_TO:
        return wide
    warps_down = min(4, wide.TM // 16)
    return wide._replace(TN=_NARROW_COLUMNS, WM=warps_down, WN=4 // warps_down, STAGES=4)


def _launch(
    stream: DualStream,
    name: str,
    word_bytes: int,
    walk_and_run: tuple[launch.Walk, int],
    batch: Array,
    other: Array,
    segments: Array,
    columns: Array,
) -> None:
    """Launch a kernel of segments.cu, which moves blocks between the dense `batch` and `other`."""
    walk, run = walk_and_run
    kernel = launch.kernel("segments.cu", name, WORD=word_bytes, RUN=run)
    addresses = map(launch.address, (batch, other, segments, columns))
    types = map(launch.type_of, (batch, other))
    head = _SEGMENTS_HEAD.pack(*addresses, *types, other.strides[0])
    stream.launch(kernel.ptr, walk.blocks, launch.THREADS, head + walk.packed)


@lru_cache(maxsize=1024)
def _walk(shape: Shape, strides: Shape, other_strides: Shape) -> tuple[launch.Walk, int]:
    """Return the walk over (segment, slot, row, column), and its run, which stays in a block."""
    axes = list(coalesce(shape, strides, other_strides, (1, 0, 0, 0), (0, 1, 0, 0)))
    runs = [
        n
        for n, (length, axis_strides) in enumerate(axes)
        if length >= _RUN and not any(axis_strides[2:])
    ]
    if not runs:
        return launch.walk([(1, (0,) * 4), *axes], 0, 1, max_axes=5), 1
    return launch.walk(axes, runs[0], _RUN, max_axes=5), _RUN
