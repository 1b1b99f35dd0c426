"""Products of a matrix and its own transpose."""

import numpy as np
import pytest

import distgemm as dg
from distgemm.api.request import make_request
from distgemm.ops.gemm import symmetric
from distgemm.ops.gemm.symmetric import Symmetric
from tests.support import (
    BACKEND,
    FLOATS,
    assert_close,
    random,
    run_with_schedule,
    saved,
    sum_cut_every,
    wide,
)
from tests.support.places import Places, assert_each_close, pick, run_in_any_way, values_of

REAL = [dtype for dtype in FLOATS if dtype.kind != "c"]


def is_recognised(op, *operands, **options):
    return isinstance(make_request(op, operands, options).op, Symmetric)


@pytest.fixture
def x(rng):
    return random(rng, (3000, 40))


@pytest.mark.parametrize("kind", ["array", "memmap", "opened", "resident", "torch", "cupy"])
def test_a_matrix_is_read_once(limited, x, tmp_path, kind):
    engine, path = limited(workers=1), saved(tmp_path / "x.npy", x)
    if kind == "cupy" and BACKEND != "cuda":
        pytest.skip("needs a GPU")
    given = {
        "array": lambda: x,
        "memmap": lambda: np.load(path, "r"),
        "opened": lambda: dg.open(path),
        "resident": lambda: engine.put(x),
        "torch": lambda: pytest.importorskip("torch").from_numpy(x),
        "cupy": lambda: pytest.importorskip("cupy").asarray(x),
    }[kind]()
    for part, values in ((given, x), (given[5:, 1:], x[5:, 1:])):
        assert is_recognised("matmul", part.T, part) and is_recognised("matmul", part, part.T)
        got = engine.matmul(part.T, part, out=np.empty((part.shape[1],) * 2, "f4"))
        assert_close(got, wide(values).T @ values)
        assert engine.last_report.traffic_bytes <= values.nbytes + got.nbytes


def test_one_path_with_a_flag(engine, x, tmp_path):
    path = saved(tmp_path / "x.npy", x)
    assert "its own transpose" in str(engine.plan("gemm", path, str(path), trans_a=True))
    assert_close(engine.gemm(path, str(path), trans_a=True), wide(x).T @ x)
    assert engine.last_report.upload_bytes == x.nbytes


def test_other_products_of_one_array_are_not_mistaken_for_it(api, rng):
    whole = random(rng, (201, 200))
    s = whole[:200]
    calls = [
        (s, s, {}),
        (s.T, s.T, {}),
        (s, s, {"trans_a": True, "trans_b": True}),
        (s.T, s, {"trans_a": True}),
        (s.T, whole[1:], {}),
        (s.T, s[::-1], {}),
        (s.T, s.view("i4"), {}),
        (s.T, s[:, :100], {}),
    ]
    for a, b, flags in calls:
        assert not is_recognised("gemm", a, b, **flags)
    assert_close(api.matmul(s, s), wide(s) @ s)


def test_a_plan_for_one_matrix_serves_two_and_the_reverse(engine, x):
    for plan in (engine.plan("matmul", x.T, x), engine.plan("matmul", x.T, x.copy())):
        for other in (x, -x):
            assert_close(plan(x.T, other), wide(x).T @ other)


def test_workers_divide_the_sum_and_read_each_row_once(engine, rng):
    x, workers = random(rng, (200_000, 64)), len(engine.client.nthreads())
    # Without `tasks`, so little work is not worth a second GPU.
    assert_close(engine.matmul(x.T, x, tasks=workers), wide(x).T @ x)
    report = engine.last_report
    assert report.upload_bytes == x.nbytes and report.workers == workers


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(("dtype", "order"), [("f4", "C"), ("f8", "F")])
def test_a_large_result_is_one_triangle_and_its_mirror(limited, rng, dtype, order):
    edge, engine = symmetric._LEAST_TRIANGLE_EDGE + 3, limited(workers=1)
    x, c = random(rng, (700, edge), dtype).copy(order), random(rng, edge, dtype)
    r = engine.put(x) if order == "C" else x
    whole = sum_cut_every(300)
    got = run_with_schedule(engine, "matmul", [r.T, r], {"verify": True}, whole)
    assert_close(got, exact := wide(x).T @ x)
    assert np.array_equal(got, got.T)
    got = run_with_schedule(engine, "gemm", [r, r, c], {"trans_a": True, "alpha": 2}, whole)
    assert_close(got, 2 * exact + c)


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("seed", range(100))
def test_any_place_and_cut(engine, tmp_path, seed):
    rng = np.random.default_rng(seed)
    x = random(rng, (int(pick(rng, [1100, 4000])), int(pick(rng, [33, 64]))), pick(rng, REAL))
    is_tall, places = rng.random() < 0.5, Places(rng, tmp_path, engine)
    given, options = places.operand(x if is_tall else x.T), {}
    # The rounding of a 16-bit diagonal outweighs its row, so that tile would be computed twice.
    options["verify"] = x.itemsize > 2 and bool(rng.random() < 0.5)
    options["trans_a" if is_tall else "trans_b"] = True
    got = run_in_any_way(rng, engine, "gemm", [given, given], options)
    assert_each_close(
        values_of(got, rng, engine), wide(x).T @ wide(x), abs(wide(x).T) @ abs(wide(x))
    )
