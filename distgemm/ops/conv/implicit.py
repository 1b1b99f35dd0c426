"""The implicit-GEMM schemes: 16-bit convolutions whose expanded matrix exists only on the chip."""

import math
from dataclasses import replace

from distgemm.backends import sliding_layout
from distgemm.backends.implicit_layout import (
    CHUNK,
    LONGEST_STRIDE,
    ROWS,
    WIDE,
    WORD,
    Terms,
    block_of,
)
from distgemm.core import dtypes
from distgemm.core.geometry import ceil_div, round_up
from distgemm.ops.common.arithmetic import Arithmetic
from distgemm.ops.conv.lowering import LargestStep
from distgemm.planning.op import Footprint

# With less than these, most of the work and of the buffers would be padding.
_FEWEST_CHANNELS, _FEWEST_ROWS = 3, 32
# Fewer blocks leave most of the GPU idle. That is worse than expanding, if many filters share it.
_FEWEST_BLOCKS, _MANY_FILTERS = 64, 256
# So it is for a long sum over few rows, which cuBLAS splits among its blocks.
_LONG_SUM, _FEW_ROWS_PER_FILTER = 8192, 16
# Writing a sum in float32 and folding it takes as long as forming this many of its terms.
_FOLD_TERMS = 640
# With more channels or filters, the search for overflows adds little to cuBLAS's time.
_LONGEST_SEARCHED_EDGE = 2048
_LEAST_FILL = 0.85  # of whole slices of channels, against whole words


class Implicit:
    """The buffers of the implicit-GEMM kernel. Its only scratch is the total."""

    def __init__(self, problem: LargestStep, chosen: Arithmetic) -> None:
        self.problem, self.factor, self.call_chunks = (
            problem,
            chosen.factor,
            chosen.call_terms // CHUNK,
        )
        self.terms = self._terms()
        self._calls = ceil_div(self.terms.chunks(problem.step), self.call_chunks)  # in a step
        calls = problem.steps * self._calls
        self.can_round = calls == 1 and problem.result == chosen.factor
        rounds = self.can_round and not problem.activates
        self.total = problem.result if rounds else chosen.total(problem.result, calls)
        self.sums_in_output = self.total == problem.result
        self.packs = not problem.channels_last or bool(problem.step % WORD or problem.depth % WORD)

    @property
    def applies(self) -> bool:
        """Whether the kernel takes these types, and is faster than expanding for this shape."""
        problem, half = self.problem, self.factor
        x, w, *bias = (port.dtype for port in problem.inputs)
        groups, rows, filters = problem.tile[0], self._rows, problem.tile[-1]
        blocks = groups * self.terms.phases * ceil_div(rows, ROWS) * ceil_div(filters, WIDE)
        terms = problem.step * problem.taps // self.terms.phases
        deep = terms >= _LONG_SUM and rows <= _FEW_ROWS_PER_FILTER * filters
        return (
            (not problem.transposed or self._beats_folding)
            and x == w == half
            and {self.total, *bias} <= {half, dtypes.FLOAT32}
            and problem.step >= _FEWEST_CHANNELS
            and rows >= _FEWEST_ROWS
            and (blocks >= _FEWEST_BLOCKS or not (deep or filters >= _MANY_FILTERS))
        )

    def footprint(self) -> Footprint:
        problem, size = self.problem, self.factor.itemsize
        groups, *_, filters = problem.tile
        slab = problem.elements[0] // problem.step * round_up(problem.step, WORD) * size
        weights = math.prod(self.terms.packed_shape(groups, filters, problem.step)) * size
        total = 0 if self.sums_in_output else problem.tile_bytes(self.total)
        return Footprint(
            problem.panel_bytes,
            (self.packs * slab, weights, *(0 for _ in problem.inputs[2:])),
            problem.tile_bytes(problem.result),
            (total,),
            self.sums_in_output,
            passed=self.packs * slab // 2 + total,
        )

    def _terms(self) -> Terms:
        axes = self.problem.conv_axes
        phased = tuple(axis.window for axis in axes if axis.transposed)
        return Terms(tuple(axis.taps for axis in axes), WORD, phased)

    @property
    def _rows(self) -> int:
        """The output positions of a tile, or of its largest phase."""
        images, *outputs = self.problem.tile[1:-1]
        if self.problem.transposed:
            outputs = [
                ceil_div(n, w.stride) for n, w in zip(outputs, self.terms.phased, strict=True)
            ]
        return images * math.prod(outputs)

    @property
    def _beats_folding(self) -> bool:
        """Whether the phases, which multiply padding and whole blocks of filters, cost less."""
        problem, (_, images, *_, filters) = self.problem, self.problem.tile
        terms = max(problem.taps * problem.step, self.terms.phases * CHUNK)
        by_phases = self._rows * round_up(filters, block_of(filters)) * terms
        folded = images * math.prod(problem.slab) * filters * problem.taps
        is_short = all(window.stride <= LONGEST_STRIDE for window in self.terms.phased)
        return is_short and by_phases <= folded * (problem.step + _FOLD_TERMS)


class Sliding(Implicit):
    """The implicit GEMM that loads each pixel of a channels-last slab once for all taps.

    It aligns ragged pixels itself. Its scratch is the total, and room to save such pixels.
    """

    def __init__(self, problem: LargestStep, chosen: Arithmetic) -> None:
        super().__init__(problem, chosen)
        self._is_ragged, self.packs = self.packs, False

    @property
    def beats_blas(self) -> bool:
        """Whether it is faster than a bare product, whose float16 result needs a search for Inf."""
        longest_edge = max(self.problem.step, self.problem.tile[-1])
        return self.problem.result == dtypes.FLOAT16 and longest_edge <= _LONGEST_SEARCHED_EDGE

    @property
    def applies(self) -> bool:
        problem, (_, images, *outputs, filters) = self.problem, self.problem.tile
        if problem.transposed or not problem.channels_last or self._calls > 1:
            return False
        # The last tile along a cut axis may be short, and its stretch then has more halos.
        whole = [
            edge == axis.outputs for edge, axis in zip(outputs, problem.conv_axes, strict=True)
        ]
        windows = [axis.window for axis in problem.conv_axes]
        slab = sliding_layout.Slab(images, problem.slab, tuple(outputs), self.terms.taps, windows)
        return (
            all(whole[1:])
            and (whole[0] or images == 1)
            and round_up(problem.step, WORD) >= _LEAST_FILL * round_up(problem.step, CHUNK)
            and super().applies
            and sliding_layout.fits(slab, block_of(filters))
        )

    def footprint(self) -> Footprint:
        problem, usual = self.problem, super().footprint()
        gains = sliding_layout.gains_by_saving(problem.step, problem.tile[-1], self.terms.taps)
        positions = sliding_layout.MOST_BLOCKS * ROWS
        saves = self._is_ragged and gains and problem.tile[0] * self._rows >= positions
        saved = saves * positions * round_up(problem.step, CHUNK) * self.factor.itemsize
        x, *others = usual.panels
        panels = (round_up(x, WORD * self.factor.itemsize), *others)  # the kernel reads whole words
        return replace(usual, panels=panels, scratch=(*usual.scratch, saved))

    def _terms(self) -> Terms:
        return super()._terms()._replace(multiple=CHUNK)
