"""One task on its way through a worker's pipeline, step by step.

The task's own thread starts uploads as far ahead as there are free slots. The compute thread
launches each step when its panels have arrived, and starts a tile's download after its last step.
"""

import concurrent.futures
import contextlib
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from distgemm.backends.base import Array, Backend, Calculator
from distgemm.geometry import Box, layout, shape_of
from distgemm.ops.base import Port, Role
from distgemm.runtime.transfers import Channel, Transfer
from distgemm.runtime.workspace import Assignment, Launched, OutputSlot, Panel, Workspace
from distgemm.storage.base import Access, Store

_MOST_STEPS_AHEAD = 96


@dataclass(frozen=True)
class Stages:
    backend: Backend
    uploads: Channel
    compute: ThreadPoolExecutor  # one thread, which owns `calculator`
    calculator: Calculator
    downloads: Channel


@dataclass(frozen=True)
class _Tile:
    box: Box  # of the output
    array: Array
    slot: OutputSlot


class Task:
    def __init__(
        self,
        stages: Stages,
        workspace: Workspace,
        assignment: Assignment,
        sources: Sequence[Access],
        sink: Access,
    ) -> None:
        self._stages, self._workspace, self._assignment = stages, workspace, assignment
        self._sources, self._sink = sources, sink
        self._op = assignment.cuts.grid.op
        self._steps: deque[Future[Launched]] = deque()
        self.kernel_seconds = 0.0
        self.traffic_bytes = 0

    def issue(self, tiles: range) -> None:
        """Queue every step. One task at a time may do this."""
        op, cuts, outputs = self._op, self._assignment.cuts, self._workspace.outputs
        for box in map(cuts.tile, tiles):
            outputs.rotate()
            region = op.region(op.output, box, range(0))
            array = self._view(outputs[0].buffer, op.output, self._assignment.sink, region)
            tile = _Tile(region, array, outputs[0])
            self.traffic_bytes += array.nbytes
            for terms in cuts.grid.ranges():
                self._workspace.check()
                first, last = terms.start == 0, terms.stop == op.depth
                panels = [
                    self._fetch(number, op.region(port, box, terms))
                    if (last if port.role is Role.TILE else terms)
                    else None
                    for number, port in enumerate(op.inputs)
                ]
                step = self._stages.compute.submit(self._launch, tile, panels, first, last)
                self._steps.append(step)
                for panel in filter(None, panels):
                    panel.last_use = step
                if len(self._steps) > _MOST_STEPS_AHEAD:
                    self._retire()

    def finish(self) -> None:
        """Wait until every tile has been written."""
        while self._steps:
            self._retire()

    def settle(self) -> None:
        """After a failure, wait until neither a thread nor the device works for this task."""
        concurrent.futures.wait(self._steps)
        for panels in self._workspace.panels:
            for panel in list(panels.values()):
                panel.upload.settle()
        for slot in list(self._workspace.outputs):
            slot.download.settle()
        with contextlib.suppress(Exception):  # a broken device repeats the first error
            self._stages.backend.synchronize()

    def _retire(self) -> None:
        step = self._steps[0].result()
        step.end.wait()
        step.download.wait()
        self.kernel_seconds += step.end.seconds_since(step.start)
        self._steps.popleft()

    def _fetch(self, number: int, box: Box) -> Panel:
        panels = self._workspace.panels[number]
        if box in panels:
            panels.move_to_end(box)
            return panels[box]
        old = next(iter(panels.values()))
        free = old.last_use.result().end if old.last_use else None
        store = self._assignment.sources[number]
        array = self._view(old.buffer, self._op.inputs[number], store, box)
        stop = self._workspace.stop
        upload = self._stages.uploads.start(self._sources[number], box, array, free, stop)
        panels.popitem(last=False)
        panel = panels[box] = Panel(old.buffer, old.spare, array, upload)
        self.traffic_bytes += array.nbytes
        return panel

    def _launch(
        self, tile: _Tile, panels: Sequence[Panel | None], first: bool, last: bool
    ) -> Launched:
        workspace, stream = self._workspace, self._stages.calculator.stream
        try:
            workspace.check()
            fresh = {i: p for i, p in enumerate(panels) if p is not None and p.prepared is None}
            awaited = [panel.upload for panel in fresh.values()]
            for transfer in [*awaited, tile.slot.download] if first else awaited:
                if mark := transfer.join():
                    stream.after(mark)
            start = stream.mark()
            for number, panel in fresh.items():
                panel.prepared = workspace.kernel.prepare(number, panel.array, panel.spare)
            workspace.kernel.step(tile.array, [p and p.prepared for p in panels], first, last)
            end = stream.mark()
            if not last:
                return Launched(start, end, Transfer())
            tile.slot.download = self._stages.downloads.start(
                self._sink, tile.box, tile.array, end, workspace.stop
            )
            return Launched(start, end, tile.slot.download)
        except BaseException as error:
            workspace.fail(error)  # before the next step can build on this one
            raise

    def _view(self, buffer: Array, port: Port, store: Store, box: Box) -> Array:
        """A box on the device lies the way its operand does, so that no copy has to transpose."""
        shape = shape_of(box)
        strides = layout(shape, port.dtype.itemsize, port.swappable and store.transposed, True)
        return self._stages.backend.view(buffer, shape, port.dtype, strides)
