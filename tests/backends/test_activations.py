"""The constants of the GPU's activations, read from their source, and its fused kernels."""

import re
import warnings

import numpy as np
import pytest
import scipy.special

from distgemm.backends.arguments import STEEPEST_SLOPE, Activation
from distgemm.backends.cuda import sources
from tests.ops.epilogue.reference import FUNCTIONS, activated
from tests.support import bfloat16, random, wide
from tests.support.places import assert_each_close

SOURCE = sources.text("activations.cuh")


def test_the_kernels_number_the_activations_as_python_does():
    names = re.search(r"enum Activation { (.*) };", SOURCE)[1].lower().split(", ")
    assert names == ["identity", *Activation] == ["identity", *FUNCTIONS]


def test_no_activation_is_steeper_than_verify_assumes():
    x = np.linspace(-8, 8, 1601)
    slopes = [abs(np.diff(activated(name, x)) / np.diff(x)).max() for name in FUNCTIONS]
    assert 0.99 * STEEPEST_SLOPE < max(slopes) < STEEPEST_SLOPE


@pytest.mark.parametrize(
    ("name", "unit", "least"), [("F16", 2**-11, 2**-30), ("BF16", 2**-8, 1e-37)]
)
def test_the_polynomials_of_gelu_err_by_a_fiftieth_of_a_rounding(name, unit, least):
    listed = re.search(rf"FOR_{name}\[\] = {{(.*?)}};", SOURCE, re.DOTALL)[1]
    coefficients = np.array(listed.replace("f", "").split(","), "f4")
    t = np.concatenate([np.linspace(0, 20, 20001), np.geomspace(20, 3e38, 2000)]).astype("f4")
    with np.errstate(over="ignore"):
        tail = wide(np.exp2(np.polyval(coefficients, t)))
    exact = scipy.special.ndtr(-wide(t))
    assert np.all(t * abs(tail - exact) <= np.maximum(unit / 50 * t * exact, least))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.dtype("f2"), bfloat16], ids=str)
@pytest.mark.parametrize("name", [None, *FUNCTIONS])
@pytest.mark.parametrize("columns", [2048, 2043])
def test_layers_large_enough_to_be_fused(engine, rng, columns, name, dtype):
    a, b = random(rng, (2, 1100, 200), dtype), random(rng, (200, columns), dtype)
    bias, alpha = random(rng, columns, dtype), 0.25 if name else 1
    a[1, 7:10, 7] = np.nan, np.inf, -np.inf
    options = {"bias": bias, "activation": name, "alpha": alpha}
    got = engine.gemm(a, b, **options)
    assert np.isnan(wide(got[1, 7])).all()
    assert engine.gemm(a, b, verify=True, **options).tobytes() == got.tobytes()
    a[1, 7:10, 7] = 0
    got = engine.gemm(a, b, **options)
    left = wide(a[:, ::29])
    sums, size = alpha * left @ wide(b) + wide(bias), abs(left) @ abs(wide(b)) + abs(wide(bias))
    exact = activated(name, sums) if name else sums
    assert_each_close(got[:, ::29], exact, size + 20 * abs(exact))
    assert engine.gemm(a, b, verify=True, **options).tobytes() == got.tobytes()
    assert not engine.last_report.tiles_recomputed


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.dtype("f2"), bfloat16], ids=str)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("op", "group"), [("conv", 1), ("conv", 64), ("conv_transpose", 1)])
def test_a_convolution_s_nans_have_the_same_bits_under_verify(
    engine, rng, op, group, channels_last, dtype
):
    x, w = random(rng, (4, 64, 20, 20), dtype), random(rng, (64, 64 // group, 3, 3), dtype)
    x[1:, 7, 7, 7] = np.nan, np.inf, -np.inf
    if channels_last:
        x = np.ascontiguousarray(np.moveaxis(x, 1, -1))
    options = {"group": group, "channels_last": channels_last, "bias": random(rng, 64, dtype)}
    for name in (None, "silu"):
        got = getattr(engine, op)(x, w, activation=name, **options)
        assert np.isnan(wide(got[1])).any()
        checked = getattr(engine, op)(x, w, activation=name, verify=True, **options)
        assert checked.tobytes() == got.tobytes()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [64, 8192], ids=["scanned", "with the factors' norms"])
@pytest.mark.parametrize("name", [None, "relu"])
def test_a_fused_bias_joins_the_wide_sum_and_can_overflow(engine, name, rows):
    a, b = np.ones((rows, 64), "f2"), np.zeros((64, 2048), "f2")
    b[:2, 0], b[:, 1], bias = (128, 2**-5), 1, np.zeros(2048, "f2")
    bias[:3] = (-128, 65504, np.inf)
    with engine.put(a) as left, engine.put(b) as right:
        with pytest.warns(RuntimeWarning, match="overflow"):
            kept = engine.matmul(left, right, bias=bias, activation=name, keep=True)
        assert kept.get()[-1, :4].tolist() == [2**-5, np.inf, np.inf, 0]
        bias[1] = 0
        with warnings.catch_warnings(action="error"):
            engine.matmul(left, right, bias=bias, activation=name, keep=True)
