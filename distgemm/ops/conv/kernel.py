"""One step of a convolution, by the scheme that its operation chose.

Arrays have the axes that kernel_base.py names.
"""

import itertools
import math
from collections.abc import Iterator

from distgemm.backends.arguments import Activation, Window, clipped
from distgemm.backends.base import Array
from distgemm.core import dtypes
from distgemm.core.geometry import Box, Shape, layout, ordered_layout, round_up, shape_of
from distgemm.ops.common.kernel import Kernel, KernelContext
from distgemm.ops.common.multiplier import Multiplier
from distgemm.ops.conv.implicit import Implicit, Sliding
from distgemm.ops.conv.implicit_kernels import ImplicitKernel, PhasedKernel, SlidingKernel
from distgemm.ops.conv.kernel_base import ConvKernel, Panels, Windows
from distgemm.ops.conv.lowering import Direct, Lowering
from distgemm.ops.conv.op import Conv


def conv_kernel(op: Conv, context: KernelContext) -> Kernel:
    """Return the `Kernel` for the scheme that the convolution chooses on this device."""
    scheme = op.scheme(context.capabilities, context.tile, context.step)
    if isinstance(scheme, Direct):
        return _DirectKernel(op, context, scheme)
    if isinstance(scheme, Sliding):
        return SlidingKernel(op, context, scheme)
    if isinstance(scheme, Implicit):
        return (PhasedKernel if op.transposed else ImplicitKernel)(op, context, scheme)
    return (_FoldingKernel if op.transposed else _ExpandingKernel)(op, context, scheme)


class _DirectKernel(ConvKernel):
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


class _LoweredKernel(ConvKernel):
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


def _part(array: Array, patch: Box) -> Array:
    images, *positions = (slice(cut.start, cut.stop) for cut in patch)
    return array[(..., images, slice(None), *positions)]
