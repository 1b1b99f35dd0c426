"""`GpuOps.pack_slab`, `pack_weights` and `convolve` as launches of the implicit GEMM's kernels."""

import math
import struct
from collections.abc import Sequence
from functools import lru_cache

from distgemm.backends.arguments import Activation, Window
from distgemm.backends.base import Array
from distgemm.backends.cuda import launch, tiles
from distgemm.backends.cuda.streams import DualStream
from distgemm.backends.implicit_layout import (
    CHUNK,
    LONGEST_STRIDE,
    NARROW,
    WORD,
    Terms,
    phase_of,
    tap_step,
)
from distgemm.core.geometry import Shape, ceil_div, coalesce, round_up

_RUN, _SLAB_AXES = 4, 8  # as in packing.cu
_SLAB, _ADDRESSES = struct.Struct("2q2I"), struct.Struct("2q")
_SAME = Window(0, 1, 1)
_NEAR_WORDS = 4  # of one position, which neighbouring threads take


def pack_slab(stream: DualStream, out: Array, x: Array) -> None:
    walk = _slab_walk(out.shape, out.strides, x.strides)
    head = _SLAB.pack(launch.address(out), launch.address(x), x.shape[2], x.strides[2])
    kernel = launch.kernel("packing.cu", "pack_slab")
    stream.launch(kernel.ptr, walk.blocks, launch.THREADS, head + walk.packed)


def pack_weights(stream: DualStream, out: Array, w: Array, terms: Terms) -> None:
    count, tap_words = out.size // WORD, round_up(w.shape[2], terms.multiple) // WORD
    words = [count, terms.phases, out.shape[1] // terms.phases, *out.shape[2:4], tap_words]
    words += [*w.shape[1:3], *w.strides[:3], len(terms.taps)]
    axes = zip(terms.taps, w.strides[3:], terms.phased or [_SAME] * len(terms.taps), strict=True)
    for taps, pitch, window in list(axes)[::-1]:
        words += [taps, pitch, window.stride, window.dilation, tap_step(window)]
    words += [0] * 5 * (3 - len(terms.taps))
    arguments = _ADDRESSES.pack(launch.address(out), launch.address(w)) + launch.unsigned(words)
    kernel = launch.kernel("packing.cu", "pack_weights")
    stream.launch(kernel.ptr, ceil_div(count, launch.THREADS), launch.THREADS, arguments)


def convolve(
    stream: DualStream,
    out: Array,
    x: Array,
    w: Array,
    terms: Terms,
    windows: Sequence[Window],
    chunks: range,
    bias: Array,
    add: bool,
    activation: Activation | None = None,
) -> None:
    (groups, images, filters), (blocks, all_chunks, block) = out.shape[:3], w.shape[1:4]
    group_stride, image_stride, filter_stride = out.strides[:3]
    layouts = (x.shape, x.strides, out.shape[3:], terms.taps, tuple(windows))
    arguments = _ADDRESSES.pack(launch.address(x), launch.address(w))
    arguments += _factors(all_chunks, x.strides[0], math.prod(terms.taps), x.shape[2] // WORD)
    if terms.phased:
        positions, geometry = _phases(*layouts, out.strides[3:], blocks // terms.phases)
        by_position = (positions, out.strides[-1])
    else:
        geometry = _windows(*layouts)
        ((positions, strides),) = coalesce(out.shape[3:], out.strides[3:]) or [(1, (image_stride,))]
        by_position = (positions, strides[0])
    target = tiles.Output(
        (groups, group_stride),
        (filters, filter_stride),
        (images, image_stride),
        by_position,
        out.dtype,
        phases=terms.phases if terms.phased else 0,
    )
    macros = {
        "FACTOR": launch.type_of(x),
        "TM": block,
        "RANK": max(2, len(windows)),
        "CACHED": block == NARROW or x.shape[2] < CHUNK,
        **launch.activation_macros(activation),
    }
    file, address = "transposed.cu" if terms.phased else "implicit.cu", launch.address(out)
    tiles.run(
        stream, file, "convolve", macros, target, address, chunks, arguments + geometry, bias, add
    )


def packed_windows(
    windows: Sequence[Window], lengths: Shape, pitches: Shape, outputs: Shape, taps: Shape
) -> bytes:
    """Pack `struct Windows`. The `pitches` are those of the images, and then of each axis."""
    words = [pitches[0]]
    axes = list(zip(windows, lengths, pitches[1:], outputs, taps, strict=True))[::-1]
    for window, length, pitch, *counts in axes + [(_SAME, 1, 0, 1, 1)] * (2 - len(axes)):
        words += [*window, length, pitch, *launch.divisor(counts[0]), *launch.divisor(counts[1])]
    return launch.unsigned(words)


@lru_cache(maxsize=1024)
def _slab_walk(shape: Shape, out_strides: Shape, x_strides: Shape) -> launch.Walk:
    """Return the walk of `pack_slab`, over words of channels.

    Neighbouring threads take a few words of one position, and beyond that follow the order of `x`.
    """
    words, others = shape[2] // WORD, (*shape[:2], 1, *shape[3:])
    word = (WORD * out_strides[2], WORD * x_strides[2], WORD)
    by_pixel = coalesce(others, out_strides, x_strides, (0,) * len(shape))
    if x_strides[2] == out_strides[2]:
        axes = [*(by_pixel or [(1, (0, 0, 0))]), (words, word)]
        return launch.walk(
            axes, max(range(len(axes) - 1), key=lambda n: axes[n][0]), _RUN, _SLAB_AXES
        )
    near = min(words, _NEAR_WORDS)
    far = min(_RUN, ceil_div(words, near))

    def every(count: int) -> Shape:
        return tuple(count * stride for stride in word)

    # The words beyond the last are passed over by the kernel.
    outer = [*by_pixel, (ceil_div(words, near * far), every(near * far))]
    axes = [*sorted(outer, key=lambda axis: -axis[1][1]), (far, every(near)), (near, word)]
    return launch.walk(axes, len(axes) - 2, _RUN, _SLAB_AXES)


@lru_cache(maxsize=1024)
def _factors(chunks: int, group_stride: int, taps: int, tap_words: int) -> bytes:
    """Pack what follows the addresses in `struct Factors`."""
    return launch.unsigned([chunks, group_stride, taps, *launch.divisor(tap_words)])


@lru_cache(maxsize=1024)
def _windows(
    shape: Shape, strides: Shape, outputs: Shape, taps: Shape, windows: tuple[Window, ...]
) -> bytes:
    """Pack the `struct Windows` of a slab of this layout."""
    return packed_windows(windows, shape[3:], (strides[1], *strides[3:]), outputs, taps)


@lru_cache(maxsize=1024)
def _phases(
    shape: Shape,
    strides: Shape,
    outputs: Shape,
    taps: Shape,
    windows: tuple[Window, ...],
    out_strides: Shape,
    filter_blocks: int,
) -> tuple[int, bytes]:
    """Return an image's outputs in the largest phase, and transposed.cu's last arguments."""
    counts = tuple(window.stride for window in windows)
    most = tuple(map(ceil_div, outputs, counts))
    common = tuple(phase_of(*axis, 0)[2] for axis in zip(windows, taps, strict=True))
    words = [*launch.divisor(math.prod(counts)), *launch.divisor(filter_blocks)]
    axes = list(zip(windows, taps, outputs, out_strides, strict=True))[::-1]
    for window, count, *rest in axes + [(_SAME, 1, 1, 0)] * (2 - len(axes)):
        words += [*launch.divisor(window.stride), *rest]
        for number in range(LONGEST_STRIDE):
            first, own, moved = phase_of(window, count, number)
            words += [first, moved.start, len(own), *launch.divisor(max(1, len(own)))]
    return math.prod(most), _windows(shape, strides, most, taps, common) + launch.unsigned(words)
