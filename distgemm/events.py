"""What happens to a job. Reports and progress bars are fed by these events alone."""

import json
import operator
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeAlias

from distgemm.units import format_bytes, format_count, format_rate, format_seconds, printable


@dataclass(frozen=True)
class JobStarted:
    job: str
    name: str | None
    op: str
    backend: str
    precision: str
    tasks: int
    flops: int
    verified: bool = False


@dataclass(frozen=True)
class Usage:
    """What one task cost its worker."""

    kernel_seconds: float
    traffic_bytes: int
    peak_bytes: int
    relayed_bytes: int
    peer_bytes: int
    retries: int = 0  # by the worker itself: for lack of memory, or of a tile that was wrong
    shrunk: bool = False  # whether it had to do with less memory than was planned
    mismatches: int = 0  # tiles that were wrong at first
    recomputed: int = 0  # tiles, be it only to make sure

    def __add__(self, other: "Usage") -> "Usage":
        sums = Usage(*map(operator.add, vars(self).values(), vars(other).values()))
        peak_bytes = max(self.peak_bytes, other.peak_bytes)
        return replace(sums, peak_bytes=peak_bytes, shrunk=self.shrunk or other.shrunk)


@dataclass(frozen=True)
class JobResumed:
    """It goes on from a journal, under the plan that it began with."""

    job: str
    tasks: int  # of that plan
    tasks_done: int
    tiles_done: int


@dataclass(frozen=True)
class TaskDone:
    job: str
    task: int
    worker: str
    usage: Usage


@dataclass(frozen=True)
class TaskLost:
    """A task failed, or its worker left before it finished or with its result. It runs again."""

    job: str
    task: int
    worker: str
    cause: str
    mismatch: bool = False  # whether the worker kept getting a tile wrong


@dataclass(frozen=True)
class PiecesRebuilt:
    """Pieces of a resident operand were lost, and have been made again."""

    job: str
    pieces: int


@dataclass(frozen=True)
class JobEnded:
    job: str
    state: str  # "done", "failed" or "cancelled"
    seconds: float


Event: TypeAlias = JobStarted | JobResumed | TaskDone | TaskLost | PiecesRebuilt | JobEnded
Listener: TypeAlias = Callable[[Event], None]


@dataclass(frozen=True)
class Report:
    """What a finished job did."""

    op: str
    name: str | None
    backend: str
    precision: str
    workers: int
    tasks: int
    tasks_resumed: int
    retries: int
    flops: int
    seconds: float
    kernel_seconds: float
    traffic_bytes: int
    peak_bytes: int
    relayed_bytes: int = 0
    peer_bytes: int = 0
    tiles_resumed: int = 0
    tasks_shrunk: int = 0
    pieces_rebuilt: int = 0
    verified: bool = False
    tiles_recomputed: int = 0
    mismatches: dict[str, int] = field(default_factory=dict, hash=False)  # by worker

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    @property
    def rate(self) -> str:
        """Of the tasks that were not resumed."""
        share = 1 - self.tasks_resumed / self.tasks if self.tasks else 1
        return format_rate(self.flops * share, self.seconds)

    @property
    def notes(self) -> list[str]:
        """What was out of the ordinary."""
        notes = {
            f"{format_count(self.tiles_resumed, 'tile')} resumed": self.tiles_resumed,
            f"{self.retries} retried": self.retries,
            f"{format_count(self.tasks_shrunk, 'task')} shrunk for lack of memory": (
                self.tasks_shrunk
            ),
            f"{format_count(self.pieces_rebuilt, 'resident piece')} rebuilt": self.pieces_rebuilt,
            "verified": self.verified,
            **{
                f"{format_count(count, 'wrong tile')} from {printable(worker)} recomputed": count
                for worker, count in self.mismatches.items()
            },
        }
        return [note for note, applies in notes.items() if applies]

    def __str__(self) -> str:
        return (
            f"{printable(self.name or self.op)}: {format_seconds(self.seconds)}, "
            f"{self.rate}, {format_count(self.tasks, 'task')} on "
            f"{format_count(self.workers, self.backend + ' worker')}, "
            f"{format_bytes(self.traffic_bytes)} moved, peak {format_bytes(self.peak_bytes)}"
        ) + "".join(f"; {note}" for note in self.notes)


class Tally:
    """Listens to one job, and has its `report` once the job is done."""

    def __init__(self) -> None:
        self.report: Report | None = None
        self._workers: set[str] = set()
        self._usages: list[Usage] = []
        self._mismatches: Counter[str] = Counter()
        self._retries = self._rebuilt = 0

    def __call__(self, event: Event) -> None:
        match event:
            case JobStarted():
                self._start, self._resumed = event, JobResumed(event.job, event.tasks, 0, 0)
            case JobResumed():
                self._resumed = event
            case TaskDone():
                self._workers.add(event.worker)
                self._retries += event.usage.retries
                self._mismatches[event.worker] += event.usage.mismatches
                self._usages.append(event.usage)
            case TaskLost():
                self._retries += 1
                self._mismatches[event.worker] += event.mismatch
            case PiecesRebuilt():
                self._rebuilt += event.pieces
            case JobEnded(state="done"):
                self.report = Report(
                    op=self._start.op,
                    name=self._start.name,
                    backend=self._start.backend,
                    precision=self._start.precision,
                    workers=len(self._workers),
                    tasks=self._resumed.tasks,
                    tasks_resumed=self._resumed.tasks_done,
                    retries=self._retries,
                    flops=self._start.flops,
                    seconds=event.seconds,
                    kernel_seconds=sum(usage.kernel_seconds for usage in self._usages),
                    traffic_bytes=sum(usage.traffic_bytes for usage in self._usages),
                    peak_bytes=max((usage.peak_bytes for usage in self._usages), default=0),
                    relayed_bytes=sum(usage.relayed_bytes for usage in self._usages),
                    peer_bytes=sum(usage.peer_bytes for usage in self._usages),
                    tiles_resumed=self._resumed.tiles_done,
                    tasks_shrunk=sum(usage.shrunk for usage in self._usages),
                    pieces_rebuilt=self._rebuilt,
                    verified=self._start.verified,
                    tiles_recomputed=sum(usage.recomputed for usage in self._usages),
                    mismatches=dict(+self._mismatches),
                )
