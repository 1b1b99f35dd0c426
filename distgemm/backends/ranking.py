"""What the back ends share of an exact search for the best vectors of a database.

A matrix product gives each pair of a query and a vector a *key*, which is higher for a better pair
and has a known largest error. That only rules vectors out. Those that are left are scored again in
double precision, in an order that depends on nothing but the two vectors. So the result is the same
however the search is cut, and equal vectors have equal scores.

A *cost* is a squared distance, or else minus the score. It is rounded to the type of the scores. An
*entry* is a complex128 that has a cost as its real part, and an index into the database as its
imaginary part. NumPy sorts these as a result is ranked: by cost, NaN last, and then by index.

| Metric | Key | Cost, given the key | Its error |
|---|---|---|---|
| dot | q.x | -key | error * |q| * |x| |
| cosine | q.x / |x| | -key / |q| | error |
| l2 | q.x - |x|^2 / 2 | |q|^2 - 2 * key | error * (|q| + |x|)^2 |

For l2, both sides are first moved by a *centre* near the queries, which keeps their norms small. A
vector is *irregular* if it is so large or small that the product may overflow or underflow. It is
never ruled out.
"""

from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from distgemm.core import dtypes
from distgemm.core.dtypes import DType
from distgemm.core.geometry import ceil_div, round_up

ENTRY = dtypes.COMPLEX128
NO_ENTRY = complex(np.nan, np.inf)  # fills a list that has too few, and ranks after all others
BLOCK = 64  # vectors that are ruled out together by the highest of their keys
KEYS_PER_BLOCK = 2  # that a GPU keeps: the highest, and a bound on those in other eighths of it
SUMMARY_ROWS = 3  # for each vector: its squared norm, and two numbers that only a GPU uses
# Squared norms are regular if they are 0, or within this power of two of 1.
REGULAR_EXPONENTS = {dtypes.FLOAT32: 100, dtypes.FLOAT64: 900}


class Metric(StrEnum):
    """What ranks the vectors. Its value is the name that a call gives."""

    DOT = "dot"
    COSINE = "cosine"
    L2 = "l2"


class Vectors(NamedTuple):
    """Queries or vectors of the database on a device, one in each row. Rows are contiguous."""

    values: Any  # as they are stored
    factor: Any  # in the type that BLAS multiplies, less any centre. It may be `values`.
    # float64, of the `summary_shape`. Its first row has the squared norms of `factor`: NaN for a
    # vector with a NaN, and Inf for an irregular one.
    summary: Any

    def between(self, start: int, stop: int) -> "Vectors":
        """Return a range of the queries."""
        rows = slice(start, stop)
        return Vectors(self.values[rows], self.factor[rows], self.summary[:, rows])


class Search(NamedTuple):
    """How some queries are compared with one panel of the database."""

    metric: Metric
    score_type: DType
    precision: str  # of the product
    first_index: int  # of the panel's first vector
    own_index: int | None  # that the first query leaves out. Each further one leaves out the next.
    is_first: bool  # whether the lists are still undefined, and so count as empty


def summary_shape(count: int) -> tuple[int, int]:
    return SUMMARY_ROWS, round_up(count, BLOCK)


def key_type(factor: DType) -> DType:
    """Return the type in which factors of this type are summed."""
    return dtypes.promote(factor, dtypes.FLOAT32)


def key_error(factor: DType, length: int, precision: str) -> float:
    """Return the `error` of the table above, for vectors of this length.

    It is four times what rounding can do, since tensor cores truncate, and the norms are rounded.
    """
    return 2 * (length + 8) * float(np.finfo(key_type(factor)).eps) + 2**-8 * (precision == "tf32")


def block_count(vectors: int) -> int:
    return ceil_div(vectors, BLOCK)
