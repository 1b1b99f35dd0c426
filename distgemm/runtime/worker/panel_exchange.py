"""Bringing each panel into a host once, although several of its workers need it.

The first worker that is free to upload a panel says so in its `PanelTable`. The others go on to the
next panels meanwhile, so that all links are busy, and then copy the first from that worker's slot.
A worker uploads the panel itself if the other stalls, leaves, or reuses the slot during the copy.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from distgemm.backends.base import Array, Backend, StreamEvent
from distgemm.core.errors import JobCancelled
from distgemm.core.events import Stage
from distgemm.core.geometry import span_bytes
from distgemm.core.units import MiB
from distgemm.runtime.worker.tracing import Tracer
from distgemm.runtime.worker.transfers import Traffic, Transfer
from distgemm.transport.neighbours.group import Neighbour, Neighbours
from distgemm.transport.neighbours.link import NoAnswer
from distgemm.transport.neighbours.panel_table import Entry, TableReader

# Neighbours' tables and the device's events wake nobody, so they are polled ever less often.
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, _PAUSE_GROWTH = 1e-4, 2e-3, 1.3
# A worker that had more queued on its link would take panels that an idle one could upload.
_MOST_QUEUED_BYTES = 64 * MiB
_PATIENCE_SILENCES = 0.2  # how long a neighbour's upload is waited for, in `silence_seconds`


@dataclass(eq=False)
class PanelRequest:
    """A panel that is wanted in a slot."""

    name: bytes | None  # or None if no other worker can have it
    array: Array  # in the slot
    free: StreamEvent | None  # from which the slot may be overwritten
    upload: Callable[[], Transfer]  # starts to bring it from its operand
    stop: threading.Event
    tracer: Tracer
    started: "Future[Transfer]" = field(default_factory=Future)
    waiting_since: float | None = None  # for a neighbour's upload


@dataclass(frozen=True)
class _Upload:
    transfer: Transfer
    entry: Entry | None  # in this worker's table


@dataclass(frozen=True)
class _Copy:
    request: PanelRequest
    table: TableReader
    entry: Entry  # in that table, before the copy
    source: Array  # which keeps the neighbour's slot mapped
    end: StreamEvent


class PanelExchange:
    """A thread that starts the requests in their order, by an upload or by a copy."""

    def __init__(self, backend: Backend, neighbours: Neighbours, upload_threads: int) -> None:
        self._backend, self._neighbours, self.table = backend, neighbours, neighbours.table
        self._upload_threads, self._stream = upload_threads, backend.stream()
        self._requested: deque[PanelRequest] = deque()  # which the thread has not seen yet
        self._waiting: list[PanelRequest] = []
        self._uploads: list[_Upload] = []
        self._copies: list[_Copy] = []
        self._too_slow: set[str] = set()  # neighbours whose uploads are not waited for again
        self._wake, self._is_closed = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="distgemm-exchange", daemon=True)
        self._thread.start()

    @property
    def has_neighbours(self) -> bool:
        return bool(self._neighbours.addresses)

    def request(self, request: PanelRequest) -> Transfer:
        self._requested.append(request)
        self._wake.set()
        return Transfer(deferred=request.started)

    def begin_job(self) -> None:
        """Forget all panels, as the slots are about to be laid out anew."""
        self.table.withdraw_all()
        self._too_slow.clear()

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._thread.join()

    def _run(self) -> None:
        pause_seconds = _SHORTEST_PAUSE_SECONDS
        while not self._is_closed:
            is_busy = self._waiting or self._uploads or self._copies
            self._wake.wait(pause_seconds if is_busy else None)
            self._wake.clear()
            self.table.attend()
            pause_seconds = min(pause_seconds * _PAUSE_GROWTH, _LONGEST_PAUSE_SECONDS)
            if self._advance():
                pause_seconds = _SHORTEST_PAUSE_SECONDS

    def _advance(self) -> bool:
        """End what is done and start what can be. Returns whether anything has changed."""
        before = (len(self._waiting), len(self._uploads), len(self._copies))
        self._uploads = [upload for upload in self._uploads if not self._end_upload(upload)]
        self._copies = [copy for copy in self._copies if not self._end_copy(copy)]
        while self._requested:
            self._waiting.append(self._requested.popleft())
        count = len(self._waiting)
        self._start_waiting()
        after = (len(self._waiting), len(self._uploads), len(self._copies))
        return after != before or len(self._waiting) < count

    def _start_waiting(self) -> None:
        """Start requests in their order, past those that a neighbour is uploading."""
        neighbours = None
        for request in list(self._waiting):
            try:
                if request.stop.is_set():
                    raise JobCancelled("the job has stopped")
                if request.free is not None and not request.free.is_reached():
                    return
                neighbours = self._neighbours.with_path() if neighbours is None else neighbours
                self._start(request, neighbours)
            except _Busy:
                return
            except _Awaited:
                continue
            except BaseException as error:
                self.table.withdraw(self._backend.address_of(request.array))
                request.started.set_exception(error)
            self._waiting.remove(request)

    def _start(self, request: PanelRequest, neighbours: list[Neighbour]) -> None:
        """Start a copy or an upload. Raises `_Awaited` or `_Busy` if the request has to wait."""
        found = _find(request.name, neighbours)
        for neighbour, table, theirs in found:
            if theirs.is_ready and self._start_copy(request, neighbour, table, theirs):
                return
        if any(self._is_worth_awaiting(request, *item) for item in found):
            raise _Awaited
        if not self._can_upload_more():
            raise _Busy
        entry = self._announce(request)
        if len(_find(request.name, neighbours)) > len(found):
            # Another has taken it at the same moment. If both step back, the next poll decides.
            self.table.withdraw(self._backend.address_of(request.array))
            raise _Awaited
        transfer = request.upload()
        for pending in transfer.slices:
            pending.add_done_callback(lambda _: self._wake.set())
        self._uploads.append(_Upload(transfer, entry))
        request.started.set_result(transfer)

    def _announce(self, request: PanelRequest) -> Entry | None:
        """Say in the table that the slot has lost its panel, and is getting this one."""
        slot = self._backend.address_of(request.array)
        self.table.withdraw(slot)
        place = self._backend.allocator.place_of(slot)
        return self.table.begin(slot, request.name, place) if request.name and place else None

    def _is_worth_awaiting(
        self, request: PanelRequest, neighbour: Neighbour, table: TableReader, theirs: Entry
    ) -> bool:
        if theirs.is_ready or table.is_stalled or neighbour.address in self._too_slow:
            return False
        if request.waiting_since is None:
            request.waiting_since = time.monotonic()
            with contextlib.suppress(NoAnswer):  # the first mapping takes a while, so begin it now
                neighbour.link.view(theirs.place, 0)
        patience_seconds = _PATIENCE_SILENCES * self._neighbours.silence_seconds
        if time.monotonic() - request.waiting_since > patience_seconds:
            self._too_slow.add(neighbour.address)
        return True

    def _can_upload_more(self) -> bool:
        transfers = [upload.transfer for upload in self._uploads]
        slices = sum(not pending.done() for x in transfers for pending in x.slices)
        queued_bytes = sum(x.traffic.total_bytes for x in transfers if not x.slices)
        return slices <= self._upload_threads and queued_bytes < _MOST_QUEUED_BYTES

    def _end_upload(self, upload: _Upload) -> bool:
        """Tell the neighbours of an upload if it has ended, and return whether it has."""
        transfer = upload.transfer
        if not all(pending.done() for pending in transfer.slices):
            return False
        try:
            if (event := transfer.join()) and not event.is_reached():
                return False
            succeeded = True
        except Exception:  # the step that needs the panel raises it too
            succeeded = False
        if upload.entry is not None:
            self.table.end(upload.entry, succeeded)
        return True

    def _start_copy(
        self, request: PanelRequest, neighbour: Neighbour, table: TableReader, theirs: Entry
    ) -> bool:
        """Queue the copy of a neighbour's slot, unless that cannot be mapped."""
        array, backend, stream = request.array, self._backend, self._stream
        size_bytes = span_bytes(array.shape, array.strides, array.itemsize)
        try:
            memory = neighbour.link.view(theirs.place, size_bytes)
        except NoAnswer:
            return False
        slot = backend.address_of(array)
        self.table.withdraw(slot)
        source = backend.as_buffer(memory.address, size_bytes, memory)
        add_copy = request.tracer.begin_copy(
            Stage.UPLOAD, stream, None, size_bytes, over_link=False
        )
        stream.copy(backend.as_buffer(slot, size_bytes, array), source)
        add_copy(end := stream.record_event())
        self._copies.append(_Copy(request, table, theirs, source, end))
        self._wake.set()  # on a CPU it has ended already
        return True

    def _end_copy(self, copy: _Copy) -> bool:
        """Accept a copy that has ended, or queue its request again. Returns whether it has."""
        request = copy.request
        try:
            if not copy.end.is_reached():
                return False
        except RuntimeError as error:
            request.started.set_exception(error)
            return True
        if copy.table.find(copy.entry.name) != copy.entry:  # the slot was reused meanwhile
            self._waiting.insert(0, request)
            return True
        if entry := self._announce(request):
            self.table.end(entry, succeeded=True)
        nbytes = request.array.nbytes
        request.started.set_result(Transfer(traffic=Traffic(nbytes, direct_bytes=nbytes)))
        return True


class _Awaited(Exception):
    """A neighbour is uploading this panel. Later requests may go ahead."""


class _Busy(Exception):
    """This worker is uploading all that it can, so this and all later requests wait."""


def _find(
    name: bytes | None, neighbours: list[Neighbour]
) -> list[tuple[Neighbour, TableReader, Entry]]:
    """Return the neighbours that have a panel or are loading it, with their tables and entries."""
    tables = ((x, x.panels) for x in neighbours if name and x.panels)
    return [(x, table, entry) for x, table in tables if name and (entry := table.find(name))]
