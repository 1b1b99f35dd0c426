"""What becomes of a tile after its last step: it is checked, written or kept, and reported."""

import concurrent.futures
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from distgemm.backends.base import Array, StreamEvent
from distgemm.core.dtypes import HostArray
from distgemm.core.geometry import Box, index, relative
from distgemm.ops.common.projection import Verdict
from distgemm.runtime.worker.tile_verifier import TileVerifier
from distgemm.runtime.worker.tracing import Tracer
from distgemm.runtime.worker.transfers import Transfer
from distgemm.runtime.worker.workspace import OutputSlot, Stages, Workspace
from distgemm.transport.arrays import ArrayHandle
from distgemm.transport.handle import OperandHandle

_REPORT_SECONDS = 0.1  # tiles that end this soon after a report wait for the next
_MOST_REPORTED = 4000  # tiles in one report


@dataclass(eq=False)
class Tile:
    """A tile that is being computed."""

    number: int  # in the order of the tiles
    region: Box  # of the output
    kept: Array  # its resident chunk, or None if the tile is downloaded
    ends_task: bool
    transfers: list[Transfer] = field(default_factory=list)


@dataclass(frozen=True)
class Portion:
    """The box that is summed in one output slot: a whole tile, unless memory is short."""

    tile: Tile
    box: Box  # of the operation's space
    region: Box  # of the output
    array: Array  # where it is summed: in `slot`, or in the tile's resident chunk
    slot: OutputSlot
    sums: Array  # its checksums, with `verify`
    last: bool  # whether it completes the tile


class TileWriter:
    """Delivers the finished tiles of one task to its sink."""

    def __init__(
        self,
        stages: Stages,
        workspace: Workspace,
        handles: Sequence[OperandHandle],
        verifier: TileVerifier,
        report: Callable[[list[int]], None] | None,
        tracer: Tracer,
    ) -> None:
        """`handles` are the sources and then the sink. `report` is told of written tiles."""
        self._stages, self._workspace = stages, workspace
        *self._sources, self._sink = handles
        self._verifier, self._report, self._tracer = verifier, report, tracer
        self._reports: deque[Future[None]] = deque()
        self._unreported: list[int] = []
        self._reported_at = 0.0
        self.suspect_tiles: set[int] = set()  # failed their check, and must be recomputed

    def start(self, portion: Portion, end: StreamEvent) -> Transfer:
        """Start delivering a portion, which is complete at `end`. The step's launch calls this."""
        tile, stages = portion.tile, self._stages
        if self._workspace.checker is None:
            transfer = self._send(portion, end)
        else:
            transfer = Transfer(deferred=stages.verify.submit(self._verify_and_send, portion, end))
        if portion.array is not tile.kept or self._workspace.checker is not None:
            portion.slot.download = transfer
        if self._report is not None:
            tile.transfers.append(transfer)
            if portion.last:
                self._reports.append(stages.journal.submit(self._report_when_written, tile))
            while self._reports and self._reports[0].done():
                self._reports.popleft().result()
        return transfer

    def finish(self) -> None:
        """Wait for the reports, and raise any error of theirs."""
        while self._reports:
            self._reports[0].result()
            self._reports.popleft()

    def settle(self) -> None:
        """After a failure, wait for the reports without raising."""
        concurrent.futures.wait(self._reports)

    def _send(self, portion: Portion, end: StreamEvent) -> Transfer:
        tile, downloads = portion.tile, self._stages.downloads
        if tile.kept is None:
            stop, tracer = self._workspace.stop, self._tracer
            return downloads.start(self._sink, portion.region, portion.array, end, stop, tracer)
        if not portion.last:
            return Transfer()
        return downloads.commit(self._sink, tile.region, end, by_waiter=tile.ends_task)

    def _verify_and_send(self, portion: Portion, end: StreamEvent) -> Transfer:
        """Send a portion if it passes its check, and else note its tile as suspect."""

        def fetch(region: Box) -> HostArray:
            return self._to_host(portion.array[index(relative(region, portion.region))], end)

        verdict = Verdict.of(self._to_host(portion.slot.verdict, end))
        schedule = self._workspace.schedule
        if not self._verifier.accepts(schedule, portion.box, verdict, self._sources, fetch):
            self.suspect_tiles.add(portion.tile.number)
        return Transfer() if portion.tile.number in self.suspect_tiles else self._send(portion, end)

    def _to_host(self, array: Array, end: StreamEvent) -> HostArray:
        values = np.empty(array.shape, array.dtype)
        whole, stop = tuple(map(range, array.shape)), self._workspace.stop
        self._stages.downloads.start(ArrayHandle(values), whole, array, end, stop).wait()
        return values

    def _report_when_written(self, tile: Tile) -> None:
        """Add a tile to the next report. The task's end stands for any that are never reported."""
        assert self._report is not None
        for transfer in tile.transfers:
            transfer.wait()
        if tile.number in self.suspect_tiles:
            return
        self._unreported.append(tile.number)
        due = time.monotonic() - self._reported_at >= _REPORT_SECONDS
        if due or len(self._unreported) >= _MOST_REPORTED:
            self._report(self._unreported)
            self._unreported, self._reported_at = [], time.monotonic()
