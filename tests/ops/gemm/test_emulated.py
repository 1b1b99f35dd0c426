"""`precision="emulated"`, which CPU workers compute natively."""

import numpy as np
import pytest

import distgemm as dg
from distgemm.api.request import make_request
from distgemm.ops import forecast
from distgemm.ops.planner import plan_for
from tests.support import (
    BACKEND,
    assert_close,
    emulated,
    error,
    random,
    run_in_parts,
    run_with_schedule,
    sum_cut_every,
    wide,
)

USED = "emulated" if BACKEND == "cuda" else "full"


@pytest.mark.gpu
@pytest.mark.parametrize("kind", emulated.KINDS)
def test_each_element_is_as_good_as_native(engine, rng, kind):
    a, b = emulated.operands(rng, kind, 1101, 1030, 4099)
    got = engine.matmul(a, b, precision="emulated", tasks=4)
    report = engine.last_report
    emulated.assert_as_native(got, a, b)
    assert report.precision == "emulated"
    if kind in emulated.SPOILT:
        assert (
            0
            < report.tiles_native
            < engine.plan("matmul", a, b, tasks=4, precision=USED).schedule.grid.tiles
        )
        assert "computed natively" in str(report)
    else:
        assert report.tiles_native == 0


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [1024, 5000, 40000])
def test_the_error_is_near_that_of_native_float32(engine, rng, depth):
    a, b = random(rng, (1024, depth)), random(rng, (depth, 2048))
    exact, schedule = wide(a) @ wide(b), sum_cut_every(depth)
    native, found = (
        error(
            run_with_schedule(engine, "matmul", [a, b], {"precision": precision}, schedule), exact
        )
        for precision in ("full", "emulated")
    )
    assert found != native and found < 1.5 * native


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("way", ["steps", "parts", "kept"])
def test_with_other_options(engine, rng, way):
    a, b, c = random(rng, (2, 2049, 1025)), random(rng, (1031, 2049)), random(rng, 1031)
    options = {
        "precision": "emulated",
        "trans_a": True,
        "trans_b": True,
        "alpha": 3,
        "verify": True,
    }
    if way == "steps":  # of which the last has one term
        got = run_with_schedule(engine, "gemm", [a, b, c], options, sum_cut_every(512))
    elif way == "parts":
        got = run_in_parts(engine, "gemm", [a, b, c], options, 2)
    else:
        got = engine.gemm(engine.put(a), engine.put(b), c, keep=True, **options).get()
    report = engine.last_report
    assert (report.precision, report.tiles_native, report.tiles_recomputed) == (USED, 0, 0)
    assert_close(got, 3 * wide(a).swapaxes(1, 2) @ wide(b).T + c, "f4")


@pytest.mark.parametrize(
    ("shape", "dtype", "used"),
    [((1024, 1024), "f4", "emulated"), ((1023, 1023), "f4", "full"), ((4096, 4096), "c8", "full")],
)
def test_it_is_planned_where_it_pays(shape, dtype, used):
    spec = dg.Spec(shape, np.dtype(dtype))
    op = make_request("matmul", [spec, spec], {"precision": "emulated"}).op
    assert plan_for(op, None, forecast.read("a100")).precision == used
