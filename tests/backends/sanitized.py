"""Random problems on the GPU in this one process, with every buffer an allocation of its own.

test_sanitizer.py runs it under compute-sanitizer, with the name of a function in its `PROBLEMS`.
"""

import itertools
import sys
from dataclasses import replace

import cupy
import numpy as np
import scipy.sparse

from distgemm.api.request import make_request
from distgemm.backends.cuda import depthwise, finite
from distgemm.backends.cuda.backend import CudaBackend
from distgemm.core.dtypes import FLOAT8
from distgemm.core.geometry import shape_of
from distgemm.core.regions import Indices, copy_region
from distgemm.ops.common import projection
from distgemm.ops.common.activation_record import ActivationRecord
from distgemm.ops.common.kernel import KernelContext
from distgemm.ops.gemm import emulation
from distgemm.ops.registry import make_checker, make_kernel
from distgemm.ops.spmm.steps import SparseKernel, Stepping
from distgemm.planning.op import record_bytes
from tests.ops.conv import reference as conv
from tests.ops.epilogue import reference as epilogue
from tests.ops.spmm import reference as sparse
from tests.ops.topk import reference as topk
from tests.support import FLOATS, emulated, error, random, wide
from tests.support.places import assert_each_close, pick
from tests.support.workloads import grouped_product


def compute(backend, device_ops, problem, step, verify=True, sparse_kernel=SparseKernel.FUSED):
    """Compute a problem as one tile, and return it on the host."""
    request = make_request(problem.op, problem.operands, problem.options)
    op, sources = request.op, [operand.load() for operand in request.inputs()]
    step = step if op.permitted(op.space, step) == op.space else op.depth
    if op.name == "spmm":
        op = replace(op, stepping=Stepping(8 * step, 1, sparse_kernel))
        op = op.with_usable_kernel(backend.capabilities, op.space, step)
    sizes, kept = op.footprint(backend.capabilities, op.space, step), []

    def buffer(size):
        kept.append(cupy.empty(size, np.uint8))
        return kept[-1]

    def view(port, shape, size):
        return backend.view(buffer(size), shape, port.dtype, port.strides(shape, False))

    def panel(number, region):
        host = np.empty(shape_of(region), op.inputs[number].dtype)
        copy_region(host, sources[number], region)
        device = view(op.inputs[number], host.shape, sizes.panels[number])
        device_ops.stream.copy(device, host)
        kept.append(host)  # until the copy is done
        return device, kernel.prepare(number, device, buffer(sizes.prepared[number]))

    scratch = list(map(buffer, sizes.scratch))
    weights, between, sums = map(buffer, op.check_buffers(op.space, step))
    recorded = list(map(buffer, record_bytes(op, op.space)))
    records = verify and op.epilogue.activation
    record = ActivationRecord(op, backend, device_ops, recorded) if records else None
    context = KernelContext(
        backend.capabilities, op.space, step, backend, device_ops, scratch, record=record
    )
    kernel, checker = make_kernel(op, context), make_checker(op, context, weights, between)
    kept.append(projection.weights(op, len(checker.weights), 0))
    device_ops.stream.copy(checker.weights, kept[-1])
    out = view(op.output, op.output.shape, sizes.output)
    for work in map(checker.reads, kernel.steps(tuple(map(range, op.space)), sources)):
        pairs = [(None, None) if x is None else panel(i, x) for i, x in enumerate(work.regions)]
        kernel.step(work, out, [prepared for _, prepared in pairs])
        checker.step(work, sums, [arrived for arrived, _ in pairs], out)
    verdict = cupy.empty(projection.VERDICT_WORDS, np.uint64)
    checker.judge(work, sums, out, verdict)
    got = np.empty(out.shape, out.dtype)
    device_ops.stream.copy(got, out)
    backend.synchronize()
    outcome = projection.Verdict.of(verdict.get())
    assert (
        not verify or outcome.unknown or outcome.excess <= 1 or np.isinf(got).any()
    )  # the host judges overflows
    return got


def copy_regions(backend, rng):
    """Check one copy between strided arrays, with indices on an axis of either side or neither."""
    shape = tuple(map(int, rng.choice([1, 3, 16, 40], rng.integers(5))))
    dtype, listed = pick(rng, ["u1", "f2", "f4", "c16"]), rng.integers(len(shape) + 1)
    sides = []
    for _ in range(2):
        whole = tuple(length + int(pick(rng, [0, 0, 16, 3])) for length in shape)
        region = [range(n - length, n) for n, length in zip(whole, shape, strict=True)]
        if listed < len(shape) and rng.random() < 0.7:
            region[listed] = Indices(rng.permutation(whole[listed])[: shape[listed]])
        sides.append((random(rng, whole, dtype).copy(pick(rng, "CCF")), tuple(region)))
    (target, outer), (source, inner) = sides
    arrays, stream = (cupy.asarray(target), cupy.asarray(source)), backend.stream()
    backend.synchronize()
    stream.gather(arrays[0], outer, arrays[1], inner)
    stream.record_event().wait()
    subscript = [np.ix_(*(getattr(cut, "values", cut) for cut in box)) for box in (outer, inner)]
    target[subscript[0]] = source[subscript[1]]
    assert np.array_equal(arrays[0].get(), target)


def ragged_product(rng, number):
    """Number 2 has rows of whole words in its result, which is then stored in boxes."""
    dtype, (m, n, k) = (
        pick(rng, FLOATS[:2]),
        map(int, rng.integers([512, 512, 257], [600, 600, 500])),
    )
    n -= n % 8 if number == 2 else 0
    a, b, options = random(rng, (2, m, k), dtype), random(rng, (k, n), dtype), {}
    exact, size = wide(a) @ wide(b), abs(wide(a)) @ abs(wide(b))
    if number & 1:
        a, options["trans_a"] = a.swapaxes(1, 2), True
    if number & 2:
        b, options["trans_b"] = b.T, True
    return conv.Problem("gemm", [a, b], options, dtype, exact, size)


def run(backend, device_ops, rng, problems, steps=(1, 3, 100, 400), verify=True):
    for problem in problems:
        got = compute(backend, device_ops, problem, int(rng.choice(steps)), verify)
        assert_each_close(got, problem.exact, problem.size)
    return len(problems)


def copies_and_sparse(backend, device_ops, rng):
    for _ in range(60):
        copy_regions(backend, rng)
    problems = [sparse.random_problem(rng, tensor_cores=number < 40) for number in range(60)]
    return run(backend, device_ops, rng, problems)


def sparse_rows(backend, device_ops, rng):
    problems = [sparse.random_problem(rng) for _ in range(24)]
    for columns in (1, 5, 136):  # with rows that a whole thread block sums
        a = random(rng, (7, 3000)) * (rng.random((7, 3000)) < rng.choice([0.001, 0.9], (7, 1)))
        b = random(rng, (3000, columns))
        sums = (wide(a) @ b, abs(wide(a)) @ abs(b))
        matrix = scipy.sparse.vstack(
            [scipy.sparse.csr_array(a), scipy.sparse.csr_array((900, 3000), dtype="f4")]
        )
        sums = [np.pad(x, [(0, 900), (0, 0)]) for x in sums]
        problems.append(conv.Problem("spmm", [matrix, b], {"block_size": 1}, b.dtype, *sums))
    for problem in problems:
        step = 3000 if problem.options.get("block_size") else int(pick(rng, [1, 3, 100]))
        got = compute(backend, device_ops, problem, step, sparse_kernel=SparseKernel.CSR)
        assert_each_close(got, problem.exact, problem.size)
    return len(problems)


def portable_convolutions(backend, device_ops, rng):
    ops = ["conv", "conv_transpose", "conv_integer"] * 8
    return run(backend, device_ops, rng, [conv.random_problem(rng, op) for op in ops])


def half_convolutions(backend, device_ops, rng):
    return run(backend, device_ops, rng, [conv.half_problem(rng) for _ in range(24)])


def transposed_convolutions(backend, device_ops, rng):
    problems = [conv.half_problem(rng, "conv_transpose") for _ in range(12)]
    return run(backend, device_ops, rng, problems, steps=[20, 400, 400])


def sliding_convolutions(backend, device_ops, rng):
    """The last one is large enough for each thread block to save its ragged slices."""
    problems = [conv.sliding_problem(rng) for _ in range(11)]
    options = {"group": 1, "channels_last": True}
    x, w = random(rng, (1, 33_800, 251), "f2"), random(rng, (509, 251, 1), "f2")
    sums = (f(wide(x)) @ f(wide(w[..., 0])).T for f in (np.asarray, abs))
    problems.append(conv.Problem("conv", [x, w], options, x.dtype, *sums))
    return run(backend, device_ops, rng, problems, steps=[400])


def depthwise_convolutions(backend, device_ops, rng):
    """depthwise.cu must also give the bits of gather.cu, which takes the smaller tiles."""
    problems = [conv.depthwise_problem(rng, op) for op in ["conv", "conv_transpose"] * 8]
    for problem in problems:
        results = []
        for fewest in (1, 1 << 40):
            depthwise._FEWEST_OUTPUTS = fewest
            results.append(compute(backend, device_ops, problem, 1))
        assert_each_close(results[0], problem.exact, problem.size)
        assert results[0].tobytes() == results[1].tobytes()
    return len(problems)


def wide_blocks(backend, device_ops, rng):
    problems = [sparse.wide_problem(rng) for _ in range(6)]
    return run(backend, device_ops, rng, problems, steps=[256, 1000])


def ragged_products(backend, device_ops, rng):
    problems = [ragged_product(rng, number) for number in range(4)]
    return run(backend, device_ops, rng, problems, steps=[400])


def emulated_products(backend, device_ops, rng):
    emulation.SMALLEST_EDGE, cases = 1, {"normal": 600, "ill-scaled": 300, "range": 77}
    for kind, step in cases.items():
        a, b = emulated.operands(rng, kind, 37, 45, 601)
        options = {"precision": "emulated", "trans_a": step == 77}
        problem = conv.Problem("gemm", [a.T if step == 77 else a, b], options, *[None] * 3)
        emulated.assert_as_native(compute(backend, device_ops, problem, step), a, b)
    return len(cases)


def infinities(backend, device_ops, rng):
    """Run both searches for an overflow, and sparse products that go entry by entry."""
    finite._LEAST_MEASURED_OUTPUTS, shapes = 1, [(37, 45, 5), (64, 200, 8), (33, 1, 70)]
    workspace = cupy.empty(1 << 23, np.uint8)
    for (m, n, k), value in itertools.product(shapes, (1, 200)):
        factors = [np.full((m, k), value, "f2"), np.full((k, n), value, "f2")]
        device_ops.begin_job(workspace)
        got = compute(backend, device_ops, conv.Problem("matmul", factors, {}, *[None] * 3), 400)
        assert np.all(got == (k if value == 1 else np.inf)) and device_ops.overflowed == (value > 1)
    for dtype, size in itertools.product(("f4", "c16"), (3, 16)):
        a = scipy.sparse.random(37, 45, 0.1, "csr", rng=rng).ceil().astype(dtype)
        b = np.ones((45, 7), dtype)
        b[-1, -1] = np.nan
        problem = conv.Problem("spmm", [a, b], {"block_size": size}, *[None] * 3)
        np.testing.assert_array_equal(compute(backend, device_ops, problem, 400), a @ b)
    return 2 * len(shapes) + 4


def epilogues(backend, device_ops, rng):
    """Run the epilogue as a pass, and then in each kernel that has one, which `verify` forgoes."""
    problems = [epilogue.random_problem(rng, kind) for kind in [*epilogue.MAKERS] * 4]
    for number, name in enumerate(("relu", "gelu")):
        layer = epilogue.with_bias(rng, ragged_product(rng, 2 * number))
        problems.append(epilogue.with_activation(name, layer))
    finite._LEAST_MEASURED_OUTPUTS = 1
    for columns in (200, 203):  # a bias alone is cuBLASLt's
        a, b = random(rng, (64, 8), "f2"), random(rng, (8, columns), "f2")
        sums = (wide(a) @ wide(b), abs(wide(a)) @ abs(wide(b)))
        problems.append(epilogue.with_bias(rng, conv.Problem("gemm", [a, b], {}, a.dtype, *sums)))
    return sum(run(backend, device_ops, rng, problems, [600], verify) for verify in (True, False))


def searches(backend, device_ops, rng):
    cases = list(itertools.product(topk.METRICS, ("f2", "f4"), ((3, 5, 900), (20, 72, 300))))
    for metric, dtype, (k, length, step) in cases:
        operands = topk.vectors(rng, "duplicates", [(5, length), (700, length)], [dtype] * 2)
        options = {"k": k, "metric": metric, "exclude_self": k == 3}
        got = compute(
            backend, device_ops, conv.Problem("topk", operands, options, *[None] * 3), step
        )
        scores = (got.real if metric == "l2" else -got.real).astype("f4")
        topk.assert_topk((scores, got.imag.astype("i8")), *operands, **options)
    return len(cases)


def groups(backend, device_ops, rng):
    problems, offsets = [], np.cumsum([0, 130, 1, 0, 17, 3])
    for dtype, (k, n) in itertools.product(FLOATS, ((72, 264), (45, 5))):
        a, b = random(rng, (offsets[-1], k), dtype), random(rng, (len(offsets), k, n), dtype)
        sums = (grouped_product(f(wide(a)), f(wide(b)), offsets) for f in (np.asarray, abs))
        problems.append(conv.Problem("grouped_matmul", [a, b, offsets], {}, dtype, *sums))
    return run(backend, device_ops, rng, problems, steps=[40, 400])


def float8_products(backend, device_ops, rng):
    cases = list(itertools.product(FLOAT8, ((32, 48, 64), (17, 5, 100)), (False, True)))
    for dtype, (m, n, k), by_row in cases:
        a, b, scale = (
            random(rng, (m, k), FLOAT8[0]),
            random(rng, (n, k), dtype),
            random(rng, (m, 1)),
        )
        options = {"trans_b": True, "scale_a": scale if by_row else 0.5}
        got = compute(backend, device_ops, conv.Problem("gemm", [a, b], options, *[None] * 3), 400)
        assert error(got, options["scale_a"] * wide(a) @ wide(b).T) < 1e-3
    return len(cases)


def short_buffer(backend, device_ops, _):
    """Read past the end of a buffer on purpose, which the sanitizer must report."""
    table = cupy.asarray(np.array([0, 0, 1], "i4"))
    arrays = [cupy.empty(shape, "f2") for shape in ((16, 8), (1, 15, 16), (16, 8))]
    device_ops.multiply_blocks(*arrays, table[None], table[:1], False)
    backend.synchronize()


if __name__ == "__main__":
    cupy.cuda.set_allocator(None)
    backend = CudaBackend()
    print(globals()[sys.argv[1]](backend, backend.device_ops(), np.random.default_rng(0)), "right")
