"""One task on its way through a worker's pipeline, step by step.

The task's own thread starts uploads as far ahead as there are free slots. The compute thread
launches each step when its panels have arrived, and starts a tile's delivery after its last step.
"""

import concurrent.futures
import contextlib
import math
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future

from distgemm.backends.base import Array
from distgemm.core.events import Advance, Stage
from distgemm.core.geometry import Box, index, relative, shape_of
from distgemm.core.regions import Region
from distgemm.core.units import MiB
from distgemm.ops.common.kernel import Step
from distgemm.planning.op import Port
from distgemm.runtime.messages import Compute
from distgemm.runtime.worker.panel_loader import PanelLoader
from distgemm.runtime.worker.recording import Recorder
from distgemm.runtime.worker.task_progress import TaskProgress
from distgemm.runtime.worker.tile_writer import Portion, Tile, TileWriter
from distgemm.runtime.worker.tracing import Tracer
from distgemm.runtime.worker.transfers import NO_TRAFFIC, Traffic, Transfer
from distgemm.runtime.worker.workspace import LaunchedStep, Panel, Stages, Workspace
from distgemm.transport.base import OperandRef
from distgemm.transport.handle import OperandHandle

_MOST_STEPS_AHEAD = 96
# Steps that use a resident chunk in place, which Dask cannot spill until they have ended.
_MOST_PINNING_STEPS = 4
# Enough to occupy every copying thread. Queueing more only keeps them from the GIL.
_MOST_BYTES_AHEAD = 768 * MiB
# The GPU serves copies in the order of their arrival, and staged ones arrive late. Only this many
# bytes of direct copies may overtake the first step's, such as a convolution's weights.
_MOST_OVERTAKING_BYTES = 32 * MiB


class Task:
    """Queues the steps of one task's tiles, and waits for them."""

    def __init__(
        self,
        stages: Stages,
        workspace: Workspace,
        message: Compute,
        handles: Sequence[OperandHandle],
        tile_writer: TileWriter,
        tracer: Tracer,
        is_recheck: bool,
    ) -> None:
        """A task that `is_recheck` of doubted tiles trusts no panel that is on a device."""
        self._stages, self._workspace, self._message = stages, workspace, message
        *self._sources, self._sink = handles
        self._op, self._tile_writer, self._tracer = workspace.schedule.grid.op, tile_writer, tracer
        self._steps: deque[Future[LaunchedStep]] = deque()
        # Steps that needed an upload, each with the bytes uploaded up to and for it.
        self._waiting: deque[tuple[int, Future[LaunchedStep]]] = deque(maxlen=_MOST_STEPS_AHEAD)
        self._first_uploads: list[Transfer] = []  # the first step's uploads, until they are joined
        self.recorder = None if message.recorded_as is None else Recorder(message, stages.backend)
        self._loader = PanelLoader(
            stages, workspace, message, self._sources, tracer, not is_recheck, self.recorder
        )
        if is_recheck:
            workspace.invalidate_panels()
            stages.exchange.table.withdraw_all()
        self.traffic = NO_TRAFFIC
        self._pinning: deque[Future[LaunchedStep]] = deque()
        self.kernel_seconds = 0.0
        self.inputs_from_neighbours: set[int] = set()  # of which a panel came from another's slot
        self.native_tiles: set[int] = set()  # with a step that could not be emulated

    def issue(self, runs: Sequence[range], progress: TaskProgress) -> None:
        """Queue every step of these tiles. Only one task of a workspace may do so at a time."""
        self._progress, self._tiles = progress, sum(map(len, runs))
        self._last_tile = runs[-1].stop - 1
        for tiles in runs:
            self._issue_run(tiles)

    def _issue_run(self, tiles: range) -> None:
        schedule, numbers = self._workspace.schedule, iter(tiles)
        for boxes in schedule.order.groups(schedule.grid, tiles):
            assert len(boxes) <= schedule.output_slots
            group = [self._begin(next(numbers), box) for box in boxes]
            portions = list(zip(*map(schedule.portions, boxes), strict=True))
            for same_portion in portions:
                last = same_portion is portions[-1]
                self._queue_together(
                    [self._portion(*pair, last) for pair in zip(group, same_portion, strict=True)]
                )

    def finish(self) -> None:
        """Wait until every tile has been written."""
        for step in self._steps:
            self._await_product(step.result())
        self._tracer.pack((Stage.READ, Stage.UPLOAD, Stage.COMPUTE))  # during the last downloads
        while self._steps:
            self._await_oldest_download()
        self._tile_writer.finish()

    def settle(self) -> None:
        """After a failure, wait until neither a thread nor the device works for this task."""
        concurrent.futures.wait(self._steps)
        for panels in self._workspace.panels:
            for panel in list(panels.values()):
                panel.upload.settle()
        for step in self._steps:
            if step.exception() is None:
                step.result().download.settle()
        for slot in list(self._workspace.outputs):
            slot.download.settle()
        self._tile_writer.settle()
        with contextlib.suppress(Exception):  # a broken device repeats the first error
            self._stages.backend.synchronize()

    def _begin(self, number: int, box: Box) -> Tile:
        op = self._op
        self._tracer.flops += op.tile_flops(shape_of(box))
        region = op.region(op.output, box, range(0))
        strides = op.output.strides(shape_of(region), self._message.sink.transposed)
        kept = self._sink.allocate_chunk(region, op.output.dtype, strides)
        return Tile(number, region, kept, ends_task=number == self._last_tile)

    def _portion(self, tile: Tile, box: Box, last: bool) -> Portion:
        """Give a box of a tile the next output slot."""
        op, workspace = self._op, self._workspace
        workspace.outputs.rotate()
        workspace.sums.rotate()
        slot, region, array = workspace.outputs[0], op.region(op.output, box, range(0)), tile.kept
        if array is None or region != tile.region:
            array = self._view(slot.buffer, op.output, self._message.sink, region)
        if tile.kept is None:
            self.traffic += Traffic(array.nbytes)
        return Portion(tile, box, region, array, slot, workspace.sums[0], last)

    def _queue_together(self, group: Sequence[Portion]) -> None:
        """Queue the steps of several portions in turns, so that they share each step's panels."""
        kernel, checker = self._workspace.kernel, self._workspace.checker
        steps_by_portion = [kernel.steps(portion.box, self._sources) for portion in group]
        amounts = list(map(self._amount_of, group))
        for steps in zip(*steps_by_portion, strict=True):
            for portion, whole, step in zip(group, amounts, steps, strict=True):
                amount = Advance(whole.share * step.share, whole.flops * step.share)
                self._queue_step(portion, checker.reads(step) if checker else step, amount)

    def _amount_of(self, portion: Portion) -> Advance:
        """Return how far a portion advances the task, in which all tiles count as equal."""
        share = math.prod(shape_of(portion.region)) / math.prod(shape_of(portion.tile.region))
        return Advance(share / self._tiles, self._op.tile_flops(shape_of(portion.box)))

    def _queue_step(self, portion: Portion, work: Step, amount: Advance) -> None:
        """Start a step's uploads and queue its launch. Blocks while the task is too far ahead."""
        self._workspace.check()
        before, kept = self._loader.started_bytes, portion.tile.kept is not None
        panels = [
            None if box is None else self._fetch(i, box) for i, box in enumerate(work.regions)
        ]
        if self.recorder:
            self.recorder.add_step(work, panels, portion.tile.region, portion.array, kept)
        compute, started_bytes = self._stages.compute, self._loader.started_bytes
        # On a GPU, a launch that waits for no transfer takes less time than handing it over.
        is_quick = self._stages.backend.is_gpu and not started_bytes and (kept or not self._steps)
        submit = compute.run_here_if_idle if is_quick else compute.submit
        self._steps.append(step := submit(self._launch, portion, work, panels, amount))
        for panel in filter(None, panels):
            panel.last_use = step
        if started_bytes > before:
            self._waiting.append((started_bytes, step))
            while started_bytes - self._waiting[0][0] > _MOST_BYTES_AHEAD:
                self._waiting.popleft()[1].result()
        if len(self._steps) > _MOST_STEPS_AHEAD:
            self._await_product(self._steps[0].result())
            self._await_oldest_download()
        if (kept and work.last) or any(panel.in_place for panel in filter(None, panels)):
            self._pinning.append(step)
        if len(self._pinning) > _MOST_PINNING_STEPS:
            launched = self._pinning.popleft().result()
            launched.end.wait()
            launched.download.wait()

    def _await_product(self, step: LaunchedStep) -> None:
        """Wait for a step's kernels, and add up their time."""
        step.end.wait()
        self.traffic += step.traffic
        self.kernel_seconds += (seconds := step.end.seconds_since(step.start))
        self._tracer.add_step(step.end, seconds)
        self._workspace.steps_advanced += 1

    def _await_oldest_download(self) -> None:
        """Wait for the oldest step's download, and forget the step."""
        self._steps[0].result().download.wait()
        self._steps.popleft()
        self._workspace.steps_advanced += 1

    def _fetch(self, number: int, region: Region) -> Panel:
        """Return a panel of input `number`, and keep its upload from delaying the first step."""
        before = self._loader.started_bytes
        panel = self._loader.load(number, region)
        if not self._steps:
            self._first_uploads.append(panel.upload)
        elif panel.upload.event and self._loader.started_bytes > max(
            before, _MOST_OVERTAKING_BYTES
        ):
            while self._first_uploads:
                self._first_uploads.pop().join()
        return panel

    def _launch(
        self, portion: Portion, step: Step, panels: Sequence[Panel | None], amount: Advance
    ) -> LaunchedStep:
        """As a call of the compute thread, queue a step's kernels behind the copies it needs."""
        workspace, stream = self._workspace, self._stages.device_ops.stream
        try:
            workspace.check()
            if not workspace.has_begun:
                self._stages.device_ops.begin_job(workspace.library)
                workspace.has_begun = True
            fresh = {i: p for i, p in enumerate(panels) if p is not None and p.prepared is None}
            awaited = [panel.upload for panel in fresh.values()]
            for transfer in [*awaited, portion.slot.download] if step.first else awaited:
                if event := transfer.join():
                    stream.wait_event(event)
            traffic = NO_TRAFFIC
            for number, panel in fresh.items():
                traffic += self._on_arrival(number, panel)
            self._progress.begin_step(amount)
            start = self._stages.device_ops.start_event()
            for number, panel in fresh.items():
                panel.prepared = workspace.kernel.prepare(number, panel.array, panel.spare)
            self._compute(portion, step, panels)
            end = stream.record_event()
            self._progress.end_step(amount, end)
            workspace.steps_advanced += 1
            delivery = self._tile_writer.start(portion, end) if step.last else Transfer()
            return LaunchedStep(start, end, delivery, traffic)
        except BaseException as error:
            workspace.fail(error)  # before the next step can build on this one
            raise

    def _on_arrival(self, number: int, panel: Panel) -> Traffic:
        """Queue the copies of a new panel into replicas, and return what it took to bring it."""
        stream, fills, panel.fills = self._stages.device_ops.stream, panel.fills, ()
        for replica, in_replica, view, in_view in fills:
            stream.gather(replica.array, in_replica, view, in_view)
            replica.fill(in_replica, stream.record_event())
        traffic = panel.upload.started().traffic
        if panel.upload.deferred and traffic.direct_bytes:
            self.inputs_from_neighbours.add(number)
        return traffic

    def _compute(self, portion: Portion, step: Step, panels: Sequence[Panel | None]) -> None:
        """Queue a step's product and checks, and copy a finished portion into its kept tile."""
        checker, tile = self._workspace.checker, portion.tile
        self._workspace.kernel.step(step, portion.array, [x and x.prepared for x in panels])
        if self._workspace.kernel.fell_back:
            self.native_tiles.add(tile.number)
        if checker is not None:
            checker.step(step, portion.sums, [x and x.array for x in panels], portion.array)
            if step.last:
                checker.judge(step, portion.sums, portion.array, portion.slot.verdict)
        if step.last and tile.kept is not None and portion.array is not tile.kept:
            place = tile.kept[index(relative(portion.region, tile.region))]
            self._stages.device_ops.combine(place, portion.array)

    def _view(self, buffer: Array, port: Port, ref: OperandRef, box: Region) -> Array:
        shape = shape_of(box)
        strides = port.strides(shape, ref.transposed)
        return self._stages.backend.view(buffer, shape, port.dtype, strides)
