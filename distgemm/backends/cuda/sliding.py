"""`GpuOps.slide` as a launch of sliding.cu."""

import itertools
import math
import operator
import struct
from collections.abc import Sequence
from functools import lru_cache

from distgemm.backends.arguments import Activation, Window
from distgemm.backends.base import Array
from distgemm.backends.cuda import implicit, launch, tiles
from distgemm.backends.cuda.streams import DualStream
from distgemm.backends.implicit_layout import CHUNK, NARROW
from distgemm.backends.sliding_layout import (
    MOST_TAPS,
    SHARED_BYTES,
    Slab,
    Tiling,
    divide,
    gains_by_saving,
)
from distgemm.core.geometry import Shape, ceil_div, layout

_THREADS, _WORD_BYTES = 512, 16
_HEAD = struct.Struct("6qi5I")
_FEWEST_WAVES = 16  # with fewer, larger tiles lose more in the last wave than they gain


def slide(
    stream: DualStream,
    out: Array,
    x: Array,
    w: Array,
    spare: Array,
    taps: Shape,
    windows: Sequence[Window],
    bias: Array,
    add: bool,
    activation: Activation | None = None,
) -> None:
    (groups, images, filters), channels = out.shape[:3], x.shape[2]
    slab = Slab(images, x.shape[3:], out.shape[3:], taps, tuple(windows))
    x_strides, out_strides = map(_strides, (x, out))
    is_ragged = math.gcd(_WORD_BYTES, launch.address(x), *x_strides) < _WORD_BYTES
    tiling, count, saved_bytes, arguments = _geometry(
        slab, groups, channels, filters, w.shape[3], x_strides, out_strides, is_ragged
    )
    starts_on_pairs = not math.gcd(launch.address(out), out_strides[0]) % 4
    kernel = launch.kernel(
        "sliding.cu",
        "convolve",
        SHARED_BYTES,
        FACTOR=launch.type_of(x),
        RANK=max(2, len(taps)),
        BLOCK=tiling.block,
        HEIGHT=tiling.down,
        WIDTH=tiling.across,
        RAGGED=is_ragged,
        ROUNDS=out.dtype == x.dtype,
        PAIRED=starts_on_pairs * (1 if out_strides[1] % 4 else 2),
        **launch.activation_macros(activation),
    )
    blocks = min(count, tiles.multiprocessors())
    saves = (
        is_ragged
        and gains_by_saving(channels, filters, taps)
        and spare.size >= blocks * saved_bytes
    )
    if saves:  # each block takes neighbouring tiles, which differ only in their filters
        each = ceil_div(count, blocks)
        blocks, order = ceil_div(count, each), (count, each, 1, each)
    else:
        order = (count, 1, blocks, count)
    addresses = (*map(launch.address, (out, x, w, bias)), stream.overflow.address)
    head = _HEAD.pack(*addresses, saves * launch.address(spare), launch.type_of(bias), add, *order)
    stream.launch(kernel.ptr, blocks, _THREADS, head + arguments, SHARED_BYTES)


def _strides(array: Array) -> Shape:
    """Return the strides of the groups, or 0 for one, and of the pixels of a contiguous array."""
    groups, group_bytes = array.shape[0], array.shape[2] * array.itemsize
    return group_bytes * (groups > 1), groups * group_bytes


def _tilings(block: int, filters: int, positions: int) -> list[Tiling]:
    """Return the tilings to try, the fastest first. The last one is that of `fits`."""
    usual = Tiling(block, 2, 1)
    if block == NARROW:
        larger = Tiling(block, 3, 1)
        is_long = positions >= _FEWEST_WAVES * larger.positions * tiles.multiprocessors()
        return [larger, usual] if is_long else [usual]
    return [usual] if ceil_div(filters, block) % 2 else [Tiling(block, 1, 2), usual]


def _staging(filters: int, tile_filters: int, pitch: int) -> tuple[int, int, int]:
    """Return the staging area's pitch, its skew after every 8 positions, and those in a line.

    The pitch agrees with that of the result modulo 16 bytes. Positions that are 8 apart then lie an
    odd number of 16-byte words apart, and so in different banks.
    """
    is_contiguous = filters <= tile_filters and pitch == 2 * filters
    own = pitch if is_contiguous else 2 * tile_filters + pitch % _WORD_BYTES
    return own, 0 if own % 4 else _WORD_BYTES, 8 if is_contiguous else 1


@lru_cache(maxsize=1024)
def _geometry(
    slab: Slab,
    groups: int,
    channels: int,
    filters: int,
    block: int,
    x_strides: Shape,
    out_strides: Shape,
    is_ragged: bool,
) -> tuple[Tiling, int, int, bytes]:
    """Return the tiling, the number of tiles, the bytes of a tile's slices, and the arguments that
    follow `_HEAD`.
    """
    slices, taps = ceil_div(channels, CHUNK), math.prod(slab.taps)
    positions, pixels = (slab.images * math.prod(x) for x in (slab.outputs, slab.lengths))
    for tiling in _tilings(block, filters, positions):
        pitch, skew, line = _staging(filters, tiling.filters, out_strides[1])
        if memory := divide(slab, tiling, is_ragged, pitch + skew // 8, slices * taps):
            break
    assert memory is not None
    across, down = ceil_div(filters, tiling.filters), ceil_div(positions, tiling.positions)
    count = groups * across * down
    keeps_weights = groups == across == 1 and memory.stages == slices * taps
    words = [positions, filters, ceil_div(filters, block), pixels, 2 * channels, slices, taps]
    words += [slab.reach, *x_strides, *out_strides, *launch.divisor(across), *launch.divisor(down)]
    words += [*memory, pitch, skew, line, keeps_weights]
    pitches = layout((slab.images, *slab.lengths), 1)
    windows = implicit.packed_windows(slab.windows, slab.lengths, pitches, slab.outputs, slab.taps)
    arguments = launch.unsigned(words) + windows + _moves(slab)
    return tiling, count, slices * memory.buffer_bytes, arguments


def _moves(slab: Slab) -> bytes:
    """Pack the `Place` of each tap, counted from a window's first one."""
    rank, pitches = max(2, len(slab.taps)), layout(slab.lengths, 1)
    axes = zip(slab.taps, slab.windows, strict=True)
    words = []
    for move in itertools.product(*(range(0, n * y.dilation, y.dilation) for n, y in axes)):
        words += [sum(map(operator.mul, move, pitches)), *(*move[::-1], 0)[:rank]]
    return launch.unsigned(words).ljust(4 * (1 + rank) * MOST_TAPS, b"\0")
