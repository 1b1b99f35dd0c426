"""What a short task did, noted so that the same task on other operands can be replayed.

Working out a task's steps, slots and panels takes longer than a short job's kernels. A recording
has the outcome of that, and says where each panel lies in terms of chunk numbers. It refers to the
working memory, but to no operand, and so keeps no Resident alive.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from distgemm.backends.base import Array, Backend
from distgemm.core.events import Usage
from distgemm.core.geometry import Box, Shape, shape_of
from distgemm.core.regions import PanelId, Region
from distgemm.ops.common.kernel import Kernel, Step
from distgemm.runtime.messages import MOST_REPLAYED_SECONDS, Compute
from distgemm.runtime.worker.workspace import Panel, Workspace
from distgemm.transport.arrays import place_of
from distgemm.transport.base import replay_name_of
from distgemm.transport.handle import Fragment

_MOST_STEPS = 64


class InChunk(NamedTuple):
    """A strided view of a resident chunk that the worker holds, or of its replica."""

    number: int  # of the chunk
    holder: str
    region: Region  # of the chunk, which the view lies in
    chunk_strides: Shape
    offset: int  # in elements
    shape: Shape
    strides: Shape


class Gathered(NamedTuple):
    """A panel that is copied into its slot from chunks on the same device."""

    slot: Array
    # The arguments of each `Stream.gather`: a view of the slot, a region of it, and their source.
    copies: Sequence[tuple[Array, Region, InChunk, Region]]


class Kept(NamedTuple):
    """A panel of a sparse Resident that the worker keeps from job to job."""

    name: PanelId
    shape: Shape
    strides: Shape


class Uploaded(NamedTuple):
    """A panel that the client serves from its own memory."""

    slot: Array
    region: Region


PanelSource: TypeAlias = InChunk | Gathered | Kept | Uploaded


class RecordedPanel(NamedTuple):
    input_number: int
    source: PanelSource
    spare: Array  # as in `Panel`


class RecordedStep(NamedTuple):
    step: Step
    new_panels: Sequence[RecordedPanel]  # which no earlier step has used
    panels: Sequence[int | None]  # by input: its place among the new panels of all steps
    tile: Box  # of the output
    strides: Shape  # of the tile
    slot: Array  # in which the tile is summed, or None if that is done in its resident chunk


@dataclass(frozen=True)
class Recording:
    """A task's steps, in an order in which one stream can do them and their copies."""

    message: Compute
    kernel: Kernel
    library: Array  # as in `Workspace`
    steps: Sequence[RecordedStep]
    flops: float
    peak_bytes: int
    transports: Mapping[str, Sequence[str]]  # as in `Usage`


@dataclass
class Recorder:
    """Notes a task's panels and steps as they are queued.

    A replay overlaps no transfer with a kernel. So a task that has one is recorded only if it is a
    single step, and one that exchanges data with other workers is not recorded at all.
    """

    message: Compute
    backend: Backend
    _steps: list[RecordedStep] = field(default_factory=list)
    _loaded: dict[Panel, RecordedPanel] = field(default_factory=dict)  # for the next step
    _places: dict[Panel, int] = field(default_factory=dict)
    _has_transfers: bool = False
    _is_whole: bool = True  # False once something has happened that it cannot note

    def add_kept(self, number: int, panel: Panel, name: PanelId) -> None:
        """Note a panel of input `number` that the worker keeps under a name from now on."""
        self._add(number, panel, Kept(name, panel.array.shape, panel.array.strides))

    def add_panel(
        self, number: int, panel: Panel, region: Region, fragments: Sequence[Fragment]
    ) -> None:
        """Note a panel of input `number`. It has `fragments` if workers hold that input."""
        if replay_name_of(self.message.sources[number]) is None:
            self._has_transfers = True
            self._is_whole &= panel.upload.deferred is None  # or neighbours share the upload
            self._add(number, panel, Uploaded(panel.array, region))
        elif not fragments or not all(map(self._is_on_device, fragments)):
            self._is_whole = False
        elif panel.in_place:
            self._add(number, panel, self._in_chunk(fragments[0], panel.array))
        else:
            slot = panel.array
            copies = [(*place_of(x, slot), self._in_chunk(x, x.array), x.inner) for x in fragments]
            self._add(number, panel, Gathered(slot, copies))

    def add_step(
        self, step: Step, panels: Sequence[Panel | None], tile: Box, out: Array, is_kept: bool
    ) -> None:
        """Note a step that sums in `out`, which is the tile's resident chunk if that `is_kept`."""
        self._has_transfers |= not is_kept
        self._is_whole &= len(self._steps) < (1 if self._has_transfers else _MOST_STEPS)
        self._is_whole &= out.shape == shape_of(tile)  # and not only a portion of it
        new, self._loaded = self._loaded, {}
        if self._is_whole:
            self._places |= {panel: n for n, panel in enumerate(new, len(self._places))}
            self._is_whole = all(panel in self._places for panel in filter(None, panels))
        if self._is_whole:
            places = [None if panel is None else self._places[panel] for panel in panels]
            slot = None if is_kept else out
            self._steps.append(RecordedStep(step, [*new.values()], places, tile, out.strides, slot))
        else:
            self._places.clear()  # panels in place would keep their chunks from being spilled

    def recording(self, workspace: Workspace, flops: float, usage: Usage) -> Recording | None:
        """Return the finished task's recording, or None if it cannot be replayed."""
        if not self._is_whole or workspace.shrunk or usage.kernel_seconds > MOST_REPLAYED_SECONDS:
            return None
        parts = (workspace.kernel, workspace.library, self._steps)
        return Recording(self.message, *parts, flops, usage.peak_bytes, usage.transports)

    def _is_on_device(self, fragment: Fragment) -> bool:
        return fragment.origin is not None and self.backend.is_on_device(fragment.array)

    def _add(self, number: int, panel: Panel, source: PanelSource) -> None:
        self._loaded[panel] = RecordedPanel(number, source, panel.spare)

    def _in_chunk(self, fragment: Fragment, view: Array) -> InChunk:
        assert fragment.origin is not None
        number, holder, region, chunk = fragment.origin
        offset = (self.backend.address_of(view) - self.backend.address_of(chunk)) // view.itemsize
        return InChunk(number, holder, region, chunk.strides, offset, view.shape, view.strides)
