"""The steps of a sparse product: what each reads, and what it computes.

All the matrices of `b` in a tile lie side by side in one, and so do those of the total.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from distgemm.backends.base import Array
from distgemm.core import dtypes
from distgemm.core.dtypes import DType, HostArray
from distgemm.core.geometry import Box, Shape, ceil_div, layout, round_up
from distgemm.core.regions import Region
from distgemm.ops.common.kernel import KernelContext, Step
from distgemm.ops.common.multiplier import Multiplier
from distgemm.ops.gemm.kernel import arranged
from distgemm.ops.spmm.op import Spmm
from distgemm.ops.spmm.reader import StepReader
from distgemm.ops.spmm.shape import BLOCKS, DENSE, PATTERN
from distgemm.ops.spmm.steps import SEGMENT_FIELDS, SparseKernel

_LEAST_FILL = 0.75  # of the slots of a segment in a gathered batch

_scheme_of = lru_cache(maxsize=16)(Spmm.scheme)  # a repeated job asks for the same one


@dataclass(frozen=True)
class SparseStep(Step):
    """A step, with the lengths of the segments of each of its rounds (see steps.py)."""

    rounds: tuple[HostArray, ...]
    has_fill_in: bool = False  # as in `Pattern`


def fields_of(table: Array, blocks: int) -> tuple[Array, Array]:
    """Split a step's table into the column of each block, and the segments."""
    return table[:blocks], table[blocks:].reshape(-1, SEGMENT_FIELDS)


def _by_round(segments: Array, step: SparseStep) -> Iterator[Array]:
    """Yield the segments of each round, of which no two have the same row."""
    bounds = itertools.accumulate(map(len, step.rounds), initial=0)
    return (segments[start:stop] for start, stop in itertools.pairwise(bounds))


class SpmmKernel:
    """The `Kernel` of a sparse product, in any of the ways that `SparseKernel` lists."""

    alters_panels = fell_back = False

    def __init__(self, op: Spmm, context: KernelContext) -> None:
        self._op, self._backend, self._device_ops = op, context.backend, context.device_ops
        self._gpu, self._finish, self._check = context.gpu, context.finish, context.check
        self._scheme = _scheme_of(op, context.capabilities, context.tile, context.step)
        self._matmul = self._scheme.matmul
        self._total_buffer, *self._batch_buffers = context.scratch
        self._multiplier = Multiplier(
            self._matmul, context.backend, context.device_ops, self._batch_buffers[2:]
        )
        self._reader = StepReader(op, context.step, self._scheme.segment)

    def steps(self, tile: Box, sources: Sequence[Any]) -> Iterator[Step]:
        op = self._op
        readings = self._reader.readings(tile[-2], sources[PATTERN])
        b, *addends = (op.region(x, tile, range(op.dense.depth)) for x in op.dense.inputs[1:])
        current, first = next(readings, None), True
        if current is None:
            yield SparseStep(tile, (None, None, None, *addends), True, True, 1.0, ())
        summed, block = op.inputs[DENSE].axes.index(len(op.space)), range(op.block_size)
        while current is not None:
            (strip_step, rows), current = current, next(readings, None)
            last = current is None
            regions: tuple[Region | None, ...] = (
                (strip_step.blocks, block, block),
                (*b[:summed], rows, *b[summed + 1 :]),
                (strip_step.table,),
                *(box if last else None for box in addends),
            )
            share, has_fill_in = strip_step.share, sources[PATTERN].has_fill_in
            yield SparseStep(tile, regions, first, last, share, strip_step.rounds, has_fill_in)
            first = False

    def prepare(self, port: int, panel: Array, spare: Array) -> Array:
        """Blocks become (limb, block, row, term), and `b` becomes (limb, term, column)."""
        op = self._op
        if port == BLOCKS and self._scheme.rearranges_blocks:
            limbs = self._packed(spare, (self._matmul.limbs(0), *panel.shape))
            blocks = panel.swapaxes(1, 2) if op.transposes_sparse else panel
            self._multiplier.convert(0, limbs, blocks, op.dense.conjugate[0])
            return limbs
        if port == BLOCKS:
            return panel[None]
        if port == PATTERN:
            return panel
        panel = arranged(op.dense, op.inputs[port], panel)
        return self._right_factor(panel.swapaxes(-1, -2), spare) if port == DENSE else panel

    def step(self, step: Step, out: Array, panels: Sequence[Array]) -> None:
        assert isinstance(step, SparseStep)
        op, dense, scheme = self._op, self._op.dense, self._scheme
        out = arranged(dense, op.output, out)
        blocks, b, table, *addends = panels
        follows = op.inputs[DENSE].follows
        shape = (*(n if follows(i) else 1 for i, n in enumerate(out.shape[:-2])), *out.shape[-2:])
        width = scheme.width(used := op.columns(out.shape))
        # Zeros that only fill a block do no harm until they meet an infinity or a NaN.
        inexact = step.has_fill_in and not dtypes.is_exact(out.dtype)
        by_entries = inexact and not self._device_ops.is_finite(b[0, :, :used])
        in_place = not scheme.gathers and not by_entries
        whole = step.first and step.last and len(step.rounds) == 1
        if in_place and whole and op.epilogue.only_rounds:
            is_stored = out.dtype in (b.dtype, self._matmul.arithmetic.product)
            if is_stored and (target := self._as_rows(out, width)) is not None:
                self._in_place(target[:, :used], blocks, b, table, step)
                return
        rows = round_up(out.shape[-2], op.block_size)
        total = self._packed(self._total_buffer, (rows, width), scheme.total)
        if step.first and not (in_place and step.rounds):
            self._device_ops.fill(total, 0)
        if by_entries:
            self._by_entries(total[:, :used], blocks, b, table, step)
        elif step.rounds and in_place:
            self._in_place(total[:, :used], blocks, b, table, step)
        elif step.rounds:
            self._gathered(total, blocks, b, table, step)
        if step.last:
            named = {port.name: x for port, x in zip(dense.inputs[2:], addends, strict=True)}
            self._finish(op.epilogue, out, self._side_by_side(total, shape), **named)

    def _right_factor(self, b: Array, spare: Array) -> Array:
        op, terms = self._op, b.shape[-2]
        conjugate = op.dense.conjugate[1]
        width = self._scheme.width(math.prod(b.shape) // terms)
        ragged = terms % op.block_size and self._scheme.kernel is not SparseKernel.FUSED
        unchanged = not (self._matmul.converts(b.dtype) or conjugate or ragged)
        if unchanged and (rows := self._as_rows(b, width)) is not None:
            return rows[None]
        limbs = self._packed(spare, (self._matmul.limbs(1), round_up(terms, op.block_size), width))
        self._multiplier.convert(1, self._side_by_side(limbs, b.shape), b, conjugate)
        if terms % op.block_size:
            self._device_ops.fill(limbs[:, terms:], 0)
        return limbs

    def _in_place(
        self, out: Array, blocks: Array, b: Array, table: Array, step: SparseStep
    ) -> None:
        """Multiply the blocks and the rows of `b` where they are."""
        columns, segments = fields_of(table, blocks.shape[1])
        is_fused = self._scheme.kernel is SparseKernel.FUSED
        multiply = self._gpu.multiply_blocks if is_fused else self._device_ops.multiply_rows
        for number, chosen in enumerate(_by_round(segments, step)):
            add = bool(number) or not step.first
            multiply(out, blocks[0], b[0], chosen, columns, add)

    def _by_entries(
        self, total: Array, blocks: Array, b: Array, table: Array, step: SparseStep
    ) -> None:
        """Multiply entry by entry, skipping the zeros that only fill blocks."""
        columns, segments = fields_of(table, blocks.shape[1])
        for chosen in _by_round(segments, step):
            self._device_ops.add_entries(
                total, blocks[0], b[0, :, : total.shape[1]], chosen, columns
            )

    def _gathered(
        self, total: Array, blocks: Array, b: Array, table: Array, step: SparseStep
    ) -> None:
        """Copy segments and their rows of `b` into dense batches, and multiply those."""
        block, width = self._op.block_size, total.shape[1]
        columns, segments = fields_of(table, blocks.shape[1])
        by_rows, b = (self._in_blocks(array) for array in (total, b))
        for cut, slots in self._batches(step.rounds):
            self._check()
            chosen = segments[cut]
            left = self._factor(0, blocks, chosen, None, slots, block)
            right = self._factor(1, b, chosen, columns, slots, width)
            sums = self._multiplier.total((len(chosen), block, width), transposed=False)
            self._multiplier.add(sums, left, right, first=True)
            self._device_ops.add_rows(by_rows, sums, chosen)

    def _batches(self, rounds: Sequence[HostArray]) -> Iterator[tuple[slice, int]]:
        """Yield runs of segments of similar length that fit the buffers, with that length."""
        done = 0
        for lengths in rounds:
            rising, start = -lengths, 0
            while start < len(lengths) and (slots := int(lengths[start])):
                sizes = zip(self._batch_buffers, self._scheme.batch_bytes(slots), strict=True)
                room = min(len(buffer) // each for buffer, each in sizes if each)
                similar = int(np.searchsorted(rising, -math.ceil(_LEAST_FILL * slots), "right"))
                stop = start + ceil_div(similar - start, ceil_div(similar - start, room))
                yield slice(done + start, done + stop), slots
                start = stop
            done += len(lengths)

    def _factor(
        self, side: int, source: Array, segments: Array, columns: Array, slots: int, edge: int
    ) -> Array:
        """Gather the segments' blocks, or their rows of `b`, side by side along the sum."""
        block, buffer = self._op.block_size, self._batch_buffers[side]
        shape = (len(segments), edge, slots * block)
        factor = self._multiplier.frame(side, buffer, shape, side == 1, self._scheme.term_multiple)
        _, segment, across, term = factor.strides
        inner = ((edge, block), (across, term)) if side == 0 else ((block, edge), (term, across))
        for limb in range(len(source)):
            spread = self._backend.restride(
                factor[limb], (len(segments), slots, *inner[0]), (segment, block * term, *inner[1])
            )
            self._device_ops.take(spread, source[limb], segments, columns)
        return factor

    def _in_blocks(self, rows: Array) -> Array:
        return rows.reshape(*rows.shape[:-2], -1, self._op.block_size, rows.shape[-1])

    def _as_rows(self, matrices: Array, width: int) -> Array:
        """Return the matrix with its padding if it has contiguous rows of `width`, or else None."""
        *batch, rows, columns = matrices.shape
        down, across = matrices.strides[-2:]
        size = matrices.dtype.itemsize
        if math.prod(batch) > 1 or down != width * size or (columns > 1 and across != size):
            return None
        return self._backend.restride(matrices, (rows, width), (down, size))

    def _side_by_side(self, rows: Array, shape: Shape) -> Array:
        """View `rows` as the matrices of `shape` that lie in it, after any leading axes."""
        *outer, down, size = rows.strides
        *between, across = layout((*shape[:-2], shape[-1]), size)
        strides = (*outer, *between, down, across)
        return self._backend.restride(rows, (*rows.shape[:-2], *shape), strides)

    def _packed(self, buffer: Array, shape: Shape, dtype: DType | None = None) -> Array:
        dtype = self._matmul.arithmetic.factor if dtype is None else dtype
        return self._backend.view(buffer, shape, dtype, layout(shape, dtype.itemsize))
