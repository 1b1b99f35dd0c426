"""Small inputs on which other libraries fail, each with its right value."""

import time
import tracemalloc

import numpy as np
import pytest

import distgemm as dg
from distgemm.api.engine import session_of
from tests.support import (
    BACKEND,
    assert_close,
    assert_product,
    bfloat16,
    random,
    run_with_schedule,
    saved,
    sum_cut_every,
    wide,
)


@pytest.mark.parametrize("step", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("op", "values", "dtype", "expected"),
    [
        ("matmul", [256, 1, -256, 0], bfloat16, bfloat16.type(1)),
        ("matmul", [4e4, 4e4, -4e4, -4e4], "f2", np.float16(0)),
        ("matmul", [100] * 4, "i1", np.int8(-112)),
        ("matmul_integer", [100] * 4, "i1", np.int32(400)),
    ],
)
def test_the_cut_of_the_sum_does_not_show(engine, op, values, dtype, expected, step):
    operands = [np.array(values, dtype), np.ones(4, dtype)]
    got = run_with_schedule(engine, op, operands, {}, sum_cut_every(step))
    assert got == expected
    assert got.dtype == expected.dtype


def test_long_float16_sum_does_not_overflow_on_the_way(api):
    """A shape for which cuBLAS splits the sum by itself."""
    a = np.repeat(np.array([[4e4, -4e4]] * 8, "f2"), 16384, axis=1)
    np.testing.assert_array_equal(api.matmul(a, np.ones((32768, 8), "f2")), np.zeros((8, 8)))


def test_c_is_added_before_the_one_rounding(api):
    a, b = np.array([[256, 1]], bfloat16), np.ones((2, 1), bfloat16)
    assert api.gemm(a, b, np.array([[-256]], bfloat16)) == 1


def test_integers_do_not_pass_through_floats(api):
    got = api.matmul(np.array([51307], "u2"), np.array([[[327]]], "u2"))
    assert (got.tolist(), got.dtype) == ([[173]], np.uint16)
    big = np.array([2**62 + 1, 3], "i8")
    assert api.matmul(big, np.array([5, 2**53 + 1], "i8")) == 2**62 + 5 + 3 * (2**53 + 1)


def test_int32_sums_wrap(api):
    a = np.full((2, 140_000), -128, "i1")
    np.testing.assert_array_equal(api.matmul_integer(a, a.T), 128**2 * 140_000 - 2**32)
    np.testing.assert_array_equal(api.matmul(a, a.T, out_dtype="i8"), 128**2 * 140_000)


def test_shapes_are_checked_whole(api):
    with pytest.raises(dg.InvalidInput, match=r"\(2, 1\).*\(4, 3\)"):
        api.matmul(np.ones((2, 1)), np.ones((4, 3)))


@pytest.mark.parametrize("dtype", ["f2", "f8", "u1"])
@pytest.mark.parametrize(
    ("a", "b"), [((2, 3, 0), (2, 0, 4)), ((0, 3, 2), (2, 4)), ((0, 2), (2, 4)), ((3, 2), (2, 0))]
)
def test_empty_dimensions(api, tmp_path, a, b, dtype):
    a, b = np.ones(a, dtype), np.ones(b, dtype)
    np.testing.assert_array_equal(api.matmul(a, b), a @ b, strict=True)
    out = api.matmul(saved(tmp_path / "a.npy", a), b, out=tmp_path / "c.npy")
    np.testing.assert_array_equal(np.load(out), a @ b, strict=True)


def test_empty_sum_gives_beta_times_c(api):
    got = api.gemm(np.ones((2, 0)), np.ones((0, 2)), np.full(2, 4.0), alpha=np.inf, beta=0.5)
    np.testing.assert_array_equal(got, np.full((2, 2), 2.0))


def test_beta_zero_does_not_read_c(api):
    ones, c = np.ones((1, 1, 1)), np.full((1, 1, 1), np.nan)
    assert api.gemm(ones, ones, c, beta=0) == 1
    assert api.gemm(ones, ones, c, beta=0, out=c) == 1


def test_alpha_zero_does_not_hide_nan(api):
    assert np.isnan(api.gemm(np.full((2, 2), np.nan), np.ones((2, 2)), alpha=0)).all()


@pytest.mark.parametrize("place", ["plain", "shared", "memmap", "path"])
def test_output_overlaps_an_input(engine, tmp_path, place):
    a = np.ones((2, 999, 999))
    if place == "shared":
        a = engine.empty(a.shape)
        a[...] = 1
    elif place != "plain":
        path = saved(tmp_path / "a.npy", a)
        a = path if place == "path" else np.load(path, "r+")
    assert engine.matmul(a, a, out=a, tasks=12) is a
    assert np.all((np.load(a) if place == "path" else a) == 999)
    assert {p.name for p in tmp_path.iterdir()} <= {"a.npy"}


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("disguise", [np.asarray, np.from_dlpack])
@pytest.mark.parametrize("source", ["path", "r", "c"])
def test_output_is_another_map_of_an_input_file(limited, tmp_path, source, disguise):
    path = saved(tmp_path / "a.npy", np.ones((300, 300)))
    a = path if source == "path" else np.load(path, source)
    limited(memory_limit="256KiB").matmul(a, a, out=disguise(np.load(path, "r+")), tasks=9)
    assert np.all(np.load(path) == 300)


def test_more_than_65535_batches(engine, rng):
    a, b = random(rng, (65536, 16, 8)), random(rng, (65536, 8, 16))
    assert_product(run_with_schedule(engine, "matmul", [a, b], {}, sum_cut_every(8)), a, b)
    assert_product(engine.matmul(a, b), a, b)


@pytest.mark.slow
def test_more_than_2_to_the_31_elements(engine, rng):
    block, b = random(rng, (1000, 128, 32), "f2"), random(rng, (32, 128), "f2")
    a = np.tile(block, (140, 1, 1))
    a[-1] = random(rng, (128, 32), "f2")
    got = engine.matmul(a, b)
    assert got.shape == (140000, 128, 128)
    for batch in (0, 131071, 131072, -1):
        assert_product(got[batch], a[batch], b)


@pytest.mark.slow
def test_a_sum_longer_than_2_to_the_31(engine):
    a = np.zeros(2**31 + 5, "i1")
    a[[0, 2**31 - 1, 2**31, -1]] = 1, 2, 3, 4
    assert engine.matmul_integer(a, a) == 30


@pytest.mark.thorough
def test_more_than_2_to_the_31_rows(engine):
    a = np.zeros((2**31 + 5, 1), "f2")
    a[[0, 2**31 - 1, 2**31, -1], 0] = 1, 2, 3, 4
    got = engine.matmul(a, np.array([3], "f2"))
    assert got[[0, 1, 2**31 - 1, 2**31, -1]].tolist() == [3, 0, 6, 9, 12]
    assert np.count_nonzero(got.view("u2")) == 4


def test_planning_a_terabyte_file_touches_no_data(engine, tmp_path):
    path = tmp_path / "huge.npy"
    mapped = np.lib.format.open_memmap(path, "w+", "f4", (500_000, 500_000))
    tracemalloc.start()
    start = time.perf_counter()
    plan = engine.plan("matmul", path, mapped)
    seconds, (_, peak) = time.perf_counter() - start, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert seconds < 20  # reading it would take an hour
    assert peak < 2**24
    assert path.stat().st_blocks < 1000
    assert plan.traffic_bytes >= plan.traffic_lower_bound_bytes >= 3 * mapped.nbytes
    path.unlink()


def test_workers_write_to_the_memmap_and_not_a_copy(api, tmp_path):
    out = np.memmap(tmp_path / "out.bin", "f8", "w+", shape=(4, 4))
    assert api.matmul(np.ones((4, 4)), np.eye(4), out=out) is out
    assert np.fromfile(tmp_path / "out.bin").sum() == 16


@pytest.mark.parametrize(
    "k",
    [
        *(pytest.param(k, marks=pytest.mark.sampled(every=2)) for k in (250, 2000)),
        pytest.param(16000, marks=pytest.mark.slow),
    ],
)
def test_memory_does_not_grow_with_k(limited, tmp_path, rng, k):
    def peak_bytes(engine, dask_worker):
        pipeline = dask_worker.extensions["distgemm"][engine].pipeline
        return pipeline.working_bytes + tracemalloc.get_traced_memory()[1]

    engine, limit = limited(memory_limit="32MiB"), 32 * 2**20
    a = rng.standard_normal((4000, k), np.float32)
    paths = saved(tmp_path / "a.npy", a), saved(tmp_path / "b.npy", np.ascontiguousarray(a.T))
    plan = engine.plan("matmul", *paths)
    if BACKEND == "cpu":
        engine.client.run(tracemalloc.start)
    got = np.load(plan(*paths, out=tmp_path / "c.npy"))
    assert_close(got[::97], wide(a[::97]) @ wide(a.T))
    assert engine.last_report.peak_bytes <= limit
    assert engine.last_report.peak_bytes == pytest.approx(plan.workspace_bytes, rel=0.1)
    if BACKEND == "cpu":  # the working memory and the heap's peak; the GPU has its own test
        peaks = engine.client.run(peak_bytes, session_of(engine).id)
        engine.client.run(tracemalloc.stop)
        assert max(peaks.values()) == pytest.approx(plan.workspace_bytes, rel=0.1)


@pytest.mark.parametrize("place", ["plain", "shared", "path"])
def test_rewritten_input_gives_the_new_product(engine, tmp_path, place):
    array = engine.empty((400, 400)) if place == "shared" else np.empty((400, 400))
    a = tmp_path / "a.npy" if place == "path" else array
    plan = engine.plan("matmul", *[dg.Spec((400, 400), "f8")] * 2, tasks=4)
    for value in (1, 2, 3):
        array[...] = value
        np.save(tmp_path / "a.npy", array)
        assert np.all(engine.matmul(a, a) == 400 * value**2)
        assert np.all(plan(a, a) == 400 * value**2)


def test_zero_points_follow_rows_of_a_and_columns_of_b(api):
    a, eye = np.array([[1, 2], [3, 4]], "u1"), np.eye(2, dtype="u1")
    assert api.matmul_integer(a, eye, a_zero_point=[1, 2]).tolist() == [[0, 1], [1, 2]]
    assert api.matmul_integer(eye, a, b_zero_point=[1, 2]).tolist() == [[0, 0], [2, 2]]


def with_strides(values, strides):
    if strides is None:
        return values.copy()
    size = 1 + sum((n - 1) * s for n, s in zip(values.shape, strides, strict=True))
    bytes_strides = [s * values.itemsize for s in strides]
    view = np.ndarray(values.shape, values.dtype, np.zeros(size, values.dtype), 0, bytes_strides)
    view[...] = values
    return view


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("dtype", ["f2", "f4", bfloat16])
@pytest.mark.parametrize(
    ("alpha", "beta", "shapes", "strides"),
    [  # the shapes and strides of InfiniCore's matmul tests, and its known hole
        (1, 0, [(1, 2048), (2048, 2048), (1, 2048)], [None] * 3),
        (1, 0, [(2, 4, 2048), (2, 2048, 2048), (2, 4, 2048)], [None] * 3),
        (1, 0, [(1, 2048), (2048, 2048), (1, 2048)], [(4096, 1)] * 3),
        (1, 1, [(6, 2048), (2048, 2560), (6, 2560)], [(2048, 1), (1, 2048), (2560, 1)]),
        (1 / 8, 0, [(4, 48, 64), (4, 64, 6), (4, 48, 6)], [None] * 3),
        (1, 0, [(4, 5), (5, 6), (4, 6)], [None] * 3),
        (1, 1, [(4, 5), (5, 6), (4, 6)], [(1, 4), (1, 5), (1, 4)]),
        (1, 1, [(1, 64), (64, 8), (1, 8)], [(1, 1), None, (1, 1)]),
        (2, 1, [(1, 8, 9), (9, 7), (5, 8, 7)], [None] * 3),
    ],
)
def test_strided_update_in_place(engine, rng, dtype, alpha, beta, shapes, strides):
    a, b, c = (with_strides(random(rng, x, dtype), s) for x, s in zip(shapes, strides, strict=True))
    exact = alpha * wide(a) @ wide(b) + beta * wide(c)
    assert engine.gemm(a, b, c, alpha=alpha, beta=beta, out=c) is c
    assert_close(c, exact)


def test_out_by_position(engine):
    a = np.arange(4.0).reshape(2, 2)
    plan = engine.plan("matmul", a, a, np.empty((2, 2)))
    for call in (dg.matmul, engine.matmul, plan, lambda *x: engine.submit("matmul", *x).result()):
        out = np.zeros((2, 2))
        assert call(a, a, out) is out
        assert out.tolist() == [[2, 3], [6, 11]]
    with pytest.raises(dg.InvalidInput, match="a, b, out by position, each once"):
        engine.submit("matmul", a, a, out, out=out)
