"""cuBLAS's conventions, against loops over the flat buffers."""

import numpy as np
import pytest

import distgemm as dg
from tests.support import assert_close, bfloat16, random, wide


def places(start, rows, columns, leading):
    return start + np.arange(rows)[:, None] + leading * np.arange(columns)


@pytest.mark.parametrize("seed", range(40))
def test_strided_batched(engine, seed):
    rng = np.random.default_rng(seed)
    dtype, c_type = [("f4",) * 2, ("c16",) * 2, (bfloat16,) * 2, ("f2", "f4"), ("i1", "i4")][
        seed % 5
    ]
    m, n, k, count = (int(x) for x in rng.integers(1, 12, 4))
    flags = ["NTCntc"[i] for i in rng.integers(6, size=2)]
    shapes = [(m, k), (k, n), (m, n)]
    for side, flag in enumerate(flags):
        shapes[side] = shapes[side][:: 1 if flag in "Nn" else -1]
    leads = [rows + int(rng.integers(3)) for rows, _ in shapes]
    strides = [
        lead * shape[1] + int(rng.integers(3)) for lead, shape in zip(leads, shapes, strict=True)
    ]
    strides[0] *= int(rng.random() < 0.7)
    strides[1] *= int(rng.random() < 0.7)
    a, b, c = (
        random(rng, (count - 1) * stride + lead * (columns - 1) + rows, kind)
        for stride, lead, (rows, columns), kind in zip(
            strides, leads, shapes, (dtype, dtype, c_type), strict=True
        )
    )
    alpha, beta = 2, int(rng.integers(-1, 2))
    exact = wide(c)
    for i in range(count):
        at = [
            places(i * s, *shape, lead)
            for s, shape, lead in zip(strides, shapes, leads, strict=True)
        ]
        x, y = (
            {"N": v, "T": v.T, "C": v.conj().T}[flag.upper()]
            for v, flag in zip((wide(a)[at[0]], wide(b)[at[1]]), flags, strict=True)
        )
        exact[at[2]] = alpha * x @ y + beta * exact[at[2]]

    returned = dg.blas.gemm_strided_batched(
        *(*flags, m, n, k, alpha),
        *(a, leads[0], strides[0]),
        *(b, leads[1], strides[1]),
        *(beta, c, leads[2], strides[2], count),
        engine=engine if seed % 4 else None,
    )
    assert returned is c
    assert_close(c, exact)  # which covers the gaps between the matrices too


def test_gemm_is_column_major(engine):
    a, b, c = np.arange(1.0, 7), np.array([1.0, 0, 1]), np.array([10.0, 20, 30])
    dg.blas.gemm("N", "N", 2, 1, 3, 1, a, 2, b, 3, 1, c, 2, engine=engine)
    assert c.tolist() == [16, 28, 30]


def test_alpha_zero_reads_neither_factor():
    c, nan = np.full(4, 3.0), np.full(4, np.nan)
    assert dg.blas.gemm("T", "N", 2, 2, 2, 0, nan, 2, nan, 2, 2, c, 2).tolist() == [6] * 4


@pytest.mark.parametrize(
    ("m", "k", "count", "expected"), [(0, 2, 1, 3), (2, 2, 0, 3), (2, 0, 1, 6)]
)
def test_empty_sizes(m, k, count, expected):
    c, x = np.full(4, 3.0), np.ones(4)
    dg.blas.gemm_strided_batched("N", "N", m, 2, k, 1, x, 2, 0, x, 2, 4, 2, c, 2, 4, count)
    assert c.tolist() == [expected] * 4


def test_interleaved_outputs_and_a_strided_buffer():
    whole = np.zeros(16)
    a, eye = np.arange(8.0), np.eye(2).ravel()
    dg.blas.gemm_strided_batched(0, 0, 2, 2, 2, 1, a, 2, 4, eye, 2, 0, 0, whole[::2], 4, 2, 2)
    assert whole[::2].tolist() == [0, 1, 4, 5, 2, 3, 6, 7]
    assert not whole[1::2].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"c": np.zeros(8, "i4")}, "c is int32, which cannot hold a float64 product"),
        ({"engine": "gpu"}, "engine is 'gpu'"),
        ({"lda": 1}, "lda is 1.*at least 2"),
        ({"m": -1}, "m is -1"),
        ({"k": 2.0}, "k is 2.0"),
        ({"transb": "X"}, "transb is 'X'"),
        ({"stride_b": 5}, "b has 8 elements.*need 9"),
        ({"stride_a": -4}, "stride_a is -4"),
        ({"stride_c": 0}, "matrices of c overlap"),
        ({"stride_c": 3}, "matrices of c overlap"),
        ({"c": [0.0] * 8}, "c is a list"),
        ({"c": np.zeros((4, 4))[:, :2]}, "c is neither flat nor contiguous"),
        ({"a": np.zeros(8, object)}, "a has the unsupported type object"),
    ],
)
def test_bad_arguments(change, message):
    c = np.zeros(8)
    arguments = {"transa": "N", "transb": "N", "m": 2, "n": 2, "k": 2, "alpha": 1, "beta": 0}
    for name, buffer in (("a", np.ones(8)), ("b", np.ones(8)), ("c", c)):
        arguments |= {name: buffer, f"ld{name}": 2, f"stride_{name}": 4}
    with pytest.raises(dg.InvalidInput, match=message):
        dg.blas.gemm_strided_batched(**arguments | change, batch_count=2)
    assert not c.any()
