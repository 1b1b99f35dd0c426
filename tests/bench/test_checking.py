"""The benchmark's check must be able to fail."""

import json

import numpy as np
import pytest

from distgemm.bench.checking import Reference, random_array
from distgemm.bench.layers import ConvReference, Layer
from distgemm.bench.recorder import Recorder
from distgemm.bench.results import Results
from distgemm.bench.table import render
from tests.ops.conv.reference import loops


@pytest.mark.parametrize("fault", [None, "element", "nan", "transposed", "unwritten"])
def test_a_wrong_result_is_marked(fault):
    a, b = (random_array((3, 200, 200), np.dtype("f4"), seed) for seed in (1, 2))
    out, calls = a @ b, []

    def multiply():
        if fault != "unwritten" or not calls:  # right only in the warm-up
            out[...] = (a @ b).swapaxes(1, 2) if fault == "transposed" else a @ b
        out[2, 199, 199] += {"element": 5, "nan": np.nan}.get(fault, 0)
        calls.append(1)
        return out

    results = Results()
    timing = Recorder(results, "work", Reference(a, b), 1, True).time("contender", multiply, out)
    assert timing.correct == (fault is None)
    assert ("WRONG" in render(results)) == (fault is not None)


@pytest.mark.parametrize(
    "layer",
    [
        Layer.square(2, 6, 9, 4, 3, group=2),
        Layer.square(1, 40, 200, 4, 7, stride=2, channels_last=True),
        Layer.square(1, 120, 60, 4, 4, stride=2, group=2, transposed=True),
    ],
)
def test_a_wrong_convolution_is_marked(layer):
    x, w = (random_array(shape, np.dtype("f4"), 1) for shape in (layer.x_shape, layer.w_shape))
    out = loops(x.astype("f8"), w, transposed=layer.transposed, **layer.options)
    reference = ConvReference(layer, x, w)
    assert reference.error(out) < 1e-12
    out[-1, -1, -1, -1] += 5
    assert reference.error(out) > reference.bound


@pytest.mark.parametrize(("m", "k"), [(1, 128), (50, 1)])
def test_a_projection_that_is_small_by_chance_raises_no_alarm(m, k):
    for seed in range(100):
        a, b = (random_array(shape, np.dtype("f2"), seed) for shape in ((m, k), (k, 4224)))
        reference, out = Reference(a, b), (a.astype("f4") @ b.astype("f4")).astype("f2")
        assert reference.error(out) < reference.bound
        assert reference.error(out[:, ::-1]) > reference.bound


def test_a_convolution_with_one_position_raises_no_alarm():
    layer = Layer.square(1, 64, 1, 512, 1)
    for seed in range(100):
        x, w = (random_array(s, np.dtype("f2"), seed) for s in (layer.x_shape, layer.w_shape))
        reference = ConvReference(layer, x, w)
        assert reference.error(loops(x.astype("f8"), w).astype("f2")) < reference.bound


def test_the_report_takes_figures_that_numpy_has_computed():
    recorder = Recorder(Results(), "work", None, repeats=1, with_targets=True)
    timing = recorder.add("ours", [np.float32(2)], None)
    recorder.add_cost(timing, "a cost", np.median([1, 3]), limit=2.5)
    report = json.loads(recorder.results.to_json())
    assert report["timings"][0]["seconds"] == 2 and report["comparisons"][0]["met"] is True
