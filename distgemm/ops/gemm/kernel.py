"""One step of a batched product: convert the panels, multiply, add up, and finish the tile."""

from collections.abc import Sequence
from functools import lru_cache

from distgemm.backends.base import Array
from distgemm.core.geometry import Shape, is_transposed
from distgemm.ops.common.kernel import EvenSteps, KernelContext, Step
from distgemm.ops.common.multiplier import Multiplier
from distgemm.ops.gemm.emulator import Emulator
from distgemm.ops.gemm.op import SCALES, ZERO_POINTS, Gemm
from distgemm.planning.op import Port, Role


class GemmKernel(EvenSteps):
    """The `Kernel` of a matrix product."""

    def __init__(self, op: Gemm, context: KernelContext) -> None:
        super().__init__(op, context)
        self._op, self._context, self._device_ops = op, context, context.device_ops
        self.alters_panels = any(op.conjugate)
        self._scheme = op.matmul_scheme(context.capabilities, context.step)
        backend, emulation = context.backend, op.emulation(context.capabilities)
        self._multiplier = Multiplier(self._scheme, backend, self._device_ops, context.scratch[:2])
        self._emulator = emulation and Emulator(
            emulation, backend, context.gpu, context.scratch[2:]
        )

    def prepare(self, port: int, panel: Array, spare: Array) -> Array:
        """Convert a factor to the axes (limb, *batch, row of a or column of b, term)."""
        panel = self._arranged(port, panel)
        if port > 1:
            return panel
        if self._emulator:
            return self._emulator.split(port, panel, spare)
        conjugate = self._op.conjugate[port]
        if not self._scheme.converts(panel.dtype):
            if conjugate:
                self._device_ops.combine(panel, panel, conjugate=True)
            return panel[None]
        transposed = is_transposed(panel.shape, panel.strides)
        prepared = self._multiplier.frame(port, spare, panel.shape, transposed)
        edge, terms = panel.shape[-2:]
        self._multiplier.convert(port, prepared[..., :edge, :terms], panel, conjugate)
        return prepared

    def step(self, step: Step, out: Array, panels: Sequence[Array]) -> None:
        op, multiplier = self._op, self._multiplier
        total = out = arranged(op, op.output, out)
        if not self._scheme.sums_in_output:
            total = multiplier.total(out.shape, is_transposed(out.shape, out.strides))
        left, right = panels[:2]
        if left is None:
            self._device_ops.fill(total, 0)
        elif not self._emulator:
            multiplier.add(total, left, right, step.first)
        else:
            self.fell_back = not self._emulator.add(total, left, right, step.first)
            if self.fell_back:
                multiplier.add(total, left.whole[None], right.whole[None], step.first)
        if not step.last:
            return
        extras = {port.name: panel for port, panel in zip(op.inputs, panels, strict=True)}
        total = multiplier.centred(total, *map(extras.get, ZERO_POINTS))
        if total.shape != out.shape:  # without its padding
            total = total[..., : out.shape[-2], : out.shape[-1]]
        if op.is_scaled:
            scaled = out if op.epilogue.only_rounds else total
            self._device_ops.scale(scaled, total, *map(extras.get, SCALES))
            total = scaled
        self._context.finish(op.epilogue, out, total, extras.get("c"), extras.get("bias"))

    def _arranged(self, port: int, panel: Array) -> Array:
        return arranged(self._op, self._op.inputs[port], panel)


def arranged(op: Gemm, port: Port, array: Array) -> Array:
    """Return a view of `array` with every batch axis, then (M, K), (N, K) or (M, N) by its role."""
    new_axes, order = _arrangement(len(op.space) - 2, port.role, port.axes)
    widened = array[new_axes] if new_axes else array
    return widened if order is None else widened.transpose(order)


@lru_cache(maxsize=256)
def _arrangement(m: int, role: Role, axes: Shape) -> tuple[tuple[None, ...], Shape | None]:
    """Return the axes to add in front of a port's, and any new order, with `m` batch axes."""
    matrix = {Role.LEFT: (m, m + 2), Role.RIGHT: (m + 1, m + 2), Role.TILE: (m, m + 1)}
    wanted = (*range(m), *matrix[role])
    have = (*(axis for axis in wanted if axis not in axes), *axes)
    order = None if have == wanted else tuple(map(have.index, wanted))
    return (None,) * (len(have) - len(axes)), order
