"""The steps in which a strip of a sparse matrix is summed.

A step takes the strip's blocks in some range of columns. Its *segments* are runs of those blocks
within one block row. The segments of a *round* are in different rows, so they can be computed at
once, and the rounds follow each other in a fixed order.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from distgemm.dtypes import HostArray
from distgemm.ops.pattern import Strip, ranked
from distgemm.regions import Places, Table, listed

SEGMENT_FIELDS = 3  # its block row, its first block and its number of blocks


@dataclass(frozen=True)
class Part:
    """What one step does with a strip."""

    blocks: range | Places  # in the array of values, by rows
    columns: HostArray  # the block columns that it refers to, in order
    table: Table  # the rank of each block's column, then the segments
    rounds: tuple[HostArray, ...]  # the lengths of each round's segments, longest first


def parts(strip: Strip, most_blocks: int, most_columns: int, longest: int) -> Iterator[Part]:
    """With segments of up to `longest` blocks. The first round of all has every row."""
    if not len(strip.columns):
        return
    columns, ranks = ranked(strip.columns)
    if len(ranks) <= most_blocks and len(columns) <= most_columns:
        yield _part(strip.places, columns, ranks, strip.lengths, longest, first=True)
        return
    rows = np.repeat(np.arange(len(strip.lengths)), strip.lengths)
    order = np.argsort(ranks, kind="stable")
    rising, start = ranks[order].astype(np.int64), 0
    while start < len(order):
        low = int(rising[start])
        stop = min(start + most_blocks, int(np.searchsorted(rising, low + most_columns)))
        chosen = np.sort(order[start:stop])
        lengths = np.bincount(rows[chosen], minlength=len(strip.lengths))
        referred = columns[low : rising[stop - 1] + 1]
        yield _part(
            strip.places[chosen], referred, ranks[chosen] - low, lengths, longest, not start
        )
        start = stop


def _part(
    places: HostArray,
    columns: HostArray,
    ranks: HostArray,
    lengths: HostArray,
    longest: int,
    first: bool,
) -> Part:
    counts = np.maximum(-(-lengths // longest), int(first))
    rows = np.repeat(np.arange(len(lengths)), counts)
    rounds = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    starts = (np.cumsum(lengths) - lengths)[rows] + rounds * longest
    sizes = np.minimum(longest, lengths[rows] - rounds * longest)
    order = np.argsort(rounds * (longest + 1) - sizes, kind="stable")
    segments = np.stack((rows, starts, sizes), axis=1)[order]
    table = np.concatenate((ranks, segments.ravel()), dtype=np.int32, casting="unsafe")
    by_round = np.split(segments[:, 2], np.cumsum(np.bincount(rounds))[:-1])
    return Part(listed(places), columns, Table(table), tuple(by_round))
