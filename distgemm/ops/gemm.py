"""The batched product `alpha * (a - a_zero_point) @ (b - b_zero_point) + beta * c`."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

from distgemm import dtypes
from distgemm.dtypes import DType
from distgemm.geometry import Box, Shape, padded_bytes, round_up
from distgemm.ops import arithmetic
from distgemm.ops.arithmetic import Arithmetic
from distgemm.ops.base import Abilities, Axes, Footprint, Method, Port

ZERO_POINTS = ("a_zero_point", "b_zero_point")
# complex128 has no batched 3M routine, and a call for each matrix pays only for large ones.
_SMALLEST_LOOPED_3M = 256**3


@dataclass(frozen=True)
class Gemm:
    """An `Op` whose space is (*batch, M, N). Transposes are part of its ports' axes."""

    name: str
    inputs: tuple[Port, ...]
    output: Port
    space: Shape
    depth: int
    work: DType  # holds every operand and the result
    precision: str = "full"
    alpha: complex = 1
    beta: complex = 0
    conjugate: tuple[bool, bool] = (False, False)

    @cached_property
    def axes(self) -> Axes:
        left, right = self.inputs[:2]
        m, n = len(self.space) - 2, len(self.space) - 1
        rows = tuple(i for i in range(m) if left.follows(i) and not right.follows(i))
        columns = tuple(i for i in range(m) if right.follows(i) and not left.follows(i))
        return Axes(
            tuple(i for i in range(m) if i not in rows + columns), (*rows, m), (*columns, n)
        )

    @property
    def flops(self) -> int:
        return (8 if dtypes.is_complex(self.work) else 2) * math.prod(self.space) * self.depth

    def region(self, port: Port, tile: Box, step: range) -> Box:
        ranges = (*tile, step)
        return tuple(
            range(1) if length == 1 else ranges[axis]
            for axis, length in zip(port.axes, port.shape, strict=True)
        )

    def arithmetic(self, abilities: Abilities) -> Arithmetic:
        factors = (self.inputs[0].dtype, self.inputs[1].dtype)
        small = math.prod(self.space[-2:]) * self.depth < _SMALLEST_LOOPED_3M
        looped = self.precision == "3m" and self.work == dtypes.COMPLEX128
        precision = "full" if looped and small else self.precision
        return _choose(factors, self.work, self.output.dtype, precision, abilities)

    def method(self, abilities: Abilities) -> Method:
        chosen = self.arithmetic(abilities)
        return Method(chosen.factor, chosen.precision, self.flops * len(chosen.pairs))

    def footprint(self, abilities: Abilities, tile: Shape, step: int) -> Footprint:
        recipe = Recipe(self, abilities, step)
        box, terms = tuple(map(range, tile)), range(min(step, self.depth))
        *panels, output = (
            padded_bytes(tuple(map(len, self.region(port, box, terms))), port.dtype.itemsize)
            for port in (*self.inputs, self.output)
        )
        prepared = [0] * len(self.inputs)
        for side, port in enumerate(self.inputs[:2]):
            if recipe.converts[side]:
                batch = tuple(n if port.follows(i) else 1 for i, n in enumerate(tile[:-2]))
                shape = recipe.prepared_shape(side, batch, tile[side - 2], len(terms))
                prepared[side] = padded_bytes(shape, recipe.arithmetic.factor.itemsize)
        total = padded_bytes(recipe.total_shape(tile), recipe.total.itemsize)
        product = padded_bytes(recipe.product_shape(tile), recipe.arithmetic.product.itemsize)
        scratch = (0 if recipe.sums_in_output else total, product if recipe.adds_apart else 0)
        return Footprint(tuple(panels), tuple(prepared), output, scratch, recipe.sums_in_output)


_choose = lru_cache(maxsize=256)(arithmetic.choose)


class Recipe:
    """The buffers through which a `Gemm` passes. Its footprint and its kernel both follow this."""

    def __init__(self, op: Gemm, abilities: Abilities, step: int) -> None:
        chosen = self.arithmetic = op.arithmetic(abilities)
        result, pieces = op.output.dtype, chosen.pieces(op.depth, step)
        exact = dtypes.is_integer(result)
        # One call that needs no finishing may round straight to its factors' type.
        finished = pieces == 1 and op.alpha == 1 and len(op.inputs) == 2 and not exact
        self.total = (
            result if finished and chosen.factor == result else chosen.total(result, pieces)
        )
        # A row of ones under the left factor and a column beside the right one make the product
        # deliver the row and column sums by which zero points and offsets are taken out.
        offsets = any(limb.offset for limbs in chosen.limbs for limb in limbs)
        self.border = int(offsets or any(port.name in ZERO_POINTS for port in op.inputs))
        self.converts = tuple(exact or port.dtype != chosen.factor for port in op.inputs[:2])
        self.sums_in_output = self.total == result and not self.border
        # Whether BLAS writes to a buffer of its own, which is then added to the total.
        self.adds_apart = exact or (
            pieces > 1 and not (abilities.accumulates and self.total == chosen.product)
        )

    def _padded(self, length: int) -> int:
        """int8 runs on tensor cores only at multiples of 4, and fastest at multiples of 16."""
        if self.arithmetic.factor != dtypes.INT8:
            return length
        return round_up(length, 16 if length > 64 else 4)

    def prepared_shape(self, side: int, batch: Shape, edge: int, terms: int) -> Shape:
        """A converted panel: (limb, *batch, row of a or column of b, term)."""
        limbs = max(1, len(self.arithmetic.limbs[side]))
        return (limbs, *batch, self._padded(edge + self.border), self._padded(terms))

    def total_shape(self, tile: Shape) -> Shape:
        return (*tile[:-2], tile[-2] + self.border, tile[-1] + self.border)

    def product_shape(self, tile: Shape) -> Shape:
        *batch, rows, columns = self.total_shape(tile)
        return (*batch, self._padded(rows), self._padded(columns))
