"""The check of a tile by a random projection: its buffers, and the rounding that it allows for.

A *row* is a line of the tile along the last axis of the space. The weighted sum of each row is
formed twice, from the tile and from the operands. A sum has *lanes*. For integers there is one, the
value modulo 2^64. Otherwise the first is the sum of the terms' sizes, and the rest are the value.
"""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from distgemm.backends.arguments import Tolerance
from distgemm.backends.capabilities import Capabilities
from distgemm.core import dtypes
from distgemm.core.dtypes import DType, HostArray
from distgemm.core.geometry import Shape, round_up
from distgemm.planning.op import Op

LANE_BYTES = 8
VERDICT_WORDS = 3
_TF32_UNIT = 2.0**-10  # of a product of two rounded factors
# Tensor cores add up 128 products of FP8 at a time with 14 bits. On usual data that errs less than
# TF32 does.
_FLOAT8_WORST = 128 * 2.0**-13


class Verdict(NamedTuple):
    """The outcome of one tile's check."""

    excess: float  # of the worst row: its error over its tolerance
    row: int  # in C order
    digest: int  # of the tile's bits
    unknown: bool  # whether some row's operands are not finite, so that its sum tells nothing

    @classmethod
    def of(cls, words: HostArray) -> "Verdict":
        """Decode what the device wrote. Its first word has the excess, a float32, above the row."""
        worst, digest, unknown = words.tolist()
        excess = float(np.uint32(worst >> 32).view(np.float32))
        return cls(excess, worst & 0xFFFFFFFF, digest, bool(unknown))


def lanes(op: Op) -> int:
    """Return the number of lanes of each sum: 1 for integers, 2 for real and 3 for complex."""
    return 1 if op.is_checked_exactly else 3 if dtypes.is_complex(op.output.dtype) else 2


def lane_type(op: Op) -> DType:
    return np.dtype(np.uint64) if lanes(op) == 1 else dtypes.FLOAT64


def weights(op: Op, count: int, seed: int) -> HostArray:
    """Return the random weights of `count` columns.

    None is small, or for integers even, so no single wrong element can hide.
    """
    generator, values = np.random.default_rng(seed), np.zeros((count, lanes(op)), lane_type(op))
    if lanes(op) == 1:
        values[:, 0] = generator.integers(2**64, size=count, dtype=np.uint64) | np.uint64(1)
    else:
        values[:, 0] = generator.uniform(0.75, 1, count)
        values[:, 1] = np.where(generator.random(count) < 0.5, -values[:, 0], values[:, 0])
    return values


def rows_shape(op: Op, tile: Shape) -> Shape:
    """Return the shape of a tile's rows, rounded up to where the operation can cut tiles."""
    return tuple(map(round_up, tile[:-1], op.edge_multiples))


def buffers(op: Op, tile: Shape, terms: int) -> Shape:
    """Return the bytes of the weights, of `terms` projected rows of `b`, and of the sums."""
    counts = (tile[-1], terms, math.prod(rows_shape(op, tile)))
    return tuple(count * lanes(op) * LANE_BYTES for count in counts)


def sum_type(op: Op, capabilities: Capabilities) -> DType:
    """Return the narrowest type in which the kernel may add its products."""
    double = op.method(capabilities).factor in (dtypes.FLOAT64, dtypes.COMPLEX128)
    return dtypes.FLOAT64 if double else dtypes.FLOAT32


def worst_case(op: Op, capabilities: Capabilities) -> Tolerance:
    """Return the tolerance for one element that no rounding or truncation of any data exceeds."""
    method, terms = op.method(capabilities), op.longest_sum
    unit, result = _unit(sum_type(op, capabilities)), _info(op.output.dtype)
    relative = 2 * unit * (terms + 8) + 2 * _TF32_UNIT * (method.precision == "tf32")
    relative += _FLOAT8_WORST * (method.factor in dtypes.FLOAT8)
    # Terms below the normal range may be flushed to zero.
    flushed = (
        (terms + 1) * float(_info(sum_type(op, capabilities)).tiny) * max(1, abs(op.epilogue.alpha))
    )
    floor = float(result.smallest_subnormal) + flushed
    parts = 4 if lanes(op) == 3 else 1
    return Tolerance(parts * relative, 2 * _unit(op.output.dtype), parts * floor)


def usual(op: Op, capabilities: Capabilities, columns: int) -> Tolerance:
    """Return the tolerance for the sum of a row, whose elements' errors add at random.

    It is over six standard deviations on normally distributed data.
    """
    if lanes(op) == 1:
        return Tolerance(0, 0, 0)
    method, root = op.method(capabilities), math.sqrt(max(1, op.longest_sum))
    unit = _unit(sum_type(op, capabilities)) * (4 if method.factor in dtypes.HALVES else 1)
    is_coarse = method.precision == "tf32" or method.factor in dtypes.FLOAT8
    by_terms = 8 * unit + 6 * _TF32_UNIT / root * is_coarse
    by_results = 4 * (_unit(op.output.dtype) + root * unit)
    spread, floor = math.sqrt(columns), worst_case(op, capabilities).floor
    own = 2 * _unit(dtypes.FLOAT64)  # the check rounds too, as it adds up a row
    return Tolerance(by_terms / spread, by_results / spread + own, 4 * spread * floor)


def between_copies(columns: int) -> Tolerance:
    """Return the tolerance for two sums of the same row, which may be added in different orders."""
    return Tolerance(2 * _unit(dtypes.FLOAT64) * columns, 0, float(_info(dtypes.FLOAT64).tiny))


def largest(dtype: DType) -> float:
    return float(_info(dtype).max)


def _info(dtype: DType) -> "np.finfo[np.floating]":
    return ml_dtypes.finfo(dtype)


def _unit(dtype: DType) -> float:
    """Return the unit roundoff of a floating-point type."""
    return float(_info(dtype).eps) / 2
