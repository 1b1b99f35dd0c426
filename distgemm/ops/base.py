"""What the planner and the pipeline need to know of any operation."""

import math
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from distgemm.dtypes import DType
from distgemm.geometry import Box, Shape


class Role(Enum):
    LEFT = "left"  # read at every step; tiles of one row share its panels
    RIGHT = "right"  # read at every step; tiles of one column share its panels
    TILE = "tile"  # read at a tile's last step, or written after it


@dataclass(frozen=True)
class Port:
    """An operand or the result, as an operation sees it.

    `axes` gives, for each of its own axes, the axis of the operation's space that it follows;
    the summed axis is numbered `len(space)`. An axis of length 1 broadcasts.
    """

    name: str
    shape: Shape
    dtype: DType
    role: Role
    axes: Shape
    swappable: bool = True  # whether its panels may be stored with the last two axes swapped

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def follows(self, axis: int) -> bool:
        return axis in self.axes and self.shape[self.axes.index(axis)] != 1


@dataclass(frozen=True)
class Axes:
    """The axes of an operation's space by the factors that vary along them, outermost first."""

    batch: Shape  # both factors
    rows: Shape  # the left factor alone
    columns: Shape  # the right factor alone


@dataclass(frozen=True)
class Abilities:
    """What a back end's matrix product takes beyond float32, float64 and their complex types."""

    factors: frozenset[DType] = frozenset()
    precisions: frozenset[str] = frozenset()
    accumulates: bool = False  # whether it can add to its output

    def __and__(self, other: "Abilities") -> "Abilities":
        return Abilities(
            self.factors & other.factors,
            self.precisions & other.precisions,
            self.accumulates and other.accumulates,
        )


@dataclass(frozen=True)
class Footprint:
    """Bytes that one step needs on the device."""

    panels: Shape  # by input: the panel as it arrives
    prepared: Shape  # by input: what the kernel makes of it and keeps beside it
    output: int
    scratch: Shape
    independent: bool  # whether a tile keeps nothing in scratch from one step to the next


@dataclass(frozen=True)
class Method:
    """How a back end will multiply."""

    factor: DType
    precision: str
    flops: int  # done in the type `factor`, which can exceed the operation's own count


class Op(Protocol):
    """A frozen, validated operation: a space of outputs, each a sum over `depth` terms.

    `inputs` starts with the LEFT and the RIGHT factor.
    """

    def __hash__(self) -> int: ...

    @property
    def name(self) -> str: ...

    @property
    def inputs(self) -> tuple[Port, ...]: ...

    @property
    def output(self) -> Port: ...

    @property
    def space(self) -> Shape: ...

    @property
    def depth(self) -> int: ...

    @property
    def axes(self) -> Axes: ...

    @property
    def flops(self) -> int: ...

    def region(self, port: Port, tile: Box, step: range) -> Box:
        """The part of `port` that one step of a tile touches."""

    def method(self, abilities: Abilities) -> Method: ...

    def footprint(self, abilities: Abilities, tile: Shape, step: int) -> Footprint:
        """Room for tiles of up to this shape, summed in steps of up to this length."""
