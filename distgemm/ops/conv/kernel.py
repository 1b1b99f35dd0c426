"""One step of a convolution, by the scheme that its operation chose.

Slabs and tiles are seen as (group, image, channel or filter, *position), whatever their layout, and
weights as (group, filter, channel, *tap).
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from distgemm.backends import implicit_layout
from distgemm.backends.arguments import Activation, Window, clipped
from distgemm.backends.base import Array, Backend
from distgemm.backends.epilogue import store_nonzero
from distgemm.core import dtypes
from distgemm.core.dtypes import DType
from distgemm.core.geometry import Box, Shape, ceil_div, layout, ordered_layout, round_up, shape_of
from distgemm.ops.common.kernel import EvenSteps, Kernel, KernelContext, Step
from distgemm.ops.common.multiplier import Multiplier
from distgemm.ops.conv.axis import ConvAxis
from distgemm.ops.conv.implicit import Implicit, Sliding
from distgemm.ops.conv.lowering import Direct, Lowering
from distgemm.ops.conv.op import Conv

Windows: TypeAlias = tuple[Window, ...]
Panels: TypeAlias = Mapping[str, Array]  # by the name of the input


def conv_kernel(op: Conv, context: KernelContext) -> Kernel:
    """Return the `Kernel` for the scheme that the convolution chooses on this device."""
    scheme = op.scheme(context.capabilities, context.tile, context.step)
    if isinstance(scheme, Direct):
        return _DirectKernel(op, context, scheme)
    if isinstance(scheme, Implicit):
        kind = _SlidingKernel if isinstance(scheme, Sliding) else _ImplicitKernel
        return kind(op, context, scheme)
    return (_FoldingKernel if op.transposed else _ExpandingKernel)(op, context, scheme)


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


class _ConvKernel(EvenSteps, ABC):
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


class _DirectKernel(_ConvKernel):
    """The kernel of the `Direct` scheme."""

    def __init__(self, op: Conv, context: KernelContext, scheme: Direct) -> None:
        super().__init__(op, context, scheme)
        self._dtype, self._gpu = scheme.weights, context.gpu

    def _add(self, out: Array, total: Array, plus: Array, panels: Panels, windows: Windows) -> None:
        self._correlate(out, plus, panels, windows, None)

    def _fused(self, out: Array, panels: Panels, windows: Windows) -> bool:
        fuses = self._dtype == dtypes.FLOAT32 and out.dtype in dtypes.HALVES
        if fuses:
            self._correlate(out, panels.get("bias"), panels, windows, self._op.epilogue.activation)
        return fuses

    def _correlate(
        self,
        out: Array,
        plus: Array,
        panels: Panels,
        windows: Windows,
        activation: Activation | None,
    ) -> None:
        w, point = panels["w"], panels.get("w_zero_point")
        # Neighbouring threads take neighbouring filters if the channels are last.
        order = (2, *range(3, w.ndim), 0, 1) if self._op.channels_last else tuple(range(w.ndim))
        strides = ordered_layout(w.shape, self._dtype.itemsize, order)
        weights = self._backend.view(self._scratch[0], w.shape, self._dtype, strides)
        if point is None:
            self._device_ops.combine(weights, w)
        else:
            self._device_ops.combine(weights, w, plus=point.swapaxes(1, 2), beta=-1)
        self._gpu.correlate(
            out,
            panels["x"],
            weights,
            windows,
            transposed=self._op.transposed,
            plus=plus,
            zero_point=panels.get("x_zero_point"),
            activation=activation,
        )


class _ImplicitKernel(_ConvKernel):
    """The kernel of the `Implicit` scheme."""

    def __init__(self, op: Conv, context: KernelContext, scheme: Implicit) -> None:
        super().__init__(op, context, scheme)
        self._scheme, self._gpu = scheme, context.gpu

    def prepare(self, port: int, panel: Array, spare: Array) -> Array:
        panel = packed = super().prepare(port, panel, spare)
        if port == 0 and self._scheme.packs:
            groups, images, channels, *lengths = panel.shape
            shape = (groups, images, round_up(channels, implicit_layout.WORD), *lengths)
            packed = self._packed(spare, shape, panel.dtype, channels_last=True)
            self._gpu.pack_slab(packed, panel)
        elif port == 1:
            shape = self._scheme.terms.packed_shape(*panel.shape[:3])
            packed = self._backend.view(spare, shape, panel.dtype, layout(shape, panel.itemsize))
            self._gpu.pack_weights(packed, panel, self._scheme.terms)
        return packed

    def _add(self, out: Array, total: Array, plus: Array, panels: Panels, windows: Windows) -> None:
        x, w, most = panels["x"], panels["w"], self._scheme.call_chunks
        chunks, add = range(w.shape[2]), plus is total
        for start in chunks[::most]:
            chosen, bias = chunks[start : start + most], None if add else plus
            self._convolve(total, x, w, windows, chosen, bias, add, None)
            add = True
        if out is not total:
            self._device_ops.combine(out, total)

    def _fused(self, out: Array, panels: Panels, windows: Windows) -> bool:
        if self._scheme.can_round:
            x, w, activation = panels["x"], panels["w"], self._op.epilogue.activation
            chunks, bias = range(w.shape[2]), panels.get("bias")
            self._convolve(out, x, w, windows, chunks, bias, False, activation)
        return self._scheme.can_round

    def _convolve(
        self, out: Array, x: Array, w: Array, windows: Windows, chunks: range, *ending: Any
    ) -> None:
        self._gpu.convolve(out, x, w, self._scheme.terms, windows, chunks, *ending)


class _SlidingKernel(_ImplicitKernel):
    """The kernel of the `Sliding` scheme, which takes all chunks of a step in one call."""

    def _convolve(
        self, out: Array, x: Array, w: Array, windows: Windows, chunks: range, *ending: Any
    ) -> None:
        self._gpu.slide(out, x, w, self._scratch[0], self._taps, windows, *ending)


class _LoweredKernel(_ConvKernel):
    """The kernels of `Lowering`, which multiply patches as the rows of matrices."""

    def __init__(self, op: Conv, context: KernelContext, scheme: Lowering) -> None:
        super().__init__(op, context, scheme)
        self._scheme, self._matmul, self._check = scheme, scheme.matmul, context.check
        self._factor = scheme.matmul.arithmetic.factor
        self._expanded_buffer, self._padding_buffer, *product_buffers = self._scratch
        self._multiplier = Multiplier(
            scheme.matmul, context.backend, context.device_ops, product_buffers
        )

    def prepare(self, port: int, panel: Array, spare: Array) -> Array:
        """The slab gains a leading axis of limbs, and the weights become the right factor."""
        panel = super().prepare(port, panel, spare)
        if port == 1:
            return self._right_factor(panel, spare)
        if port > 1:
            return panel
        if not self._matmul.converts(panel.dtype):
            return panel[None]
        channels_last = self._op.channels_last or self._scheme.terms_innermost
        shape = (self._matmul.limbs(0), *panel.shape)
        limbs = self._packed(spare, shape, self._factor, channels_last)
        self._multiplier.convert(0, limbs, panel)
        return limbs

    def _right_factor(self, w: Array, spare: Array) -> Array:
        """Convert the weights.

        Taps are the outer part of the terms, or if transposed of the columns.
        """
        scheme, transposed, taps = self._scheme, self._op.transposed, math.prod(self._taps)
        groups, filters, channels = w.shape[:3]
        columns, terms = (taps * filters, channels) if transposed else (filters, taps * channels)
        shape = (groups, 1, round_up(columns, scheme.column_multiple), terms)
        right = self._multiplier.frame(1, spare, shape, False, scheme.term_multiple)
        limb, group, _, column, term = right.strides
        by_tap = layout(self._taps, filters * column if transposed else channels * term)
        strides = (limb, group, column, term, *by_tap)
        self._multiplier.convert(
            1, self._backend.restride(right, (len(right), *w.shape), strides), w
        )
        return right

    def _patches(self, array: Array) -> Iterator[Box]:
        lengths = (array.shape[1], *array.shape[3:])
        patches = itertools.product(
            *(
                [range(start, min(start + edge, length)) for start in range(0, length, edge)]
                for length, edge in zip(lengths, self._scheme.patch, strict=True)
            )
        )
        for patch in patches:
            self._check()
            yield patch

    def _left_factor(
        self, x: Array, patch: Box, taps: Shape, windows: Windows, padding: Array = None
    ) -> Array:
        """Return a patch of the slab as matrices, expanded unless BLAS can read it in place."""
        scheme, lengths = self._scheme, shape_of(patch)
        if scheme.reads_in_place:
            return self._matrices(_part(x, patch))
        _, groups, _, channels = x.shape[:4]
        count, rows = scheme.matrices(lengths[0], lengths[1:])
        shape = (groups, count, round_up(rows, scheme.row_multiple), math.prod(taps) * channels)
        left = self._multiplier.frame(
            0, self._expanded_buffer, shape, not scheme.terms_innermost, scheme.term_multiple
        )
        moved = tuple(
            window.moved(cut.start) for window, cut in zip(windows, patch[1:], strict=True)
        )
        images = slice(patch[0].start, patch[0].stop)
        for limb in range(len(x)):
            spread = self._spread(left[limb], channels, taps, lengths)
            self._device_ops.expand(spread, x[limb, :, images], moved, padding)
        return left

    def _product(self, left: Array, panels: Panels, patch: Box, filters: int, taps: Shape) -> Array:
        """Multiply in scratch; return the sums as (group, image, filter, *tap, *position)."""
        scheme, lengths = self._scheme, shape_of(patch)
        count, rows = scheme.matrices(lengths[0], lengths[1:])
        columns = round_up(filters * math.prod(taps), scheme.column_multiple)
        shape = (left.shape[1], count, round_up(rows, scheme.row_multiple), columns)
        sums = self._multiplier.total(shape, not self._op.channels_last)
        self._multiplier.add(sums, left, panels["w"], first=True)
        first_position = (..., *(0 for _ in self._taps[1:]))
        points = (panels.get(name) for name in ("x_zero_point", "w_zero_point"))
        by_column = (None if p is None else p[first_position].swapaxes(2, 3) for p in points)
        return self._spread(self._multiplier.centred(sums, *by_column), filters, taps, lengths)

    def _matrices(self, part: Array) -> Array:
        """View a patch as (group, matrix, row, channel), after any leading axes."""
        rank = len(self._taps)
        *outer, images, channels = part.shape[:-rank]
        shape = (*outer, *self._scheme.matrices(images, part.shape[-rank:]), channels)
        *between, across = part.strides[:-rank]
        return self._backend.restride(part, shape, (*between, part.strides[-1], across))

    def _spread(self, matrices: Array, channels: int, taps: Shape, patch: Shape) -> Array:
        """View (group, matrix, row, tap and channel) as (group, image, channel, *tap, *place)."""
        group, matrix, row, column = matrices.strides
        images, *positions = patch
        image, *by_position = layout(patch, row)
        strides = (
            group,
            matrix if self._scheme.by_image else image,
            column,
            *layout(taps, channels * column),
            *by_position,
        )
        shape = (len(matrices), images, channels, *taps, *positions)
        return self._backend.restride(matrices, shape, strides)


class _ExpandingKernel(_LoweredKernel):
    """A convolution: expands each patch's windows, and then multiplies."""

    def _add(self, out: Array, total: Array, plus: Array, panels: Panels, windows: Windows) -> None:
        padding = self._padding(panels.get("x_zero_point"))
        for patch in self._patches(out):
            left = self._left_factor(panels["x"], patch, self._taps, windows, padding)
            target = sums = _part(out, patch)
            if self._scheme.writes_in_place:
                self._multiplier.add(self._matrices(target), left, panels["w"], first=True)
            else:
                sums = self._product(left, panels, patch, out.shape[2], taps=())
            if sums is not target or plus is not None:
                addend = _part(plus, patch) if plus is total else plus
                self._device_ops.combine(target, sums, plus=addend)

    def _padding(self, point: Array) -> Array:
        """Return the value that stands for zero in the converted slab, or None if it is 0."""
        if not self._matmul.border:
            return None
        (limb,) = self._matmul.arithmetic.limbs[0]
        shape = (1,) * (len(self._taps) + 3)
        value = self._packed(self._padding_buffer, shape, self._factor, False)
        if point is None:
            self._device_ops.fill(value, -limb.offset)
        else:
            self._device_ops.extract(value, point, limb)
        return value


class _FoldingKernel(_LoweredKernel):
    """A transposed convolution: multiplies each patch, and folds the sums onto the tile."""

    def _add(self, out: Array, total: Array, plus: Array, panels: Panels, windows: Windows) -> None:
        x, whole = panels["x"], self._scheme.whole_images
        if not whole and plus is not total:
            self._start(total, plus)
            plus = total
        same = (Window(0, 1, 1),) * len(windows)
        for patch in self._patches(x[0]):
            reached = tuple(
                range(length) if whole else clipped(window.covered(inputs, taps), length)
                for window, inputs, taps, length in zip(
                    windows, patch[1:], self._taps, out.shape[3:], strict=True
                )
            )
            if not all(reached):
                continue
            left = self._left_factor(x, patch, (1,) * len(same), same)
            used = self._reaching(windows[0], patch[1], out.shape[3])
            right = self._columns(panels["w"], used, out.shape[2])
            taps = (len(used), *self._taps[1:])
            sums = self._product(left, {"w": right}, patch, out.shape[2], taps)
            starts = ([cut.start for cut in box] for box in (patch[1:], reached))
            target = _part(total, (patch[0], *reached))
            first = windows[0].moved(origin=-used.start * windows[0].dilation)
            moved = tuple(map(Window.moved, (first, *windows[1:]), *starts))
            self._device_ops.fold(target, sums, moved, target if plus is total else plus)
        if out is not total:
            self._device_ops.combine(out, total)

    def _reaching(self, window: Window, inputs: range, length: int) -> range:
        """Return the first axis's taps by which `inputs` reach the tile, or a few more."""
        if self._factor == dtypes.INT8:  # its columns are padded, and may have a border
            return range(self._taps[0])
        by_tap = Window(window.moved(inputs.start).start, window.dilation, window.stride)
        taps = clipped(by_tap.touching(range(length), len(inputs)), self._taps[0]) or range(1)
        return range(taps.start - taps.start % self._scheme.column_multiple, taps.stop)

    def _columns(self, right: Array, taps: range, filters: int) -> Array:
        if len(taps) == self._taps[0]:
            return right
        tap_columns = filters * math.prod(self._taps[1:])
        count = round_up(len(taps) * tap_columns, self._scheme.column_multiple)
        return right[..., taps.start * tap_columns : taps.start * tap_columns + count, :]


def moved_last(array: Array, axis: int) -> Array:
    """Return a view with `axis` moved to the end."""
    return array.transpose(*(i for i in range(array.ndim) if i != axis), axis)


def _part(array: Array, patch: Box) -> Array:
    images, *positions = (slice(cut.start, cut.stop) for cut in patch)
    return array[(..., images, slice(None), *positions)]
