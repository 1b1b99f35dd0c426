"""Regions: boxes in which one axis may be a list of indices, as a sparse matrix selects rows."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from distgemm.core import dtypes
from distgemm.core.dtypes import HostArray
from distgemm.core.geometry import Box, index, shape_of
from distgemm.core.units import KiB

_BATCH_BYTES = 512 * KiB  # NumPy gathers through a temporary, which should stay in cache
_LONG_RUN_BYTES = 32 * KiB  # runs of consecutive indices this long on average are copied as slices


class PanelId(NamedTuple):
    """The name under which a worker keeps a panel that it has derived from a Resident."""

    array: str  # the Resident's name
    cut: Hashable  # the way of cutting it into steps, which all panels of one plan share
    number: Hashable  # among those


class Indices:
    """A list of indices along one axis, in any order. Unlike an array, it is hashable."""

    def __init__(self, values: HostArray, kept_as: PanelId | None = None) -> None:
        """With `kept_as`, the panel that it selects is the same in later jobs, and is kept."""
        self.values, self.kept_as = values, kept_as

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, key: slice) -> Self:
        return type(self)(self.values[key])

    def __hash__(self) -> int:
        return hash((len(self), self.values[:: len(self) // 64 + 1].tobytes()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Indices) and np.array_equal(self.values, other.values)


class IndexTable(Indices):
    """An index table that a worker has computed. Reading it as a region gives its own values."""


Region: TypeAlias = tuple[range | Indices, ...]  # at most one axis is not a range


class IndexedRegion(NamedTuple):
    """A region that has `Indices` on one axis, taken apart for indexing."""

    box: Box  # has an empty range on `axis`
    axis: int
    indices: HostArray

    def between(self, start: int, stop: int) -> Box:
        """Return the box with `range(start, stop)` in place of the indices."""
        return (*self.box[: self.axis], range(start, stop), *self.box[self.axis + 1 :])


def range_or_indices(values: HostArray) -> range | Indices:
    """Return `values`, which are not empty, as a range if they are consecutive."""
    run = range(int(values[0]), int(values[0]) + len(values))
    return run if values[-1] == run[-1] and np.all(np.diff(values) == 1) else Indices(values)


def as_box(region: Region) -> tuple[Box, IndexedRegion | None]:
    """Return `(box, None)` for a region that is a plain box, and else its `IndexedRegion` too.

    In the second case the box is empty on the indexed axis.
    """
    box = tuple(indices if isinstance(indices, range) else range(0) for indices in region)
    for axis, indices in enumerate(region):
        if isinstance(indices, Indices):
            return box, IndexedRegion(box, axis, indices.values)
    return box, None


def subregion(part: Box, region: Region) -> Region:
    """Translate `part`, which counts from the corner of `region`, to the array's coordinates."""
    return tuple(whole[r.start : r.stop] for r, whole in zip(part, region, strict=True))


def bounding_box(region: Region) -> Box:
    """Return the smallest box around a region that is not empty."""
    return tuple(
        span
        if isinstance(span, range)
        else range(int(span.values.min()), int(span.values.max()) + 1)
        for span in region
    )


def from_corner(region: Region, box: Box) -> Region:
    """Translate a region that lies in `box` so that it counts from the corner of that."""
    return tuple(
        range(span.start - outer.start, span.stop - outer.start)
        if isinstance(span, range)
        else Indices(span.values - outer.start)
        for span, outer in zip(region, box, strict=True)
    )


def fill_region(target: HostArray, region: Region, fill: Callable[[HostArray], None]) -> None:
    """Have `fill` write a region of `target`, through a temporary if the region is not a box."""
    box, indexed = as_box(region)
    if indexed is None:
        fill(target[index(box)])
        return
    temporary, axis = np.empty(shape_of(region), target.dtype), indexed.axis
    fill(temporary)
    across = target[index(indexed.between(0, target.shape[axis]))]
    across.swapaxes(0, axis)[indexed.indices] = temporary.swapaxes(0, axis)


def copy_region(target: HostArray, source: HostArray, region: Region) -> None:
    """Set `target = source[region]`."""
    if region and isinstance(region[0], IndexTable):
        target[...] = region[0].values
        return
    box, indexed = as_box(region)
    if indexed is None:
        dtypes.copy_elements(target, source[index(box)])
        return
    axis, indices = indexed.axis, indexed.indices
    source = source[index(indexed.between(0, source.shape[axis]))].swapaxes(0, axis)
    target = target.swapaxes(0, axis)
    bytes_per_index = max(1, target.nbytes // len(indices))
    breaks = np.flatnonzero(np.diff(indices) != 1) + 1
    if target.nbytes >= _LONG_RUN_BYTES * (len(breaks) + 1):
        for start, stop in zip((0, *breaks), (*breaks, len(indices)), strict=True):
            dtypes.copy_elements(target[start:stop], source[indices[start] :][: stop - start])
        return
    batch = max(1, _BATCH_BYTES // bytes_per_index)
    for start in range(0, len(indices), batch):
        selected = slice(start, start + batch)
        dtypes.copy_elements(target[selected], source[indices[selected]])


@dataclass(frozen=True)
class Narrowing:
    """The slice of K that one part of a split-K product reads of a factor.

    Along `axis` the factor has groups of `depth` terms, and the part sees `terms` of each group.
    """

    axis: int
    terms: range
    depth: int

    def widened(self, region: Region) -> Region:
        """Translate a region from the part's coordinates to those of the whole factor."""
        narrow, count = region[self.axis], len(self.terms)
        assert isinstance(narrow, range)
        group, first = divmod(narrow.start, count)
        if first + len(narrow) <= count:
            start = group * self.depth + self.terms.start + first
            return (
                *region[: self.axis],
                range(start, start + len(narrow)),
                *region[self.axis + 1 :],
            )
        groups, terms = np.divmod(np.arange(narrow.start, narrow.stop), count)
        indices = range_or_indices(groups * self.depth + self.terms.start + terms)
        return (*region[: self.axis], indices, *region[self.axis + 1 :])
