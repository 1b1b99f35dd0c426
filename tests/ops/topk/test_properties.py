"""Seeded random searches, in any place and under any cuts, against brute force."""

import numpy as np
import pytest

import distgemm as dg
from tests.ops.topk.reference import KINDS, METRICS, assert_topk, vectors
from tests.support import BACKEND, FLOATS
from tests.support.places import Places, pick, run_in_any_way, values_of

TYPES = [dtype for dtype in FLOATS if dtype.kind != "c"]


def problem(rng, kind, metric):
    queries, count = int(pick(rng, [1, 3, 40])), int(pick(rng, [2, 63, 65, 300, 1500]))
    length, exclude_self = int(pick(rng, [1, 2, 8, 24, 67])), bool(rng.random() < 0.3)
    types = [pick(rng, TYPES)] * 2 if rng.random() < 0.7 else [pick(rng, TYPES) for _ in "qx"]
    operands = vectors(rng, kind, [(queries, length), (count, length)], types)
    k = min(count - exclude_self, int(pick(rng, [1, 2, 10, 64, 300])))
    return operands, {"k": k, "metric": metric, "exclude_self": exclude_self}


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", KINDS)
def test_any_data(kind, metric, seed):
    rng = np.random.default_rng([seed, KINDS.index(kind), METRICS.index(metric)])
    operands, options = problem(rng, kind, metric)
    assert_topk(dg.topk(*operands, **options), *operands, **options)


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("k", [3, 100])
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", KINDS)
def test_any_data_in_many_blocks(engine, kind, metric, k):
    rng = np.random.default_rng([k, KINDS.index(kind), METRICS.index(metric)])
    operands = vectors(rng, kind, [(4, 8), (40_001, 8)], [pick(rng, TYPES)] * 2)
    assert_topk(engine.topk(*operands, k, metric), *operands, k, metric)


@pytest.mark.sampled(every=8)
@pytest.mark.parametrize("seed", range(300))
def test_any_place_and_cut_gives_the_same_bits(engine, tmp_path, seed):
    rng = np.random.default_rng(seed)
    operands, options = problem(rng, pick(rng, KINDS), pick(rng, METRICS))
    expected, in_process = (api.topk(*operands, **options) for api in (engine, dg))
    assert_topk(expected, *operands, **options)

    places = Places(rng, tmp_path, engine)
    first, second = (places.result(x.shape, x.dtype) for x in expected)
    if "out" in first and "out" in second:
        options["out"] = (first["out"], second["out"])
    options |= {"keep": "keep" in first, "verify": bool(rng.random() < 0.5)}
    result = run_in_any_way(rng, engine, "topk", list(map(places.operand, operands)), options)
    assert all(x is y for x, y in zip(result, options.get("out", result), strict=True))
    # Without a report it may have run in this process, and a CPU sums in another order than a GPU.
    allowed = [expected] if engine.last_report or BACKEND == "cpu" else [expected, in_process]
    got = zip(values_of(result, rng, engine), expected, strict=True)
    bits = [x.astype(wanted.dtype).tobytes() for x, wanted in got]
    assert bits in [[x.tobytes() for x in pair] for pair in allowed]
