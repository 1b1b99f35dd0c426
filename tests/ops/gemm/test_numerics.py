"""Result types, error bounds and precisions."""

import numpy as np
import pytest

from tests.support import (
    BACKEND,
    BOUNDS,
    FLOATS,
    INTEGERS,
    assert_close,
    assert_product,
    bfloat16,
    error,
    random,
    run_with_schedule,
    sum_cut_every,
    wide,
)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_every_type(api, rng, dtype):
    a, b = random(rng, (3, 70, 301), dtype), random(rng, (301, 50), dtype)
    assert_product(api.matmul(a, b), a, b)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("dtype", [*FLOATS, "i1", "u1"], ids=str)
@pytest.mark.parametrize("place", ["plain", "shared"])
def test_sizes_that_fill_the_pipeline(engine, rng, dtype, place):
    edge = 3001 if BACKEND == "cuda" else 701
    a, b = random(rng, (edge, edge + 2), dtype), random(rng, (edge + 6, edge + 2), dtype).T
    out = None
    if place == "shared":
        copies = engine.empty(a.shape, dtype), engine.empty(b.T.shape, dtype).T
        copies[0][...], copies[1][...] = a, b
        (a, b), out = copies, engine.empty((edge, edge + 6), dtype)
    got = engine.matmul(a, b, out=out, tasks=12)
    exact = wide(a, "f8") @ wide(b, "f8")
    assert_close(got, exact.astype("i8") if got.dtype.kind in "iu" else exact, dtype)


@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [
        ("f2", "f2"),
        (bfloat16, bfloat16),
        ("f2", "f4"),
        (bfloat16, "f4"),
        ("f4", "f4"),
        ("c8", "c8"),
    ],
)
def test_bounds_hold_over_a_long_sum(engine, rng, dtype, out_dtype):
    """Many outputs keep cuBLAS from splitting the sum, which would hide its growing error."""
    repeats, k = (128, 400_000) if BACKEND == "cuda" else (1, 400_000)
    a, b = random(rng, (12, k), dtype), random(rng, (12, k), dtype)
    left, right = (np.broadcast_to(x, (repeats, 12, k)) for x in (a, b))
    if repeats > 1:
        left, right = (x.reshape(-1, k) for x in (left, right))
    got = engine.gemm(left, right, trans_b=True, out_dtype=out_dtype)
    assert_close(got.reshape(-1, got.shape[-1])[:12, :12], wide(a) @ wide(b).T, out_dtype)


def test_a_sum_of_very_many_steps_is_added_in_double_precision(engine):
    a = np.ones(1500, "f4")
    a[0], a[-1] = 2**25, -(2**25)  # float32 would lose every 1 in between
    assert run_with_schedule(engine, "matmul", [a, np.ones_like(a)], {}, sum_cut_every(1)) == 1498


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("f2", "f4", "f4"),
        ("i1", "u1", "i2"),
        ("i8", "u8", "f8"),
        ("i4", "f4", "f8"),
        ("f8", "c8", "c16"),
        (bfloat16, "f2", "f4"),
        (bfloat16, "i1", bfloat16),
        (">f4", "<f4", "f4"),
        (np.longlong, np.intc, "i8"),
    ],
)
def test_result_type(api, a, b, expected):
    got = api.matmul(np.full((2, 3), 2, a), np.full((3, 2), 5, b))
    np.testing.assert_array_equal(got, np.full((2, 2), 30, expected), strict=True)


def test_vectors_and_literals(api):
    assert api.matmul([1, 2], [3, 4]) == 11
    assert isinstance(api.matmul([1.0, 2], [3, 4]), np.float64)
    ones = np.ones((2, 2), "f4")
    np.testing.assert_array_equal(
        api.gemm(ones, ones, 0.5), np.full((2, 2), 2.5, "f4"), strict=True
    )
    assert api.gemm([[1j]], [[1j]], trans_a="c", trans_b="t") == 1


def test_infinity_and_nan_reach_only_their_own_elements(engine, rng):
    a, b = random(rng, (300, 301), "f2"), abs(random(rng, (301, 259), "f2")) + 1
    a[3, 7], a[200, 300] = np.inf, np.nan
    got = engine.matmul(a, b, tasks=6)
    assert np.all(got[3] == np.inf)
    assert np.isnan(got[200]).all()
    assert_product(np.delete(got, [3, 200], 0), np.delete(a, [3, 200], 0), b)


@pytest.mark.parametrize(
    ("precision", "dtype", "on_gpu"),
    [
        ("full", "f4", "full"),
        ("tf32", "f4", "tf32"),
        ("TF32", "c8", "tf32"),
        ("tf32", "f8", "full"),
        ("3m", "c8", "3m"),
        ("3m", "c16", "3m"),
        ("3m", "f4", "full"),
        ("emulated", "f4", "full"),
    ],
)
def test_the_report_names_the_precision_used(engine, rng, precision, dtype, on_gpu):
    a, b = random(rng, (2, 512, 512), dtype), random(rng, (2, 512, 512), dtype)
    found = error(engine.matmul(a, b, precision=precision), wide(a) @ wide(b))
    assert engine.last_report.precision == (on_gpu if BACKEND == "cuda" else "full")
    if engine.last_report.precision == "tf32":
        assert 5e-5 < found < 1e-3
    else:
        assert found < BOUNDS[np.dtype(dtype)]


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_the_same_bits_on_every_engine_and_under_one_plan_from_every_place(
    limited, tmp_path, rng, dtype
):
    a = random(rng, (900, 900), dtype)
    np.save(tmp_path / "a.npy", a)
    results, from_files, path = [], [], tmp_path / "a.npy"
    for _ in range(2):  # each engine measures the rates afresh
        engine = limited(memory_limit="2MiB")
        shared = engine.empty(a.shape, dtype)
        shared[...] = a
        results += [engine.matmul(x, x, tasks=5) for x in (a, shared)]
        results.append(engine.plan("matmul", a, a, tasks=5)(path, path))
        from_files.append(engine.matmul(path, path, tasks=5))  # whose own plan has longer rows
    for group in (results, from_files):
        assert len({result.tobytes() for result in group}) == 1


@pytest.mark.parametrize(
    ("dtype", "tiny"),
    [("f2", 2.0**-22), (bfloat16, 2.0**-131), ("f4", 2.0**-140), ("c8", 2.0**-140)],
)
def test_subnormal_numbers_survive(api, dtype, tiny):
    zeros, c = np.zeros((2, 2), dtype), np.full((2, 2), tiny, dtype)
    assert np.all(wide(api.gemm(zeros, zeros, c, beta=3)) == 3 * tiny)


def test_small_complex128_matrices_do_without_3m_and_say_so(engine, rng):
    a = random(rng, (500, 8, 8), "c16")
    assert_product(engine.matmul(a, a, precision="3m"), a, a)
    assert engine.last_report.precision == "full"


def test_a_number_for_c_is_as_precise_as_the_result(api):
    half, byte = np.ones((1, 1), "f2"), np.ones((1, 1), "i1")
    assert api.gemm(half, half, 70000.0, out_dtype="f4") == 70001
    assert api.gemm(half, half, 0.1, out_dtype="f4") == np.float32(1.1)
    assert api.gemm(byte, byte, 1000, out_dtype="i4") == 1001


def test_a_real_scale_leaves_the_parts_of_an_infinity_apart(api):
    one = np.ones((1, 1), "c8")
    assert api.gemm(one, one, one * 0 + np.inf, beta=2) == complex(np.inf, 0)
