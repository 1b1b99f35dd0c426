"""Giving a step its panels: cached in a slot, read in place, or brought by the cheapest way."""

from collections.abc import Sequence
from functools import partial

from distgemm.backends.base import Array, StreamEvent
from distgemm.core.geometry import Shape, shape_of
from distgemm.core.regions import PanelId, Region, as_box
from distgemm.runtime.messages import Compute
from distgemm.runtime.worker.panel_exchange import PanelRequest
from distgemm.runtime.worker.recording import Recorder
from distgemm.runtime.worker.tracing import Tracer
from distgemm.runtime.worker.transfers import Transfer
from distgemm.runtime.worker.workspace import Panel, ReplicaFill, Stages, Workspace
from distgemm.transport.arrays import place_of
from distgemm.transport.handle import Fragment, OperandHandle
from distgemm.transport.neighbours.panel_table import panel_name


class PanelLoader:
    """Starts the transfers of one task's panels. Only the task's own thread uses it."""

    def __init__(
        self,
        stages: Stages,
        workspace: Workspace,
        message: Compute,
        sources: Sequence[OperandHandle],
        tracer: Tracer,
        may_share: bool,
        recorder: Recorder | None,
    ) -> None:
        """Unless it `may_share`, every panel comes from its operand and goes to no neighbour."""
        self._uses_kept = may_share and not workspace.kernel.alters_panels
        self._stages, self._workspace, self._message = stages, workspace, message
        self._sources, self._tracer, self._recorder = sources, tracer, recorder
        grid = workspace.schedule.grid
        may_share &= message.workers > 1 and stages.exchange.has_neighbours
        may_share &= not workspace.kernel.alters_panels
        self._is_shared = [may_share and grid.uses(port) > 1 for port in grid.op.inputs]
        self.started_bytes = 0  # that are coming from off the device, or have come

    def load(self, number: int, region: Region) -> Panel:
        """Return a panel of input `number`, whose upload has begun if it needs one."""
        panels, backend = self._workspace.panels[number], self._stages.backend
        if region in panels:
            panels.move_to_end(region)
            return panels[region]
        old = next(iter(panels.values()))  # the least recently used, whose slot is taken over
        port, shape = self._workspace.schedule.grid.op.inputs[number], shape_of(region)
        strides = port.strides(shape, self._message.sources[number].transposed)
        name = getattr(region[0], "kept_as", None) if region and self._uses_kept else None
        resident = name and self._stages.kept_panel(name, shape, strides, self._message.job)
        if not (is_kept := resident is not None):
            fragments = list(self._sources[number].fragments(region) or ())
            resident = self._in_place(number, fragments, strides)
        if resident is not None:
            panel = Panel(old.buffer, old.spare, resident, in_place=True)
        else:
            free = old.last_use.result().end if old.last_use else None
            slot = backend.view(old.buffer, shape, port.dtype, strides)
            upload = self._start(number, region, fragments, slot, free)
            is_kept = bool(fills := self._keeping(name, slot))
            fills = fills or _replica_fills(fragments, slot)
            panel = Panel(old.buffer, old.spare, slot, upload, fills=fills)
        if self._recorder and name and is_kept:
            self._recorder.add_kept(number, panel, name)
        elif self._recorder:
            self._recorder.add_panel(number, panel, region, fragments)
        panels.popitem(last=False)
        panels[region] = panel
        return panel

    def _keeping(self, name: PanelId | None, slot: Array) -> list[ReplicaFill]:
        """Return the copy that keeps a panel under its name, if it has one and there is room."""
        stages, shape, whole = self._stages, (slot.size,), (range(slot.size),)
        replica = name and stages.replicas.to_fill(name, None, shape, slot.dtype, self._message.job)
        if not replica:
            return []
        assert slot.flags.c_contiguous
        flat = stages.backend.restride(slot, shape, (slot.itemsize,))
        return [ReplicaFill(replica, whole, flat, whole)]

    def _start(
        self,
        number: int,
        region: Region,
        fragments: Sequence[Fragment],
        slot: Array,
        free: StreamEvent | None,
    ) -> Transfer:
        """Start to overwrite a slot, from the event `free` on."""
        stages, source, stop = self._stages, self._sources[number], self._workspace.stop
        upload = partial(stages.uploads.start, source, region, slot, free, stop, self._tracer)
        if not any(self._is_shared) or self._is_on_this_host(source, fragments, slot):
            stages.exchange.table.withdraw(stages.backend.address_of(slot))
            transfer = upload()
            self.started_bytes += transfer.traffic.total_bytes
            return transfer
        # Panels that no neighbour needs take the same way, so that all come in their order.
        is_shared = self._is_shared[number] and as_box(region)[1] is None
        message = self._message
        name = panel_name(message.job, message.part, number, region) if is_shared else None
        self.started_bytes += slot.nbytes
        return stages.exchange.request(PanelRequest(name, slot, free, upload, stop, self._tracer))

    def _is_on_this_host(
        self, source: OperandHandle, fragments: Sequence[Fragment], slot: Array
    ) -> bool:
        """Whether all of a panel is on devices that this one can copy from."""
        if not fragments:
            return not slot.size or source.copies_on_device(slot)
        is_on_device = self._stages.backend.is_on_device
        return all(x.remote.is_near if x.remote else is_on_device(x.array) for x in fragments)

    def _in_place(self, number: int, fragments: Sequence[Fragment], strides: Shape) -> Array:
        """Return a view of a resident chunk that can stand for the panel, or None.

        It must have the `strides` that the panel would have in its slot, or the bits could differ.
        """
        backend, alters = self._stages.backend, self._workspace.kernel.alters_panels
        view = None if alters else self._stages.uploads.in_place(fragments)
        if view is None or not backend.reads_in_place(view, number):
            return None
        if view.strides == strides:
            return view
        axes = zip(view.shape, view.strides, strides, strict=True)
        alike = all(length == 1 or stride == wanted for length, stride, wanted in axes)
        return backend.restride(view, view.shape, strides) if alike else None


def _replica_fills(fragments: Sequence[Fragment], slot: Array) -> list[ReplicaFill]:
    """Return what to keep of the fragments that come from other workers."""
    replicas = ((x, x.remote.replica()) for x in fragments if x.remote)
    return [ReplicaFill(replica, x.inner, *place_of(x, slot)) for x, replica in replicas if replica]
