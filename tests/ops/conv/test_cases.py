"""Convolutions whose right answers are known, where other implementations go wrong."""

import time

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import distgemm as dg
from distgemm.backends.cpu.backend import CpuOps
from distgemm.planning import slots
from distgemm.planning.schedule import Grid
from tests.ops.conv.reference import loops
from tests.support import assert_close, bfloat16, random, run_with_schedule, sum_cut_every, wide

# A GPU sums few filters directly, and many by a matrix product.
FILTERS = [1, 16]


def line(*values, dtype="f4"):
    return np.array([[values]], dtype)


def same(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)


def test_a_transposed_convolution_is_placed_rightly(api):
    x, w = np.arange(1, 10, dtype="f4").reshape(1, 1, 3, 3), np.zeros((1, 1, 3, 3), "f4")
    w[..., 1, 1] = 1
    expected = np.zeros((1, 1, 5, 5), "f4")
    expected[..., ::2, ::2] = x
    same(api.conv_transpose(x, w, strides=2, dilations=2, pads=2), expected)


def test_groups_get_their_own_bias(api):
    x, w, bias = np.ones((1, 4, 3, 3), "f4"), np.zeros((4, 2, 2, 2), "f4"), line(1, 2, 3, 4)[0, 0]
    got = api.conv_transpose(x, w, bias, group=2)
    same(got, np.broadcast_to(bias[:, None, None], (1, 4, 4, 4)))


@pytest.mark.parametrize(
    ("op", "x", "w", "options", "expected"),
    [
        ("conv", [1, 2, 3], [1, 10], {}, [21, 32]),  # the kernel is not flipped
        ("conv", range(8), [1], {"strides": 4, "auto_pad": "SAME_UPPER"}, [0, 4]),
        ("conv", [1, 2, 3], [1, 10], {"auto_pad": "SAME_UPPER"}, [21, 32, 3]),
        ("conv", [1, 2, 3], [1, 10], {"auto_pad": "SAME_LOWER"}, [10, 21, 32]),
        ("conv", [1, 2, 3], [1, 10], {"auto_pad": "SAME_UPPER", "dilations": 2}, [20, 31, 2]),
        ("conv", [1], [1], {"pads": (2, 3)}, [0, 0, 1, 0, 0, 0]),
        ("conv", [1, 2], [1, 10, 100], {"pads": (0, 1)}, [21]),
        (
            "conv_transpose",
            [1, 2, 3],
            [1],
            {"strides": 2, "auto_pad": "SAME_UPPER"},
            [1, 0, 2, 0, 3, 0],
        ),
        ("conv_transpose", [1, 2, 3], [1, 10], {"output_shape": 3}, [12, 23, 30]),
        ("conv_transpose", [1, 2, 3], [1, 10], {"output_shape": 3, "pads": (0, 2)}, [12, 23, 30]),
        (
            "conv_transpose",
            [1, 2],
            [1, 10],
            {"strides": 2, "output_shape": 5, "auto_pad": "SAME_UPPER"},
            [1, 10, 2, 20, 0],
        ),
        ("conv_transpose", [1, 2], [1], {"strides": 3, "output_padding": 2}, [1, 0, 0, 2, 0, 0]),
        (
            "conv_transpose",
            [1, 2],
            [1, 10],
            {"dilations": 2, "output_padding": 1},
            [1, 2, 10, 20, 0],
        ),
        (
            "conv_transpose",
            [1, 2],
            [1, 10],
            {"dilations": 2, "output_padding": 1, "pads": [1, 1]},
            [2, 10, 20],
        ),
        ("conv_transpose", [1, 2], [1, 10], {"dilations": 2, "output_shape": 5}, [1, 2, 10, 20, 0]),
    ],
)
def test_padding_rules(api, op, x, w, options, expected):
    same(getattr(api, op)(line(*x), line(*w), **options), line(*expected))


@pytest.mark.parametrize("filters", FILTERS)
@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_padding_stands_for_the_zero_point(api, dtype, filters):
    x, w = line(101, 102, dtype=dtype), np.full((filters, 1, 3), 5, dtype)
    points = np.arange(filters, dtype=dtype)
    expected = (5 - points.astype("i4"))[None, :, None] * np.array([1, 3, 3, 2], "i4")
    same(api.conv_integer(x, w, 100, points, pads=2), expected)


@pytest.mark.parametrize("filters", FILTERS)
def test_conv_integer_wraps_at_32_bits(api, filters):
    x, w = np.full((1, 400, 100), 255, "u1"), np.full((filters, 400, 100), 255, "u1")
    same(api.conv_integer(x, w), np.full((1, filters, 1), 40_000 * 255**2 - 2**32, "i4"))


@pytest.mark.parametrize("filters", FILTERS)
@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
@pytest.mark.parametrize(("dtype", "big"), [("f2", 2048), (bfloat16, 256)])
def test_partial_sums_are_not_rounded(engine, op, dtype, big, filters):
    """`big` + 1 is a tie that rounds back to `big`, so each 1 counts only in a wide sum."""
    x, w = np.ones((1, 33, 4), dtype), np.ones((filters, 33, 1), dtype)
    x[:, 0] = big
    w = w.swapaxes(0, 1) if op == "conv_transpose" else w
    got = run_with_schedule(engine, op, [x, w], {}, sum_cut_every(1))
    same(got, np.full((1, filters, 4), big + 32, dtype))


@pytest.mark.parametrize("channels", [1, 16])
def test_taps_and_bias_are_added_before_rounding(api, channels):
    x, w = np.zeros((1, channels, 3), "f2"), np.ones((channels, channels, 3), "f2")
    x[0, 0], bias = [2048, 1, 0], np.ones(channels, "f2")
    assert np.all(api.conv(x, w, bias) == 2050)
    assert np.all(api.conv_transpose(x, w, bias, pads=2) == 2050)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("channels", [1, 19])
@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
def test_a_nan_spreads_only_as_far_as_the_kernel(engine, rng, op, dtype, channels, channels_last):
    x, w = random(rng, (3, 2 * channels, 13, 13), dtype), np.ones((2 * channels, channels, 3, 3))
    x[1, 0, 6, 12], x[2, -1, 0, 0] = np.nan, np.inf
    x = np.moveaxis(x, 1, -1) if channels_last else x
    options = {"group": 2, "strides": 2, "pads": 1, "channels_last": channels_last}
    exact = loops(wide(x), w, transposed=op == "conv_transpose", **options)
    for _ in range(2):  # the second run finds the first one's values in the workspace
        got = getattr(engine, op)(x, w.astype(dtype), tasks=5, **options)
        np.testing.assert_allclose(got, exact, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("filters", FILTERS)
def test_subnormals_survive(api, filters):
    tiny = np.finfo("f4").smallest_subnormal
    got = api.conv(line(tiny, 2 * tiny), np.ones((filters, 1, 2), "f4"))
    same(got, np.full((1, filters, 1), 3 * tiny, "f4"))


@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
def test_empty_axes(api, op):
    def run(x_shape, channels, filters):
        shape = (channels, filters, 1) if op == "conv_transpose" else (filters, channels, 1)
        bias = np.arange(filters, dtype="f4")
        return getattr(api, op)(np.ones(x_shape, "f4"), np.ones(shape, "f4"), bias)

    assert run((0, 3, 5), 3, 2).shape == (0, 2, 5)
    assert run((4, 3, 5), 3, 0).shape == (4, 0, 5)
    same(run((1, 0, 2), 0, 2), np.array([[[0, 0], [1, 1]]], "f4"))


def test_an_empty_image_is_all_padding(api):
    got = api.conv(np.ones((1, 1, 0), "f4"), line(1, 1), np.full(1, 7, "f4"), pads=2)
    same(got, line(7, 7, 7))


@pytest.mark.parametrize("channels", [1, 16])
def test_in_place_with_halos(engine, rng, channels):
    x, w = random(rng, (1, channels, 50, 40)), random(rng, (channels, channels, 5, 5))
    exact = loops(wide(x), wide(w), pads=2)
    assert engine.conv(x, w, pads=2, out=x, tasks=10) is x
    assert_close(x, exact)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("dtype", ["f2", bfloat16, "f4", "f8", "c8"])
@pytest.mark.parametrize(
    ("op", "x_shape", "w_shape"),
    [
        ("conv", (1, 2048, 12, 12), (8, 2048, 7, 7)),
        ("conv", (1, 1, 300_100), (1, 1, 300_000)),
        ("conv_transpose", (1, 50_000, 6), (50_000, 8, 3)),
        ("conv_transpose", (1, 1, 20_000), (1, 1, 20_000)),
    ],
)
def test_long_sums_keep_the_error_bounds(engine, rng, op, x_shape, w_shape, dtype):
    x, w = random(rng, x_shape, dtype), random(rng, w_shape, dtype)
    if x_shape[1] > 1:
        exact = loops(wide(x), wide(w), transposed=op == "conv_transpose")
    elif op == "conv":
        exact = np.convolve(wide(x)[0, 0], wide(w)[0, 0, ::-1], "valid")[None, None]
    else:
        with threadpool_limits(1):  # its 40,000 threaded dots take minutes on a busy machine
            exact = np.convolve(wide(x)[0, 0], wide(w)[0, 0])[None, None]
    assert_close(getattr(engine, op)(x, w), exact, dtype)


@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
def test_a_plan_is_reusable_and_repeats_its_bits(engine, rng, op):
    x, w = random(rng, (3, 24, 30, 30)), random(rng, (24, 24, 3, 3))
    plan = engine.plan(op, dg.Spec(x.shape, x.dtype), w, strides=2, tasks=7)
    first = plan(x, w)
    assert_close(first, loops(wide(x), wide(w), strides=2, transposed=op == "conv_transpose"))
    same(plan(x, w), first)
    same(engine.submit(op, x, w, strides=2, tasks=7).result(), first)


@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_tiles_of_many_images_and_pieces(engine, rng, dtype, channels_last):
    """Large enough for a GPU's widest loads and for its products in two halves."""
    x, w = random(rng, (9, 8, 64, 64), dtype), random(rng, (288, 8, 3, 3), dtype)
    x = np.moveaxis(x, 1, -1).copy() if channels_last else x
    options = {"pads": 1, "channels_last": channels_last}

    def schedule(op, hardware):
        return slots.streaming(Grid(op, (1, 8, *op.space[2:]), op.depth), hardware)

    got = run_with_schedule(engine, "conv", [x, w], options, schedule)
    some = np.s_[..., ::41] if channels_last else np.s_[:, ::41]
    assert_close(got[some], loops(wide(x), wide(w[::41]), **options), dtype)


def test_only_the_taps_that_reach_the_output_are_multiplied(rng, monkeypatch):
    volumes, multiply = [], CpuOps.multiply

    def counted(self, out, a, b, *rest):
        volumes.append(out.size * a.shape[-1])
        multiply(self, out, a, b, *rest)

    monkeypatch.setattr(CpuOps, "multiply", counted)
    x, w = random(rng, (1, 1, 10_000)), random(rng, (1, 1, 10_000))
    got = dg.conv_transpose(x, w, pads=9992)  # in this process
    assert_close(got, np.convolve(wide(x)[0, 0], wide(w)[0, 0])[None, None, 9992:-9992])
    assert 0 < sum(volumes) < 10_000**2 / 50


def test_a_long_step_stops_between_its_pieces(engine):
    if engine.backend != "cpu":
        pytest.skip("a GPU takes this step in one launch")
    x = np.ones((1, 1, 400_000), "f4")
    job = engine.submit("conv_transpose", x, x)  # minutes of work, in steps of most of a minute
    time.sleep(1)
    start = time.monotonic()
    assert job.cancel()
    assert time.monotonic() - start < 20
