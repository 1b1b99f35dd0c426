"""What a search promises: its order, its limits, its memory and its kinds of results."""

import dask.array
import numpy as np
import pytest

import distgemm as dg
from distgemm.api.request import make_request
from distgemm.ops import forecast
from distgemm.ops.planner import plan_for
from tests.ops.topk.reference import METRICS, assert_topk
from tests.support import bfloat16, random, run_in_parts
from tests.support.places import values_of

X = np.ones((5, 3), "f4")


def test_ties_go_to_the_lower_index_and_nan_ranks_last(api):
    database = np.float32([[np.nan], [1], [-np.inf], [2], [1], [np.nan], [2]])
    scores, indices = api.topk(np.float32([[1], [np.nan], [0]]), database, 7)
    assert indices.tolist() == [[3, 6, 1, 4, 2, 0, 5], [*range(7)], [1, 3, 4, 6, 0, 2, 5]]
    np.testing.assert_array_equal(scores[0], np.float32([2, 2, 1, 1, -np.inf, np.nan, np.nan]))


@pytest.mark.parametrize("metric", METRICS)
def test_copies_of_a_vector_have_one_score_wherever_they_lie(engine, rng, metric):
    queries, database = random(rng, (9, 100)), np.tile(random(rng, (7, 100)), (150, 1))
    scores, indices = run_in_parts(engine, "topk", [queries, database, 150, metric], {}, 4)
    assert np.all(scores == scores[:, :1]) and np.all(np.diff(indices) == 7)


def test_a_zero_vector_has_cosine_0(api):
    scores, indices = api.topk([[0.0, 0.0], [-3.0, 0.0]], [[1.0, 0.0], [0.0, 0.0]], 2, "cosine")
    assert (scores.tolist(), indices.tolist()) == ([[0, 0], [0, -1]], [[0, 1], [1, 0]])
    assert not np.signbit(scores[scores == 0]).any()


@pytest.mark.parametrize(
    ("dtype", "size"), [("f4", 1e30), ("f4", 1e-30), ("f8", 1e250), ("f8", 1e-250)]
)
def test_a_cosine_does_not_depend_on_sizes(api, rng, dtype, size):
    x = random(rng, (200, 8), dtype)
    scores, indices = api.topk(x[:9] * size, x * size, 5, "cosine")
    expected = api.topk(x[:9], x, 5, "cosine")
    np.testing.assert_array_equal(indices, expected[1])
    np.testing.assert_allclose(scores, expected[0], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_l2_tells_near_duplicates_apart_far_from_the_origin(api, rng, dtype):
    database = (1000 + rng.integers(0, 9, (500, 64))).astype(dtype)
    database[300], database[400] = database[7], database[7]
    database[300, 5] = np.nextafter(database[7, 5], np.inf, dtype=dtype)
    scores, indices = api.topk(database[7:8], database, 3, "l2")
    assert indices.tolist() == [[7, 400, 300]]
    assert scores.tolist() == [[0, 0, float(np.spacing(database[7, 5])) ** 2]]


def test_the_largest_k(engine, rng):
    x = random(rng, (5000, 8), bfloat16)
    got = engine.topk(x[:6], x, 2048, "l2", True, tasks=12, verify=True)
    assert_topk(got, x[:6], x, 2048, "l2", True)


def test_the_type_of_the_scores_decides_what_is_a_tie(api):
    query, database = np.ones((1, 2)), np.array([[1, 0], [1, 2.0**-30]])
    assert api.topk(query, database, 1)[1].item() == 1
    scores, indices = api.topk(query, database, 1, out_dtype="f4")
    assert (scores.dtype, indices.item()) == (np.float32, 0)
    assert api.topk(query.astype("f4"), database.astype("f4"), 1, out_dtype="f8")[1].item() == 1


def test_tf32_is_as_exact(engine, rng):
    x = random(rng, (3000, 40))
    assert_topk(engine.topk(x[:50], x, 10, precision="tf32"), x[:50], x, 10)


@pytest.mark.parametrize("metric", ["dot", "l2"])
def test_the_neighbours_are_those_of_faiss(engine, rng, metric):
    faiss = pytest.importorskip("faiss")
    queries, database = random(rng, (100, 24)), random(rng, (5000, 24))
    index = (faiss.IndexFlatIP if metric == "dot" else faiss.IndexFlatL2)(24)
    index.add(database)
    got, theirs = engine.topk(queries, database, 10, metric), index.search(queries, 10)
    np.testing.assert_array_equal(got[1], theirs[1])
    np.testing.assert_allclose(got[0], theirs[0], rtol=1e-5)


def test_no_queries(api):
    assert [(x.shape, x.dtype) for x in api.topk(X[:0], X, 2)] == [((0, 2), "f4"), ((0, 2), "i8")]


def test_both_operands_may_exceed_the_memory(limited, rng):
    engine, x = limited(memory_limit="128KiB"), random(rng, (1500, 32))
    assert_topk(engine.topk(x, x, 4, "cosine", True), x, x, 4, "cosine", True)
    assert engine.last_report.peak_bytes <= 128 * 1024 < x.nbytes


def test_the_database_is_read_once_for_the_queries_that_fit(limited, rng):
    engine, queries, database = (
        limited(memory_limit="2MiB"),
        *map(random, [rng] * 2, [(300, 32), (60_000, 32)]),
    )
    engine.topk(queries, database, 5)
    assert database.nbytes <= engine.last_report.upload_bytes < 1.05 * database.nbytes


def test_memory_does_not_grow_with_the_database():
    def plan(vectors):
        specs = dg.Spec((10**6, 128), "f2"), dg.Spec((vectors, 128), "f2")
        return plan_for(make_request("topk", (*specs, 10), {}).op, None, forecast.PROFILES["h100"])

    small, large = plan(10**10), plan(10**12)
    assert large.workspace_bytes <= 1.01 * small.workspace_bytes
    assert len(large.parts) == len(small.parts) > 1  # each of which has lists of its own
    assert large.upload_bytes < 1.01 * 10**12 * 256


def test_a_plan_shows_both_results_and_can_be_called(engine, rng):
    x = random(rng, (40, 8))
    plan = engine.plan("topk", dg.Spec((40, 8), "f4"), x, 3, metric="l2")
    assert "40x3 float32" in str(plan) and "40x3 int64" in str(plan) and "complex" not in str(plan)
    assert (plan.to_dict()["k"], plan.to_dict()["flops"]) == (3, 2 * 40 * 40 * 8)
    assert_topk(plan(x, x), x, x, 3, "l2")
    assert_topk(engine.submit("topk", x, x, 3).result(), x, x, 3)
    assert engine.last_report.op == "topk"


def test_lazy_results_share_their_tasks(engine, rng):
    x = random(rng, (60, 8))
    scores, indices = engine.topk(x, dask.array.from_array(x, 25), 3, tasks=2)
    assert any(name.startswith("topk") for name in scores.dask.layers.keys() & indices.dask.layers)
    assert_topk(values_of((scores, indices)), x, x, 3)


def test_tensors_give_tensors_whose_scores_have_no_gradient(api, rng):
    torch = pytest.importorskip("torch")
    x = random(rng, (9, 4))
    scores, indices = api.topk(torch.tensor(x, requires_grad=True), x, 2)
    assert_topk((scores.detach(), indices), x, x, 2)
    with pytest.raises(dg.DistgemmError, match="topk has no gradient"):
        scores.sum().backward()


def test_an_out_may_be_the_queries(api, rng):
    x = random(rng, (50, 4))
    queries, indices = x.copy(), np.empty((50, 4), "i8")
    api.topk(queries, x, 4, out=(queries, indices))
    assert_topk((queries, indices), x, x, 4)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X, X, 6), {}, "k is 6, but database has only 5 vectors;"),
        ((X, X, 5), {"exclude_self": True}, "only 4 vectors besides the one"),
        ((X, X[:0], 1), {}, "only 0 vectors"),
        ((X, X, 2049), {}, "k is 2049; give a whole number from 1 to 2048"),
        ((X, X, 0), {}, "k is 0"),
        ((X, X, 2.0), {}, "k is 2.0"),
        ((X, X, None), {}, "topk needs k"),
        ((X[0], X, 1), {}, r"queries has shape \(3,\).*queries\[None\]"),
        ((X, X.T, 1), {}, "rows must have the same length"),
        ((X[:, :0], X[:, :0], 1), {}, "rows of 0 elements"),
        ((X, X.astype("i1"), 1), {}, "database is int8; convert it"),
        ((X.astype("c8"), X, 1), {}, "queries is complex64"),
        ((X, X, 1), {"metric": "euclidean"}, "choose one of dot, cosine, l2"),
        ((X, X, 1), {"exclude_self": "no"}, "exclude_self is 'no'"),
        ((X, X, 1), {"out_dtype": "f2"}, "the scores can be float32 or float64"),
        ((X, X, 1), {"out": "both.npy"}, "give 2 arrays or paths in a tuple: for the scores, and"),
        ((X, X, 1), {"out": ("s.npy", None)}, "give 2 arrays or paths"),
        ((X, X, 1), {"out": ("s.npy", "./s.npy")}, "one place twice"),
        ((X, X, 3), {"out": (X.copy(), X.copy())}, "out is float32, but the result is int64"),
    ],
)
def test_bad_input(arguments, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(dg.InvalidInput, match=message):
        dg.topk(*arguments, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("metric", METRICS)
def test_aligned_halves_in_more_blocks_than_a_gpu_looks_at_at_once(engine, rng, metric):
    queries, database = random(rng, (3, 72), "f2"), random(rng, (20_001, 72), "f2")
    assert_topk(engine.topk(queries, database, 10, metric), queries, database, 10, metric)


@pytest.mark.parametrize(("dtype", "length"), [("f2", 8), ("f4", 3), ("f8", 3)])
def test_the_best_may_lie_anywhere_in_one_block(engine, rng, dtype, length):
    """Query i has its best two at place i of a block, and i // 8 + 1 places further on."""
    angles, numbers = np.linspace(0, 2 * np.pi, 64, endpoint=False), np.arange(64)
    queries, database = np.zeros((64, length), dtype), random(rng, (64 * 300, length), dtype) / 100
    queries[:, :2] = np.column_stack((np.cos(angles), np.sin(angles)))
    places = 64 * (4 * numbers + numbers % 4)[:, None] + np.column_stack(
        (numbers, (numbers + numbers // 8 + 1) % 64)
    )
    database[places] = queries[:, None] * np.array([[1], [0.99]], dtype)
    np.testing.assert_array_equal(engine.topk(queries, database, 2, "l2")[1], places)
