"""Seeded random shapes, strides, types, places and cuts, against a wider reference."""

import itertools

import numpy as np
import pytest

import distgemm as dg
from distgemm.dtypes import promote
from distgemm.storage.segments import Segment
from tests.support import (
    BOUNDS,
    FLOATS,
    INTEGERS,
    bfloat16,
    random,
    random_cuts,
    run_with_cuts,
    saved,
    wide,
)

ROUNDING = {np.dtype("f2"): 2**-11, bfloat16: 2**-8}


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def length(rng):
    return int(pick(rng, [1, 2, *rng.integers(1, 40, 5), rng.integers(250, 330)]))


def batch_of(rng, batch):
    """A shape that broadcasts to `batch`."""
    kept = batch[rng.integers(len(batch) + 1) if rng.random() < 0.3 else 0 :]
    return tuple(n if rng.random() < 0.7 else 1 for n in kept)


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

    def operand(self, values):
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


def op_of(x, flag):
    x = x.conj() if flag == "C" else x
    return x if flag == "N" or x.ndim == 1 else x.swapaxes(-1, -2)


@pytest.mark.parametrize("seed", range(400))
def test_gemm(engine, tmp_path, seed):
    rng = np.random.default_rng(seed)
    family = pick(rng, [FLOATS, FLOATS, INTEGERS, FLOATS + INTEGERS[:2]])
    types = [pick(rng, family)] * 3 if rng.random() < 0.6 else [pick(rng, family) for _ in "abc"]
    batch = tuple(int(n) for n in rng.integers(1, 4, rng.integers(4)))
    m, n, k = length(rng), length(rng), length(rng) if rng.random() < 0.95 else 0
    flags = [pick(rng, "NNTC") for _ in "ab"]
    shapes = [
        (k,) if rng.random() < 0.1 else batch_of(rng, batch) + matrix[:: 1 if flag == "N" else -1]
        for matrix, flag in zip([(m, k), (k, n)], flags, strict=True)
    ]
    a, b = (random(rng, shape, dtype) for shape, dtype in zip(shapes, types, strict=False))
    matrix = (m,) * (a.ndim > 1) + (n,) * (b.ndim > 1)
    c = random(rng, batch_of(rng, batch + matrix), types[2]) if rng.random() < 0.5 else None

    given = [x.dtype for x in (a, b, c) if x is not None]
    natural = promote(*given)
    wider = [t for t in FLOATS if t.kind == "c" or natural.kind != "c"]
    wider += INTEGERS * (natural.kind in "iu")
    out_dtype = pick(rng, wider) if rng.random() < 0.25 else None
    if out_dtype == np.float16 and any(t.kind in "iu" for t in given):
        out_dtype = None  # it would overflow
    dtype = natural if out_dtype is None else out_dtype
    if dtype.kind not in "iu":  # keep the sums in range
        a, b = (x >> (4 * x.itemsize + 1) if x.dtype.kind in "iu" else x for x in (a, b))
    scales = {"i": [1, 1, -3, 2**40 + 1], "c": [1, 1, -0.5, 1 - 2j]}.get(
        dtype.kind.replace("u", "i"), [1, 1, -0.5, 3]
    )
    alpha, beta = pick(rng, scales), pick(rng, [0, *scales])

    left, right = op_of(wide(a, dtype), flags[0]), op_of(wide(b, dtype), flags[1])
    addend = 0 if c is None else wide(c, dtype)
    with np.errstate(over="ignore"):
        exact = np.asarray(alpha * (left @ right) + beta * addend)
    options = {"alpha": alpha, "beta": beta, "trans_a": flags[0], "trans_b": flags[1]}
    got = run(
        rng, engine, tmp_path, "gemm", [a, b, c], exact, dtype, out_dtype=out_dtype, **options
    )

    if dtype.kind in "iu":
        np.testing.assert_array_equal(got, exact.astype(dtype))
        return
    # Element by element: the error of a sum in float32 or wider, and one rounding to the result.
    size = abs(alpha) * (abs(left) @ abs(right)) + abs(beta * addend)
    summing = 1e-14 if BOUNDS[dtype] == 1e-12 else 2e-6
    allowed = summing * size + ROUNDING.get(dtype, 0) * abs(exact) + 2**-25 * (dtype == np.float16)
    assert np.all(abs(wide(got) - exact) <= allowed)


@pytest.mark.parametrize("seed", range(120))
def test_matmul_integer(engine, tmp_path, seed):
    rng = np.random.default_rng([1, seed])
    batch = tuple(int(n) for n in rng.integers(1, 4, rng.integers(3)))
    m, n, k = length(rng), length(rng), length(rng) if rng.random() < 0.95 else 0
    a = random(rng, (*batch_of(rng, batch), m, k), pick(rng, ["i1", "u1"]))
    b = random(rng, (*batch_of(rng, batch), k, n), pick(rng, ["i1", "u1"]))
    points, centred = [], []
    for x, line in ((a, (m, 1)), (b, (1, n))):
        shape = pick(rng, [None, (), (max(line),), batch_of(rng, x.shape[:-2]) + line])
        point = None if shape is None else random(rng, shape, x.dtype)
        points.append(point)
        spread = 0 if point is None else wide(point.reshape(line) if point.ndim == 1 else point)
        centred.append(wide(x) - spread)
    exact = centred[0] @ centred[1]
    got = run(rng, engine, tmp_path, "matmul_integer", [a, b, *points], exact, np.dtype("i4"))
    np.testing.assert_array_equal(got, exact)
