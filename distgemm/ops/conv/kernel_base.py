"""What the kernels of all convolution schemes share.

Slabs and tiles are seen as (group, image, channel or filter, *position), whatever their layout, and
weights as (group, filter, channel, *tap).
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from distgemm.backends.arguments import Window
from distgemm.backends.base import Array, Backend
from distgemm.backends.epilogue import store_nonzero
from distgemm.core import dtypes
from distgemm.core.dtypes import DType
from distgemm.core.geometry import Shape, ceil_div, ordered_layout
from distgemm.ops.common.kernel import EvenSteps, KernelContext, Step
from distgemm.ops.conv.axis import ConvAxis
from distgemm.ops.conv.implicit import Implicit
from distgemm.ops.conv.lowering import Direct, Lowering
from distgemm.ops.conv.op import Conv

Windows: TypeAlias = tuple[Window, ...]
Panels: TypeAlias = Mapping[str, Array]  # by the name of the input


class ConvViews:
    """Gives panels and tiles the axes that this module's docstring names."""

    def __init__(self, op: Conv, backend: Backend) -> None:
        self._op, self._backend = op, backend

    def panel(self, port: int, panel: Array) -> Array:
        op = self._op
        if port == 0:
            return self.image(panel, op.depth)
        if port == 1 and op.transposed:
            return self._grouped(panel, op.depth).swapaxes(1, 2)
        if port == 1:
            return self._grouped(panel, op.space[-1])
        values = self._grouped(panel if panel.ndim else panel[None], op.space[-1])
        return values[(slice(None), None, slice(None), *(None for _ in op.conv_axes))]

    def _grouped(self, array: Array, group_size: int) -> Array:
        """Split the first axis into (group, member). It holds whole groups, or part of one."""
        groups = ceil_div(array.shape[0], group_size)
        members = array.shape[0] // groups
        shape, strides = (groups, members, *array.shape[1:]), array.strides
        return self._backend.restride(array, shape, (members * strides[0], *strides))

    def image(self, array: Array, group_size: int) -> Array:
        spatial = range(1, array.ndim - 1) if self._op.channels_last else range(2, array.ndim)
        channel = array.ndim - 1 if self._op.channels_last else 1
        return self._grouped(array.transpose(channel, 0, *spatial), group_size).swapaxes(1, 2)


class ConvKernel(EvenSteps, ABC):
    """What all schemes share.

    The bias starts the total, so that no pass is spent on it, unless an activation makes a pass.
    """

    def __init__(
        self, op: Conv, context: KernelContext, scheme: Direct | Implicit | Lowering
    ) -> None:
        super().__init__(op, context)
        self._op, self._backend, self._device_ops = op, context.backend, context.device_ops
        self._context, self._views = context, ConvViews(op, context.backend)
        self._total_dtype = None if scheme.sums_in_output else scheme.total
        self._total_buffer, *self._scratch = context.scratch
        self._taps = tuple(conv_axis.taps for conv_axis in op.conv_axes)

    def prepare(self, port: int, panel: Array, spare: Array) -> Array:
        return self._views.panel(port, panel)

    def step(self, step: Step, out: Array, panels: Sequence[Array]) -> None:
        op = self._op
        total = out = self._views.image(out, op.space[-1])
        named = {port.name: panel for port, panel in zip(op.inputs, panels, strict=True)}
        activates = op.epilogue.activation is not None
        if named["x"] is None and not activates:
            self._start(out, named.get("bias"))
            return
        if self._total_dtype is not None:
            total = self._packed(self._total_buffer, out.shape, self._total_dtype, op.channels_last)
        windows = tuple(map(ConvAxis.placed, op.conv_axes, step.tile[2:-1]))
        if activates:
            self._activating_step(step, out, total, named, windows)
            return
        plus = named.get("bias") if step.first else total
        compares = step.last and out.dtype == dtypes.BOOL
        self._add(out if step.last and not compares else total, total, plus, named, windows)
        if compares:
            store_nonzero(self._device_ops, out, total)

    def _activating_step(
        self, step: Step, out: Array, total: Array, panels: Panels, windows: Windows
    ) -> None:
        """Add a step to the total, and after the last one add the bias and activate."""
        is_whole = step.first and step.last and self._context.record is None
        if panels["x"] is None:
            self._start(total, None)
        elif is_whole and self._fused(out, panels, windows):
            return
        else:
            self._add(total, total, None if step.first else total, panels, windows)
        if step.last:
            bias = moved_last(panels["bias"], 2) if "bias" in panels else None
            self._context.finish(
                self._op.epilogue, moved_last(out, 2), moved_last(total, 2), bias=bias
            )

    def _fused(self, out: Array, panels: Panels, windows: Windows) -> bool:
        """Compute a tile with its bias and activation in one kernel, if the scheme has one."""
        return False

    @abstractmethod
    def _add(self, out: Array, total: Array, plus: Array, panels: Panels, windows: Windows) -> None:
        """Do `out = plus + this step's sum`, with `total` as scratch in the wide type."""

    def _start(self, total: Array, bias: Array) -> None:
        if bias is None:
            self._device_ops.fill(total, 0)
        else:
            self._device_ops.combine(total, bias)

    def _packed(self, buffer: Array, shape: Shape, dtype: DType, channels_last: bool) -> Array:
        """Return `buffer` as a contiguous slab or tile, after any leading axes."""
        group = len(shape) - len(self._taps) - 3
        channels, positions = (group, group + 2), tuple(range(group + 3, len(shape)))
        inner = positions + channels if channels_last else channels + positions
        strides = ordered_layout(shape, dtype.itemsize, (*range(group), group + 1, *inner))
        return self._backend.view(buffer, shape, dtype, strides)


def moved_last(array: Array, axis: int) -> Array:
    """Return a view with `axis` moved to the end."""
    return array.transpose(*(i for i in range(array.ndim) if i != axis), axis)
