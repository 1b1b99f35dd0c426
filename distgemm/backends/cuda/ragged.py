"""16-bit products on Hopper that cuBLAS does not serve well.

It is slow at those whose rows end within a 16-byte word, and has none of our activations.
"""

import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from distgemm.backends.arguments import Activation
from distgemm.backends.base import Array
from distgemm.backends.cuda import launch, tiles
from distgemm.backends.cuda.streams import DualStream, tensor_map
from distgemm.core import dtypes
from distgemm.core.dtypes import DType
from distgemm.core.geometry import Shape, Strided, batches, ceil_div, offsets, round_up

_ROWS, _WARP_ROWS, _CHUNK, _WORD_BYTES = 128, 16, 64, 16
_FEWEST_OUTPUTS = 16 * _ROWS * tiles.COLUMNS  # for fewer, cuBLAS's split of the sum wins
_SHORTEST_EDGE = 32
_HEAD, _EPILOGUE = struct.Struct("I2H"), struct.Struct("qif48x")  # of `Arguments`
# An epilogue in registers saves writing and reading a float32 total. By an H100's rates of memory
# and of products, that takes as long as this many terms. The kernel is slower than cuBLAS's best.
_PASS_TERMS, _SLOWDOWN = 870, 1.08


def suits(out: Array, a: Array, b: Array) -> bool:
    """Whether ragged.cu should compute `out = a @ b`.

    The factors' contiguous lines must start on whole words, and some line must not end on one.
    """
    if a.dtype not in dtypes.HALVES or not any(_line_bytes(x) % _WORD_BYTES for x in (out, a, b)):
        return False
    if out.size < _FEWEST_OUTPUTS or min(*out.shape[-2:], a.shape[-1]) < _SHORTEST_EDGE:
        return False
    return tiles.lines_start_on_words(a, b)


def gains_by_finishing(out: Array, a: Array, b: Array) -> bool:
    """Whether `multiply_finished` takes these factors, and should beat cuBLAS and a second pass."""
    (rows, columns), terms = out.shape[-2:], a.shape[-1]
    if min(rows, columns, terms) < _SHORTEST_EDGE or not tiles.lines_start_on_words(a, b):
        return False
    count = out.size // (rows * columns) * ceil_div(rows, _ROWS) * ceil_div(columns, tiles.COLUMNS)
    computed = round_up(count, tiles.multiprocessors()) * _ROWS * tiles.COLUMNS  # in whole waves
    return bool(terms * (_SLOWDOWN * computed / out.size - 1) <= _PASS_TERMS)


def multiply(stream: DualStream, out: Array, a: Array, b: Array, add: bool) -> None:
    """Set `out = a @ b`, or add that, for operands that ragged.cu `suits`."""
    if out.strides[-1] != out.itemsize:  # so that it is written by rows
        out, a, b = out.swapaxes(-1, -2), b.swapaxes(-1, -2), a.swapaxes(-1, -2)
    _run(stream, out, a, b, add, {}, b"")


def multiply_finished(
    stream: DualStream,
    out: Array,
    a: Array,
    b: Array,
    alpha: float,
    bias: Array,
    activation: Activation | None,
) -> None:
    """Set `out = activation(alpha * a @ b + bias)`. The rows of `out` and `bias` are contiguous."""
    epilogue = _EPILOGUE.pack(launch.address(bias), launch.type_of(bias), alpha)
    _run(stream, out, a, b, False, {"ACTIVATION": launch.activation_number(activation)}, epilogue)


def _run(
    stream: DualStream,
    out: Array,
    a: Array,
    b: Array,
    add: bool,
    epilogue_macros: dict[str, int],
    epilogue: bytes,
) -> None:
    """Launch ragged.cu for an `out` with contiguous rows. `epilogue` ends its arguments."""
    layouts = ((out.shape, out.strides), (a.shape, a.strides), (b.shape, b.strides))
    is_aligned = not out.data.ptr % _WORD_BYTES
    loops, target, macros, maps = _launch_for(layouts, out.dtype, a.dtype, is_aligned)
    macros, terms = macros | epilogue_macros, a.shape[-1]
    chunks = range(ceil_div(terms, _CHUNK))
    head = _HEAD.pack(terms, *(matrices.shape[0] > 1 for matrices in maps[:2]))
    for out_at, a_at, b_at in offsets(loops, (out.data.ptr, a.data.ptr, b.data.ptr)):
        packed = (tensor_map(at, *x) for at, x in zip((a_at, b_at, out_at), maps, strict=False))
        arguments = b"".join((head, *packed, epilogue))
        tiles.run(
            stream, "ragged.cu", "product", macros, target, out_at, chunks, arguments, add=add
        )


class _Matrices(NamedTuple):
    """The arguments of `tensor_map`, but for the address."""

    shape: Shape
    strides: Shape
    box_lines: int


class _Launch(NamedTuple):
    """The launches of ragged.cu for a product, apart from their addresses."""

    loops: Sequence[tuple[int, Shape]]  # the batch axes that take a launch for each index
    target: tiles.Output
    macros: dict[str, int]
    maps: Sequence[_Matrices]  # of each factor, and of the result if that is stored in boxes


@lru_cache(maxsize=1024)
def _launch_for(
    layouts: tuple[tuple[Shape, Shape], ...], result: DType, factor: DType, is_aligned: bool
) -> _Launch:
    """`layouts` has the shape and the strides of the result and of each factor.

    The result `is_aligned` if it starts on a word.
    """
    out, a, b = (Strided(*layout) for layout in layouts)
    rows, columns = out.shape[-2:]
    loops, (count, (between, a_between, b_between)) = batches(out.shape[:-2], [out, a, b])
    target = tiles.Output(
        (count, between), (rows, out.strides[-2]), (1, 0), (columns, result.itemsize), result
    )
    maps = [_matrices(a, count, a_between, _CHUNK), _matrices(b, count, b_between, _CHUNK)]
    steps = (between, out.strides[-2], columns * result.itemsize, *(x[0] for _, x in loops))
    if result == factor and is_aligned and not math.gcd(*steps) % _WORD_BYTES:
        maps.append(_matrices(out, count, between, _WARP_ROWS))
    macros = {
        "FACTOR": launch.type_number(factor),
        "TM": _ROWS,
        "LEFT_BY_TERM": a.strides[-1] != factor.itemsize,
        "RIGHT_BY_TERM": b.strides[-1] == factor.itemsize,
        "STORES_BOXES": len(maps) > 2,
    }
    return _Launch(loops, target, macros, maps)


def _matrices(x: Strided, count: int, between: int, box_lines: int) -> _Matrices:
    """Describe `count` 16-bit matrices that lie `between` bytes apart. At 0 they are all one."""
    axes = (-2, -1) if x.strides[-1] == 2 else (-1, -2)
    (lines, pitch), (elements, _) = ((x.shape[axis], x.strides[axis]) for axis in axes)
    shape = (count if between else 1, lines, elements)
    return _Matrices(shape, (between or pitch, pitch), box_lines)


def _line_bytes(x: Array) -> int:
    """Return the size of a row, or of a column if the matrix is stored by columns."""
    return int(x.shape[-1 if x.strides[-1] == x.itemsize else -2] * x.itemsize)
