"""The base class of operations whose operands are all dense."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from distgemm.backends.base import Array, DeviceOps
from distgemm.backends.capabilities import Capabilities
from distgemm.backends.epilogue import Epilogue
from distgemm.core import dtypes
from distgemm.core.dtypes import DType
from distgemm.core.geometry import Box, Shape
from distgemm.core.packing import PackedResult
from distgemm.core.regions import Narrowing
from distgemm.operands.sparse.pattern import Pattern
from distgemm.ops.common import projection
from distgemm.planning.op import Axes, Footprint, Method, Overlap, Port, Product, Reuse


@dataclass(frozen=True)
class DenseOp(ABC):
    """An `Op` in which each axis of an operand follows one axis of the space, or broadcasts.

    A subclass supplies `axes`, `method` and `footprint`, and overrides whatever else differs.
    `planning.op.Op` documents the members.
    """

    name: str
    inputs: tuple[Port, ...]
    output: Port
    space: Shape
    depth: int
    epilogue: Epilogue
    work: DType  # holds every operand and the result
    precision: str

    transposes_sparse = False

    @property
    @abstractmethod
    def axes(self) -> Axes: ...

    @abstractmethod
    def method(self, capabilities: Capabilities) -> Method: ...

    @abstractmethod
    def footprint(self, capabilities: Capabilities, tile: Shape, step: int) -> Footprint: ...

    @property
    def results(self) -> tuple[PackedResult, ...]:
        return ()

    @cached_property
    def flops(self) -> int:
        each = 8 if dtypes.is_complex(self.work) else 2
        return each * math.prod(self.product(self.space, self.depth))

    def parameters(self) -> dict[str, Any]:
        """Return what decides the result besides the operands. Journals store the keys."""
        return {"alpha": str(self.epilogue.alpha), "beta": str(self.epilogue.beta)}

    def describe(self) -> dict[str, Any]:
        ports = (*self.inputs, self.output)
        operands = [[port.name, port.shape, port.dtype.name, port.axes] for port in ports]
        record = {"op": self.name, "operands": operands, "precision": self.precision}
        if self.epilogue.activation is not None:
            record["activation"] = self.epilogue.activation
        return dict(json.loads(json.dumps(record | self.parameters())))  # tuples become lists

    def plan_keys(self, planned: Self) -> dict[str, Any]:
        return {}

    def plan_rows(self, rows: dict[str, str], planned: Self, balance: float) -> dict[str, str]:
        return rows

    @property
    def halos(self) -> Mapping[int, float]:
        return {}

    @property
    def reuse(self) -> Reuse:
        repeated = (self.space[a] for a in self.axes.batch if not self.inputs[0].follows(a))
        once_bytes = sum(port.nbytes for port in (*self.inputs, self.output))
        return Reuse(once_bytes, math.prod(self.space) * self.depth // max(1, math.prod(repeated)))

    @property
    def edge_multiples(self) -> Shape:
        return (1,) * len(self.space)

    def permitted(self, tile: Shape, step: int) -> Shape:
        return tile

    def product(self, tile: Shape, step: int) -> Product:
        groups = (self.axes.batch, self.axes.rows, self.axes.columns)
        batch, m, n = (math.prod(tile[axis] for axis in group) for group in groups)
        return Product(batch, m, n, step)

    def overlap(self, tile: Shape) -> Overlap:
        return Overlap()

    def tile_flops(self, tile: Shape) -> float:
        return self.flops * math.prod(tile) / math.prod(self.space)

    def region(self, port: Port, tile: Box, step: range) -> Box:
        ranges = (*tile, step)
        return tuple(
            range(1) if length == 1 else ranges[axis]
            for axis, length in zip(port.axes, port.shape, strict=True)
        )

    def reads(self, port: Port, tile: Box, terms: int) -> Box | None:
        return self.region(port, tile, range(min(terms, self.depth)))

    def needs(self, capabilities: Capabilities) -> Capabilities:
        return replace(capabilities, convolves=False, float8=False)

    def leaner(self) -> Iterator[Self]:
        return iter(())

    def fitted(self, capabilities: Capabilities, tile: Shape, step: int) -> Self:
        return self

    @property
    def wide_type(self) -> DType:
        if dtypes.is_exact(self.output.dtype):
            return dtypes.exact_sum_type(self.output.dtype)
        return dtypes.promote(self.work, dtypes.FLOAT32)

    @property
    def occupied_rows(self) -> int:
        return self.product(self.space, self.depth).m

    def summed_axis(self, side: int) -> int:
        return self.inputs[side].axes.index(len(self.space))

    def split_bounds(self, count: int, pattern: Pattern | None) -> Shape:
        return tuple(self.depth * number // count for number in range(count + 1))

    def without_epilogue(self) -> Self:
        """Return the same sums, left in the wide type with nothing added."""
        wide = self.wide_type
        return replace(
            self,
            inputs=tuple(port for port in self.inputs if not self.epilogue.adds(port.name)),
            output=replace(self.output, dtype=wide),
            epilogue=Epilogue(wide),
            work=wide,
        )

    def part(self, start: int, stop: int, pattern: Pattern | None) -> Self:
        bare = self.without_epilogue()
        inputs = list(bare.inputs)
        for side in (0, 1):
            shape, axis = list(inputs[side].shape), self.summed_axis(side)
            shape[axis] = shape[axis] // self.depth * (stop - start)
            inputs[side] = replace(inputs[side], shape=tuple(shape))
        return replace(bare, inputs=tuple(inputs), depth=stop - start)

    def narrowing(self, number: int, start: int, stop: int) -> Narrowing | None:
        if number > 1:
            return None
        return Narrowing(self.summed_axis(number), range(start, stop), self.depth)

    @np.errstate(all="ignore")
    def merge(
        self,
        parts: Iterable[Array],
        device_ops: DeviceOps,
        allocate: Callable[[Shape, DType], Array],
    ) -> Array:
        """Add the parts in their order, in double precision unless they are integers."""
        wide, total = self.wide_type, None
        dtype = wide if dtypes.is_integer(wide) else dtypes.promote(wide, dtypes.FLOAT64)
        for part in parts:
            if total is None:
                device_ops.fill(total := allocate(part.shape, dtype), 0)
            device_ops.combine(total, part, plus=total)
        return total

    @property
    def is_checked_exactly(self) -> bool:
        return dtypes.is_integer(self.output.dtype)

    @property
    def longest_sum(self) -> int:
        return self.product(self.space, self.depth).k

    def check_buffers(self, tile: Shape, step: int) -> Shape:
        batch = (n for axis, n in enumerate(tile[:-2]) if self.inputs[1].follows(axis))
        return projection.buffers(self, tile, step * math.prod(batch))

    def retyped(self, dtype: DType, epilogue: Epilogue, step: int) -> Self:
        return replace(
            self,
            inputs=tuple(replace(port, dtype=dtype) for port in self.inputs),
            output=replace(self.output, dtype=dtype),
            epilogue=replace(epilogue, dtype=dtype),
            work=dtype,
            precision="full",
        )
