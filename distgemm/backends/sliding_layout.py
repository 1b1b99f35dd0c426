"""How the sliding convolution kernel divides its shared memory.

A *stretch* is the consecutive pixels of a channels-last slab that hold all windows of one thread
block's outputs. It is loaded in *slices* of 64 channels.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from distgemm.backends.arguments import Window
from distgemm.backends.implicit_layout import CHUNK, WIDE
from distgemm.core.geometry import Shape, ceil_div, layout, round_up

SHARED_BYTES = 227 * 1024
_LINE_BYTES = 2 * CHUNK  # of a pixel in a slice, or of a filter in a chunk of the weights
_FIXED_BYTES, _WORD_BYTES = 2048, 16
MOST_TAPS = 64  # as in sliding.cuh
MOST_BLOCKS = 132  # the multiprocessors of the largest Hopper GPU
_FEWEST_STAGES, _MOST_STAGES, _MOST_BUFFERS = 3, 16, 4


class Slab(NamedTuple):
    """The geometry of a launch."""

    images: int
    lengths: Shape
    outputs: Shape
    taps: Shape
    windows: Sequence[Window]

    @property
    def reach(self) -> int:
        """The distance from a window's first pixel to its last."""
        axes = zip(self.taps, self.windows, layout(self.lengths, 1), strict=True)
        return sum((taps - 1) * window.dilation * pitch for taps, window, pitch in axes)

    def stretch(self, positions: int) -> int | None:
        """Return the most pixels that so many consecutive outputs need.

        It is None if there is so much padding that a later window can start at an earlier pixel.
        """
        pitches = zip(self.windows, layout(self.lengths, 1), strict=True)
        steps = (math.prod(self.lengths), *(window.stride * pitch for window, pitch in pitches))
        pixels, inner_outputs, inner_span, inner_move = self.reach + 1, 1, 0, 0
        for count, step in zip((*self.outputs[::-1], self.images), steps[::-1], strict=True):
            if count > 1:
                move = step - inner_span  # from the end of the inner axes to their next start
                if move < 0:
                    return None
                pixels += ceil_div(positions - 1, inner_outputs) * max(0, move - inner_move)
                inner_move = max(inner_move, move)
            inner_outputs, inner_span = inner_outputs * count, inner_span + (count - 1) * step
        return pixels


class Tiling(NamedTuple):
    """The outputs of a thread block: `down` times 128 positions, by `across` blocks of filters."""

    block: int
    down: int
    across: int

    @property
    def positions(self) -> int:
        return 128 * self.down

    @property
    def filters(self) -> int:
        return self.block * self.across


class Memory(NamedTuple):
    """The rings of weights and of slices, and the offsets of all parts, in sliding.cuh's order."""

    stages: int
    buffers: int
    first_buffer: int
    buffer_bytes: int
    first_ninths: int  # a pixel that does not start on a word ends in a ninth one
    ninths_bytes: int  # 0 if the buffers share them, as only one at a time is loaded
    staging: int


def divide(
    slab: Slab, tiling: Tiling, is_ragged: bool, staged_bytes: int, chunks: int
) -> Memory | None:
    """Return the division of shared memory, or None if it is too small.

    The staging area takes `staged_bytes` for each position. A ring of weights that can hold all
    `chunks` is no longer than that.
    """
    stretch = slab.stretch(tiling.positions)
    if stretch is None:
        return None
    pixels, stage_bytes = round_up(stretch, 8), tiling.filters * _LINE_BYTES
    buffer_bytes, ninths = pixels * _LINE_BYTES, is_ragged * pixels * _WORD_BYTES
    staging = SHARED_BYTES - tiling.positions * staged_bytes - _WORD_BYTES
    room = staging - _FIXED_BYTES
    stages = min(_MOST_STAGES, (room - 2 * buffer_bytes - ninths) // stage_bytes)
    if stages < _FEWEST_STAGES:
        return None
    if math.prod(slab.taps) == 1:  # a slice then lasts no longer than a stage
        stages = min(stages, room // (stage_bytes + buffer_bytes + ninths))
    stages = max(_FEWEST_STAGES, min(stages, chunks))
    first = _FIXED_BYTES + stages * stage_bytes
    buffers = max(2, min(_MOST_BUFFERS, (staging - first) // (buffer_bytes + ninths)))
    first_ninths = first + buffers * buffer_bytes
    return Memory(
        stages, buffers, first, buffer_bytes, first_ninths, ninths * (buffers > 2), staging
    )


def fits(slab: Slab, block: int) -> bool:
    """Whether the kernel takes this slab in any alignment, with blocks of so many filters."""
    most_staged_bytes = 2 * block + _WORD_BYTES
    memory = divide(slab, Tiling(block, 2, 1), True, most_staged_bytes, 1)
    return memory is not None and math.prod(slab.taps) <= MOST_TAPS


def gains_by_saving(channels: int, filters: int, taps: Shape) -> bool:
    """Whether a thread block should save the ragged slices that it has aligned, for more filters.

    With one tap, aligning a slice takes longer than multiplying it. A slice is saved again only
    once the whole ring of buffers has been used, so a tile must have at least as many.
    """
    return (
        math.prod(taps) == 1 and filters > 2 * WIDE and ceil_div(channels, CHUNK) >= _MOST_BUFFERS
    )
