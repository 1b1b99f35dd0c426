"""A convolution or a transposed convolution, with its bias or its zero points."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from distgemm.backends.capabilities import Capabilities
from distgemm.core import dtypes
from distgemm.core.geometry import Box, Shape
from distgemm.ops.common import arithmetic, projection
from distgemm.ops.common.arithmetic import Arithmetic
from distgemm.ops.common.dense_op import DenseOp
from distgemm.ops.conv.axis import ConvAxis
from distgemm.ops.conv.implicit import Implicit, Sliding
from distgemm.ops.conv.lowering import Direct, LargestStep, Lowering
from distgemm.planning.op import Axes, Footprint, Method, Overlap, Port, Product, Reuse

# A matrix product pays only if each expanded element serves more filters than this, or each
# folded one has summed more channels than this.
_MOST_DIRECT_FILTERS, _MOST_DIRECT_TRANSPOSED_CHANNELS = 4, 8
_MOST_DIRECT_CHANNELS = 512  # one thread forms a whole sum


@dataclass(frozen=True)
class Conv(DenseOp):
    """A convolution, whose space is (group, image, *output position, filter of the group).

    A term of its sum is one input channel of the group, with all of its taps.
    """

    conv_axes: tuple[ConvAxis, ...]
    channels_last: bool

    @property
    def transposed(self) -> bool:
        return self.conv_axes[0].transposed

    @cached_property
    def axes(self) -> Axes:
        filters = len(self.space) - 1
        return Axes((0,), tuple(range(1, filters)), (filters,))

    def parameters(self) -> dict[str, Any]:
        return {"windows": [axis.window for axis in self.conv_axes], "space": self.space}

    @cached_property
    def halos(self) -> dict[int, float]:
        return {
            axis: conv_axis.halo
            for axis, conv_axis in enumerate(self.conv_axes, 2)
            if conv_axis.halo
        }

    @property
    def reuse(self) -> Reuse:
        x, *others = (*self.inputs, self.output)
        needed = math.prod((*self.space[:2], self.depth, *(s.needed for s in self.conv_axes)))
        return Reuse(needed * x.dtype.itemsize + sum(port.nbytes for port in others), 0)

    def permitted(self, tile: Shape, step: int) -> Shape:
        """Allow several groups only if they are whole, as their channels are then one range."""
        return (1, *tile[1:]) if tile[-1] < self.space[-1] or step < self.depth else tile

    def product(self, tile: Shape, step: int) -> Product:
        return LargestStep.product_of(self.conv_axes, tile, step)

    def overlap(self, tile: Shape) -> Overlap:
        pairs = zip(self.conv_axes, tile[2:-1], strict=True)
        read = math.prod(s.sent(edge) / s.inputs if s.inputs else 1 for s, edge in pairs)
        return Overlap(read, max(1, read) if self.transposed else 1)

    def region(self, port: Port, tile: Box, step: range) -> Box:
        groups, images, *outputs, filters = tile
        channels = _across(groups, step, self.depth)
        all_filters = _across(groups, filters, self.space[-1])
        if port.name == "w":
            head = (channels, filters) if self.transposed else (all_filters, step)
            return (*head, *map(range, port.shape[2:]))
        if port.name == "x":
            return self._image(images, channels, tuple(map(ConvAxis.slab, self.conv_axes, outputs)))
        if port.name == "out":
            return self._image(images, all_filters, tuple(outputs))
        return (all_filters,) if port.axes else tuple(map(range, port.shape))

    def method(self, capabilities: Capabilities) -> Method:
        chosen = self._arithmetic(capabilities)
        if self._is_direct(capabilities):
            return Method(dtypes.promote(self.work, dtypes.FLOAT32), "full", self.flops)
        return Method(chosen.factor, chosen.precision, self.flops * len(chosen.pairs))

    def footprint(self, capabilities: Capabilities, tile: Shape, step: int) -> Footprint:
        return self.scheme(capabilities, tile, step).footprint()

    def scheme(
        self, capabilities: Capabilities, tile: Shape, step: int
    ) -> Lowering | Direct | Implicit:
        """Return how tiles of up to this shape are computed."""
        assert tile == self.permitted(tile, step)
        problem = LargestStep(
            self.inputs,
            self.output.dtype,
            self.conv_axes,
            self.channels_last,
            tile,
            step=max(1, min(step, self.depth)),
            depth=self.depth,
            activates=self.epilogue.activation is not None,
        )
        if self._is_direct(capabilities):
            return Direct(problem, self.work)
        chosen = self._arithmetic(capabilities)
        lowering = Lowering(problem, chosen, capabilities)
        is_product = lowering.reads_in_place and lowering.writes_in_place
        if not capabilities.convolves or chosen.factor not in dtypes.HALVES:
            return lowering
        sliding, implicit = Sliding(problem, chosen), Implicit(problem, chosen)
        if (sliding.beats_blas or not is_product) and sliding.applies:
            return sliding
        return implicit if not is_product and implicit.applies else lowering

    def needs(self, capabilities: Capabilities) -> Capabilities:
        """The implicit-GEMM kernels take no integers."""
        convolves = capabilities.convolves and self.name != "conv_integer"
        return replace(super().needs(capabilities), convolves=convolves)

    def summed_axis(self, side: int) -> int:
        if side == 0:
            return len(self.inputs[0].shape) - 1 if self.channels_last else 1
        return 0 if self.transposed else 1

    @property
    def longest_sum(self) -> int:
        return self.depth * self._taps

    def check_buffers(self, tile: Shape, step: int) -> Shape:
        return projection.buffers(self, tile, tile[0] * step * self._taps)

    @property
    def _taps(self) -> int:
        return math.prod(axis.taps for axis in self.conv_axes)

    def _arithmetic(self, capabilities: Capabilities) -> Arithmetic:
        factors = (self.inputs[0].dtype, self.inputs[1].dtype)
        each = self.product((1, 1, *self.space[2:]), self.depth)
        precision = arithmetic.worthwhile(self.precision, self.work, math.prod(each))
        return arithmetic.choose(factors, self.work, self.output.dtype, precision, capabilities)

    def _is_direct(self, capabilities: Capabilities) -> bool:
        """Whether the convolution is too thin to gain from a matrix product."""
        if self.transposed:
            return capabilities.correlates and self.depth <= _MOST_DIRECT_TRANSPOSED_CHANNELS
        thin = self.space[-1] <= _MOST_DIRECT_FILTERS and self.depth <= _MOST_DIRECT_CHANNELS
        return capabilities.correlates and thin

    def _image(self, images: range, channels: range, positions: Box) -> Box:
        if self.channels_last:
            return (images, *positions, channels)
        return (images, channels, *positions)


def _across(groups: range, part: range, group_size: int) -> range:
    """Return the channels of `part` in all of `groups`, which have `group_size` channels each."""
    return range(groups.start * group_size + part.start, (groups.stop - 1) * group_size + part.stop)
