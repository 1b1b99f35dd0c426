"""What a back end has: memory (`Backend`), copies (`Stream`) and arithmetic (`DeviceOps`)."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from distgemm.backends import host_limits
from distgemm.backends.allocator import Allocator
from distgemm.backends.arguments import Activation, Limb, Tolerance, Window
from distgemm.backends.capabilities import Capabilities
from distgemm.backends.implicit_layout import Terms
from distgemm.backends.ranking import Search, Vectors
from distgemm.core.dtypes import DType, HostArray
from distgemm.core.geometry import Shape
from distgemm.core.regions import Region

# A NumPy or CuPy array. Shared code takes views of it, and leaves its elements to `DeviceOps`.
Array: TypeAlias = Any


@dataclass(frozen=True)
class Device:
    """The name and the memory of the GPU, or the host, that a worker computes on."""

    name: str
    identity: str  # equal for the workers that share it
    total_bytes: int
    free_bytes: int
    is_unified: bool = False  # whether it is a GPU whose memory is the host's

    @classmethod
    def in_host_memory(cls, name: str, identity: str, is_unified: bool = False) -> "Device":
        """Return a device that has the host's memory, within this process's limits."""
        total_bytes = host_limits.total_bytes()
        free_bytes = min(total_bytes, host_limits.available_bytes())
        return cls(name, identity, total_bytes, free_bytes, is_unified)


class StreamEvent(Hashable, Protocol):
    """A point in a stream's work, like a CUDA event."""

    def wait(self) -> None:
        """Block until the stream has finished the work before this event."""

    def spin(self) -> None:
        """Do as `wait`, but keep the core and its caches awake for what follows."""

    def is_reached(self) -> bool:
        """Whether the stream has finished the work before this event."""

    def seconds_since(self, earlier: Any) -> float:
        """Return the device's time between two events that have both been reached."""


class Stream(Protocol):
    """A queue of work, like a CUDA stream: it runs in order, perhaps after the call returns."""

    def wait_event(self, event: Any) -> None:
        """Hold this stream's later work back until `event`, of any stream, is reached."""

    def copy(self, target: Array, source: Array) -> None:
        """Copy to or from page-locked host memory, or from another process's device memory."""

    def gather(self, target: Array, outer: Region, source: Array, inner: Region) -> None:
        """Set `target[outer] = source[inner]`, where the device can address both arrays."""

    def record_event(self) -> StreamEvent:
        """Return an event at the end of the work queued so far."""


class DeviceOps(Protocol):
    """The arithmetic that every back end has, queued on `stream`.

    It allocates no device memory, and only one thread at a time may use it.

    In a convolution's arrays, `g` is the group, `n` the image, `c` the channel and `m` the filter;
    `Window` explains taps, positions and places. A *segment* is (block row, first block, number of
    blocks): consecutive blocks of one block row of a sparse matrix. `columns` gives each block's
    block column.
    """

    @property
    def stream(self) -> Stream: ...

    @property
    def overflowed(self) -> bool:
        """Whether finished work has rounded a finite sum to float16's Inf since `begin_job`."""

    def start_event(self) -> StreamEvent:
        """Return an event just before the next arithmetic, for timing it.

        The event is valid only once a later one has been recorded on `stream`.
        """

    def begin_job(self, workspace: Array) -> None:
        """Give BLAS its workspace, and forget the overflows so far."""

    def forget_overflows(self) -> None:
        """Do only the second half of `begin_job`, for work that has no product."""

    def multiply(self, out: Array, a: Array, b: Array, add: float, precision: str) -> None:
        """Set `out = a @ b + add * out`, without reading `out` if `add` is 0.

        Batch axes of length 1 broadcast. Parts of consecutive products may run at the same time. So
        if the previous product wrote to the memory of `out`, then either `out` must be the same
        view, or another operation or a `wait_event` that orders them must lie between the two.
        """

    def multiply_finished(
        self,
        out: Array,
        a: Array,
        b: Array,
        alpha: float,
        bias: Array,
        activation: Activation | None,
    ) -> bool:
        """Set `out = activation(alpha * a @ b + bias)` in one kernel, or return False.

        It does nothing if the back end has no such kernel, or gains nothing by it. The factors are
        16-bit. `out` has their type, or is float32 if there is no activation. `bias` is None, or a
        vector with one value for each column.
        """

    def multiply_symmetric(self, out: Array, a: Array, add: bool) -> None:
        """Do as `multiply` for `a` and its transpose, by computing one triangle and mirroring it.

        Both are float32 or float64 matrices. If `add` is true, `out` is symmetric already.
        """

    def multiply_groups(
        self, out: Array, a: Array, b: Array, ends: HostArray, add: bool, precision: str
    ) -> None:
        """Do as `multiply` for each group of the rows of `out` and `a`, with its matrix of `b`.

        `ends` has the row at which each group ends. None is empty.
        """

    def combine(
        self,
        out: Array,
        x: Array,
        alpha: complex = 1,
        *,
        times: Array = None,
        plus: Array = None,
        beta: complex = 1,
        conjugate: bool = False,
    ) -> None:
        """Set `out = alpha * x * times + beta * plus`, elementwise.

        The operands have the rank of `out` and any types, and may be `out` itself. The arithmetic
        is modulo 2^64 if `out` is an integer, and otherwise in double precision, rounded once.
        `conjugate` applies to `x`.
        """

    def scale(self, out: Array, x: Array, rows: Array, columns: Array) -> None:
        """Set the floating-point `out` to `x * rows * columns`, with the rules of `combine`.

        The scales are real, and either may be None.
        """

    def finish(
        self,
        out: Array,
        x: Array,
        alpha: complex,
        c: Array,
        beta: complex,
        bias: Array,
        activation: Activation | None,
    ) -> None:
        """Set the floating-point `out` to `activation(alpha * x + beta * c + bias)`, rounded once.

        The operands are as for `combine`, and `c` and `bias` may be None. The arithmetic is in
        double precision, or for a 16-bit `out` at least in single.
        """

    def is_finite(self, x: Array) -> bool:
        """Whether `x` has neither an infinity nor a NaN. It blocks until the device answers."""

    def extract(self, out: Array, x: Array, limb: Limb) -> None:
        """Set `out` to one limb of each of the integers in `x`."""

    def fill(self, out: Array, value: int) -> None:
        """Set every element of `out` to `value`."""

    def expand(self, out: Array, x: Array, windows: Sequence[Window], padding: Array) -> None:
        """Copy windows (im2col): `out[g, n, c, *tap, *position] = x[g, n, c, *place]`.

        Places outside `x` give the one element of `padding`, or zero if that is None.
        """

    def fold(self, out: Array, x: Array, windows: Sequence[Window], plus: Array) -> None:
        """Sum windows (col2im): set `out = plus`, and add each element of `x` at its tap's place.

        `x` has the axes `[g, n, m, *tap, *position]`. `plus` broadcasts, and may be None or `out`.
        Unless the back end `correlates`, the type of `out` is at least as wide as that of `x`.
        """

    def take(self, out: Array, x: Array, segments: Array, columns: Array) -> None:
        """Gather blocks into a dense batch: `out[i, s] = x[columns[start + s]]` for segment `i`.

        Slots from the segment's length on are zero. If `columns` is None, it takes `x[start + s]`.
        """

    def add_rows(self, out: Array, x: Array, segments: Array) -> None:
        """Add `x[i]` to the block row of `out` that segment `i` names. No row may occur twice."""

    def multiply_rows(
        self, out: Array, blocks: Array, b: Array, segments: Array, columns: Array, add: bool
    ) -> None:
        """Set each block row of `out` to its blocks times their rows of `b`, or `add` that to it.

        There is a segment for each block row, in order, and each begins where the one before ends.
        However long it is, its sum is as accurate as a short one. The factors are floating-point
        and contiguous. `b` has whole blocks of rows, and may have more columns than `out`.
        """

    def add_entries(
        self, out: Array, blocks: Array, b: Array, segments: Array, columns: Array
    ) -> None:
        """Add to each segment's block row of `out` its blocks times their rows of `b`.

        Elements of the blocks that are +0 are left out, so they make no NaN of an infinity in `b`.
        The blocks and the rows of `out` and `b` are contiguous. No two segments have the same row.
        """

    def project(
        self,
        out: Array,
        x: Array,
        v: Array,
        scale: complex = 1,
        add: bool = False,
        *,
        minus: Array = None,
        conjugate: bool = False,
    ) -> None:
        """Form weighted sums of rows, for verification: see ops/common/projection.py.

        `out[*row] = scale * sum((x - minus)[*row, t] * v[*row, t] for every t)`, or with `add` that
        is added to `out`. `out` and the weights `v` have a last axis of lanes. Axes of length 1
        broadcast. Only integers have a `minus`.
        """

    def project_blocks(
        self,
        out: Array,
        blocks: Array,
        v: Array,
        segments: Array,
        columns: Array,
        scale: complex,
        conjugate: bool,
    ) -> None:
        """Add to `out` the weighted sums of the rows of each segment's blocks, as `project` would.

        `out` and `v` have the axes (matrix, block, row, lane).
        """

    def judge(self, verdict: Array, sums: Array, x: Array, v: Array, tolerance: Tolerance) -> None:
        """Compare the weighted row sums of the tile `x` with the expected `sums`.

        The outcome joins that in `verdict`, the words of a `Verdict`, which start as zeros.
        """

    # The search for the best vectors, which ranking.py explains. A *list* is a row of entries, in
    # their order.

    def prepare_vectors(self, vectors: Vectors, around: Array) -> None:
        """Fill the `summary` of some vectors, and their `factor` unless that is their `values`.

        If the queries `around` are given, the centre is taken off the factor. Each of its elements
        is the median of three queries' finite ones.
        """

    def search_vectors(
        self,
        best: Array,
        queries: Vectors,
        database: Vectors,
        search: Search,
        scratch: Sequence[Array],
    ) -> None:
        """Put into the list `best` of each query those vectors that rank before its last entry.

        The lists have only lower indices than the vectors. Of the two buffers in `scratch`, the
        first holds the queries' keys with at least one block, and the second `KEYS_PER_BLOCK` for
        each block.
        """

    def score_sample(
        self,
        best: Array,
        listed: Array,
        queries: Vectors,
        database: Vectors,
        search: Search,
        stride: int,
    ) -> None:
        """Do as `search_vectors` for a few vectors, of which it needs only the `values`.

        For query i, those are the ones in row i of `listed`, and each whose number within the panel
        is i modulo `stride`.
        """

    def merge_best(self, out: Array, x: Array, y: Array) -> None:
        """Set each list of `out` to the best of those in `x` and `y`, which lie elsewhere."""

    def close(self) -> None:
        """Release the handles of the BLAS library."""


class GpuOps(DeviceOps, Protocol):
    """The further arithmetic that a back end has only if its `Capabilities` say so."""

    def correlate(
        self,
        out: Array,
        x: Array,
        w: Array,
        windows: Sequence[Window],
        *,
        transposed: bool,
        plus: Array,
        zero_point: Array,
        activation: Activation | None = None,
    ) -> None:
        """Compute a convolution, or a transposed one, directly: without a matrix product.

        `out[g, n, m]` is `plus` and the sum over `c` of `x[g, n, c] - zero_point` convolved with
        `w[g, m, c]`. The sums have the type of `w`, or float32 if that has 16 bits. An `activation`
        applies before they are rounded, and needs float32 sums and a 16-bit `out`.
        """

    def begin_is_finite(self, x: Array) -> Callable[[], bool]:
        """Queue `is_finite`, and return the function that waits for its answer.

        More work may be queued before that is called, but no other such question.
        """

    def multiply_scaled(
        self, out: Array, a: Array, b: Array, alpha: complex, scale_a: Array, scale_b: Array
    ) -> bool:
        """Set `out = alpha * (scale_a * a) @ (b * scale_b)` in one kernel, or return False.

        The factors are FP8, as `multiply` takes them: with contiguous terms, and all edges
        multiples of 16. Either scale may be None.
        """

    def multiply_blocks(
        self, out: Array, blocks: Array, b: Array, segments: Array, columns: Array, add: bool
    ) -> None:
        """Set each segment's block row of `out` to its blocks times their rows of `b`, or add.

        The factors are contiguous, and of one of the back end's `block_factors`. Rows past the end
        of `b` count as zero. `out` lacks the columns of `b` that are only padding, but its rows are
        as far apart, in elements, as those of `b`.
        """

    # For the precision "emulated". ops/gemm/emulation.py explains lines and faint elements.

    def split(self, high: Array, low: Array, lines: Array, x: Array) -> None:
        """Scale each line of the float32 `x`, and split it into the float16 `high` and `low`.

        `lines` has one element for each line, and starts as zeros. It receives the line's exponent
        and its count of faint elements.
        """

    def is_sound(self, flag: Array, product: Array, left: Array, right: Array) -> bool:
        """Whether an emulated `product` is as accurate as float32. It blocks for the answer.

        `left` and `right` are the `lines` of its factors. `flag` is an int32 of 0, used as scratch.
        """

    def rescale(self, out: Array, product: Array, left: Array, right: Array, add: bool) -> None:
        """Undo the scaling of the factors' lines in `product`, and store or add that in `out`."""

    # If the back end `convolves`. implicit_layout.py defines words and chunks.

    def pack_slab(self, out: Array, x: Array) -> None:
        """Copy the input `x[g, n, c]` to `out`, whose channels are zero-padded to whole words."""

    def pack_weights(self, out: Array, w: Array, terms: Terms) -> None:
        """Copy `w[g, m, c, *tap]` to the layout that `convolve` or `slide` reads."""

    def convolve(
        self,
        out: Array,
        x: Array,
        w: Array,
        terms: Terms,
        windows: Sequence[Window],
        chunks: range,
        bias: Array,
        add: bool,
        activation: Activation | None = None,
    ) -> None:
        """Compute a convolution as an implicit GEMM, over the given `chunks` of its terms.

        It sets `out[g, n, m]` to that sum plus `bias[g, m]`, or adds them. `x` has whole words of
        contiguous channels. `out` is a whole tile, and float32 if it is added to. An `activation`
        applies before the sums are rounded, and needs an `out` of the type of `x`. The convolution
        is a transposed one if its `terms` are phased.
        """

    def slide(
        self,
        out: Array,
        x: Array,
        w: Array,
        spare: Array,
        taps: Shape,
        windows: Sequence[Window],
        bias: Array,
        add: bool,
        activation: Activation | None = None,
    ) -> None:
        """Do as `convolve` does for all chunks, but load each pixel only once for all taps.

        `x` and `out` are contiguous and channels-last, and `sliding_layout.fits` them. In `w`, each
        tap has whole chunks. The buffer `spare` is scratch, and may be empty.
        """


class Backend(Protocol):
    """One device: its memory, and the source of its streams and its `DeviceOps`."""

    @property
    def capabilities(self) -> Capabilities: ...

    @property
    def is_gpu(self) -> bool:
        """Whether its memory is other than the host's."""

    @property
    def allocator(self) -> Allocator:
        """The source of the memory that other processes can map, and of mappings of theirs."""

    def device(self) -> Device:
        """Describe the device, with the memory that is free now."""

    def allocate(self, size_bytes: int) -> Array:
        """Return a buffer, a flat array of bytes, to be given to `free`. May raise MemoryError.

        It is a whole block of `allocator`'s.
        """

    def free(self, buffer: Array) -> None:
        """Free a buffer from `allocate`."""

    def allocate_resident(self, size_bytes: int) -> Array:
        """Return a buffer from `allocator`, for values that never change. May raise MemoryError.

        It is freed once its views are gone and the device is done.
        """

    def as_buffer(self, address: int, size_bytes: int, owner: object) -> Array:
        """Return memory that the device can address as a buffer, whose views keep `owner` alive."""

    def address_of(self, array: Array) -> int:
        """Return the address of the first element of an array on the device."""

    def is_on_device(self, array: Array) -> bool:
        """Whether an array is in this device's memory."""

    def reads_in_place(self, panel: Array, input_number: int) -> bool:
        """Whether BLAS may read a panel where it lies, without a copy to a slot.

        That needs BLAS to pick the same method for both, so that the result has the same bits.
        """

    def view(self, buffer: Array, shape: Shape, dtype: DType, strides: Shape) -> Array:
        """Return an array over the start of `buffer`. The strides are in bytes."""

    def restride(self, array: Array, shape: Shape, strides: Shape) -> Array:
        """Return a view of the memory of `array` with another shape and strides, never a copy."""

    def page_lock(self, memory: HostArray) -> Callable[[], None] | None:
        """Page-lock `memory`, and return a function that unlocks it, or None if refused."""

    def copies_directly(self, other: Array, own: Array) -> bool:
        """Whether a stream's `copy` runs at full speed between `own` and memory elsewhere."""

    def stream(self) -> Stream:
        """Return a new stream."""

    def device_ops(self) -> DeviceOps:
        """Return a new `DeviceOps`, with a stream of its own, for the calling thread."""

    def synchronize(self) -> None:
        """Block until all streams of the device are idle."""
