"""One step of a batched product: convert the panels, multiply, add up, and finish the tile."""

from collections.abc import Sequence

from distgemm import dtypes
from distgemm.backends.base import Array, Backend, Calculator
from distgemm.dtypes import DType
from distgemm.geometry import Shape, is_transposed, layout
from distgemm.ops.base import Abilities, Port, Role
from distgemm.ops.gemm import ZERO_POINTS, Gemm, Recipe


class GemmKernel:
    def __init__(
        self,
        op: Gemm,
        step: int,
        abilities: Abilities,
        backend: Backend,
        calculator: Calculator,
        scratch: Sequence[Array],
    ) -> None:
        self._op, self._backend, self._calculator = op, backend, calculator
        self._recipe = Recipe(op, abilities, step)
        self._arithmetic = self._recipe.arithmetic
        self._total_buffer, self._product_buffer = scratch

    def prepare(self, port: int, panel: Array, spare: Array) -> Array:
        """A factor becomes (limb, *batch, row of a or column of b, term)."""
        panel = self._arranged(self._op.inputs[port], panel)
        if port > 1:
            return panel
        calculator, conjugate = self._calculator, self._op.conjugate[port]
        if not self._recipe.converts[port]:
            if conjugate:
                calculator.combine(panel, panel, conjugate=True)
            return panel[None]

        *batch, edge, terms = panel.shape
        factor, limbs = self._arithmetic.factor, self._arithmetic.limbs[port]
        shape = self._recipe.prepared_shape(port, tuple(batch), edge, terms)
        # int8 reaches the tensor cores only with the terms contiguous in both factors.
        transposed = factor != dtypes.INT8 and is_transposed(panel.shape, panel.strides)
        prepared = self._view(spare, shape, factor, transposed)
        if not limbs:
            calculator.combine(prepared[0], panel, conjugate=conjugate)
        for number, limb in enumerate(limbs):
            calculator.extract(prepared[number, ..., :edge, :terms], panel, limb)
        if self._recipe.border:
            calculator.fill(prepared[..., edge : edge + 1, :terms], 1)
        if shape[-1] > terms:
            calculator.fill(prepared[..., terms:], 0)
        return prepared

    def step(self, out: Array, panels: Sequence[Array], first: bool, last: bool) -> None:
        recipe = self._recipe
        total = out = self._arranged(self._op.output, out)
        if not recipe.sums_in_output:
            transposed = is_transposed(out.shape, out.strides)
            total = self._view(
                self._total_buffer, recipe.total_shape(out.shape), recipe.total, transposed
            )
        left, right = panels[:2]
        if left is None:
            self._calculator.fill(total, 0)
        else:
            piece = self._arithmetic.piece
            for start in range(0, left.shape[-1], piece):
                for i, j in self._arithmetic.pairs:
                    a, b = (x[..., start : start + piece] for x in (left[i], right[j]))
                    self._add(total, out.shape, a, b.swapaxes(-1, -2), self._weight(i, j), first)
                    first = False
        if last:
            extras = zip(self._op.inputs[2:], panels[2:], strict=True)
            self._finish(out, total, {port.name: panel for port, panel in extras})

    def _weight(self, i: int, j: int) -> int:
        left, right = self._arithmetic.limbs
        return 1 << (left[i].shift + right[j].shift) if left else 1

    def _add(self, total: Array, tile: Shape, a: Array, b: Array, weight: int, first: bool) -> None:
        """`total += weight * a @ b`, where `total` starts undefined if `first`."""
        arithmetic, recipe = self._arithmetic, self._recipe
        whole_product = first and total.dtype == arithmetic.product and not arithmetic.limbs[0]
        if whole_product or not recipe.adds_apart:
            self._multiply(total, a, b, add=not first)
            return
        transposed = is_transposed(total.shape, total.strides)
        product = self._view(
            self._product_buffer, recipe.product_shape(tile), arithmetic.product, transposed
        )
        self._multiply(product, a, b, add=False)
        rows, columns = total.shape[-2:]
        plus = None if first else total
        self._calculator.combine(total, product[..., :rows, :columns], weight, plus=plus)

    def _multiply(self, out: Array, a: Array, b: Array, add: bool) -> None:
        # A batch that shares its right factor is one tall product, which runs much faster.
        while out.ndim > 2 and b.shape[-3] == 1 and a.shape[-3] == out.shape[-3]:
            tall = [self._stacked(x) for x in (out, a)]
            if tall[0] is None or tall[1] is None:
                break
            (out, a), b = tall, b[..., 0, :, :]
        self._calculator.multiply(out, a, b, add, self._arithmetic.precision)

    def _stacked(self, x: Array) -> Array:
        """The matrices of the last batch axis one below the other, if that takes no copy."""
        (count, rows, columns), (between, down, across) = x.shape[-3:], x.strides[-3:]
        if count == 1:
            return x[..., 0, :, :]
        if rows == 1:
            down = between
        if between != rows * down or (columns > 1 and across != x.dtype.itemsize):
            return None
        shape = (*x.shape[:-3], count * rows, columns)
        return self._backend.restride(x, shape, (*x.strides[:-3], down, x.dtype.itemsize))

    def _finish(self, out: Array, total: Array, extras: dict[str, Array]) -> None:
        if self._recipe.border:
            # Adding p to a row of `a` adds p times the column sums of `b` to that row of the
            # product. Doing so to the border column as well keeps it the row sums of `a`.
            self._shift(0, total[..., :-1, :], total[..., -1:, :], extras)
            self._shift(1, total[..., :-1, :-1], total[..., :-1, -1:], extras)
            total = total[..., :-1, :-1]
        op, c = self._op, extras.get("c")
        if total is not out or op.alpha != 1 or c is not None:
            beta = 1 if c is None else op.beta
            self._calculator.combine(out, total, op.alpha, plus=c, beta=beta)

    def _shift(self, side: int, block: Array, sums: Array, extras: dict[str, Array]) -> None:
        """Put back the offset of one factor, and take out its zero point."""
        if offset := self._arithmetic.limbs[side][0].offset:
            self._calculator.combine(block, sums, offset, plus=block)
        if (point := extras.get(ZERO_POINTS[side])) is not None:
            self._calculator.combine(block, sums, -1, times=point, plus=block)

    def _arranged(self, port: Port, array: Array) -> Array:
        """`array` with every batch axis, then (M, K), (N, K) or (M, N) as its role asks."""
        m = len(self._op.space) - 2
        matrix = {Role.LEFT: (m, m + 2), Role.RIGHT: (m + 1, m + 2), Role.TILE: (m, m + 1)}
        wanted = (*range(m), *matrix[port.role])
        if port.axes == wanted:
            return array
        have = (*(axis for axis in wanted if axis not in port.axes), *port.axes)
        widened = array[(None,) * (len(have) - len(port.axes))]
        return widened.transpose([have.index(axis) for axis in wanted])

    def _view(self, buffer: Array, shape: Shape, dtype: DType, transposed: bool) -> Array:
        strides = layout(shape, dtype.itemsize, transposed, padded=True)
        return self._backend.view(buffer, shape, dtype, strides)
