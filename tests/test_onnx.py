"""ONNX's own node cases, and whole networks under its evaluator."""

import re
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from packaging.version import Version

import distgemm as dg
from distgemm.onnx import reference_ops, run_node
from tests.support import assert_close, error, random, wide

COUNTS = {
    "Conv": 6,
    "ConvTranspose": 11,
    "ConvInteger": 2,
    "Gemm": 22 if Version(onnx.__version__) >= Version("1.24") else 11,
    "MatMul": 7,
    "MatMulInteger": 1,
}


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # other operators' cases overflow on purpose
        everything = collect_testcases()
    return [case for case in everything if len(case.model.graph.node) == 1]


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("way", ["run_node", "reference_ops", "in-process"])
@pytest.mark.parametrize("operator", COUNTS)
def test_backend_node_cases(engine, cases, operator, way):
    operator_cases = [case for case in cases if case.model.graph.node[0].op_type == operator]
    assert len(operator_cases) >= COUNTS[operator]
    for case in operator_cases:
        graph, before = case.model.graph, engine.last_report
        for inputs, (expected,) in case.data_sets:
            if way == "reference_ops":
                feeds = {i.name: np.asarray(x) for i, x in zip(graph.input, inputs, strict=True)}
                (got,) = ReferenceEvaluator(case.model, new_ops=reference_ops(engine)).run(
                    None, feeds
                )
            else:
                (got,) = run_node(
                    graph.node[0], inputs, engine=engine if way == "run_node" else None
                )
            np.testing.assert_allclose(
                got, expected, case.rtol, case.atol, err_msg=case.name, strict=True
            )
        assert (engine.last_report is before) == (way == "in-process")


def network(name, rng):
    """A graph that onnx ships, with random weights for its constant ones, and without Softmax."""
    model = onnx.load(Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx")
    graph = model.graph
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = tuple(values[node.input[0]])
        if len(shape) > 1:
            weights = rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        else:
            weights = rng.uniform(0.5, 1, shape)  # some are variances
        graph.initializer.append(numpy_helper.from_array(weights.astype("f4"), node.output[0]))
        graph.node.remove(node)
    (image,) = {tensor.name for tensor in graph.input} - set(values)
    (logits,) = (node.input[0] for node in graph.node if node.op_type == "Softmax")
    return model, image, logits


@pytest.mark.slow
@pytest.mark.parametrize(("name", "nodes"), [("resnet50", 54), ("shufflenet", 50)])
def test_a_network_gives_the_reference_result(engine, rng, monkeypatch, name, nodes):
    model, image, logits = network(name, rng)
    feeds, jobs, run = {image: random(rng, (1, 3, 224, 224))}, Counter(), engine._call

    def counted(op, *arguments):
        jobs[op] += 1
        return run(op, *arguments)

    monkeypatch.setattr(engine, "_call", counted)
    wanted = [node.output[0] for node in model.graph.node if node.op_type == "Conv"] + [logits]
    expected = ReferenceEvaluator(model).run(wanted, feeds)
    got = ReferenceEvaluator(model, new_ops=reference_ops(engine)).run(wanted, feeds)
    assert jobs == {"conv": nodes - 1, "gemm": 1}
    assert np.std(expected[-1]) > 0.1
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert error(ours, theirs) < 1e-4


def test_an_absent_input_can_be_none_or_left_out(rng):
    x, w, point = random(rng, (1, 1, 4), "u1"), random(rng, (2, 1, 1), "u1"), np.uint8(7)
    node = helper.make_node("ConvInteger", ["x", "w", "", "p"], ["y"])
    for inputs in ([x, w, point], [x, w, None, point], {"x": x, "w": w, "p": point}):
        assert_close(*run_node(node, inputs), wide(x) * (wide(w[None, :, 0]) - 7), "i4")


def test_an_empty_auto_pad_is_absent_and_other_errors_name_the_node():
    x = np.ones((1, 1, 2, 2), "f4")
    assert run_node(helper.make_node("Conv", "xw", "y", auto_pad=""), [x, x])[0] == 4
    with pytest.raises(dg.DoesNotFit, match="Conv node 'wide'"):
        run_node(helper.make_node("Conv", "xw", "y", name="wide", pads=[10**7] * 4), [x, x])


def test_integer_gemm_is_exact():
    a, node = np.array([[2**53 + 1]]), helper.make_node("Gemm", ["a", "b", "c"], ["y"], beta=2.0)
    assert run_node(node, [a, np.array([[3]]), np.array([1])])[0] == 3 * (2**53 + 1) + 2


def test_a_function_runs_once_it_is_inlined(engine, rng):
    inner = helper.make_node("Conv", ["x", "w"], ["y"])
    inner.attribute.append(helper.make_attribute_ref("strides", onnx.AttributeProto.INTS))
    inner.attribute[0].ref_attr_name = "strides"
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
    function = helper.make_function("local", "F", ["x", "w"], ["y"], [inner], opsets, ["strides"])
    x, w, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xwy")
    call = helper.make_node("F", ["x", "w"], ["y"], domain="local", strides=[2])
    graph = helper.make_graph([call], "graph", [x, w], [y])
    model = helper.make_model(graph, functions=[function], opset_imports=opsets)
    feeds = {"x": random(rng, (1, 1, 6)), "w": np.ones((1, 1, 1), "f4")}
    inlined, before = onnx.inliner.inline_local_functions(model), engine.last_report
    (got,) = ReferenceEvaluator(inlined, new_ops=reference_ops(engine)).run(None, feeds)
    assert engine.last_report is not before
    np.testing.assert_array_equal(got, feeds["x"][..., ::2])
    with pytest.raises(dg.InvalidInput, match="strides refers to an attribute of a function"):
        run_node(inner, feeds)


@pytest.mark.parametrize(
    ("node", "shapes", "message"),
    [
        (helper.make_node("Relu", ["x"], ["y"]), [1], "node is a 'Relu'; distgemm runs Conv"),
        (helper.make_node("Conv", "xw", "y", domain="other"), [1, 1], "'other.Conv'"),
        ("Conv", [], "give an onnx.NodeProto"),
        (helper.make_node("Conv", "xw", "y"), [(1, 1, 3)], "give one value for each"),
        (helper.make_node("MatMul", "abc", "y"), [1, 1, 1], "it has 3 inputs"),
        (helper.make_node("MatMul", "ab", "y", out="y.npy"), [1, 1], "no attribute 'out'"),
        (
            helper.make_node("Conv", "xw", "y", name="stem", pads=[1]),
            [(1, 1, 3)] * 2,
            "Conv node 'stem': pads has 1 value",
        ),
        (helper.make_node("Gemm", "abc", "y"), [(2, 2), (2, 2), (3, 2, 2)], "does not broadcast"),
        (helper.make_node("Gemm", "ab", "y"), [(2, 2), (3, 2, 2)], "give a matrix"),
    ],
)
def test_refusals(node, shapes, message):
    with pytest.raises(dg.InvalidInput, match=re.escape(message)):
        run_node(node, [np.ones(shape, "f4") for shape in shapes])


def test_onnx_is_imported_only_on_request():
    code = (
        "import sys, distgemm as dg; dg.conv; assert 'onnx' not in sys.modules; "
        "assert dg.onnx.run_node and 'onnx' in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[1])
