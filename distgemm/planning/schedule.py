"""An operation's space cut into tiles, the order of the tiles, and the memory that they use."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from distgemm.backends.capabilities import Capabilities
from distgemm.core.chunks import Chunks
from distgemm.core.geometry import Box, Shape, ceil_div, round_up
from distgemm.core.pickling import PickledOnce
from distgemm.core.regions import Region
from distgemm.planning.op import Footprint, Op, Overlap, Port, Role, record_bytes

ALIGNMENT_BYTES = 256  # of every buffer, as cuBLAS asks


@dataclass(frozen=True)
class Grid:
    """Tiles of one shape over an operation's space, each summed in steps of one length."""

    op: Op
    tile: Shape
    step: int

    @cached_property
    def counts(self) -> Shape:
        return tuple(ceil_div(n, edge) for n, edge in zip(self.op.space, self.tile, strict=True))

    @cached_property
    def tiles(self) -> int:
        return math.prod(self.counts)

    @property
    def steps(self) -> int:
        return max(1, ceil_div(self.op.depth, self.step))

    @cached_property
    def overlap(self) -> Overlap:
        """How much more than once the tiles together read and compute, as because of halos."""
        return self.op.overlap(self.tile)

    def record(self) -> dict[str, Any]:
        """Return what a journal must store of it besides `tile` and `step`."""
        return {}

    @classmethod
    def restored(cls, op: Op, tile: Shape, step: int, record: Any) -> Self:
        """Return the grid of which a journal has this record."""
        return cls(op, tile, step)

    def covered_bytes(self, port: Port) -> float:
        """Return the total size of all the different panels or tiles of `port`."""
        left, right = self.op.inputs[:2]
        times = self.overlap.read if port is left else self.overlap.right if port is right else 1
        return port.nbytes * times

    def first_region(self, port: Port) -> Region:
        """Return the first panel of an input, or the first tile of the output."""
        tile, step = tuple(map(range, self.tile)), range(min(self.step, self.op.depth))
        return self.op.region(port, tile, step)

    def run_bytes(self, port: Port) -> int:
        """Return the length of the contiguous runs in which a panel or tile lies in its operand."""
        return self._run_bytes[port.name]

    @cached_property
    def _run_bytes(self) -> dict[str, int]:
        runs = {}
        for port in (*self.op.inputs, self.op.output):
            run = port.dtype.itemsize
            for cut, length in zip(self.first_region(port)[::-1], port.shape[::-1], strict=True):
                run *= max(1, len(cut))
                if len(cut) < length:
                    break
            runs[port.name] = run
        return runs

    def count(self, axes: Shape) -> int:
        """Return the number of tiles along these axes together."""
        return math.prod(self.counts[axis] for axis in axes)

    def uses(self, port: Port) -> int:
        """Return how many tiles read each panel of an input."""
        return self._uses[port.name]

    @cached_property
    def _uses(self) -> dict[str, int]:
        return {
            port.name: math.prod(n for axis, n in enumerate(self.counts) if not port.follows(axis))
            for port in (*self.op.inputs, self.op.output)
        }

    def panels(self, port: Port) -> int:
        """Return how many different panels an input has, or how many tiles the output."""
        return self.tiles // self.uses(port) * (1 if port.role is Role.TILE else self.steps)

    def edges(self, axis: int) -> list[range]:
        """Return the ranges that the tiles cover along one axis."""
        whole, edge = range(self.op.space[axis]), self.tile[axis]
        return [whole[start : start + edge] for start in whole[::edge]]

    @cached_property
    def tiling(self) -> Chunks:
        """The tiles as chunks of the output, whose axes can each stand for several of the space."""
        op = self.op
        if not self.tiles:
            return Chunks(op.output.shape, ((),) * len(op.output.shape))
        edges = [self.edges(axis) for axis in range(len(op.space))]
        first = [cuts[0] for cuts in edges]

        def starts(changes: dict[int, range]) -> list[int]:
            tile = tuple(changes.get(axis, cut) for axis, cut in enumerate(first))
            return [cut.start for cut in op.region(op.output, tile, range(0))]

        all_starts = []
        for output_axis in range(len(op.output.shape)):
            axes = [
                axis for axis, cuts in enumerate(edges) if starts({axis: cuts[-1]})[output_axis]
            ]
            tiles = itertools.product(*(edges[axis] for axis in axes))
            all_starts.append(
                tuple(starts(dict(zip(axes, tile, strict=True)))[output_axis] for tile in tiles)
            )
        return Chunks(op.output.shape, tuple(all_starts))

    @cached_property
    def sides(self) -> tuple[int, int]:
        """The numbers of rows and of columns of tiles in one batch of tiles."""
        return self.count(self.op.axes.rows), self.count(self.op.axes.columns)

    def box(self, batch: int, row: int, column: int) -> Box:
        """Return the tile at this position of the grid."""
        cuts = [range(0)] * len(self.tile)
        axes = self.op.axes
        for number, group in ((batch, axes.batch), (row, axes.rows), (column, axes.columns)):
            for axis in reversed(group):
                number, at = divmod(number, self.counts[axis])
                edge = self.tile[axis]
                cuts[axis] = range(at * edge, min((at + 1) * edge, self.op.space[axis]))
        return tuple(cuts)


@dataclass(frozen=True)
class TileOrder:
    """The order of the tiles, chosen so that neighbours share panels.

    With `side` 0, rows of tiles are taken `band` at a time and a band is walked column by column:
    its left panels stay on the device while the right ones stream past. `side` 1 swaps the two.
    A band opens with a square that grows to the edge `ramp`, because that brings the most work
    for the first panels uploaded. The tiles up to the edge `together` take each step together,
    which brings that gain from the first step on.

    With a `width`, a band is cut into rectangles of so many columns, each of which opens with its
    own square. Workers that share a band then all start that way.
    """

    side: int = 0
    band: int = 1
    ramp: int = 1
    together: int = 1
    width: int = 0  # 0 is the whole band

    def groups(self, grid: Grid, tiles: range) -> Iterator[list[Box]]:
        """Yield a run of tiles in the groups that take their steps together."""
        length, start = grid.sides[1 - self.side], tiles.start
        while start < tiles.stop:
            in_band = start % math.prod(grid.sides) % (self.band * length)
            left_in_square = self.together**2 - in_band % (self.band * (self.width or length))
            stop = min(tiles.stop, start + max(1, left_in_square))
            yield [self.locate(grid, number) for number in range(start, stop)]
            start = stop

    def locate(self, grid: Grid, number: int) -> Box:
        """Return the tile that has this number in the order."""
        lines, length = grid.sides[self.side], grid.sides[1 - self.side]
        batch, number = divmod(number, lines * length)
        bands, number = divmod(number, self.band * length)
        first = bands * self.band
        height = min(self.band, lines - first)
        width = self.width or length
        rectangles, number = divmod(number, height * width)
        start = rectangles * width
        ramp = min(self.ramp, height, width, length - start)
        if number < ramp * ramp:
            shell = math.isqrt(number)
            number -= shell * shell
            line, along = (shell, number) if number < shell else (number - shell, shell)
        elif number < ramp * height:
            line, along = divmod(number, ramp)
        else:
            along, line = divmod(number, height)
        line, along = first + line, start + along
        row, column = (along, line) if self.side else (line, along)
        return grid.box(batch, row, column)

    def number(self, sides: tuple[int, int], batch: int, row: int, column: int) -> int:
        """Return the number in the order of the tile at this position: the inverse of `locate`."""
        lines, length = sides[self.side], sides[1 - self.side]
        line, along = (column, row) if self.side else (row, column)
        first, line = line - line % self.band, line % self.band
        height = min(self.band, lines - first)
        width = self.width or length
        start, along = along - along % width, along % width
        ramp, shell = min(self.ramp, height, width, length - start), max(line, along)
        if shell < ramp:
            number = shell * shell + (along if along < shell else shell + line)
        else:
            number = line * ramp + along if along < ramp else along * height + line
        return (batch * lines + first) * length + start * height + number


@dataclass(frozen=True)
class TileSchedule(PickledOnce):
    """The tiles, their order and the device's slots: all that a worker needs to compute any run.

    A *slot* is memory on the device for one panel or tile.
    """

    grid: Grid
    order: TileOrder
    footprint: Footprint
    panel_slots: Shape  # by input: how many panels are on the device at once
    output_slots: int
    library_bytes: int
    capabilities: Capabilities  # those that the footprint counts on; a worker may have more
    portion: Shape | None = None  # in which a tile is formed bit by bit, for lack of memory
    checked: bool = False  # whether each tile is verified

    @property
    def shape(self) -> Shape:
        """The largest box that is computed at once: a tile, or a portion of one."""
        return self.portion or self.grid.tile

    @property
    def check_buffers(self) -> Shape:
        """The bytes of `verify`'s weights, scratch and record, and of each open tile's sums."""
        if not self.checked:
            return ()
        *shared, sums = self.grid.op.check_buffers(self.shape, self.grid.step)
        return (*shared, *record_bytes(self.grid.op, self.shape), *[sums] * self.order.together**2)

    def suit(self, capabilities: Capabilities) -> bool:
        """Whether a worker with these capabilities can follow the schedule."""
        if capabilities == self.capabilities:
            return True
        needed = self.grid.op.needs(self.capabilities)
        return capabilities & needed == needed

    def portions(self, tile: Box) -> list[Box]:
        """Return the boxes in which a tile is computed: just one, unless memory is short."""
        if self.portion is None:
            return [tile]
        pairs = zip(tile, self.portion, strict=True)
        edges = ([cut[i : i + edge] for i in range(0, len(cut), edge)] for cut, edge in pairs)
        return list(itertools.product(*edges))

    def boxes(self, tiles: range) -> Iterator[Box]:
        return (self.order.locate(self.grid, number) for number in tiles)

    def slot_bytes(self, port: int) -> int:
        """Return the size of one slot of the input that has this number."""
        return aligned(self.footprint.panels[port]) + aligned(self.footprint.prepared[port])

    @cached_property
    def workspace_bytes(self) -> int:
        return (
            sum(slots * self.slot_bytes(port) for port, slots in enumerate(self.panel_slots))
            + self.output_slots * aligned(self.footprint.output)
            + sum(map(aligned, self.footprint.scratch))
            + aligned(self.library_bytes)
            + sum(map(aligned, self.check_buffers))
            + self.checked * self.output_slots * ALIGNMENT_BYTES  # for their verdicts
        )


def aligned(size: int) -> int:
    return round_up(size, ALIGNMENT_BYTES)
