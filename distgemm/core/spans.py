"""Spans: time intervals, each with an amount, such as its busy seconds or its FLOPs."""

import math
from array import array
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Spans: TypeAlias = NDArray[np.float64]  # rows of start, end and amount

NONE: Spans = np.empty((0, 3))


def packed_union(intervals: Sequence[float], origin: float, max_spans: int) -> tuple[bytes, float]:
    """Return the union of intervals as packed float32 spans, and its exact length in seconds.

    `intervals` has their starts and ends in turns. The spans count from the time `origin`, and more
    than `max_spans` are merged to about that many.
    """
    times = [at - origin for at in intervals]
    flat: list[float] = []
    for start, end in sorted(zip(times[::2], times[1::2], strict=True)):
        if not flat or start > flat[-2]:
            flat += (start, end, end - start)
        elif end > flat[-2]:
            flat[-2:] = end, end - flat[-3]
    seconds = sum(flat[2::3])
    if len(flat) > 3 * max_spans:
        flat = coarsened(np.reshape(flat, (-1, 3)), max_spans).ravel().tolist()
    return array("f", flat).tobytes(), seconds


def unpacked(parts: Iterable[tuple[float, bytes]]) -> Spans:
    """Join packed spans, given as (time from which they count, bytes) pairs, into one array."""
    origins, packs = [*zip(*parts, strict=True)] or ((), ())
    spans = np.frombuffer(b"".join(packs), np.float32).reshape(-1, 3).astype(np.float64)
    spans[:, :2] += np.repeat(origins, [len(pack) // 12 for pack in packs])[:, None]
    return spans


def coarsened(spans: Spans, max_spans: int) -> Spans:
    """Merge spans that start close together, adding their amounts, to leave about `max_spans`.

    The width of a bin is a power of two, so that doing this again and again does not smear them.
    """
    if len(spans) <= max_spans:
        return spans
    starts, ends, amounts = spans[np.argsort(spans[:, 0])].T
    bin_seconds = 2.0 ** math.ceil(math.log2(max(starts[-1] - starts[0], 1e-9) / max_spans))
    firsts = np.flatnonzero(np.diff(starts // bin_seconds, prepend=-np.inf))
    merged = (starts[firsts], np.maximum.reduceat(ends, firsts), np.add.reduceat(amounts, firsts))
    return np.stack(merged, axis=1)


def rates(spans: Spans, edges: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the amount per second between each two `edges`, spreading each span's evenly."""
    starts, ends, amounts = spans.T
    reached = np.clip((edges[:, None] - starts) / np.maximum(ends - starts, 1e-9), 0, 1)
    return np.asarray(np.diff((reached * amounts).sum(axis=1)) / np.diff(edges))
