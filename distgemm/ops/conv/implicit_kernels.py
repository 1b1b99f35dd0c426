"""The kernels of the implicit-GEMM schemes. Their arrays have the axes of kernel_base.py."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from distgemm.backends import implicit_layout
from distgemm.backends.base import Array
from distgemm.core.geometry import layout, round_up
from distgemm.ops.common.kernel import KernelContext
from distgemm.ops.conv.implicit import Implicit
from distgemm.ops.conv.kernel_base import ConvKernel, Panels, Windows
from distgemm.ops.conv.op import Conv


class ImplicitKernel(ConvKernel):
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


class SlidingKernel(ImplicitKernel):
    """The kernel of the `Sliding` scheme, which takes all chunks of a step in one call."""

    def _convolve(
        self, out: Array, x: Array, w: Array, windows: Windows, chunks: range, *ending: Any
    ) -> None:
        self._gpu.slide(out, x, w, self._scratch[0], self._taps, windows, *ending)


@dataclass
class _CheckedWeights:
    """A panel of weights as it came and as it is packed, and whether all of them are finite."""

    given: Array
    packed: Array
    are_finite: bool | None = None  # until a step has asked


class PhasedKernel(ImplicitKernel):
    """The implicit GEMMs of a transposed convolution.

    They multiply zeros for the places beyond `x`, which a transposed convolution does not have. An
    infinite weight would turn those into NaN, so such weights are summed directly instead.
    """

    def prepare(self, port: int, panel: Array, spare: Array) -> Array:
        packed = super().prepare(port, panel, spare)
        return _CheckedWeights(self._views.panel(port, panel), packed) if port == 1 else packed

    def _add(self, out: Array, total: Array, plus: Array, panels: Panels, windows: Windows) -> None:
        w = panels["w"]
        by_phases = partial(super()._add, out, total, plus, {**panels, "w": w.packed}, windows)
        if not self._if_finite(w, by_phases, overwrites=plus is not total):
            x = panels["x"][:, :, : w.given.shape[2]]
            self._gpu.correlate(
                out, x, w.given, windows, transposed=True, plus=plus, zero_point=None
            )

    def _fused(self, out: Array, panels: Panels, windows: Windows) -> bool:
        w = panels["w"]
        by_phases = partial(super()._fused, out, {**panels, "w": w.packed}, windows)
        return self._scheme.can_round and self._if_finite(w, by_phases, overwrites=True)

    def _if_finite(self, w: _CheckedWeights, run: Callable[[], object], overwrites: bool) -> bool:
        """Call `run` if the weights are finite, and return whether they are.

        Work that only `overwrites` its result is queued before the answer, so the GPU never waits.
        """
        if w.are_finite is None:
            answer = self._gpu.begin_is_finite(w.given)
            if overwrites:
                run()
            w.are_finite = answer()
            if overwrites:
                return w.are_finite
        if w.are_finite:
            run()
        return w.are_finite
