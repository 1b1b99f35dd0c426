"""The recipes that only a GPU's abilities select, with NumPy doing the products.

This checks the shared logic (offsets, padding, borders, pieces) and says nothing about a GPU.
"""

from dataclasses import replace

import numpy as np
import pytest

from distgemm import dtypes
from distgemm.backends.cpu import CpuBackend, CpuCalculator
from distgemm.kernels.base import Setting
from distgemm.kernels.table import make_kernel
from distgemm.ops.base import Abilities
from distgemm.request import make_request
from tests.conv.reference import random_problem
from tests.places import assert_each_close
from tests.support import assert_close, random, wide

TENSOR_CORES = Abilities(frozenset([dtypes.INT8, *dtypes.HALVES]), accumulates=True)


class AddingCalculator(CpuCalculator):
    def multiply(self, out, a, b, add, precision):
        if a.dtype == np.int8:  # what cuBLAS asks of an int8 product
            assert a.strides[-1] == b.strides[-2] == 1
            assert not any(
                n % 4 for n in (*a.shape[-2:], *b.shape[-2:], a.strides[-2], b.strides[-1])
            )
        out[...] = wide(a) @ wide(b) + (wide(out) if add else 0)


def compute(name, operands, step, abilities=TENSOR_CORES, **options):
    op, backend = make_request(name, operands, options).op, CpuBackend()

    def poisoned(size):
        return np.full(size, 0xFF, np.uint8)

    operands = [x for x in operands if x is not None]
    step = step if op.permitted(op.space, step) == op.space else op.depth
    sizes = op.footprint(abilities, op.space, step)
    scratch = list(map(poisoned, sizes.scratch))
    setting = Setting(abilities, op.space, step, backend, AddingCalculator(), scratch)
    kernel, tile = make_kernel(op, setting), tuple(map(range, op.space))
    out = np.empty(op.output.shape, op.output.dtype)
    for start in range(0, op.depth, step):
        terms = range(start, min(start + step, op.depth))
        boxes = (op.region(port, tile, terms) for port in op.inputs)
        panels = [
            kernel.prepare(i, np.array(x[np.ix_(*box)]), poisoned(sizes.prepared[i]))
            for i, (x, box) in enumerate(zip(operands, boxes, strict=True))
        ]
        kernel.step(tile, out, panels, start == 0, terms.stop == op.depth)
    return out


@pytest.mark.parametrize("step", [7, 70, 301])
@pytest.mark.parametrize("b_type", ["i1", "u1"])
@pytest.mark.parametrize("a_type", ["i1", "u1"])
def test_int8(rng, a_type, b_type, step):
    a, b = random(rng, (2, 67, 301), a_type), random(rng, (301, 5), b_type)
    points = random(rng, (2, 67, 1), a_type), random(rng, 5, b_type)
    exact = (wide(a) - wide(points[0])) @ (wide(b) - wide(points[1]))
    assert_close(compute("matmul_integer", [a, b, *points], step), exact, "i4")
    assert_close(compute("matmul", [a, b], step), wide(a) @ wide(b), np.result_type(a, b))


@pytest.mark.parametrize("step", [1000, 5000])
@pytest.mark.parametrize("out_dtype", ["f2", "f4"])
@pytest.mark.parametrize("alpha", [1, 0.5])
def test_float16(rng, alpha, out_dtype, step):
    a, b = random(rng, (9, 5000), "f2"), random(rng, (5000, 11), "f2")
    got = compute("gemm", [a, b], step, alpha=alpha, out_dtype=out_dtype)
    assert_close(got, alpha * wide(a) @ wide(b), out_dtype)


@pytest.mark.parametrize("op", ["conv", "conv_transpose", "conv_integer"])
def test_convolutions(rng, op):
    for _ in range(150):
        problem = random_problem(rng, op)
        abilities = replace(TENSOR_CORES, piece_bytes=int(2 ** rng.uniform(0, 22)))
        got = compute(op, problem.operands, int(rng.integers(1, 30)), abilities, **problem.options)
        assert_each_close(got, problem.exact, problem.size)
