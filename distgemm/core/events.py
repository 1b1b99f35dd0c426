"""The events of a job, from which reports, progress bars, the dashboard and metrics are made."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, TypeAlias, TypedDict


class Stage(IntEnum):
    """A stage of the worker's pipeline."""

    READ = 0  # from an operand into a staging buffer
    UPLOAD = 1
    COMPUTE = 2
    DOWNLOAD = 3
    WRITE = 4


STAGES = tuple(stage.name.lower() for stage in Stage)
HEARTBEAT_KEY = "distgemm"  # of a `Reading`, among the metrics that Dask's workers send

# In `Usage.transports`, beside the names of the inputs: the result, the parts of split K, and what
# a product's task writes, which is one or the other.
OUT, PARTS, TILES = "out", "parts", "tiles"


class PeerRates(TypedDict):
    """How fast a worker copies from the devices of the other workers of its host, as probed."""

    slowest: str  # the address of the one from which it copies slowest
    slowest_bytes_per_second: float  # 0 if that goes through the host
    fastest_bytes_per_second: float


class Reading(TypedDict, total=False):
    """The sensors of a worker and its device, at one moment."""

    name: str
    host: str
    backend: str
    device: str
    gpu: str  # its UUID
    cores: int  # of a CPU worker
    working_bytes: int  # of the engines' working memory
    limit_bytes: int  # on that
    replica_bytes: int  # in its copies of other workers' resident chunks
    peer_rates: PeerRates
    used_bytes: int  # of the whole GPU, or by the process of a CPU worker
    total_bytes: int
    utilization: float
    celsius: float
    fault: str  # why its GPU can no longer be used


class Trace(TypedDict):
    """Where a task's time went."""

    seconds: float
    flops: float  # 0 where the worker cannot tell
    spans: Sequence[bytes]  # by stage, packed, and counted from the task's start
    busy_seconds: Sequence[float]  # by stage
    link_bytes: Sequence[int]  # uploaded and downloaded
    reading: Reading


class Advance(NamedTuple):
    """How far a running task has come."""

    share: float = 0.0  # of its work
    flops: float = 0.0  # 0 where the worker cannot tell
    is_measured: bool = False  # False until a step has ended, by which the next ones are judged


class TileLayout(TypedDict):
    """How a job's tiles form a batch of matrices, and which task has which, for the dashboard."""

    batches: int
    rows: int
    columns: int
    order: Sequence[int]  # the fields of a `TileOrder`
    tasks: int
    starts: Sequence[int] | None  # of each task and the end of the last, unless they are even
    flops: float
    seconds: float  # the part of the job's predicted time that these tasks account for
    follows: bool  # whether they wait for all earlier tasks, or else run beside the layout before


class OperandInfo(TypedDict):
    """An operand or a result, as the dashboard describes it."""

    name: str
    shape: Sequence[int]
    dtype: str
    memory_kind: str
    path: str | None


@dataclass(frozen=True)
class JobListed:
    """A job of a job file has a new status, without having been submitted.

    The first such events give the file's order. If it runs, it is submitted under the same id.
    """

    job: str
    name: str
    op: str
    file: str  # the id of this run of the file
    file_name: str
    status: str  # "waiting", "skipped", "blocked", "failed" or "cancelled"
    reason: str


@dataclass(frozen=True)
class JobSubmitted:
    """A job has been planned and accepted, but may have to wait."""

    job: str
    name: str | None
    op: str
    backend: str
    precision: str
    operands: Sequence[OperandInfo]  # the result is the last
    tile_layouts: Sequence[TileLayout]
    predicted_seconds: float | None


@dataclass(frozen=True)
class JobStarted:
    """A job has begun to run."""

    job: str
    name: str | None
    op: str
    backend: str
    precision: str
    tasks: int
    flops: int
    verified: bool = False  # whether its tiles are checked


@dataclass(frozen=True)
class Usage:
    """What one task cost its worker."""

    kernel_seconds: float
    traffic_bytes: int
    peak_bytes: int
    relayed_bytes: int
    peer_bytes: int
    retries: int = 0  # by the worker itself, after memory ran out or a tile was wrong
    shrunk: bool = False  # whether it had to do with less memory than was planned
    mismatches: int = 0  # tiles that were wrong at first
    recomputed: int = 0  # tiles that a check had computed again, wrong or not
    trace: Trace | None = None
    native: int = 0  # tiles that could not be emulated
    overflowed: bool = False  # whether a finite sum has been rounded to float16's infinity
    transports: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by operand
    upload_bytes: int = 0  # from the host to its device
    direct_bytes: int = 0  # straight from the device memory of another process
    recorded: bool = False  # whether the worker can replay the task

    def __add__(self, other: "Usage") -> "Usage":
        """Return the usage of both, without a trace."""
        sums = {
            key: value + vars(other)[key]
            for key, value in vars(self).items()
            if key not in ("trace", "transports")
        }
        sums["peak_bytes"] = max(self.peak_bytes, other.peak_bytes)
        sums["shrunk"] = self.shrunk or other.shrunk
        sums["overflowed"] = self.overflowed or other.overflowed
        transports = sums["transports"] = dict(self.transports)
        for operand, names in other.transports.items():
            transports[operand] = sorted({*names, *transports.get(operand, ())})
        return Usage(**sums)


@dataclass(frozen=True)
class JobResumed:
    """A job continues from a journal, under the plan that it began with."""

    job: str
    tasks: int  # of that plan
    tasks_done: int
    tiles_done: int
    tile_layouts: Sequence[TileLayout] = ()
    done: Sequence[int] = ()  # the numbers of the tasks that were done


@dataclass(frozen=True)
class TaskSent:
    """A task has been sent to a worker."""

    job: str
    task: int
    worker: str  # its address, here and in the other events
    worker_name: str


@dataclass(frozen=True)
class TaskAdvanced:
    """The worker of a task that takes a while is computing or moving data."""

    job: str
    task: int
    worker: str
    advance: Advance


@dataclass(frozen=True)
class TaskDone:
    """A worker has finished a task."""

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
    overtaken: bool = False  # whether it has run again already, because it was overdue
    is_worker_lost: bool = False


@dataclass(frozen=True)
class TaskOvertaken:
    """An overdue task ran on several workers, and another finished it before this one."""

    job: str
    task: int
    worker: str


@dataclass(frozen=True)
class TasksShrunk:
    """So many tasks of a round have run in less memory than was planned, finished or not."""

    job: str
    tasks: int


@dataclass(frozen=True)
class RecomputingAdvanced:
    """A worker has advanced in computing lost chunks again, for which the job's own tasks wait."""

    job: str
    worker: str


@dataclass(frozen=True)
class ChunksRecomputed:
    """Chunks of a resident operand were lost, and have been computed again."""

    job: str
    chunks: int


@dataclass(frozen=True)
class ProgressSaved:
    """A job that is about to end unfinished has kept a journal, from which a rerun goes on."""

    job: str


@dataclass(frozen=True)
class JobEnded:
    """A job is over. This is its last event."""

    job: str
    state: str  # "done", "failed" or "cancelled"
    seconds: float
    cause: str | None = None  # why it failed or was cancelled
    by_signal: bool = False  # whether a signal has cancelled it


Event: TypeAlias = (
    JobListed
    | JobSubmitted
    | JobStarted
    | JobResumed
    | TaskSent
    | TaskAdvanced
    | TaskDone
    | TaskLost
    | TaskOvertaken
    | TasksShrunk
    | RecomputingAdvanced
    | ChunksRecomputed
    | ProgressSaved
    | JobEnded
)
Listener: TypeAlias = Callable[[Event], None]
