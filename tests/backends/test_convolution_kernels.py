"""The sliding, transposed, depthwise and wide sparse kernels, on tiles that fill a GPU.

Small integers sum exactly. The large inputs repeat a few images, so that the loops stay short.
"""

from functools import partial

import numpy as np
import pytest

from tests.ops.conv.reference import half_problem, loops, sliding_problem
from tests.ops.spmm.reference import wide_problem
from tests.support import bfloat16, random_schedule, run_with_schedule, sum_cut_every
from tests.support.places import assert_each_close

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:overflow:RuntimeWarning")]
whole = sum_cut_every(1 << 20)


def assert_exact(engine, rng, op, count, x_shape, w_shape, dtype, last, **options):
    """Also with a bias and "relu", and an infinity that must reach only its own windows."""
    transposed = op == "conv_transpose"
    x, w = (
        rng.integers(-2, 3, (3, *x_shape)).astype("f4"),
        rng.choice([-1, 1], w_shape).astype("f4"),
    )
    x[1, -1, 0, -1] = np.inf
    sums, images = loops(x, w, transposed=transposed, **options), rng.integers(3, size=count)
    bias = rng.integers(-9, 9, sums.shape[1]).astype("f4")
    activated = np.maximum(sums + bias[:, None, None], 0)

    def placed(array):
        return np.moveaxis(array, 1, -1 if last else 1).astype(dtype, order="C")[images]

    operands, options = [placed(x), w.astype(dtype)], options | {"channels_last": last}
    cases = [
        (operands, options, sums),
        ([*operands, bias.astype(dtype)], options | {"activation": "relu"}, activated),
    ]
    for operands, options, expected in cases:
        got = run_with_schedule(engine, op, operands, options, whole)
        assert got.tobytes() == placed(expected).tobytes()


@pytest.mark.parametrize(
    ("count", "x_shape", "w_shape", "dtype", "options"),
    [
        (1400, (63, 25, 24), (61, 63, 3, 3), "f2", {"pads": 1}),
        (400, (128, 13, 13), (251, 128, 3, 3), bfloat16, {"pads": 1}),
        (300, (122, 17, 19), (270, 61, 3, 2), "f2", {"group": 2, "dilations": 2}),
        (900, (253, 7, 7), (1021, 253, 1, 1), "f2", {}),
    ],
)
def test_sliding(engine, rng, count, x_shape, w_shape, dtype, options):
    assert_exact(engine, rng, "conv", count, x_shape, w_shape, dtype, True, **options)


@pytest.mark.parametrize(("last", "taps", "filters"), [(False, 3, 40), (True, 4, 136)])
def test_transposed(engine, rng, last, taps, filters):
    shapes = (24, 13, 14), (24, filters, taps, taps)
    assert_exact(engine, rng, "conv_transpose", 150, *shapes, "f2", last, strides=2, pads=1)


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("step", [16, 1 << 20])
def test_an_infinite_weight_reaches_only_the_outputs_of_its_transposed_tap(
    engine, rng, step, activation
):
    x, w = rng.integers(1, 3, (6, 30, 7, 6)).astype("f4"), rng.choice([-1.0, 1.0], (30, 40, 4, 4))
    w[-1, 5, 0, 3] = np.inf
    sums = loops(x, w.astype("f4"), transposed=True, strides=2, pads=1)
    assert np.isinf(sums).any() and not np.isnan(sums).any()
    operands, options = [x.astype("f2"), w.astype("f2")], {"strides": 2, "pads": 1}
    options["activation"] = activation
    got = run_with_schedule(engine, "conv_transpose", operands, options, sum_cut_every(step))
    np.testing.assert_array_equal(got, np.maximum(sums, 0) if activation else sums)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("op", "channels", "edge", "taps", "dtype", "options"),
    [
        ("conv", 16, 24, 3, "f2", {"pads": 1}),
        ("conv", 13, 29, 5, bfloat16, {"pads": 2, "strides": 2}),
        ("conv", 16, 28, 3, "f4", {"pads": 3, "dilations": 3}),
        ("conv_transpose", 12, 12, 4, "f2", {"pads": 1, "strides": 2}),
    ],
)
def test_depthwise(engine, rng, op, channels, edge, taps, dtype, options, last):
    shapes = (channels, edge, edge), (channels, 1, taps, taps)
    assert_exact(engine, rng, op, 100, *shapes, dtype, last, group=channels, **options)


@pytest.mark.parametrize(("op", "group"), [("conv", 1), ("conv_transpose", 1), ("conv", 64)])
def test_an_overflow_of_float16_is_reported(engine, op, group):
    x, w = np.zeros((30, 13, 13, 64), "f2"), np.full((64, 64 // group, 3, 3), 255, "f2")
    options = {"pads": 1, "group": group, "channels_last": True}
    x[-1, -1, -1, -1] = 256
    assert run_with_schedule(engine, op, [x, w], options, whole).max() == 255 * 256
    x[-1, -1, -1, -1] = 258
    with pytest.warns(RuntimeWarning, match="overflow"):
        assert np.isinf(run_with_schedule(engine, op, [x, w], options, whole)).any()


@pytest.mark.parametrize(
    "make", [sliding_problem, partial(half_problem, op="conv_transpose")], ids=["sliding", "phases"]
)
def test_any_geometry_and_cuts(engine, rng, make):
    for number in range(12):
        problem, schedule = make(rng), random_schedule(rng) if number % 2 else whole
        got = run_with_schedule(engine, problem.op, problem.operands, problem.options, schedule)
        assert_each_close(got, problem.exact, problem.size)


def test_wide_blocks(engine, rng):
    for _ in range(8):
        problem = wide_problem(rng)
        assert_each_close(engine.spmm(*problem.operands), problem.exact, problem.size)
