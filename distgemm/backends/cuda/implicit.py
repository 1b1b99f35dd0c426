"""`pack_slab`, `pack_weights` and `convolve` as launches of packing.cu and implicit.cu."""

import math
import struct
from collections.abc import Sequence
from functools import cache, lru_cache

from cupy.cuda import runtime

from distgemm import dtypes
from distgemm.backends.base import Array
from distgemm.backends.cuda import launch
from distgemm.backends.cuda.streams import TwinStream
from distgemm.geometry import Shape, ceil_div, coalesce
from distgemm.ops.implicit import WORD
from distgemm.ops.windows import Window

# As in the kernels.
_RUN, _SLAB_AXES = 4, 8
_THREADS, _PIXELS, _STAGES, _OTHER_SHARED_BYTES = 384, 256, 4, 2 * 128 * 128 + 128
_SLAB, _WEIGHTS, _HEAD = struct.Struct("2q2I"), struct.Struct("2q7I"), struct.Struct("4qi4I")
_SECTOR_WORDS = 2
TUNE = {"FENCE": 1, "CACHED": 0}


def pack_slab(stream: TwinStream, out: Array, x: Array) -> None:
    walk = _slab_walk(out.shape, out.strides, x.strides)
    head = _SLAB.pack(launch.address(out), launch.address(x), x.shape[2], x.strides[2])
    kernel = launch.kernel("packing.cu", "pack_slab")
    stream.launch(kernel.ptr, walk.blocks, launch.THREADS, head + walk.packed)


def pack_weights(stream: TwinStream, out: Array, w: Array) -> None:
    words, sizes = out.size // WORD, (*out.shape[1:4], *w.shape[1:3], math.prod(w.shape[3:]))
    arguments = _WEIGHTS.pack(launch.address(out), launch.address(w), words, *sizes)
    kernel = launch.kernel("packing.cu", "pack_weights")
    stream.launch(kernel.ptr, ceil_div(words, launch.THREADS), launch.THREADS, arguments)


def convolve(
    stream: TwinStream,
    out: Array,
    x: Array,
    w: Array,
    taps: Shape,
    windows: Sequence[Window],
    chunks: range,
    bias: Array,
    add: bool,
) -> None:
    block, rank = w.shape[3], max(2, len(taps))
    tiles, divisor, geometry = _geometry(
        (out.shape, out.strides, out.itemsize), (x.shape, x.strides), w.shape, taps, tuple(windows)
    )
    word_bytes = 0 if out.dtype == dtypes.FLOAT32 else math.gcd(divisor, launch.address(out))
    addresses = map(launch.address, (out, x, w, bias))
    head = _HEAD.pack(*addresses, launch.type_of(bias), add, chunks.start, chunks.stop, word_bytes)
    stages = TUNE.get("STAGES", _STAGES)
    shared_bytes = stages * 128 * (block + _PIXELS) + _OTHER_SHARED_BYTES
    kernel = launch.kernel(
        "implicit.cu",
        "convolve",
        shared_bytes,
        FACTOR=launch.type_of(x),
        TM=block,
        RANK=rank,
        **{"STAGES": stages, **TUNE},
    )
    blocks = min(tiles, _multiprocessors())
    stream.launch(kernel.ptr, blocks, _THREADS, head + geometry, shared_bytes)


@cache
def _multiprocessors() -> int:
    return int(runtime.deviceGetAttribute(runtime.cudaDevAttrMultiProcessorCount, 0))


@lru_cache(maxsize=1024)
def _slab_walk(shape: Shape, out_strides: Shape, x_strides: Shape) -> launch.Walk:
    """Neighbouring lanes take the words of a sector of `out`, and follow `x` beyond that."""
    words, others = shape[2] // WORD, (*shape[:2], 1, *shape[3:])
    word = (WORD * out_strides[2], WORD * x_strides[2], WORD)
    by_pixel = coalesce(others, out_strides, x_strides, (0,) * len(shape))
    if x_strides[2] == out_strides[2]:
        axes = [*(by_pixel or [(1, (0, 0, 0))]), (words, word)]
        return launch.walk(
            axes, max(range(len(axes) - 1), key=lambda n: axes[n][0]), _RUN, _SLAB_AXES
        )
    near = min(words, _SECTOR_WORDS)
    far = min(_RUN, ceil_div(words, near))

    def every(count: int) -> Shape:
        return tuple(count * stride for stride in word)

    # The words beyond the last are passed over by the kernel.
    outer = [*by_pixel, (ceil_div(words, near * far), every(near * far))]
    axes = [*sorted(outer, key=lambda axis: -axis[1][1]), (far, every(near)), (near, word)]
    return launch.walk(axes, len(axes) - 2, _RUN, _SLAB_AXES)


@lru_cache(maxsize=1024)
def _geometry(
    out: tuple[Shape, Shape, int],
    x: tuple[Shape, Shape],
    packed: Shape,
    taps: Shape,
    windows: tuple[Window, ...],
) -> tuple[int, int, bytes]:
    """The tiles, the widest word that the layout of `out` allows, and all after the head."""
    (groups, images, filters, *outputs), out_strides, size = out
    (_, _, channels, *lengths), x_strides = x
    group, image, by_filter = out_strides[:3]
    ((positions, (position,)),) = coalesce(tuple(outputs), out_strides[3:]) or [(1, (image,))]
    innermost = by_filter == size and image == positions * position
    assert innermost or position == size
    runs = (filters * size, position) if innermost else (positions * size, by_filter, image)

    pixels, tap_words = images * positions, channels // WORD
    pixel_tiles = ceil_div(pixels, _PIXELS)
    tiles = groups * pixel_tiles * packed[1]
    words = [innermost, tiles, pixels, filters, tap_words * math.prod(taps), packed[2]]
    for value in (packed[1], pixel_tiles, tap_words, positions):
        words += launch.divisor(value)
    words += [*x_strides[:2], group, image, by_filter, position]
    axes = list(zip(windows, lengths, x_strides[3:], outputs, taps, strict=True))[::-1]
    for window, length, pitch, *counts in axes + [(Window(0, 1, 1), 1, 0, 1, 1)] * (2 - len(axes)):
        words += [*window, length, pitch, *launch.divisor(counts[0]), *launch.divisor(counts[1])]
    return tiles, math.gcd(16, group * (groups > 1), *runs), launch.unsigned(words)
