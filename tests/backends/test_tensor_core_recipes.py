"""The schemes that only a GPU's capabilities select, with NumPy doing the products.

This checks the shared logic (offsets, padding, borders, batching) and says nothing about a GPU.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from distgemm.api.request import make_request
from distgemm.backends.arguments import Window
from distgemm.backends.cpu.backend import CpuBackend
from distgemm.backends.sliding_layout import Slab
from distgemm.core.dtypes import E4M3, E5M2, Spec
from distgemm.core.geometry import shape_of
from distgemm.core.regions import copy_region
from distgemm.ops.common.kernel import KernelContext
from distgemm.ops.conv.implicit import Implicit, Sliding
from distgemm.ops.conv.lowering import Lowering
from distgemm.ops.gemm import emulation
from distgemm.ops.registry import make_kernel
from distgemm.ops.spmm.steps import SparseKernel, Stepping
from distgemm.planning.composite import Composite
from tests.backends.numpy_primitives import TENSOR_CORES, NumpyGpuOps
from tests.ops.conv.reference import half_problem, random_problem, sliding_problem
from tests.ops.epilogue import reference as epilogue
from tests.ops.spmm import reference as sparse
from tests.support import assert_close, emulated, random, wide
from tests.support.places import assert_each_close, pick
from tests.support.workloads import grouped_product


def compute(name, operands, step, capabilities=TENSOR_CORES, **options):
    """Run an operation's kernel on one tile that is the whole result, with poisoned buffers."""
    request, backend = make_request(name, operands, options), CpuBackend()
    op, inputs = request.op, request.inputs()
    if isinstance(op, Composite):
        (stage,) = op.stages
        op, inputs = stage.op, op.operands_of(0, op.by_name(inputs))
    sources = [operand.load() for operand in inputs]

    def poisoned(size):
        return np.full(size, 0xFF, np.uint8)

    if name == "spmm":
        op = replace(op, stepping=Stepping(2 * step, 1, SparseKernel(step % 4 > 0)))
        op = op.with_usable_kernel(capabilities, op.space, step)
    step = step if op.permitted(op.space, step) == op.space else op.depth
    sizes = op.footprint(capabilities, op.space, step)
    scratch = list(map(poisoned, sizes.scratch))
    context = KernelContext(capabilities, op.space, step, backend, NumpyGpuOps(), scratch)
    kernel, tile = make_kernel(op, context), tuple(map(range, op.space))
    out = np.empty(op.output.shape, op.output.dtype)

    def panel(number, region):
        copy = np.empty(shape_of(region), op.inputs[number].dtype)
        copy_region(copy, sources[number], region)
        return kernel.prepare(number, copy, poisoned(sizes.prepared[number]))

    for work in kernel.steps(tile, sources):
        regions = enumerate(work.regions)
        kernel.step(work, out, [None if box is None else panel(i, box) for i, box in regions])
    return out


@pytest.mark.parametrize("step", [7, 70, 301])
@pytest.mark.parametrize("b_type", ["i1", "u1"])
@pytest.mark.parametrize("a_type", ["i1", "u1"])
def test_int8(rng, a_type, b_type, step):
    a, b = random(rng, (2, 67, 301), a_type), random(rng, (301, 5), b_type)
    points = random(rng, (2, 67, 1), a_type), random(rng, 5, b_type)
    exact = (wide(a) - wide(points[0])) @ (wide(b) - wide(points[1]))
    assert_close(compute("matmul_integer", [a, b, *points], step), exact, "i4")
    assert_close(compute("matmul", [a, b], step), wide(a) @ wide(b), np.result_type(a, b))


@pytest.mark.parametrize("step", [7, 70, 500])
@pytest.mark.parametrize("dtype", ["i1", "u1", "f2"])
@pytest.mark.parametrize("subscripts", ["abkl,klc->abc", "kalb,lck->bca", "abkl->ba", "kalb->b"])
def test_einsum(rng, subscripts, dtype, step):
    lengths, terms = {"a": 3, "b": 23, "c": 5, "k": 7, "l": 31}, subscripts.split("->")[0]
    operands = [random(rng, [lengths[x] for x in term], dtype) for term in terms.split(",")]
    exact = np.einsum(subscripts, *map(wide, operands))
    assert_close(compute("einsum", [subscripts, *operands], step), exact, dtype)


@pytest.mark.parametrize("scale_b", [None, 0.5, "vector"])
@pytest.mark.parametrize(
    ("m", "n", "k", "step"), [(32, 16, 48, 48), (32, 16, 48, 20), (5, 17, 33, 40)]
)
@pytest.mark.parametrize("types", [(E4M3, E5M2), (E5M2, E5M2), (E4M3, "f2")], ids=str)
def test_float8(rng, types, m, n, k, step, scale_b):
    a, b = random(rng, (2, m, k), types[0]), random(rng, (n, k), types[1])
    scale_b = random(rng, n) if scale_b == "vector" else scale_b
    exact = 6 * wide(a) @ wide(b).T * (1 if scale_b is None else scale_b)
    for right, flag in ((b, True), (b.T.copy(), False)):
        options = {"alpha": 2, "trans_b": flag, "scale_a": 3, "scale_b": scale_b}
        assert_close(compute("gemm", [a, right], step, **options), exact, "f4")


@pytest.mark.parametrize("step", [7, 70])
@pytest.mark.parametrize("dtype", ["u1", "f2"])
def test_grouped(rng, dtype, step):
    a, b, offsets = random(rng, (9, 70), dtype), random(rng, (3, 70, 5), dtype), np.array([4, 4, 9])
    exact = grouped_product(wide(a), wide(b), offsets)
    assert_close(compute("grouped_matmul", [a, b, offsets], step), exact, dtype)


def test_emulated_einsum(rng, monkeypatch):
    monkeypatch.setattr(emulation, "SMALLEST_EDGE", 1)
    a, b, subscripts = random(rng, (6, 9, 8, 4)), random(rng, (8, 7, 6)), "kalb,lck->bca"
    (stage,) = make_request("einsum", [subscripts, a, b], {"precision": "emulated"}).op.stages
    assert stage.op.method(TENSOR_CORES).precision == "emulated"
    got = compute("einsum", [subscripts, a, b], 20, precision="emulated")
    assert_close(got, np.einsum(subscripts, wide(a), wide(b)))


@pytest.mark.parametrize("step", [1000, 5000])
@pytest.mark.parametrize("out_dtype", ["f2", "f4"])
@pytest.mark.parametrize("alpha", [1, 0.5])
def test_float16(rng, alpha, out_dtype, step):
    a, b = random(rng, (9, 5000), "f2"), random(rng, (5000, 11), "f2")
    got = compute("gemm", [a, b], step, alpha=alpha, out_dtype=out_dtype)
    assert_close(got, alpha * wide(a) @ wide(b), out_dtype)


@pytest.mark.parametrize("op", ["conv", "conv_transpose", "conv_integer"])
def test_convolutions(rng, op):
    for _ in range(150):
        problem = random_problem(rng, op)
        capabilities = replace(TENSOR_CORES, preferred_scratch_bytes=int(2 ** rng.uniform(0, 22)))
        got = compute(
            op, problem.operands, int(rng.integers(1, 30)), capabilities, **problem.options
        )
        assert_each_close(got, problem.exact, problem.size)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("tensor_cores", [False, True])
def test_sparse_products(rng, tensor_cores):
    for _ in range(200):
        problem = sparse.random_problem(rng, tensor_cores)
        capabilities = replace(TENSOR_CORES, preferred_scratch_bytes=int(2 ** rng.uniform(0, 22)))
        step = int(rng.integers(1, 30))
        got = compute("spmm", problem.operands, step, capabilities, **problem.options)
        assert_each_close(got, problem.exact, problem.size)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("kind", epilogue.MAKERS)
def test_epilogues(rng, kind):
    capabilities = replace(TENSOR_CORES, convolves=True)
    for _ in range(100 if kind == "gemm" else 30):
        problem, step = epilogue.random_problem(rng, kind), int(pick(rng, [3, 8, 1000, 1000]))
        got = compute(problem.op, problem.operands, step, capabilities, **problem.options)
        assert_each_close(got, problem.exact, problem.size)


@pytest.mark.parametrize("elements", [5, 100, 700])
def test_a_layer_that_is_not_fused_is_summed_in_sections(rng, monkeypatch, elements):
    monkeypatch.setattr("distgemm.ops.gemm.op._SECTION_ELEMENTS", elements)
    monkeypatch.setattr(NumpyGpuOps, "multiply_finished", lambda *_: False)
    a, b, bias = (random(rng, shape, "f2") for shape in ((3, 1, 21, 9), (2, 9, 19), 19))
    got = compute("matmul", [a, b], 9, bias=bias, activation="silu")
    assert_close(got, epilogue.activated("silu", wide(a) @ wide(b) + bias), "f2")


@pytest.mark.parametrize(
    ("make", "count", "scheme"),
    [
        (half_problem, 25, Implicit),
        (partial(half_problem, op="conv_transpose"), 8, Implicit),
        (sliding_problem, 5, Sliding),
    ],
    ids=["gathering", "transposed", "sliding"],
)
def test_implicit_convolutions(rng, make, count, scheme):
    capabilities, found = replace(TENSOR_CORES, convolves=True), 0
    for _ in range(10 * count):
        problem, step = make(rng), int(pick(rng, [3, 8, 20, 64, 1000, 1000]))
        op = make_request(problem.op, problem.operands, problem.options).op
        step = 1000 if scheme is Sliding and step < 64 else step
        got = compute(problem.op, problem.operands, step, capabilities, **problem.options)
        assert_each_close(got, problem.exact, problem.size)
        found += isinstance(op.scheme(capabilities, op.space, op.depth), scheme)
        if found == count:
            break
    assert found == count


@pytest.mark.parametrize(
    ("op", "x", "w", "options", "scheme"),
    [
        ("conv", (64, 55, 55, 63), (61, 63, 3, 3), {"pads": 1}, Sliding),
        ("conv", (64, 7, 7, 512), (2048, 512, 1, 1), {}, Sliding),
        ("conv", (64, 7, 7, 512), (4096, 512, 1, 1), {}, Lowering),
        ("conv", (64, 55, 55, 32), (64, 32, 3, 3), {"pads": 1}, Implicit),  # half a slice
        ("conv", (4, 900, 900, 64), (64, 64, 3, 3), {"pads": 1}, Implicit),  # too long a stretch
        ("conv_transpose", (64, 28, 28, 256), (256, 128, 4, 4), {"strides": 2}, Implicit),
        ("conv_transpose", (64, 28, 28, 256), (256, 3, 4, 4), {"strides": 2}, Lowering),
        ("conv_transpose", (512, 1, 1, 256), (256, 512, 4, 4), {}, Lowering),  # mostly padding
        ("conv_transpose", (64, 28, 28, 256), (256, 64, 9, 9), {"strides": 9}, Lowering),
    ],
)
def test_the_scheme_of_a_channels_last_layer(op, x, w, options, scheme):
    op = make_request(op, [Spec(x, "f2"), Spec(w, "f2")], options | {"channels_last": True}).op
    assert type(op.scheme(replace(TENSOR_CORES, convolves=True), op.space, op.depth)) is scheme


def test_a_stretch_holds_the_windows_of_any_consecutive_outputs(rng):
    bounded = 0
    for _ in range(300):
        lengths, outputs, taps = (tuple(rng.integers(1, top, 2).tolist()) for top in (15, 7, 4))
        windows = [Window(0, *rng.integers(1, 3, 2).tolist()) for _ in lengths]
        slab, count = Slab(3, lengths, outputs, taps, windows), int(rng.integers(1, 40))
        image, row, column = np.indices((3, *outputs)).reshape(3, -1)
        firsts = (image * lengths[0] + row * windows[0].stride) * lengths[1]
        firsts += column * windows[1].stride
        assert (slab.stretch(count) is None) == (np.diff(firsts) < 0).any()
        if slab.stretch(count) is not None:
            lasts = firsts[np.minimum(np.arange(len(firsts)) + count, len(firsts)) - 1]
            assert (lasts - firsts).max() + slab.reach < slab.stretch(count)
            bounded += 1
    assert bounded > 50


@pytest.mark.parametrize(
    ("x", "w", "implicit"),
    [
        ((2, 832, 7, 7), (128, 832, 5, 5), False),
        ((1, 512, 14, 14), (48, 512, 5, 5), False),
        ((8, 512, 7, 7), (512, 512, 3, 3), False),
        ((2, 192, 28, 28), (32, 192, 5, 5), True),
        ((512, 832, 7, 7), (128, 832, 5, 5), True),
    ],
)
def test_few_blocks_with_much_to_do_are_left_to_cublas(x, w, implicit):
    op = make_request("conv", [Spec(x, "f2"), Spec(w, "f2")], {"auto_pad": "SAME_UPPER"}).op
    scheme = op.scheme(replace(TENSOR_CORES, convolves=True), op.space, op.depth)
    assert isinstance(scheme, Implicit) == implicit


@pytest.mark.parametrize("kind", emulated.KINDS)
def test_emulation(rng, monkeypatch, kind):
    monkeypatch.setattr(emulation, "SMALLEST_EDGE", 1)
    a, b = emulated.operands(rng, kind, 37, 29, 1030)
    for step in (301, 1030):
        emulated.assert_as_native(compute("matmul", [a, b], step, precision="emulated"), a, b)
    c = random(rng, (2, 3, 37, 29))
    pair = [np.stack([a.T, a.T / 2])[:, None], np.stack([b] * 3)]
    got = compute("gemm", [*pair, c], 500, precision="emulated", trans_a=True, beta=0)
    emulated.assert_as_native(got[0, 2], a, b)
