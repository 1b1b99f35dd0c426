"""Operands and results in every place and layout, under any cuts."""

import itertools

import numpy as np

import distgemm as dg
from distgemm.storage.segments import Segment
from tests.support import BOUNDS, bfloat16, random_cuts, run_with_cuts, saved, wide

ROUNDING = {np.dtype("f2"): 2**-11, bfloat16: 2**-8}


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def strided(rng, values, allocate):
    """`values` in memory from `allocate`, with axes permuted, stepped, reversed and offset."""
    if rng.random() < 0.3:
        view = allocate(values.shape, values.dtype)
    else:
        order = rng.permutation(values.ndim)
        steps = [int(pick(rng, [1, 1, 1, 2, -1])) for _ in order]
        margin = int(rng.integers(3))
        shape = tuple(
            values.shape[axis] * abs(s) + margin for axis, s in zip(order, steps, strict=True)
        )
        whole = allocate(shape, values.dtype)[(*(slice(margin, None) for _ in order), ...)]
        view = whole[(*(slice(None, None, s) for s in steps), ...)].transpose(np.argsort(order))
    view[...] = values
    return view


class Places:
    """Puts values in each of the places where an operand can live."""

    def __init__(self, rng, directory):
        self.rng = rng
        self.paths = (directory / f"{number}.npy" for number in itertools.count())

    def array(self, values):
        if values.dtype != bfloat16 and self.rng.random() < 0.15:
            values = values.astype(values.dtype.newbyteorder())
        allocate = pick(self.rng, [np.empty, self.shared, self.mapped]) if values.size else np.empty
        return strided(self.rng, values, allocate)

    def matrix(self, matrix):
        """A `BlockEll` as it is, without its padding, or in a file."""
        if self.rng.random() < 0.5:
            return matrix
        matrix.save(path := next(self.paths))
        return pick(self.rng, [path, dg.BlockEll.load(path), dg.BlockEll.load(path, mmap=True)])

    def operand(self, values):
        if isinstance(values, dg.BlockEll):
            return self.matrix(values)
        if self.rng.random() < 0.7:
            return self.array(values)
        if values.dtype != bfloat16 and self.rng.random() < 0.3:
            values = values.astype(values.dtype.newbyteorder())
        return saved(next(self.paths), values.copy(pick(self.rng, "CF")))

    @staticmethod
    def shared(shape, dtype):
        return Segment.create(int(np.prod(shape)) * dtype.itemsize).array(shape, dtype)

    def mapped(self, shape, dtype):
        return np.memmap(next(self.paths), dtype, "w+", 24, shape or (1,)).reshape(shape)

    def out(self, shape, dtype):
        poison = np.full(shape, 77, dtype)
        return pick(
            self.rng, [lambda: None, lambda: next(self.paths), lambda: self.array(poison)]
        )()


def run(rng, engine, directory, op, operands, exact, dtype, **options):
    places = Places(rng, directory)
    placed = [None if x is None else places.operand(x) for x in operands]
    out = places.out(exact.shape, dtype)
    way = rng.random()
    if way < 0.15:
        result = getattr(dg, op)(*placed, out=out, **options)
    elif way < 0.3:
        result = getattr(engine, op)(*placed, out=out, tasks=int(rng.integers(1, 9)), **options)
    else:
        options.update(out=out, tasks=int(rng.integers(1, 6)))
        result = run_with_cuts(engine, op, placed, options, random_cuts(rng))
    assert out is None or result is out
    for before, after in zip(operands, placed, strict=True):
        if isinstance(after, np.ndarray):
            assert np.array_equal(before, after), "an input was changed"
    got = np.asarray(result) if isinstance(result, np.ndarray | np.generic) else np.load(result)
    got = got.view(bfloat16) if got.dtype.kind == "V" else got
    assert got.shape == exact.shape
    assert got.dtype == dtype or got.dtype.newbyteorder() == dtype
    return got


def assert_each_close(got, exact, size):
    """The error of a sum of terms of this total `size` in float32 or wider, and one rounding."""
    dtype = got.dtype.newbyteorder("=")
    if dtype.kind in "iu":
        np.testing.assert_array_equal(got, exact.astype(dtype))
        return
    summing = 1e-14 if BOUNDS[dtype] == 1e-12 else 2e-6
    allowed = summing * size + ROUNDING.get(dtype, 0) * abs(exact) + 2**-25 * (dtype == np.float16)
    assert np.all(abs(wide(got) - exact) <= allowed)
