"""`GpuOps.correlate` with one channel in each group, as a launch of depthwise.cu."""

import math
import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from cupy.cuda import runtime

from distgemm.backends.arguments import Activation, Window
from distgemm.backends.base import Array
from distgemm.backends.cuda import launch
from distgemm.backends.cuda.streams import DualStream
from distgemm.core import dtypes
from distgemm.core.geometry import Shape, ceil_div, round_up

_TYPES = (*dtypes.HALVES, dtypes.FLOAT32)
_HEAD = struct.Struct("5qi")
_WORD_BYTES = 16
_MOST_TAPS, _LONGEST_STRIDE = 81, 4  # beyond these, a patch does not fit in the registers
# Each window has a kernel of its own. For fewer outputs, that is not worth compiling.
_FEWEST_OUTPUTS = 1 << 18
_THREADS = 128  # as in depthwise.cu
_MOST_CHANNELS = 4  # whose float32 weights are one word
_FEW_TAPS = 12  # of which a thread can hold the weights for that many channels


class _Axis(NamedTuple):
    """One spatial axis of a launch. The pitches are those of `out`, `x` and `w`."""

    window: Window
    taps: int
    outputs: int
    length: int
    pitches: Shape


_NO_AXIS = _Axis(Window(0, 1, 1), 1, 1, 1, (0, 0, 0))


def suits(
    out: Array, x: Array, w: Array, windows: Sequence[Window], transposed: bool, plus: Array
) -> bool:
    """Whether depthwise.cu takes this convolution. It can add a bias, but nothing else."""
    return (
        x.shape[2] == 1
        and (plus is None or plus.size == out.shape[0] * out.shape[2])
        and w.dtype == dtypes.FLOAT32
        and x.dtype in _TYPES
        and out.dtype in _TYPES
        and out.size >= _FEWEST_OUTPUTS
        and len(windows) <= 2
        and math.prod(w.shape[3:]) <= _MOST_TAPS
        and all(window.stride <= _LONGEST_STRIDE for window in windows)
        and not (transposed and any(min(window[1:]) > 1 for window in windows))
        and _is_ampere_or_later()
    )


def correlate(
    stream: DualStream,
    out: Array,
    x: Array,
    w: Array,
    windows: Sequence[Window],
    transposed: bool,
    bias: Array,
    activation: Activation | None,
) -> None:
    """Compute a convolution that depthwise.cu `suits`."""
    (groups, images, filters), inner = out.shape[:3], 2 if out.shape[2] > 1 else 0
    pitches = zip(out.strides[3:], x.strides[3:], w.strides[3:], strict=True)
    axes = tuple(map(_Axis, windows, w.shape[3:], out.shape[3:], x.shape[3:], pitches))
    channels_last = out.strides[inner] < out.strides[-1]
    if channels_last:
        word = min(_MOST_CHANNELS, *(_word(array, 0) for array in (out, x, w)))
        words = (word, word) if filters == 1 else (1, 1)
    else:
        words = (_word(x, x.ndim - 1), _word(out, out.ndim - 1))
    macros, patches, spatial = _patches(axes, transposed, channels_last, *words)
    count = groups * filters // macros["CHANNELS"]
    threads = images * count * patches
    strides = (
        *(out.strides[1], out.strides[inner], x.strides[1], x.strides[0]),
        *(w.strides[inner // 2], launch.strides_of(bias, out.ndim)[inner]),
    )
    kernel = launch.kernel(
        "depthwise.cu",
        "depthwise",
        X_TYPE=launch.type_of(x),
        OUT_TYPE=launch.type_of(out),
        **macros,
        **launch.activation_macros(activation),
    )
    addresses = map(launch.address, (out, x, w, bias))
    head = _HEAD.pack(*addresses, stream.overflow.address, launch.type_of(bias))
    sizes = launch.unsigned([threads, *launch.divisor(count), *launch.divisor(filters), *strides])
    stream.launch(kernel.ptr, ceil_div(threads, _THREADS), _THREADS, head + sizes + spatial)


@cache
def _is_ampere_or_later() -> bool:
    return int(runtime.getDeviceProperties(0)["major"]) >= 8


def _word(array: Array, axis: int) -> int:
    """Return how many elements along `axis` can be moved as one aligned word."""
    if array.strides[axis] != array.itemsize:
        return 1
    return int(launch.widest_word(_WORD_BYTES, array, axis, array.itemsize) // array.itemsize)


def _shape(rows: _Axis, columns: _Axis, channels_last: bool, word: int) -> tuple[int, int, int]:
    """Return the rows, columns and channels of a patch, whose output has words of `word`."""
    if word == 1:
        return 4, 2, 1
    if channels_last:
        is_small = (
            rows.taps * columns.taps <= _FEW_TAPS
            and rows.window.stride == columns.window.stride == 1
        )
        return 4, 4, word if is_small else 2
    return 4, max(4, word), 1


@lru_cache(maxsize=1024)
def _patches(
    axes: tuple[_Axis, ...], transposed: bool, channels_last: bool, x_word: int, out_word: int
) -> tuple[dict[str, int], int, bytes]:
    """Return the macros of a patch, how many patches an image has, and its two `struct Axis`."""
    rows, columns = (_NO_AXIS, *axes)[-2:]
    if columns.window.dilation > 1 and not channels_last:
        x_word = out_word = 1
    height, width, channels = _shape(rows, columns, channels_last, out_word)
    height = min(height, rows.outputs)
    if transposed:  # every patch must start at the same tap
        height, width = round_up(height, rows.window.stride), math.lcm(width, columns.window.stride)
    stride = columns.window.stride
    x_columns = math.gcd(x_word, width // stride if transposed else width * stride)
    x_word, out_word = (channels, channels) if channels_last else (x_columns, out_word)
    macros = {"TRANSPOSED": transposed, "CHANNELS_LAST": channels_last, "CHANNELS": channels}
    macros |= {"X_WORD": x_word, "OUT_WORD": out_word}

    count, words = 1, []
    spans = (("ROW", rows, height, 1), ("COLUMN", columns, width, x_word // channels))
    for name, axis, outputs, multiple in spans:
        start, stride, dilation = axis.window
        first = axis.window.touching(range(1), axis.taps).start if transposed else start
        first -= first % multiple
        shift = (-start - first * stride) // dilation if transposed else start - first
        span = {"OUTPUTS": outputs, "TAPS": axis.taps, "STRIDE": stride, "SHIFT": shift}
        macros |= {f"{name}_{field}": value for field, value in span.items()}
        patches = ceil_div(axis.outputs, outputs * dilation) * min(dilation, axis.outputs)
        count *= patches
        words += [first, *launch.divisor(patches), *launch.divisor(dilation)]
        words += [axis.outputs, axis.length, *axis.pitches]
    return macros, count, launch.unsigned(words)
