"""`GpuOps.expand`, `fold` and `correlate` as launches of expand.cu and gather.cu."""

import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from distgemm.backends.arguments import Activation, Window
from distgemm.backends.base import Array
from distgemm.backends.cuda import launch
from distgemm.backends.cuda.streams import DualStream
from distgemm.core import dtypes
from distgemm.core.dtypes import DType
from distgemm.core.geometry import Shape, coalesce

_RUN = 4
_WIDEST_WORD_BYTES, _WIDEST_PACK = 16, 4
_HEAD = struct.Struct("6q2i")  # of `struct Arguments`


class _Geometry(NamedTuple):
    """The shapes and strides of one launch: all but its addresses and types."""

    shape: Shape  # divided among the threads: (group, image, channel or filter, *position)
    windows: tuple[Window, ...]
    taps: Shape
    lengths: Shape  # of x's spatial axes
    out_strides: Shape
    x_strides: Shape  # along the first three axes of `shape`, then its own spatial ones
    tap_strides: Shape
    w_strides: Shape = (0, 0, 0)
    plus_strides: Shape = ()
    transposed: bool = False
    itemsize: int = 0
    channels: Shape = (1, 0, 0)  # how many are summed, and their strides in x and w


def expand(
    stream: DualStream, out: Array, x: Array, windows: Sequence[Window], padding: Array
) -> None:
    rank, itemsize = len(windows), x.itemsize
    shape, strides = ([*items[:3], *items[-rank:]] for items in (out.shape, out.strides))
    x_strides, word_bytes, pack = list(x.strides), itemsize, 1
    if strides[2] == x_strides[2] == itemsize and shape[2] > 1:
        word_bytes = launch.widest_word(_WIDEST_WORD_BYTES, out, 2, itemsize)
        word_bytes = launch.widest_word(word_bytes, x, 2, itemsize)
        shape[2], strides[2], x_strides[2] = (
            shape[2] * itemsize // word_bytes,
            word_bytes,
            word_bytes,
        )
    elif strides[-1] == itemsize:
        max_bytes = min(_WIDEST_WORD_BYTES, _WIDEST_PACK * itemsize)
        pack = launch.widest_word(max_bytes, out, out.ndim - 1, itemsize) // itemsize
        shape[-1], strides[-1] = shape[-1] // pack, pack * itemsize
    geometry = _Geometry(
        shape=tuple(shape),
        windows=tuple(windows),
        taps=out.shape[3:-rank],
        lengths=x.shape[3:],
        out_strides=tuple(strides),
        x_strides=tuple(x_strides),
        tap_strides=out.strides[3:-rank],
        itemsize=itemsize,
    )
    walk, run, _ = _pack_geometry(geometry)
    kernel = launch.kernel("expand.cu", "expand", WORD=word_bytes, PACK=pack, RUN=run)
    _launch(stream, kernel, walk, out, x, None, None, padding)


def fold(stream: DualStream, out: Array, x: Array, windows: Sequence[Window], plus: Array) -> None:
    rank = len(windows)
    geometry = _Geometry(
        shape=out.shape,
        windows=tuple(windows),
        taps=x.shape[3:-rank],
        lengths=x.shape[-rank:],
        out_strides=out.strides,
        x_strides=x.strides[:3] + x.strides[-rank:],
        tap_strides=x.strides[3:-rank],
        plus_strides=launch.strides_of(plus, out.ndim),
        transposed=True,
    )
    exact = dtypes.is_integer(out.dtype)
    wide = dtypes.INT64 if exact else dtypes.promote(x.dtype, out.dtype, dtypes.FLOAT32)
    _gather(stream, geometry, wide, out, x, None, plus, None)


def correlate(
    stream: DualStream,
    out: Array,
    x: Array,
    w: Array,
    windows: Sequence[Window],
    transposed: bool,
    plus: Array,
    zero_point: Array,
    activation: Activation | None,
) -> None:
    geometry = _Geometry(
        shape=out.shape,
        windows=tuple(windows),
        taps=w.shape[3:],
        lengths=x.shape[3:],
        out_strides=out.strides,
        x_strides=(*x.strides[:2], 0, *x.strides[3:]),
        tap_strides=w.strides[3:],
        w_strides=(w.strides[0], 0, w.strides[1]),
        plus_strides=launch.strides_of(plus, out.ndim),
        transposed=transposed,
        channels=(x.shape[2], x.strides[2], w.strides[2]),
    )
    sum_type = dtypes.FLOAT32 if w.dtype in dtypes.HALVES else w.dtype
    _gather(stream, geometry, sum_type, out, x, w, plus, zero_point, activation)


def _gather(
    stream: DualStream,
    geometry: _Geometry,
    sum_type: DType,
    out: Array,
    x: Array,
    w: Array,
    plus: Array,
    zero_point: Array,
    activation: Activation | None = None,
) -> None:
    """Launch gather.cu, which convolves with `w`, or folds if `w` is None."""
    walk, run, same_weights = _pack_geometry(geometry)
    kernel = launch.kernel(
        "gather.cu",
        "gather",
        X_TYPE=launch.type_of(x),
        SUM_TYPE=launch.type_number(sum_type),
        TRANSPOSED=geometry.transposed,
        WEIGHTS=0 if w is None else 1 if same_weights else 2,
        RUN=run,
        **({} if w is None or w.dtype == sum_type else {"W_TYPE": launch.type_of(w)}),
        **launch.activation_macros(activation),
    )
    _launch(stream, kernel, walk, out, x, w, plus, zero_point)


def _launch(
    stream: DualStream,
    kernel: Any,
    walk: launch.Walk,
    out: Array,
    x: Array,
    w: Array,
    plus: Array,
    zero: Array,
) -> None:
    addresses = map(launch.address, (out, x, plus, w, zero))
    head = _HEAD.pack(*addresses, stream.overflow.address, *map(launch.type_of, (out, plus)))
    stream.launch(kernel.ptr, walk.blocks, launch.THREADS, head + walk.packed)


@lru_cache(maxsize=1024)
def _pack_geometry(geometry: _Geometry) -> tuple[launch.Walk, int, bool]:
    """Return the packed arguments after `_HEAD`, the run, and whether a run shares its weights."""
    g, rank = geometry, len(geometry.windows)
    flat = (0,) * rank
    # The walk yields a position as the offset in a dummy operand, of stride 1 on that axis alone.
    positions = [tuple(int(axis == rank + n >= 3) for axis in range(3 + rank)) for n in range(3)]
    plus = g.plus_strides or (0,) * len(g.shape)
    operands = (g.out_strides, g.x_strides[:3] + flat, plus, g.w_strides + flat)  # `enum Operand`
    axes = list(coalesce(g.shape, *operands, *positions))
    # A run must not change the position. One along which the weights stay saves loading them.
    runs = [n for n, (length, strides) in enumerate(axes) if length > 1 and not any(strides[4:])]
    if runs:
        run_axis = max(runs, key=lambda n: (axes[n][0] >= _RUN and not axes[n][1][3], axes[n][0]))
    else:
        axes, run_axis = [(1, (0,) * 7), *axes], 0
    run = _RUN if axes[run_axis][0] >= _RUN - 1 else 1
    walk = launch.walk(axes, run_axis, run, max_axes=6)

    words = [g.itemsize, *g.channels]
    spatial = zip(g.windows, g.taps, g.lengths, g.x_strides[3:], g.tap_strides, strict=True)
    for window, *rest in (*[(Window(0, 1, 1), 1, 1, 0, 0)] * (3 - rank), *spatial):
        start, stride, dilation = window
        common = math.gcd(stride, dilation)
        steps = (stride // common, -dilation // common) if g.transposed else (1, dilation)
        words += [start, *launch.divisor(stride), dilation, *rest, *steps]
    packed = launch.Walk(walk.threads, launch.unsigned(words) + walk.packed)
    return packed, run, run == 1 or not axes[run_axis][1][3]
