"""The random projection by which `verify` checks the tiles of a convolution."""

import itertools
from collections.abc import Mapping

from distgemm.backends.base import Array
from distgemm.ops.common.checker import Checker
from distgemm.ops.common.kernel import KernelContext, Step
from distgemm.ops.conv.axis import ConvAxis
from distgemm.ops.conv.kernel_base import ConvViews, moved_last
from distgemm.ops.conv.op import Conv


class ConvChecker(Checker):
    """Convolves the input with the one filter that is the weighted sum of all filters."""

    _op: Conv

    def __init__(self, op: Conv, context: KernelContext, weights: Array, scratch: Array) -> None:
        super().__init__(op, context, weights, scratch)
        self._views = ConvViews(op, context.backend)

    def _rows_of(self, out: Array) -> Array:
        return moved_last(self._views.image(out, self._op.space[-1]), 2)

    def _add(self, step: Step, sums: Array, weights: Array, panels: Mapping[str, Array]) -> None:
        op, project = self._op, self._device_ops.project
        views = {
            name: self._views.panel(number, panel)
            for number, (name, panel) in enumerate(panels.items())
            if panel is not None
        }
        if "bias" in views and step.first:
            self._add_addends(sums, {"bias": moved_last(views["bias"], 2)}, weights)
        if "x" not in views:
            return
        x, w = moved_last(views["x"], 2), moved_last(views["w"], 1)
        x_point, w_point = (
            moved_last(views[name], 2) if name in views else None
            for name in ("x_zero_point", "w_zero_point")
        )
        projected = self._lanes(self._scratch, w.shape[:-1])  # (group, channel, *tap, lane)
        project(projected, w, weights, minus=w_point)
        windows = list(map(ConvAxis.placed, op.conv_axes, step.tile[2:-1]))
        lengths = (x.shape[2:-1], sums.shape[2:-1])[:: 1 if op.transposed else -1]
        for taps in itertools.product(*(range(conv_axis.taps) for conv_axis in op.conv_axes)):
            positions, places = [], []
            for window, tap, count, length in zip(windows, taps, *lengths, strict=True):
                inside = window.inside(tap, count, length)
                start = window.moved(inside.start).start + tap * window.dilation
                positions.append(slice(inside.start, inside.stop))
                places.append(slice(start, start + len(inside) * window.stride, window.stride))
            if all(cut.start < cut.stop for cut in positions):
                inputs, outputs = (positions, places)[:: 1 if op.transposed else -1]
                by_tap = projected[(slice(None), *[None] * (x.ndim - 2), slice(None), *taps)]
                both = (slice(None), slice(None))
                project(sums[*both, *outputs], x[*both, *inputs], by_tap, add=True, minus=x_point)
