"""The launches of a search for the best vectors. backends/ranking.py explains the method."""

import struct
from collections.abc import Callable, Sequence

import cupy

from distgemm.backends import ranking
from distgemm.backends.base import Array
from distgemm.backends.cuda import launch, tiles
from distgemm.backends.cuda.streams import DualStream
from distgemm.backends.ranking import BLOCK, ENTRY, Metric, Search, Vectors
from distgemm.core import dtypes
from distgemm.core.geometry import ceil_div

_TEAM, _ROWS, _CHUNK = 8, 128, 64  # as in vectors.cuh and tiles.cuh
_MOST_SPARE_ENTRIES = 768  # with which the longest list still fits 48 KiB of shared memory
_NO_OWN_INDEX = -(2**62)
_VECTORS, _PITCHED, _MATRICES = struct.Struct("qIi"), struct.Struct("2q"), struct.Struct("q2I")
_PREPARATION, _PRODUCTS = struct.Struct("d3I"), struct.Struct("4q5I")
_SEARCH = struct.Struct("3qd8I")


def prepare_vectors(stream: DualStream, vectors: Vectors, around: Array) -> None:
    values, factor, summary = vectors
    most_squares = 2.0 ** ranking.REGULAR_EXPONENTS[ranking.key_type(factor.dtype)]
    arguments = b"".join((*map(_vectors, (values, factor, around)), _pitched(summary)))
    arguments += _PREPARATION.pack(
        most_squares, *values.shape, 0 if around is None else len(around)
    )
    kernel = launch.kernel("keys.cu", "prepare", **_macros(factor, Metric.DOT))
    stream.launch(kernel.ptr, ranking.block_count(len(values)), BLOCK * _TEAM, arguments)


def search_vectors(
    stream: DualStream,
    multiply: Callable[[Array, Array, Array, float, str], None],
    is_hopper: bool,
    best: Array,
    queries: Vectors,
    database: Vectors,
    search: Search,
    scratch: Sequence[Array],
) -> None:
    """Do as `DeviceOps.search_vectors`. `multiply` is that of the same `DeviceOps`."""
    factors, key_type = (queries.factor, database.factor), ranking.key_type(database.factor.dtype)
    blocks = ranking.block_count(len(database.factor))
    maxima = cupy.ndarray((len(best), blocks, ranking.KEYS_PER_BLOCK), key_type, scratch[1].data)
    if is_hopper and database.factor.dtype in dtypes.HALVES and _has_aligned_rows(*factors):
        _fused_maxima(stream, maxima, queries, database, search.metric)
    else:
        section = scratch[0].size // maxima.itemsize // len(best) // BLOCK * BLOCK
        products = cupy.ndarray((len(best), section), key_type, scratch[0].data)
        for first in range(0, len(database.factor), section):
            vectors = database.factor[first : first + section]
            multiply(products[:, : len(vectors)], queries.factor, vectors.T, 0, search.precision)
            _block_maxima(stream, maxima, products[:, : len(vectors)], first, database, search)
    _update_lists(stream, "search", best, queries, database, search, maxima=maxima)


def score_sample(
    stream: DualStream,
    best: Array,
    listed: Array,
    queries: Vectors,
    database: Vectors,
    search: Search,
    stride: int,
) -> None:
    _update_lists(stream, "sample", best, queries, database, search, listed=listed, stride=stride)


def merge_best(stream: DualStream, out: Array, x: Array, y: Array) -> None:
    arguments = b"".join(map(_pitched, (out, x, y))) + launch.unsigned(out.shape[1:])
    kernel = launch.kernel("lists.cu", "merge", **_macros(None, Metric.DOT))
    stream.launch(kernel.ptr, len(out), launch.THREADS, arguments)


def _has_aligned_rows(*factors: Array) -> bool:
    """Whether fused_keys.cu can read them. Rows of one element would pass for a column."""
    return factors[0].shape[1] > 1 and tiles.lines_start_on_words(*factors)


def _fused_maxima(
    stream: DualStream, maxima: Array, queries: Vectors, database: Vectors, metric: Metric
) -> None:
    count, length = database.factor.shape
    rows, columns = (len(maxima), maxima.strides[0]), (count, maxima.itemsize)
    target = tiles.Output((1, 0), rows, (1, 0), columns, maxima.dtype)
    factors = (
        _MATRICES.pack(launch.address(x.factor), 0, x.factor.strides[0])
        for x in (queries, database)
    )
    arguments = b"".join((*factors, _pitched(database.summary), launch.unsigned([length])))
    macros, chunks = _macros(database.factor, metric), range(ceil_div(length, _CHUNK))
    address = launch.address(maxima)
    tiles.run(
        stream,
        "fused_keys.cu",
        "maxima",
        macros | {"TM": _ROWS},
        target,
        address,
        chunks,
        arguments,
    )


def _block_maxima(
    stream: DualStream,
    maxima: Array,
    products: Array,
    first: int,
    database: Vectors,
    search: Search,
) -> None:
    """Reduce the `products` with the vectors from `first` on to their columns of `maxima`."""
    (queries, count), summary = products.shape, database.summary
    arguments = _PRODUCTS.pack(
        *map(launch.address, (products, maxima, summary)),
        *(summary.strides[0], products.strides[0], maxima.strides[0], queries, first, count),
    )
    kernel = launch.kernel("keys.cu", "block_maxima", **_macros(database.factor, search.metric))
    threads = queries * ranking.block_count(count) * _TEAM
    stream.launch(kernel.ptr, ceil_div(threads, launch.THREADS), launch.THREADS, arguments)


def _update_lists(
    stream: DualStream,
    name: str,
    best: Array,
    queries: Vectors,
    database: Vectors,
    search: Search,
    maxima: Array = None,
    listed: Array = None,
    stride: int = 0,
) -> None:
    """Launch a kernel of lists.cu. "search" takes `maxima`, and "sample" the other two."""
    k, (count, length), factor = best.shape[1], database.values.shape, database.factor
    capacity = k + max(2 * launch.THREADS, min(k, _MOST_SPARE_ENTRIES))
    arrays = (
        *map(_pitched, (best, listed)),
        *map(_vectors, (queries.values, database.values, queries.factor, factor)),
        *map(_pitched, (queries.summary, database.summary)),
    )
    arguments = b"".join(arrays) + _SEARCH.pack(
        launch.address(maxima),
        search.first_index,
        _NO_OWN_INDEX if search.own_index is None else search.own_index,
        0 if factor is None else ranking.key_error(factor.dtype, length, search.precision),
        0 if maxima is None else maxima.strides[0],
        *(count, length, k, capacity, stride, search.is_first, search.score_type == dtypes.FLOAT32),
    )
    kernel = launch.kernel("lists.cu", name, **_macros(factor, search.metric))
    stream.launch(kernel.ptr, len(best), launch.THREADS, arguments, capacity * ENTRY.itemsize)


def _macros(factor: Array, metric: Metric) -> dict[str, int]:
    """Return `FACTOR` and `METRIC`. A kernel that reads no factor is given None."""
    return {"FACTOR": launch.type_of(factor), "METRIC": list(Metric).index(metric)}


def _vectors(array: Array) -> bytes:
    """Pack a `struct Vectors`."""
    pitch = 0 if array is None else array.strides[0]
    return _VECTORS.pack(launch.address(array), pitch, launch.type_of(array))


def _pitched(array: Array) -> bytes:
    """Pack a `struct Lists` or a `struct Summary`."""
    return _PITCHED.pack(launch.address(array), 0 if array is None else array.strides[0])
