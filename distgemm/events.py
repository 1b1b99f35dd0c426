"""What happens to a job. Reports and progress bars are fed by these events alone."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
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


@dataclass(frozen=True)
class Usage:
    """What one task cost its worker."""

    kernel_seconds: float
    traffic_bytes: int
    peak_bytes: int
    relayed_bytes: int
    peer_bytes: int


@dataclass(frozen=True)
class TaskDone:
    job: str
    task: int
    worker: str
    usage: Usage


@dataclass(frozen=True)
class TaskLost:
    """A task's worker left before it finished, or with its result. The task will run again."""

    job: str
    task: int
    worker: str


@dataclass(frozen=True)
class JobEnded:
    job: str
    state: str  # "done", "failed" or "cancelled"
    seconds: float


Event: TypeAlias = JobStarted | TaskDone | TaskLost | JobEnded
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

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def __str__(self) -> str:
        return (
            f"{printable(self.name or self.op)}: {format_seconds(self.seconds)}, "
            f"{format_rate(self.flops, self.seconds)}, {format_count(self.tasks, 'task')} on "
            f"{format_count(self.workers, self.backend + ' worker')}, "
            f"{format_bytes(self.traffic_bytes)} moved, peak {format_bytes(self.peak_bytes)}"
        )


class Tally:
    """Listens to one job, and has its `report` once the job is done."""

    def __init__(self) -> None:
        self.report: Report | None = None
        self._workers: set[str] = set()
        self._tasks: set[int] = set()
        self._usages: list[Usage] = []
        self._retries = 0

    def __call__(self, event: Event) -> None:
        match event:
            case JobStarted():
                self._start = event
            case TaskDone():
                self._workers.add(event.worker)
                self._tasks.add(event.task)
                self._usages.append(event.usage)
            case TaskLost():
                self._retries += 1
            case JobEnded(state="done"):
                self.report = Report(
                    op=self._start.op,
                    name=self._start.name,
                    backend=self._start.backend,
                    precision=self._start.precision,
                    workers=len(self._workers),
                    tasks=self._start.tasks,
                    tasks_resumed=self._start.tasks - len(self._tasks),
                    retries=self._retries,
                    flops=self._start.flops,
                    seconds=event.seconds,
                    kernel_seconds=sum(usage.kernel_seconds for usage in self._usages),
                    traffic_bytes=sum(usage.traffic_bytes for usage in self._usages),
                    peak_bytes=max((usage.peak_bytes for usage in self._usages), default=0),
                    relayed_bytes=sum(usage.relayed_bytes for usage in self._usages),
                    peer_bytes=sum(usage.peer_bytes for usage in self._usages),
                )
