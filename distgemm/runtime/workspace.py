"""One job's memory on one device, divided into the slots that its cuts ask for."""

import itertools
import threading
from collections import OrderedDict, deque
from concurrent.futures import Future
from dataclasses import dataclass, field

from distgemm.backends.base import Array, Backend, Calculator, Mark
from distgemm.kernels.base import Setting
from distgemm.kernels.table import make_kernel
from distgemm.planning.cuts import aligned
from distgemm.regions import Region
from distgemm.runtime.orders import Assignment
from distgemm.runtime.transfers import Transfer


@dataclass(frozen=True)
class Launched:
    """A step that the device has been given."""

    start: Mark
    end: Mark
    download: Transfer


@dataclass(eq=False)
class Panel:
    """A box of an input, in a slot."""

    buffer: Array
    spare: Array
    array: Array = None
    upload: Transfer = field(default_factory=Transfer)
    prepared: Array = None
    last_use: Future[Launched] | None = None
    in_place: bool = False  # whether `array` is part of a resident piece, and not in `buffer`


@dataclass(eq=False)
class OutputSlot:
    buffer: Array
    download: Transfer = field(default_factory=Transfer)


class Workspace:
    def __init__(
        self, assignment: Assignment, memory: Array, backend: Backend, calculator: Calculator
    ) -> None:
        self.job, self.part, cuts, used = assignment.job, assignment.part, assignment.cuts, 0
        self._empty = itertools.count()
        self.stop = threading.Event()
        self.error: BaseException | None = None

        def take(size: int) -> Array:
            nonlocal used
            start, used = used, used + aligned(size)
            assert used <= memory.size, "the plan's workspace is too small"
            return memory[start : start + size]

        sizes = cuts.footprint
        self.library = take(cuts.library_bytes)
        # By input, the panels by region, least recently used first. Empty slots go by a number.
        self.panels: list[OrderedDict[Region | int, Panel]] = [
            OrderedDict((next(self._empty), Panel(take(raw), take(spare))) for _ in range(slots))
            for slots, raw, spare in zip(
                cuts.panel_slots, sizes.panels, sizes.prepared, strict=True
            )
        ]
        self.outputs = deque(OutputSlot(take(sizes.output)) for _ in range(cuts.output_slots))
        scratch = [take(size) for size in sizes.scratch]
        grid = cuts.grid
        setting = Setting(
            cuts.abilities, grid.tile, grid.step, backend, calculator, scratch, self.check
        )
        self.kernel = make_kernel(grid.op, setting)

    def let_go(self) -> None:
        """While no task runs, no slot keeps a resident piece from being freed."""
        for panels in self.panels:
            for region, panel in list(panels.items()):
                if panel.in_place:
                    del panels[region]
                    panels[number := next(self._empty)] = Panel(panel.buffer, panel.spare)
                    panels.move_to_end(number, last=False)

    def fail(self, error: BaseException) -> BaseException:
        """Stop every task that uses these slots. Returns the first error, which is the cause."""
        self.error = self.error or error
        self.stop.set()
        return self.error

    def check(self) -> None:
        if self.error is not None:
            raise self.error
