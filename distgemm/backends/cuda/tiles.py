"""The launch of the Hopper kernels that are built on tiles.cuh."""

import math
import struct
from functools import cache, lru_cache
from typing import NamedTuple

from cupy.cuda import runtime

from distgemm.backends.base import Array
from distgemm.backends.cuda import launch
from distgemm.backends.cuda.streams import DualStream
from distgemm.core import dtypes
from distgemm.core.geometry import ceil_div

# As in tiles.cuh.
COLUMNS = 256
_THREADS, _STAGES, _BAND, _OTHER_SHARED_BYTES = 384, 4, 16, 2 * 128 * 128 + 128 + 2 * 4 * COLUMNS
_WORD_BYTES = 16
_HEAD = struct.Struct("3qi4I")


class Output(NamedTuple):
    """The layout of a result: matrices whose columns are the positions of images.

    Each axis is (length, stride in bytes). A plain product has one image. With `phases`, each of
    them has row tiles of its own, and the kernel scatters its columns.
    """

    matrices: tuple[int, int]
    rows: tuple[int, int]
    images: tuple[int, int]
    positions: tuple[int, int]
    dtype: dtypes.DType
    phases: int = 0


def run(
    stream: DualStream,
    file: str,
    name: str,
    macros: dict[str, int],
    out: Output,
    address: int,
    chunks: range,
    other_arguments: bytes,
    bias: Array = None,
    add: bool = False,
) -> None:
    """Launch a kernel with at most one block for each multiprocessor, over `chunks` of 64 terms.

    `other_arguments` is what follows the `Tiles` in the kernel's struct.
    """
    count, word_bytes, geometry = _geometry(out, macros["TM"])
    word_bytes = 0 if out.dtype == dtypes.FLOAT32 else math.gcd(word_bytes, address)
    head = _HEAD.pack(
        *(address, launch.address(bias), stream.overflow.address, launch.type_of(bias)),
        *(add, chunks[0], chunks.stop, word_bytes),
    )
    shared_bytes = _STAGES * 128 * (macros["TM"] + COLUMNS) + _OTHER_SHARED_BYTES
    kernel = launch.kernel(file, name, shared_bytes, **macros)
    blocks = min(count, multiprocessors())
    stream.launch(kernel.ptr, blocks, _THREADS, head + geometry + other_arguments, shared_bytes)


def lines_start_on_words(*factors: Array) -> bool:
    """Whether matrices.cuh can read these factors, whose contiguous lines must be aligned."""
    starts = [n for x in factors for n in (x.data.ptr, *launch.strides_of(x, x.ndim))]
    return not math.gcd(*{*starts} - {factors[0].itemsize}) % _WORD_BYTES


@cache
def multiprocessors() -> int:
    return int(runtime.deviceGetAttribute(runtime.cudaDevAttrMultiProcessorCount, 0))


@lru_cache(maxsize=1024)
def _geometry(out: Output, tile_rows: int) -> tuple[int, int, bytes]:
    """Return the number of tiles, the widest word that `out` allows, and the rest of `Tiles`."""
    (
        (matrices, matrix_stride),
        (rows, row_stride),
        (images, image_stride),
        (positions, position_stride),
        dtype,
        phases,
    ) = out
    itemsize = dtype.itemsize
    innermost = row_stride == itemsize and (phases or image_stride == positions * position_stride)
    assert innermost or position_stride == itemsize
    if innermost:
        word_multiples = [rows * itemsize, position_stride]
    elif phases:
        word_multiples = [itemsize]
    else:  # the kernel can cut short only the very last word of a row
        word_multiples = (
            [row_stride] if images == 1 else [row_stride, image_stride, positions * itemsize]
        )
    row_tiles = ceil_div(rows, tile_rows) * max(1, phases)
    column_tiles = ceil_div(images * positions, COLUMNS)
    count = matrices * row_tiles * column_tiles
    words = [bool(innermost), count, rows, images * positions, row_tiles]
    for value in (row_tiles * column_tiles, _BAND * column_tiles, positions):
        words += launch.divisor(value)
    packed = launch.unsigned([*words, matrix_stride, row_stride, image_stride, position_stride, 0])
    return count, math.gcd(16, matrix_stride * (matrices > 1), *word_multiples), packed
