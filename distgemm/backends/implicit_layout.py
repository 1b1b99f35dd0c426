"""The block sizes of the implicit-GEMM convolution kernels, and the layout of their weights.

In a transposed convolution, the outputs that the same taps reach form a *phase*. Each phase is an
ordinary convolution, with packed weights of its own.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from distgemm.backends.arguments import Window
from distgemm.core.geometry import Shape, ceil_div, round_up

WORD = 8  # channels that are moved together: 16 bytes
CHUNK = 64  # terms of the sum that are multiplied together
NARROW, WIDE = 64, 128  # filters for each thread block, in the kernel's two variants
ROWS = 256  # output positions for each thread block
LONGEST_STRIDE = 8  # of a transposed convolution


class Terms(NamedTuple):
    """The terms of a filter's sum. They are ordered by tap, and then by channel."""

    taps: Shape
    multiple: int = WORD  # to which the channels of each tap are padded
    phased: tuple[Window, ...] = ()  # the windows of a transposed convolution, with any start

    @property
    def phases(self) -> int:
        return math.prod(window.stride for window in self.phased)

    def chunks(self, channels: int) -> int:
        """Return how many chunks the terms of one filter fill, in the phase with the most taps."""
        taps: Sequence[int] = self.taps
        if self.phased:
            taps = list(map(ceil_div, taps, map(tap_step, self.phased)))
        return ceil_div(math.prod(taps) * round_up(channels, self.multiple), CHUNK)

    def packed_shape(self, groups: int, filters: int, channels: int) -> Shape:
        """Return the shape of the packed weights: (group, block, chunk, filter, term).

        The blocks of filters repeat for each phase, and the last axis's phase varies fastest.
        """
        block = block_of(filters)
        return (groups, self.phases * ceil_div(filters, block), self.chunks(channels), block, CHUNK)


def block_of(filters: int) -> int:
    """Return how many of so many filters a thread block takes."""
    return NARROW if filters <= NARROW else WIDE


def tap_step(window: Window) -> int:
    """Return the distance between the taps of a phase."""
    return window.stride // math.gcd(window.stride, window.dilation)


def phase_of(window: Window, taps: int, number: int) -> tuple[int, range, Window]:
    """Return a phase along one axis: its first output, its taps, and the window that they form."""
    start, stride, dilation = window
    first = next((t for t in range(taps)[:stride] if t * dilation % stride == number), taps)
    step, output = tap_step(window), (start + number) % stride
    place = (output - start - first * dilation) // stride
    return output, range(first, taps, step), Window(place, 1, -step * dilation // stride)
