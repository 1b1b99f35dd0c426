"""The search for each query's best vectors, as an `Op`.

Its space is (queries, k), and the vectors of the database take the place of a sum's terms. A tile
has the lists of some queries, and each step adds a panel of vectors to them. The output has the
entries of backends/ranking.py, from which the scores and the indices are unpacked.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

from distgemm.backends import ranking
from distgemm.backends.base import Array, DeviceOps
from distgemm.backends.capabilities import Capabilities
from distgemm.backends.ranking import BLOCK, ENTRY, Metric
from distgemm.core import dtypes
from distgemm.core.dtypes import DType, Spec
from distgemm.core.geometry import Box, Shape, layout, round_up, row_bytes
from distgemm.core.packing import PackedResult
from distgemm.core.regions import Narrowing
from distgemm.operands.sparse.pattern import Pattern
from distgemm.ops.common import arithmetic
from distgemm.ops.common.dense_op import DenseOp
from distgemm.ops.common.projection import LANE_BYTES
from distgemm.planning.op import Axes, Footprint, Method, Port, Product, Reuse, Role
from distgemm.planning.plan import describe_port

RESULTS = ("scores", "indices")
QUERIES, DATABASE = 0, 1  # the numbers of the inputs
# The keys take at most this many times the memory of the panels that they are formed from.
_KEYS_PER_PANELS = 4
_WHOLE_ROWS = 128  # a section of a multiple of so many queries fills the tiles of a GPU's product
# Scoring an element exactly takes as long as so many operations of a product, and putting an entry
# into a list as long as scoring so many elements. These are a CPU's figures.
_SCORING_FLOPS, _LISTING_ELEMENTS = 250, 64


@dataclass(frozen=True)
class VectorsPort(Port):
    """A matrix with a vector in each row. A panel has whole rows, by rows however it is stored."""

    def strides(self, shape: Shape, transposed: bool) -> Shape:
        return layout(shape, self.dtype.itemsize, padded=True)


class Sections(NamedTuple):
    """How a step forms its keys bit by bit."""

    queries: int  # that are searched at once
    keys_bytes: int  # for their keys with some blocks of vectors
    maxima_bytes: int  # for their highest keys in each block of the panel


@dataclass(frozen=True)
class TopK(DenseOp):
    """The k best of `depth` vectors for each query. `work` holds both inputs and the scores."""

    metric: Metric
    score_type: DType
    exclude_self: bool
    first_index: int = 0  # in the whole database, of the first vector of this part

    axes = Axes((), (0,), (1,))
    is_checked_exactly = True

    @property
    def length(self) -> int:
        """The number of elements of a vector."""
        return self.inputs[QUERIES].shape[1]

    @cached_property
    def results(self) -> tuple[PackedResult, ...]:
        scores = partial(_scores_of, self.metric, self.score_type)
        return (
            PackedResult(RESULTS[0], Spec(self.space, self.score_type), scores),
            PackedResult(RESULTS[1], Spec(self.space, dtypes.INT64), _indices_of),
        )

    def parameters(self) -> dict[str, Any]:
        scores = self.score_type.name
        return {"metric": self.metric, "scores": scores, "exclude_self": self.exclude_self}

    def plan_keys(self, planned: Self) -> dict[str, Any]:
        return {"k": self.space[1], "metric": self.metric.value}

    def plan_rows(self, rows: dict[str, str], planned: Self, balance: float) -> dict[str, str]:
        inputs = {port.name: rows[port.name] for port in self.inputs}
        results = {
            x.name: describe_port(Port(x.name, x.spec.shape, x.spec.dtype, Role.TILE, ()))
            for x in self.results
        }
        search = f"the best {self.space[1]} by {self.metric}" + ", but itself" * self.exclude_self
        others = {label: text for label, text in rows.items() if label != self.output.name}
        others["tasks"] = others["tasks"].replace("parts of K", "parts of the database")
        return inputs | results | {"search": search} | others

    @property
    def reuse(self) -> Reuse:
        once_bytes = sum(port.nbytes for port in (*self.inputs, self.output))
        return Reuse(once_bytes, 0)  # its products are not stored, so that bound does not hold

    @property
    def edge_multiples(self) -> Shape:
        return 1, self.space[1]

    def permitted(self, tile: Shape, step: int) -> Shape:
        return tile[0], self.space[1]

    def product(self, tile: Shape, step: int) -> Product:
        return Product(1, tile[0], step, self.length)

    def region(self, port: Port, tile: Box, step: range) -> Box:
        if port.role is Role.TILE:
            return tile
        return tile[0] if port.role is Role.LEFT else step, range(self.length)

    def method(self, capabilities: Capabilities) -> Method:
        factors = (self.inputs[QUERIES].dtype, self.inputs[DATABASE].dtype)
        sums = ranking.key_type(dtypes.promote(*factors))
        chosen = arithmetic.choose(factors, sums, sums, self.precision, capabilities)
        queries, k = self.space
        scored = queries * k * (1 + math.log(max(1, self.depth / k)))  # of vectors in random order
        scoring = round(scored * (self.length + _LISTING_ELEMENTS) * _SCORING_FLOPS)
        return Method(chosen.factor, chosen.precision, self.flops + scoring)

    def centres(self, factor: DType) -> bool:
        """Whether factors of this type are moved by a centre. 16 bits would be rounded again."""
        return self.metric is Metric.L2 and factor not in dtypes.HALVES

    def converts(self, number: int, factor: DType) -> bool:
        """Whether BLAS multiplies a copy of this input."""
        return self.centres(factor) or self.inputs[number].dtype != factor

    def sections(self, capabilities: Capabilities, queries: int, step: int) -> Sections:
        """Return the sections of a tile of so many queries, in steps of this length."""
        factor = self.method(capabilities).factor
        key_bytes, vectors = ranking.key_type(factor).itemsize, round_up(step, BLOCK)
        panels_bytes = (queries + step) * self.length * factor.itemsize
        keys = min(capabilities.preferred_scratch_bytes, _KEYS_PER_PANELS * panels_bytes)
        keys = max(BLOCK, keys // key_bytes)
        maxima = ranking.KEYS_PER_BLOCK * ranking.block_count(step)  # of one query
        # Near a square BLAS is fastest. A section that is wider than tall rules out more at once.
        most = min(math.isqrt(keys) // 2, keys // maxima)
        rows = max(1, min(queries, most - most % _WHOLE_ROWS or most))
        columns = min(vectors, round_up(keys // rows, BLOCK))
        return Sections(rows, rows * columns * key_bytes, rows * maxima * key_bytes)

    def footprint(self, capabilities: Capabilities, tile: Shape, step: int) -> Footprint:
        factor, counts = self.method(capabilities).factor, (tile[0], min(step, self.depth))
        panels, summaries, factors = zip(
            *(
                (
                    count * row_bytes(self.length, port.dtype.itemsize),
                    math.prod(ranking.summary_shape(count)) * dtypes.FLOAT64.itemsize,
                    count * row_bytes(self.length, factor.itemsize) * self.converts(number, factor),
                )
                for number, (port, count) in enumerate(zip(self.inputs, counts, strict=True))
            ),
            strict=True,
        )
        # A copy of the database's panel depends on the queries' centre, so it is not kept.
        _, *keys = self.sections(capabilities, *counts)
        prepared = (summaries[QUERIES] + factors[QUERIES], 0)
        scratch = (summaries[DATABASE] + factors[DATABASE], *keys)
        return Footprint(panels, prepared, math.prod(tile) * ENTRY.itemsize, scratch, True)

    @property
    def wide_type(self) -> DType:
        return ENTRY

    def summed_axis(self, side: int) -> int | None:  # type: ignore[override]
        return 0 if side == DATABASE else None

    def part(self, start: int, stop: int, pattern: Pattern | None) -> Self:
        queries, database = self.inputs
        inputs = (queries, replace(database, shape=(stop - start, self.length)))
        return replace(self, inputs=inputs, depth=stop - start, first_index=start)

    def narrowing(self, number: int, start: int, stop: int) -> Narrowing | None:
        return Narrowing(0, range(start, stop), self.depth) if number == DATABASE else None

    def merge(
        self,
        parts: Iterable[Array],
        device_ops: DeviceOps,
        allocate: Callable[[Shape, DType], Array],
    ) -> Array:
        """Keep the best entries of all parts."""
        best = spare = None
        for part in parts:
            if best is None:
                best, spare = allocate(part.shape, ENTRY), allocate(part.shape, ENTRY)
                device_ops.combine(best, part)
            else:
                device_ops.merge_best(spare[0], best[0], part[0])  # type: ignore[index]
                best, spare = spare, best
        return best

    def check_buffers(self, tile: Shape, step: int) -> Shape:
        """The weights are those of the words of a list. The sums are the checker's own lists."""
        queries, k = tile
        return k * ENTRY.itemsize, queries * LANE_BYTES, queries * k * ENTRY.itemsize


def _scores_of(metric: Metric, dtype: DType, entries: Any) -> Any:
    costs = entries.real
    return (costs if metric is Metric.L2 else 0 - costs).astype(dtype)  # 0 - 0 is not -0


def _indices_of(entries: Any) -> Any:
    return entries.imag.astype(dtypes.INT64)
