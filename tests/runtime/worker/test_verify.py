"""`verify`: wrong bits in a worker's tiles are found, and awkward but right results pass."""

import math
import warnings

import numpy as np
import pytest

import distgemm as dg
from distgemm.api.engine import session_of
from tests.support import INTEGERS, assert_close, bfloat16, injected, random, run_in_parts, wide
from tests.support.places import values_of
from tests.support.workloads import OPS, long_sum, name_of, striking, workload


@pytest.fixture
def workers(small):
    return list(session_of(small).pool.members())


@pytest.mark.sampled(every=9)
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("result", ["array", "file", "kept"])
def test_a_flipped_bit_is_found_and_its_worker_named(small, workers, tmp_path, op, result):
    options = {"file": {"out": tmp_path / "c.npy"}, "kept": {"keep": True}}.get(result, {})
    work, culprit = workload(op), workers[-1]
    expected = work.bits(small, verify=True, **options)
    assert (small.last_report.verified, small.last_report.tiles_recomputed) == (True, 0)
    with striking(small, [culprit], injected.flip, 1, -2):
        assert values_of(work.run(small, **options)).tobytes() != expected
    with (
        striking(small, [culprit], injected.flip, 1, -2),
        pytest.warns(UserWarning, match=f"wrong tile from the worker {name_of(small, culprit)},"),
    ):
        got = work.run(small, verify=True, **options)
    assert small.last_report.mismatches == {culprit: 1}
    assert f"1 wrong tile from {name_of(small, culprit)} recomputed" in str(small.last_report)
    assert values_of(got).tobytes() == expected


def test_a_flipped_bit_in_a_part_of_a_sum(small, workers):
    work = long_sum()
    expected = run_in_parts(small, "matmul", work.operands, {"verify": True}, 4)
    with striking(small, workers, injected.flip, 1, -2), pytest.warns(UserWarning, match="wrong"):
        got = run_in_parts(small, "matmul", work.operands, {"verify": True}, 4)
    assert got.tobytes() == expected.tobytes()


@pytest.mark.sampled(every=5)
@pytest.mark.filterwarnings("ignore:verify found")
@pytest.mark.parametrize("seed", [None, 1], ids=["anywhere", "always the same"])
@pytest.mark.parametrize("op", OPS)
def test_a_worker_that_is_always_wrong_is_left_out(small, workers, op, seed):
    work = workload(op)
    expected = work.bits(small, verify=True)
    with striking(small, workers[:1], injected.flip, math.inf, -2, seed):
        assert work.run(small, verify=True).tobytes() == expected
    assert list(small.last_report.mismatches) == (workers[:1] if seed is None else [])
    with (
        striking(small, workers, injected.flip, math.inf, -2, seed),
        pytest.raises(
            dg.JobFailed, match=r"task \d+ failed on \w+-\d+: .*failed its check"
        ) as raised,
    ):
        work.run(small, verify=True)
    assert ("hardware" in str(raised.value)) == (seed is None)
    assert ("the very same bits" in str(raised.value)) == (seed is not None)


def detected(dtype, columns, terms):
    """Return the least error that docs/faults.md promises to find, as a share of an element."""
    by_type = {"f2": 4e-3, "V2": 3e-2, "f4": 3e-6 * terms**0.5}
    by_type["f8"] = 6e-15 * terms**0.5 + 4e-16 * columns**0.5
    part = {"c8": "f4", "c16": "f8"}.get(dtype.str[1:], dtype.str[1:])
    return by_type[part] * columns**0.5 * (2 if dtype.kind == "c" else 1)


@pytest.mark.sampled(every=2)
@pytest.mark.filterwarnings("ignore:verify found")
@pytest.mark.parametrize("dtype", ["f2", bfloat16, "f4", "f8", "c8", "c16"], ids=str)
@pytest.mark.parametrize(("columns", "terms"), [(16, 4000), (1000, 30), (500, 1000)])
def test_the_size_of_error_that_is_detected(engine, rng, dtype, columns, terms):
    a, b = random(rng, (8, 24, terms), dtype), random(rng, (terms, columns), dtype)
    expected, workers = (
        engine.matmul(a, b, tasks=8, verify=True),
        list(session_of(engine).pool.members()),
    )
    assert not engine.last_report.tiles_recomputed
    size = detected(a.dtype, columns, terms) * np.sqrt(np.mean(abs(wide(expected)) ** 2))
    with striking(engine, workers, injected.add, 3, size) as struck:
        got = engine.matmul(a, b, tasks=8, verify=True)
    assert struck[0] and got.tobytes() == expected.tobytes()


@pytest.mark.parametrize(("columns", "terms"), [(57, 1), (500, 5), (4096, 1)])
def test_the_rounding_of_the_check_itself_puts_no_tile_in_doubt(engine, rng, columns, terms):
    a, b = random(rng, (1000, terms), "f8"), random(rng, (terms, columns), "f8")
    assert_close(engine.matmul(a, b, verify=True), a @ b)
    assert not engine.last_report.tiles_recomputed


@pytest.mark.sampled(every=2)
@pytest.mark.filterwarnings("ignore:verify found")
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize("bit", [0, -1])
def test_any_wrong_bit_of_an_integer_is_detected(small, workers, rng, dtype, bit):
    a = random(rng, (90, 90), dtype)
    small.matmul(a, a, tasks=4, verify=True)  # or tasks that wait for a compiler may be repeated
    with striking(small, workers, injected.flip, 1, bit) as struck:
        assert_close(small.matmul(a, a, tasks=4, verify=True), a @ a)
    assert sum(small.last_report.mismatches.values()) == struck[0] > 0


def awkward(name, rng, dtype):
    """Return two factors whose product is hard to tell from a wrong one."""
    a, b = random(rng, (64, 320), "f8"), random(rng, (320, 48), "f8")
    most = {"f2": 6e4, "f8": 1e308}.get(np.dtype(dtype).str[1:], 3e38)

    def scales(*shape):
        return most ** rng.uniform(-0.4, 0.4, shape)

    if name == "scaled rows and columns":
        a, b = a * scales(64, 1), b * scales(48)
    elif name == "scaled elements":
        a, b = a * scales(*a.shape), b * scales(*b.shape)
    elif name == "cancelling":
        a[:, 160:], b[160:] = a[:, :160], -b[:160]
    elif name == "constant":
        a[...], b[...] = 0.1, 1 / 3
    elif name == "one large term":
        a[:, 0], b[0], a[:, 1:], b[1:] = 100, 100, 0.013, 0.017
    elif name == "underflowing":
        a, b = a / most**0.56, b / most**0.56
    elif name == "overflowing":
        a, b = a * most**0.5 / 20, b * most**0.5
    elif name == "nan and inf":
        a[3, 5], a[40, 7], b[100, 9], b[200, 30] = np.nan, np.inf, -np.inf, np.nan
    return a.astype(dtype), b.astype(dtype)


AWKWARD = ["scaled rows and columns", "scaled elements", "cancelling", "constant"]
AWKWARD += ["one large term", "underflowing", "overflowing", "nan and inf"]


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("dtype", ["f2", bfloat16, "f4", "f8", "c8"], ids=str)
@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_no_false_alarm(engine, rng, name, dtype):
    a, b = awkward(name, rng, dtype)
    calls = [
        ("matmul", a, b),
        ("spmm", dg.BlockEll.from_dense(a, 16), b),
        ("conv", a.reshape(64, 80, 2, 2), b.T.reshape(48, 80, 2, 2)),
    ]
    for op, *operands in calls:
        with warnings.catch_warnings(action="error", category=UserWarning):
            checked = getattr(engine, op)(*operands, verify=True, tasks=2)
        assert (engine.last_report.mismatches, engine.last_report.retries) == ({}, 0)
        assert checked.tobytes() == getattr(engine, op)(*operands, tasks=2).tobytes()


@pytest.mark.filterwarnings("ignore:verify found")
def test_a_wrong_bit_is_found_beside_nans(small, workers):
    work = workload("gemm")
    work.operands[1][0, ::7] = np.nan
    expected = work.run(small, verify=True)
    with striking(small, workers, injected.flip, 1, -2):
        assert work.run(small, verify=True).tobytes() == expected.tobytes()
    assert small.last_report.mismatches


def test_the_functions_verify_small_problems_too():
    with warnings.catch_warnings(action="error"):
        assert dg.matmul([[1.0, 2]], [3, 4], verify=True).tolist() == [11]
    with pytest.raises(dg.InvalidInput, match="verify"):
        dg.matmul([1], [1], verify="yes")
