"""The board on the scheduler: it takes all clients' events, and answers viewers and commands."""

import asyncio
import json
import logging
import math
import secrets
from collections import OrderedDict
from typing import Any

from distgemm.core import dask_internals
from distgemm.core.events import HEARTBEAT_KEY, Reading
from distgemm.monitor import wire
from distgemm.monitor.board import Board

_log = logging.getLogger("distgemm")

CLUSTER_STOPPED = "its cluster was stopped"
_FRESH_SECONDS = 0.25  # all viewers share one overview for at least this long
_MAX_LOAD = 0.05  # the fraction of the scheduler's time that making overviews may take
_REFRESH_SECONDS = 5.0  # how often events lead to a refresh, when nobody is watching
_MAX_ENGINES = 4096
# A page asks more often than this, even from a background tab, whose timers a browser slows.
_VIEWER_SECONDS = 2.5
_CLIENT_SECONDS, _POLL_SECONDS = 3.0, 0.05  # for clients to end their jobs when the cluster stops
MOST_WIND_UP_SECONDS = _CLIENT_SECONDS + _VIEWER_SECONDS


class Monitor:
    """The scheduler's extension that holds the board. It runs on the scheduler's event loop."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self.board = scheduler, Board()
        self._id = secrets.token_hex(4)  # by which a viewer tells this board from an earlier one
        self._latest_batches: OrderedDict[str, int] = OrderedDict()  # their numbers, by engine
        self._cancel_requests: set[str] = set()  # the ids that `distgemm cancel` has named
        self._is_stopping = self._is_final = False
        # The latest overview: its jobs, the text of all else, and the whole text once it is wanted.
        self._entries: list[dict[str, Any]] = []
        self._rest = self._whole = ""
        self._fresh_until = self._refreshed_at = self._viewed_at = 0.0

    def receive(
        self, engine: str, client: str, number: int, lag: float, batch: bytes
    ) -> tuple[float, list[str], bool]:
        """Apply a batch of events of an engine whose clock is `lag` seconds behind the scheduler's.

        An engine numbers its batches, so one that arrives twice counts once. Return the time of
        arrival, by which the engine checks its lag; the ids of the jobs that clients are to cancel;
        and whether the cluster is stopping.
        """
        now, latest = wire.now(), self._latest_batches.pop(engine, -1)
        self._latest_batches[engine] = max(latest, number)
        if len(self._latest_batches) > _MAX_ENGINES:
            self._latest_batches.popitem(last=False)
        try:
            for at, event in wire.unpack(batch) if number > latest and not self._is_final else ():
                self.board.add_event(event, at + lag, client)
            if now - self._refreshed_at > _REFRESH_SECONDS:
                self.refresh()
        except Exception:
            _log.exception("the dashboard has missed some events")
        entries = (self.board.entry(job_id, now) for job_id in self._cancel_requests)
        self._cancel_requests = {x["id"] for x in entries if x and x["ended"] is None}
        return now, list(self._cancel_requests), self._is_stopping

    def refresh(self) -> float:
        """Update the board's workers and clients from the scheduler, and return the time."""
        workers: dict[str, Reading] = {
            address: Reading(name=name) | (reading or Reading())
            for address, name, reading in dask_internals.worker_metrics(
                self._scheduler, HEARTBEAT_KEY
            )
        }
        self._refreshed_at = wire.now()
        self.board.update_members(
            workers, dask_internals.client_ids(self._scheduler), self._refreshed_at
        )
        return self._refreshed_at

    def overview(self, since: str = "") -> str:
        """Return the text of jobs.json, which is cached for all viewers.

        A viewer may give the `revision` of an earlier answer as `since`. The jobs of job files that
        have not changed since then are left out.
        """
        self._viewed_at = start = wire.now()
        if start > self._fresh_until:
            overview = self.board.overview(self.refresh())
            self._entries, self._whole = overview.pop("jobs"), ""
            revision = f"{self._id}-{self.board.files.revision}"
            self._rest = _json(overview | {"revision": revision, "is_final": self._is_final})
            self._fresh_until = start + max(_FRESH_SECONDS, (wire.now() - start) / _MAX_LOAD)
        board_id, _, known = since.partition("-")
        if board_id == self._id and known.isdecimal():
            newest = float(known)
            return self._with_jobs(
                [x for x in self._entries if x.get("revision", math.inf) > newest]
            )
        self._whole = self._whole or self._with_jobs(self._entries)
        return self._whole

    def detail(self, job_id: str, first_worker: str | None) -> str:
        """Return the text of job.json."""
        return _json(self.board.detail(job_id, wire.now(), first_worker))

    def jobs(self) -> str:
        """Return the list of jobs that jobs.json has, as JSON and up to date."""
        return _json(list(self.board.entries(self.refresh())))

    def cancel(self, job_id: str) -> str:
        """Note that a job is to be cancelled. Return its entry as JSON, or null if it has none."""
        if (entry := self.board.entry(job_id, self.refresh())) is not None:
            self._cancel_requests.add(job_id)
        return _json(entry)

    async def wind_up(self, waits_for_clients: bool) -> None:
        """End the open jobs as the cluster stops, and let any viewer see the end.

        If it `waits_for_clients`, they first get a moment to end their jobs themselves, so that
        their errors name the cause too.
        """
        if self._is_stopping:
            return
        self._is_stopping, deadline = True, wire.now() + _CLIENT_SECONDS * waits_for_clients
        while self.refresh() < deadline and self.board.has_open_jobs:
            await asyncio.sleep(_POLL_SECONDS)
        self.board.end_open_jobs(CLUSTER_STOPPED, wire.now())
        self._is_final, self._fresh_until = True, 0.0
        if wire.now() - self._viewed_at < _VIEWER_SECONDS:
            await asyncio.sleep(_VIEWER_SECONDS)

    def _with_jobs(self, entries: list[dict[str, Any]]) -> str:
        return f'{self._rest[:-1]},"jobs":{_json(entries)}}}'


def _json(value: Any) -> str:
    return json.dumps(value, allow_nan=False, separators=(",", ":"))
