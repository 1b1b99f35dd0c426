"""The interface of an open operand, through which the pipeline reads and writes it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Protocol

from distgemm.backends.base import Array, StreamEvent
from distgemm.core.chunks import Chunks
from distgemm.core.dtypes import DType, HostArray
from distgemm.core.geometry import Box, Shape, layout
from distgemm.core.regions import Region
from distgemm.core.views import View


class NotServed(Exception):
    """This way cannot supply a region of another worker's chunk, so the next one is tried."""


class Fetched(NamedTuple):
    """A region of another worker's chunk, as `array[region]`, which this device can address."""

    array: Array  # keep it until the device has read it
    region: Region
    is_mapped: bool  # whether it is in another process's memory, and has not been copied yet


class ReplicaTarget(Protocol):
    """The memory in which a worker keeps what it reads of another worker's chunk."""

    @property
    def array(self) -> Array: ...

    def fill(self, region: Region, end: StreamEvent | None) -> None:
        """Note that a region of `array` has its values from the event `end` on."""


class OtherWorkersChunk(Protocol):
    """What the pipeline can do with a chunk that is not on this worker."""

    @property
    def is_near(self) -> bool:
        """Whether it is on a device of this host that this worker can copy from."""

    def fetch(self, region: Region) -> Fetched | None:
        """Make a region addressable, or return None if it must be read through the host."""

    def replica(self) -> ReplicaTarget | None:
        """Return where to keep what is read of it, or None if it is not to be kept."""


class Origin(NamedTuple):
    """The chunk on this worker, or its replica, that a fragment's array is a view of."""

    number: int
    holder: str
    region: Region  # of the chunk, which has all that is read
    array: Array


class Fragment(NamedTuple):
    """Where a region meets one chunk: `outer` within the region, and `inner` within the chunk."""

    outer: Region
    array: Array  # the chunk or its replica, or None if this worker has neither
    inner: Region
    remote: OtherWorkersChunk | None = None  # if `array` is None
    place: View | None = None  # within the region, if it is not all of `outer` but a strided part
    origin: Origin | None = None  # if `array` is of an array that workers hold


class HeldChunks(NamedTuple):
    """How an array is stored that workers hold."""

    chunks: Chunks
    dtype: DType

    def strides_of(self, shape: Shape) -> Shape:
        """Return the strides that a chunk of this shape has if its rows are padded."""
        return layout(shape, self.dtype.itemsize, padded=True)


class OperandHandle(ABC):
    """An open operand. Several threads may use it at once.

    Only `read` is required. `read` and `write` are fastest with a view of a staging buffer, which
    is a `Segment`. The other methods let the pipeline skip the staging buffer.
    """

    grain: Shape | None = None  # the shape of the chunks that are best read or written whole
    held: HeldChunks | None = None  # if `fragments` splits by a grid in the handle's coordinates

    @abstractmethod
    def read(self, region: Region, target: HostArray) -> None:
        """Copy a region of the operand into `target`."""

    def write(self, box: Box, source: HostArray) -> None:
        """Copy `source` into a box of the operand."""
        raise PermissionError("an input cannot be written")

    def pinned_view(self, box: Box) -> HostArray | None:
        """Return a view of `box` if it is in page-locked memory, which a GPU copies directly."""
        return None

    def start_direct_copy(self, enqueue: Callable[[], StreamEvent]) -> StreamEvent:
        """Call `enqueue`, which queues a copy from or to a `pinned_view`, and return its event."""
        return enqueue()

    def copies_on_device(self, array: Array) -> bool:
        """Whether the next three methods can take this array, so that it need not pass the host."""
        return False

    def read_on_device(self, region: Region, target: Array) -> None:
        """Copy a region of the operand into device memory, and wait for the copy."""
        raise AssertionError("this operand is not on a device")

    def begin_read_on_device(self, region: Region, target: Array) -> Callable[[], None]:
        """Start `read_on_device` if that takes no waiting. Returns the function that ends it."""
        return partial(self.read_on_device, region, target)

    def write_on_device(self, box: Box, source: Array) -> None:
        """Copy device memory into a box of the operand, and wait for the copy."""
        raise AssertionError("this operand is not on a device")

    def fetch(self, region: Region) -> Fetched | None:
        """Of another worker's chunk, make a region addressable by this device, if that can be."""
        return None

    def fragments(self, region: Region) -> Iterator[Fragment] | None:
        """Split a region by chunk. Returns None unless the chunks are held by workers."""
        return None

    def allocate_chunk(self, box: Box, dtype: DType, strides: Shape) -> Array:
        """Return device memory to compute `box` in, or None unless the result stays there."""
        return None

    def commit_chunk(self, box: Box) -> None:
        """Store the memory from `allocate_chunk`, which the device has finished writing."""
        raise AssertionError("this operand allocates no chunks")

    def sync(self) -> None:
        """Make durable what this host has written."""
        return

    def close(self) -> None:
        """Release the handle. Raises if what was read or written cannot be trusted."""
        return
