"""`GpuOps.slide` as a launch of sliding.cu."""

import math
import struct
from collections.abc import Sequence
from functools import lru_cache

from distgemm.backends.arguments import Activation, Window
from distgemm.backends.base import Array
from distgemm.backends.cuda import implicit, launch, tiles
from distgemm.backends.cuda.streams import DualStream
from distgemm.backends.implicit_layout import CHUNK, NARROW
from distgemm.backends.sliding_layout import SHARED_BYTES, Slab, Tiling, divide
from distgemm.core import dtypes
from distgemm.core.geometry import Shape, ceil_div, layout

_THREADS, _WORD_BYTES = 512, 16
_HEAD = struct.Struct("5qiI")
_PREFETCH = 0


def slide(
    stream: DualStream,
    out: Array,
    x: Array,
    w: Array,
    taps: Shape,
    windows: Sequence[Window],
    bias: Array,
    add: bool,
    activation: Activation | None = None,
) -> None:
    (groups, images, filters), channels = out.shape[:3], x.shape[2]
    slab = Slab(images, x.shape[3:], out.shape[3:], taps, tuple(windows))
    x_strides, out_strides = ((y.strides[0] * (groups > 1), y.strides[-1]) for y in (x, out))
    is_ragged = math.gcd(_WORD_BYTES, launch.address(x), *x_strides) < _WORD_BYTES
    tiling, count, arguments = _geometry(
        slab, groups, channels, filters, w.shape[3], x_strides, out_strides, is_ragged
    )
    word_bytes = math.gcd(4, launch.address(out), 2 * filters, *out_strides)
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
        OUT_WORD=0 if out.dtype == dtypes.FLOAT32 else word_bytes,
        PREFETCH=_PREFETCH,
        **launch.activation_macros(activation),
    )
    addresses = map(launch.address, (out, x, w, bias))
    head = _HEAD.pack(*addresses, stream.overflow.address, launch.type_of(bias), add)
    blocks = min(count, tiles.multiprocessors())
    stream.launch(kernel.ptr, blocks, _THREADS, head + arguments, SHARED_BYTES)


def _tilings(block: int, filters: int) -> list[Tiling]:
    """Return the tilings to try, the fastest first. The last one is that of `fits`."""
    even_blocks = block > NARROW and not ceil_div(filters, block) % 2
    return [Tiling(block, 1, 2)] * even_blocks + [Tiling(block, 2, 1)]


def _staging(filters: int, tile_filters: int, pitch: int) -> tuple[int, int, int]:
    """Return the staging area's pitch, its skew after every 8 positions, and those in a line.

    The pitch agrees with that of the result modulo 16 bytes. Positions that are 8 apart then lie an
    odd number of words apart, and so in different banks.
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
) -> tuple[Tiling, int, bytes]:
    """Return the tiling, the number of tiles, and what follows `_HEAD` in `struct Arguments`."""
    slices, taps = ceil_div(channels, CHUNK), math.prod(slab.taps)
    for tiling in _tilings(block, filters):
        pitch, skew, line = _staging(filters, tiling.filters, out_strides[1])
        if memory := divide(slab, tiling, is_ragged, pitch + skew // 8, slices * taps):
            break
    assert memory is not None
    positions, pixels = (slab.images * math.prod(x) for x in (slab.outputs, slab.lengths))
    across, down = ceil_div(filters, tiling.filters), ceil_div(positions, tiling.positions)
    count = groups * across * down
    keeps_weights = groups == across == 1 and memory.stages == slices * taps
    words = [
        count,
        positions,
        filters,
        ceil_div(filters, block),
        pixels,
        2 * channels,
        slices,
        taps,
    ]
    words += [slab.reach, *x_strides, *out_strides, *launch.divisor(across), *launch.divisor(down)]
    words += [*memory, pitch, skew, line, keeps_weights]
    pitches = layout((slab.images, *slab.lengths), 1)
    windows = implicit.packed_windows(slab.windows, slab.lengths, pitches, slab.outputs, slab.taps)
    return tiling, count, launch.unsigned(words) + windows
