"""Random sparse products, and their results by loops over the slots."""

import numpy as np

import distgemm as dg
from distgemm.core.dtypes import promote
from tests.ops.conv.reference import Problem
from tests.support import FLOATS, INTEGERS, random, wide
from tests.support.places import pick


def densified(indices, values, shape):
    """In the type of `values`. Shares no code with the product."""
    b = values.shape[-1]
    dense = np.zeros((shape[0] + b, shape[1] + b), values.dtype)
    for (i, slot), j in np.ndenumerate(indices):
        if j >= 0:
            dense[i * b : i * b + b, j * b : j * b + b] += values[i, slot]
    return dense[: shape[0], : shape[1]]


def random_slots(rng, shape, block, dtype, slots=None):
    """Uneven rows with padding anywhere and repeats. What must not be read is NaN, if it can be."""
    height, width = (-(-length // block) for length in shape)
    slots = int(rng.integers(0, 2 * width + 1)) if slots is None else slots
    indices = rng.integers(0, max(1, width), (height, slots))
    if rng.random() < 0.3:  # a band, so that strips refer to different rows of b
        indices = (np.arange(height)[:, None] * width // max(1, height) + indices % 3) % max(
            1, width
        )
    if rng.random() < 0.8:
        indices[rng.random(indices.shape) > rng.random((height, 1)) ** pick(rng, [1, 4])] = -1
    indices[indices >= width] = -1
    values = random(rng, (height, slots, block, block), dtype)
    poison = 99 if values.dtype.kind in "iu" else np.nan
    values[indices < 0] = poison
    values[-1:, :, shape[0] % block or block :] = poison
    values[indices == width - 1, :, shape[1] % block or block :] = poison
    return indices.astype(pick(rng, ["i4", "i8"])), values


def wide_problem(rng):
    """One with blocks that fill Hopper's tiles, whose rows are uneven, empty or cut short."""
    size, dtype = int(pick(rng, [128, 128, 256])), pick(rng, FLOATS[:2])
    m, k, n = map(int, rng.integers([100, 100, 129], [700, 700, 600]))
    kept = np.kron(rng.random((6, 6)) < rng.random((6, 1)), np.ones((size, size), bool))[:m, :k]
    a, b = (random(rng, (m, k), dtype) * kept).astype(dtype), random(rng, (k, n), dtype)
    sums = (wide(a) @ wide(b), abs(wide(a)) @ abs(wide(b)))
    return Problem("spmm", [dg.BlockEll.from_dense(a, size), b], {}, dtype, *sums)


def random_problem(rng, tensor_cores=False, place=lambda values: values):
    block = int(
        pick(rng, [16, 16, 32, 48, 64, 128] if tensor_cores else [1, 1, 2, 3, 4, 7, 16, 33])
    )
    most = max(3, 60 // block)
    m, k = (
        block * int(rng.integers(1, most + 2)) - int(rng.integers(block)) * (rng.random() < 0.4)
        for _ in "mk"
    )
    n = int(pick(rng, [1, 2, 8, 24, 64, 136, 259, 264, *rng.integers(3, 70, 3)]))
    family = pick(rng, [FLOATS[:3], FLOATS, FLOATS, INTEGERS[:1], INTEGERS, FLOATS + INTEGERS[:1]])
    family = [pick(rng, FLOATS[:2])] if tensor_cores else family
    types = [pick(rng, family)] * 3 if rng.random() < 0.8 else [pick(rng, family) for _ in "abc"]
    flags = [pick(rng, "NNNTC") for _ in "ab"]

    shape = (m, k) if flags[0] == "N" else (k, m)
    indices, values = random_slots(rng, shape, block, types[0])
    batch = pick(rng, [(), (), (), (1,), (3,), (2, 3)])
    b_shape = (k,) if rng.random() < 0.1 else (*batch, *((k, n) if flags[1] == "N" else (n, k)))
    b, c = random(rng, b_shape, types[1]), None
    result = (*b_shape[:-2], m, *[n] * (len(b_shape) > 1))
    options = {"trans_a": flags[0], "trans_b": flags[1]}
    if rng.random() < 0.4:
        c = random(rng, pick(rng, [result, result, result[-1:], (2, *result), ()]), types[2])
        options.update(alpha=pick(rng, [1, -2]), beta=pick(rng, [1, 3]))
    dtype = promote(*(x.dtype for x in (values, b, c) if x is not None))
    if dtype.kind not in "iu":  # keep the sums in range
        values, b = (x >> 5 if x.dtype.kind == "i" else x for x in (values, b))
    if rng.random() < 0.3:
        dtype = options["out_dtype"] = promote(
            dtype, np.dtype("i4" if dtype.kind in "iu" else "f4")
        )

    @np.errstate(over="ignore")
    def product(measure):
        left = densified(indices, measure(wide(values, dtype)), shape)
        right = measure(wide(b, dtype))
        left, right = (
            x if flag == "N" else (x.conj() if flag == "C" else x).swapaxes(-1, -min(2, x.ndim))
            for x, flag in zip((left, right), flags, strict=True)
        )
        if c is None:
            return left @ right
        scales = (measure(options[name]) for name in ("alpha", "beta"))
        return next(scales) * (left @ right) + next(scales) * measure(wide(c, dtype))

    matrix = dg.BlockEll(indices, place(values), shape)
    return Problem("spmm", [matrix, b, c], options, dtype, product(lambda x: x), product(abs))
