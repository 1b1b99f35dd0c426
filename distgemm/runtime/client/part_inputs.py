"""What each part of a plan reads, and the chunks in which that is relayed to other hosts."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from distgemm.core.chunks import Chunks, grow_edges, shrink_edges
from distgemm.core.dtypes import Spec
from distgemm.core.geometry import shape_of
from distgemm.core.regions import Narrowing
from distgemm.core.units import MiB
from distgemm.operands.common.base import Operand
from distgemm.operands.sparse.pattern_operand import PatternOperand
from distgemm.planning.plan import Plan, once_per_plan
from distgemm.transport.base import OperandRef
from distgemm.transport.views import NarrowedRef

_RELAY_CHUNK_BYTES = (2 * MiB, 8 * MiB)  # least and most


@dataclass(frozen=True)
class PartInput:
    """An operand as one part of a plan reads it. A plan without split K has one part."""

    operand: Operand
    narrowing: Narrowing | None = None  # to the part's range of K; None if it reads all of it

    def narrowed(self, ref: OperandRef) -> OperandRef:
        """Return the operand's ref in the part's coordinates."""
        return ref if self.narrowing is None else NarrowedRef(ref, self.narrowing)


def inputs_by_part(plan: Plan, inputs: Sequence[Operand]) -> list[list[PartInput]]:
    """Return each part's inputs, in the order of its ports, given the whole operation's."""
    if plan.split is None:
        return [list(map(PartInput, inputs))]
    op, by_part = plan.op, []
    by_name = {port.name: operand for port, operand in zip(op.inputs, inputs, strict=True)}
    for part, (start, stop) in zip(plan.parts, itertools.pairwise(plan.split.bounds), strict=True):
        part_inputs = []
        for number, port in enumerate(part.op.inputs):
            operand = by_name[port.name]
            if isinstance(operand, PatternOperand):
                operand = operand.between(start, stop)
            part_inputs.append(PartInput(operand, op.narrowing(number, start, stop)))
        by_part.append(part_inputs)
    return by_part


def addends_of(plan: Plan, inputs: Sequence[Operand]) -> list[Operand]:
    """Return the inputs that are added after the parts are merged."""
    op = plan.op
    return [x for port, x in zip(op.inputs, inputs, strict=True) if op.epilogue.adds(port.name)]


@once_per_plan
def relay_chunks_of(plan: Plan, number: int, spec: Spec) -> Chunks | None:
    """Return the chunks in which to relay input `number`, or None if nothing is read twice."""
    grid = plan.parts[0].schedule.grid
    op, port = grid.op, grid.op.inputs[number]
    box = op.reads(port, tuple(map(range, grid.tile)), grid.step)
    edges = spec.shape if box is None else shape_of(box)
    # Parts read disjoint ranges of a factor, except for the dense factor of a sparse product.
    disjoint = number < 2 and (box is None or op.narrowing(number, 0, 1) is not None)
    shared = plan.split is not None and not disjoint
    if not shared and all(part.schedule.grid.uses(port) == 1 for part in plan.parts):
        return None
    return relay_chunks_like(edges, spec)


def relay_chunks_like(edges: Sequence[int], spec: Spec) -> Chunks:
    """Return chunks of nearly the shape `edges`, and of a size that suits one message."""
    least, most = (size // spec.dtype.itemsize for size in _RELAY_CHUNK_BYTES)
    wide = grow_edges(tuple(max(1, edge) for edge in edges), spec.shape, least)
    return Chunks.regular(spec.shape, shrink_edges(tuple(map(min, wide, spec.shape)), most))
