"""The grid of chunks of an array, and which of them a region overlaps."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np

from distgemm.core.dtypes import HostArray
from distgemm.core.geometry import Box, Shape, ceil_div
from distgemm.core.pickling import PickledOnce
from distgemm.core.regions import Indices, Region, fill_region, range_or_indices

_MOST_REMEMBERED = 16


class Intersection(NamedTuple):
    """The elements that a region and one chunk have in common."""

    number: int  # of the chunk
    outer: Region  # counted within the region
    inner: Region  # counted within the chunk


@dataclass(frozen=True)
class Chunks(PickledOnce):
    """The grid that cuts an array into chunks, which are numbered in C order."""

    shape: Shape
    starts: tuple[Sequence[int], ...]  # for each axis, the index at which each chunk starts

    @classmethod
    def regular(cls, shape: Shape, edges: Shape) -> Self:
        """Return the grid whose chunks have the shape `edges`, except at the array's ends."""
        return cls(shape, tuple(range(0, n, max(1, e)) for n, e in zip(shape, edges, strict=True)))

    @classmethod
    def of_lengths(cls, lengths: Sequence[Sequence[int]]) -> Self:
        """Return the grid with these chunk lengths on each axis: a Dask array's `chunks`."""
        bounds = [(0, *itertools.accumulate(map(int, along_axis))) for along_axis in lengths]
        return cls(
            tuple(along_axis[-1] for along_axis in bounds),
            tuple(along_axis[:-1] for along_axis in bounds),
        )

    @cached_property
    def counts(self) -> Shape:
        """The number of chunks along each axis."""
        return tuple(map(len, self.starts))

    @cached_property
    def count(self) -> int:
        return math.prod(self.counts)

    @property
    def lengths(self) -> tuple[Shape, ...]:
        """The lengths of the chunks along each axis, as Dask takes them."""
        return tuple(
            tuple(len(self._chunk_range(axis, at)) for at in range(count))
            for axis, count in enumerate(self.counts)
        )

    def position(self, number: int) -> Shape:
        """Return the coordinates of a chunk in the grid."""
        position = []
        for count in reversed(self.counts):
            number, at = divmod(number, count)
            position.append(at)
        return tuple(position[::-1])

    def box(self, number: int) -> Box:
        """Return the indices of the array that a chunk covers."""
        return tuple(itertools.starmap(self._chunk_range, enumerate(self.position(number))))

    def number(self, box: Box) -> int:
        """Return the number of the chunk in which `box` starts."""
        number = 0
        for starts, indices in zip(self.starts, box, strict=True):
            number = number * len(starts) + bisect.bisect_right(starts, indices.start) - 1
        return number

    def intersections(self, region: Region) -> Iterator[Intersection]:
        """Yield the overlap of `region` with each chunk that it touches."""
        if self.count > _MOST_REMEMBERED or not set(map(type, region)) <= {range}:
            return self._intersections(region)
        known = self._known_intersections
        if (found := known.get(region)) is None:
            if len(known) >= _MOST_REMEMBERED:
                known.clear()
            found = known[region] = list(self._intersections(region))
        return iter(found)

    @cached_property
    def _known_intersections(self) -> dict[Region, list[Intersection]]:
        """Those of recent boxes with a grid of few chunks, since a short job repeats them."""
        return {}

    def _intersections(self, region: Region) -> Iterator[Intersection]:
        if not all(map(len, region)):
            return
        by_axis = [list(self._axis_overlaps(axis, indices)) for axis, indices in enumerate(region)]
        for axes in itertools.product(*by_axis):
            number = 0
            for (at, _, _), count in zip(axes, self.counts, strict=True):
                number = number * count + at
            yield Intersection(number, tuple(p[1] for p in axes), tuple(p[2] for p in axes))

    def read(
        self, region: Region, target: HostArray, read: Callable[[int, Region, HostArray], None]
    ) -> None:
        """Fill `target` with `region`, by `read(number, region of that chunk, its target)`."""
        for number, outer, inner in self.intersections(region):
            fill_region(target, outer, partial(read, number, inner))

    def _chunk_range(self, axis: int, at: int) -> range:
        starts = self.starts[axis]
        return range(starts[at], starts[at + 1] if at + 1 < len(starts) else self.shape[axis])

    def _axis_overlaps(
        self, axis: int, indices: range | Indices
    ) -> Iterator[tuple[int, range | Indices, range | Indices]]:
        """Yield each chunk's coordinate on `axis`, and the `outer` and `inner` of its overlap."""
        starts = self.starts[axis]
        if isinstance(indices, range):
            first = bisect.bisect_right(starts, indices.start) - 1
            for at in range(first, bisect.bisect_left(starts, indices.stop)):
                chunk = self._chunk_range(axis, at)
                low, high = max(chunk.start, indices.start), min(chunk.stop, indices.stop)
                if low < high:
                    outer = range(low - indices.start, high - indices.start)
                    yield at, outer, range(low - chunk.start, high - chunk.start)
            return
        if isinstance(starts, range):
            chunk_of = indices.values // starts.step
        else:
            chunk_of = np.searchsorted(starts, indices.values, "right") - 1
        order = np.argsort(chunk_of, kind="stable")
        for selected in np.split(order, np.flatnonzero(np.diff(chunk_of[order])) + 1):
            at = int(chunk_of[selected[0]])
            yield (
                at,
                range_or_indices(selected),
                range_or_indices(indices.values[selected] - starts[at]),
            )


def shrink_edges(edges: Shape, max_elements: int) -> Shape:
    """Return a chunk shape of at most `max_elements`, cut down from `edges`.

    The outer axes are cut first, so that rows stay long.
    """
    smaller = list(edges)
    for axis, edge in enumerate(edges):
        if math.prod(smaller) > max_elements:
            smaller[axis] = ceil_div(
                edge, ceil_div(edge, max(1, max_elements * edge // math.prod(smaller)))
            )
    return tuple(smaller)


def grow_edges(edges: Shape, shape: Shape, min_elements: int) -> Shape:
    """Return multiples of `edges` with at least `min_elements`, or else enough to cover `shape`."""
    larger = list(edges)
    while math.prod(larger) < min_elements:
        short = [axis for axis in reversed(range(len(shape))) if larger[axis] < shape[axis]]
        if not short:
            break
        larger[min(short, key=lambda axis: larger[axis] // edges[axis])] *= 2
    return tuple(larger)
