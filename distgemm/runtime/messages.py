"""What a client and its workers say to each other, and the numbers that they must agree on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from distgemm.backends.base import Device
from distgemm.backends.capabilities import Capabilities
from distgemm.core.chunks import Chunks
from distgemm.core.dtypes import DType
from distgemm.core.geometry import Box
from distgemm.core.units import KiB
from distgemm.planning.hardware import Rates
from distgemm.planning.op import Op
from distgemm.planning.schedule import TileSchedule
from distgemm.transport.base import OperandRef
from distgemm.transport.neighbours.link import socket_of

HEARTBEATS_PER_SILENCE = 5  # how many heartbeats the client sends in `silence_seconds`
LEAST_HOST_BYTES = 256 * KiB  # to stage in: four buffers of 64 KiB, for one thread
IDLE_SECONDS = 10.0  # after which a worker frees its working memory, and so its recordings
MOST_REPLAYED_SECONDS = 0.25  # a longer task is not recorded
# What a client sends directly to a worker of its host: an attempt to begin, chunks to free by their
# keys, or the name of an array whose chunks to free.
BEGIN, FREE, DROP = "begin", "free", "drop"

# An operand of a replay: its ref's `replay_name` if it has one, and else the pickled ref.
ReplayOperand: TypeAlias = str | bytes

# The start and stop of each run of tile or chunk numbers that a task is to do.
TaskRanges: TypeAlias = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Settings:
    """What a client tells a worker when it opens a context there."""

    engine: str  # its id
    client: str  # the id by which the scheduler knows the engine's Dask client
    backend: str
    ipc_server: str  # the address of the client's socket, for workers on its host
    cores: int  # this worker's share of its host
    host_memory_bytes: int | None  # for staging buffers
    dask_limit_bytes: int | None
    silence_seconds: float  # after which the client gives a worker up
    monitored: bool  # whether to read sensors and trace tasks
    takes_turns: bool  # whether it keeps to one memory limit with the other engines that do


@dataclass(frozen=True)
class Profile:
    """What a worker answers once its context is open: its device, and what that can do."""

    token: str  # tells this context from an earlier one at the same address
    device: Device
    capabilities: Capabilities
    rates: Rates
    reaches_client: bool  # whether it could connect to the client's IpcServer
    dask_limit_bytes: int | None
    host: str  # equal for the workers that can reach each other's memory


def topic_of(engine: str) -> str:
    """Return the topic of the Dask events by which workers on other hosts report to an engine."""
    return f"distgemm-{engine}"


def replay_socket_of(engine: str, worker: str) -> str:
    """Return the address at which a worker replays tasks for an engine on its host."""
    return f"{socket_of(engine, worker)}-replay"


@dataclass(frozen=True)
class Compute:
    """Compute tiles of `schedule` from `sources`, and write them to `sink`."""

    job: str
    sources: tuple[OperandRef, ...]
    sink: OperandRef
    schedule: TileSchedule
    memory_bytes: int  # the limit, which also binds memory that is kept from earlier tasks
    part: int = 0  # which range of K, if K is split
    journaled: bool = False  # whether the client wants to hear of each tile once it is written
    shrunk: bool = False  # whether `schedule` has fewer slots than the plan, for a smaller worker
    workers: int = 1  # that the tiles are meant for
    recorded_as: int | None = None  # the number under which to record its tasks, for replays

    def boxes(self, numbers: range) -> Iterator[Box]:
        """Yield the box of the output that each of these tiles covers."""
        op = self.schedule.grid.op
        return (op.region(op.output, tile, range(0)) for tile in self.schedule.boxes(numbers))


@dataclass(frozen=True)
class Copy:
    """Copy chunks from the one source to `sink`, by way of the device."""

    job: str
    sources: tuple[OperandRef, ...]
    sink: OperandRef
    chunks: Chunks
    dtype: DType

    def boxes(self, numbers: range) -> Iterator[Box]:
        return map(self.chunks.box, numbers)


@dataclass(frozen=True)
class Reduce:
    """Add up the parts of a split K, chunk by chunk. The last sources are the addends."""

    job: str
    sources: tuple[OperandRef, ...]
    sink: OperandRef
    chunks: Chunks
    op: Op  # which merges the parts and has the epilogue
    checked: bool = False  # whether each total is computed twice and compared

    def boxes(self, numbers: range) -> Iterator[Box]:
        return map(self.chunks.box, numbers)


# What all tasks of one round of a job have in common. Each gets its own TaskRanges beside it.
TaskMessage: TypeAlias = Compute | Copy | Reduce
