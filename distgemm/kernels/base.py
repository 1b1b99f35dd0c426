"""What the pipeline needs of an operation's kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from distgemm.backends.base import Array, Backend, Calculator
from distgemm.geometry import Box, Shape
from distgemm.ops.base import Abilities


@dataclass(frozen=True)
class Setting:
    """The arguments of the operation's footprint, and the device on which it was laid out."""

    abilities: Abilities
    tile: Shape
    step: int
    backend: Backend
    calculator: Calculator
    scratch: Sequence[Array]


class Kernel(Protocol):
    """Computes the tiles of one job, on one thread.

    The steps of different tiles alternate only if the footprint calls them independent.
    """

    def prepare(self, port: int, panel: Array, spare: Array) -> Array:
        """Turn a panel that has just arrived into what `step` takes, in place or in `spare`."""

    def step(self, tile: Box, out: Array, panels: Sequence[Array], first: bool, last: bool) -> None:
        """Add one step to `tile`, a box of the space. `out` holds the result after the last step.

        `panels` has an entry for each input, which is None where this step reads nothing of it.
        """
