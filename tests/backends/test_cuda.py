"""What only a GPU can show. The rest of the suite runs on it too."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib import resources

import numpy as np
import pytest
from distributed.diagnostics.nvml import has_cuda_context

import distgemm as dg
from distgemm.api.engine import session_of
from distgemm.backends import gpus, nvml
from distgemm.backends.cuda.sources import needs_hopper
from distgemm.core.geometry import swap_last
from distgemm.ops.conv.implicit import Implicit
from distgemm.planning import slots
from distgemm.planning.schedule import Grid
from tests.ops.conv.reference import half_problem, loops
from tests.support import (
    WORKERS,
    assert_close,
    assert_product,
    error,
    random,
    random_schedule,
    run_with_schedule,
    sum_cut_every,
    wide,
)
from tests.support.places import assert_each_close

VARIANTS = {
    "project.cu": ["TYPE=1 LANES=2 RUN=4", "TYPE=4 LANES=3 RUN=1", "TYPE=10 LANES=1 RUN=4"],
    "blocks.cu": [
        "BLOCK=48 FACTOR=F16 OUT_TYPE=F16 TM=16 TN=256 TK=16 WM=1 WN=4 STAGES=4 RAGGED=0",
        "BLOCK=128 FACTOR=BF16 OUT_TYPE=F32 TM=128 TN=64 TK=64 WM=4 WN=1 STAGES=4 RAGGED=1",
    ],
    "segments.cu": ["WORD=1 RUN=4", "WORD=16 RUN=1"],
    "implicit.cu": [
        "FACTOR=F16 TM=128 RANK=2 CACHED=0",
        "FACTOR=BF16 TM=64 RANK=3 CACHED=1 ACTIVATION=SILU",
    ],
    "transposed.cu": ["FACTOR=F16 TM=64 RANK=2 CACHED=1"],
    "sliding.cu": ["FACTOR=F16 RANK=2 BLOCK=64 HEIGHT=2 WIDTH=1 RAGGED=1 ROUNDS=1 PAIRED=1"],
    "depthwise.cu": [
        "X_TYPE=F16 OUT_TYPE=F16 TRANSPOSED=0 CHANNELS_LAST=0 CHANNELS=1 X_WORD=4 OUT_WORD=4"
        " ROW_OUTPUTS=4 ROW_TAPS=3 ROW_STRIDE=1 ROW_SHIFT=0"
        " COLUMN_OUTPUTS=4 COLUMN_TAPS=3 COLUMN_STRIDE=1 COLUMN_SHIFT=3"
    ],
    "wide_blocks.cu": ["FACTOR=BF16 TM=128 BLOCK=256"],
    "ragged.cu": [
        "FACTOR=BF16 TM=128 LEFT_BY_TERM=1 RIGHT_BY_TERM=0 STORES_BOXES=0",
        "FACTOR=F16 TM=128 LEFT_BY_TERM=0 RIGHT_BY_TERM=1 STORES_BOXES=1 ACTIVATION=GELU",
    ],
    "grouped.cu": ["FACTOR=F16 TM=128 RIGHT_BY_TERM=1"],
    "small_groups.cu": ["FACTOR=BF16", "FACTOR=C128"],
    "keys.cu": ["FACTOR=BF16 METRIC=COSINE", "FACTOR=F64 METRIC=L2"],
    "fused_keys.cu": ["FACTOR=F16 METRIC=L2 TM=128"],
    "lists.cu": ["FACTOR=F16 METRIC=DOT", "FACTOR=F64 METRIC=COSINE"],
    "packing.cu": [""],
    "emulation.cu": [""],
    "copy.cu": [""],
    "entries.cu": [""],
    "finite.cu": ["WORD=2", "WORD=16 BIASED=1", "WORD=16 LEFT_TYPE=E4M3 RIGHT_TYPE=E5M2"],
    "elementwise.cu": [""],
    "epilogue.cu": ["ACTIVATION=RELU"],
    "expand.cu": ["WORD=1 PACK=4 RUN=4", "WORD=8 PACK=2 RUN=1", "WORD=16 PACK=1 RUN=4"],
    "mirror.cu": ["WORD=4"],
    "rows.cu": ["FACTOR=F16 EDGE=3 RUN=8", "FACTOR=C64 EDGE=1 RUN=2"],
    "gather.cu": [
        "X_TYPE=BF16 SUM_TYPE=F32 TRANSPOSED=0 WEIGHTS=1 RUN=4 ACTIVATION=TANH",
        "X_TYPE=F16 SUM_TYPE=F32 W_TYPE=F16 TRANSPOSED=1 WEIGHTS=2 RUN=4",
        "X_TYPE=F32 SUM_TYPE=F64 TRANSPOSED=1 WEIGHTS=0 RUN=1",
        "X_TYPE=C64 SUM_TYPE=C64 TRANSPOSED=1 WEIGHTS=2 RUN=4",
        "X_TYPE=U8 SUM_TYPE=I64 TRANSPOSED=0 WEIGHTS=2 RUN=4",
    ],
}


@pytest.mark.sampled(every=4)
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.parametrize("architecture", ["sm_90", "sm_75"])
def test_kernels_compile(tmp_path, architecture, half):
    folder = resources.files("distgemm.backends.cuda") / "csrc"
    sources = sorted(path for path in folder.iterdir() if path.suffix == ".cu")
    assert {source.name for source in sources} == set(VARIANTS)
    for source in sources[half::2]:
        from_ampere = source.name in ("blocks.cu", "depthwise.cu")
        target = max(architecture, "sm_80") if from_ampere else architecture
        target = "sm_90a" if needs_hopper(source.name) else target
        code = f"-gencode=arch={target.replace('sm', 'compute')},code={target}"
        for variant in VARIANTS[source.name]:
            flags = ["-std=c++17", code, "-cubin", "-Werror=all-warnings"]
            flags += [f"-D{macro}" for macro in variant.split()]
            subprocess.run(["nvcc", *flags, "-o", tmp_path / "kernel.cubin", source], check=True)


@pytest.mark.gpu
def test_residents_beyond_a_full_gpu_are_spilled(limited):
    import cupy

    def spilled(dask_worker):
        return len(dask_worker.data.device_buffer.slow)

    engine = limited(workers=1, memory_limit="1GiB")
    a = np.broadcast_to(np.arange(1536, dtype="f4")[:, None, None], (1536, 1024, 1024))
    eye = np.eye(1024, dtype="f4")
    engine.matmul(a[:2], eye)  # so that cuBLAS has loaded what it needs
    others = cupy.cuda.Memory(cupy.cuda.runtime.memGetInfo()[0] - 4 * 2**30)
    try:
        with (
            engine.put(a, tasks=48) as resident,
            engine.gemm(resident, eye, alpha=2, keep=True) as kept,
        ):
            assert max(engine.client.run(spilled).values()) >= 24
            assert np.array_equal(engine.matmul(kept, eye[0])[:, -1], 2 * np.arange(1536))
    finally:
        del others


@pytest.mark.gpu
def test_workers_are_dask_cuda_workers_with_one_gpu_each(engine):
    def describe(dask_worker):
        return type(dask_worker.data).__module__, os.environ["CUDA_VISIBLE_DEVICES"]

    modules, devices = zip(*engine.client.run(describe).values(), strict=True)
    assert all(module.startswith("dask_cuda") for module in modules)
    assigned = gpus.assign(gpus.visible(os.environ), WORKERS)
    assert sorted(devices) == sorted(gpus.own_first(gpu, assigned) for gpu in assigned)


@pytest.mark.gpu
def test_no_cuda_context_exists_before_a_worker_has_its_gpu(engine):
    def contexts():
        start = sys.modules["dask_cuda.initialize"]
        return start.pre_existing_cuda_context.has_context, start.cuda_context_created.has_context

    before, after = zip(*engine.client.run(contexts).values(), strict=True)
    if not any(after):
        pytest.skip("NVML cannot tell which processes have contexts here")
    assert not any(before)
    assert not engine.client.run_on_scheduler(lambda: has_cuda_context().has_context)


@pytest.mark.gpu
def test_a_worker_computes_on_the_gpu_named_by_uuid_and_ignores_forced_tf32(monkeypatch, rng):
    uuid = nvml.installed()[-1].uuid
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", uuid[:14])
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    a = random(rng, (1024, 1024))
    with dg.Engine() as engine:
        assert [p.device.identity for p in session_of(engine).pool.members().values()] == [uuid]
        assert error(engine.matmul(a, a), wide(a) @ wide(a)) < 1e-5
        assert engine.last_report.backend == "cuda"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "limit"), [("f4", 2**28), ("f2", 2**27), ("u1", 2**27), ("f4", 2**33)]
)
def test_the_driver_sees_the_planned_memory_and_no_more(limited, rng, dtype, limit):
    def watch():
        """The least free memory on the GPU from now on, less what is free now."""
        import threading

        from cupy.cuda import runtime

        free, stop = [runtime.memGetInfo()[0]], threading.Event()

        def poll():
            while not stop.wait(0.002):
                free.append(runtime.memGetInfo()[0])

        threading.Thread(target=poll, daemon=True).start()
        runtime.watched = free, stop

    def taken():
        from cupy.cuda import runtime

        free, stop = runtime.watched
        stop.set()
        return free[0] - min(free)

    def release(dask_worker):
        for context in dask_worker.extensions["distgemm"].values():
            context.pipeline.release_if_idle(0)
            context.pipeline.stages.backend.allocator.release_unused()  # of earlier tests

    engine = limited(workers=1, memory_limit=limit)
    a = np.tile(random(rng, (1024, 8192), dtype), (8, 1))
    plan, worker = engine.plan("matmul", a, a), list(session_of(engine).pool.members())
    plan(a, a)  # cuBLAS loads its kernels on first use
    engine.client.run(release)
    engine.client.run(watch, workers=worker)
    got = plan(a, a)
    (used,) = engine.client.run(taken, workers=worker).values()
    assert used <= limit
    assert used == pytest.approx(plan.workspace_bytes, rel=0.1)
    assert used == pytest.approx(engine.last_report.peak_bytes, abs=2**21)  # the driver's page
    assert_product(got[-1:, -64:], a[-1:], a[:, -64:])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "view",
    [
        np.s_[...],
        np.s_[:, 100:900, 8:700],
        np.s_[::-1],
        np.s_[:, ::-1],
        np.s_[:, ::2],
        np.s_[..., ::2],
    ],
    ids=repr,
)
def test_views_of_shared_arrays(engine, rng, view):
    """Some of these are pitched copies by the device, and the others must be staged."""
    a, out = engine.empty((3, 1000, 1001), "f4"), engine.empty((3, 1000, 1001), "f4")
    a[...], out[...] = random(rng, a.shape), 0
    b = random(rng, (a[view].shape[-1],) * 2)
    engine.matmul(a[view], b, out=out[view], tasks=4)
    expected = np.zeros(out.shape)
    expected[view] = wide(a[view]) @ wide(b)
    assert_close(out, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "order", "options"),
    [
        ("f4", "C", {}),
        ("f4", "F", {"alpha": 2}),
        ("f4", "C", {"precision": "tf32", "out_dtype": "f2"}),
        ("c8", "C", {"trans_a": "C"}),
        ("i4", "C", {}),
    ],
)
def test_tiles_large_enough_to_run_as_two_halves(engine, rng, dtype, order, options):
    """Ragged tiles in few slots, with conversions between products. Small integers sum exactly."""
    a, b = (
        rng.integers(-2, 3, (6500, 700)).astype(dtype),
        rng.integers(-2, 3, (700, 8500)).astype(dtype),
    )
    expected = options.get("alpha", 1) * (a.real.astype("f4") @ b.real.astype("f4"))
    operands = [a.T if "trans_a" in options else a, b]
    out = engine.empty(expected.size, options.get("out_dtype", dtype)).reshape(
        expected.shape, order=order
    )

    def schedule(op, hardware):
        return replace(slots.streaming(Grid(op, (3400, 3000), 256), hardware), output_slots=1)

    for _ in range(2):
        out[...] = 77
        run_with_schedule(engine, "gemm", operands, {**options, "out": out}, schedule)
        assert np.array_equal(out, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("convolves", [True, False], ids=["hopper", "portable"])
def test_half_convolutions_on_both_paths(engine, rng, convolves):
    if convolves and not session_of(engine).pool.hardware().capabilities.convolves:
        pytest.skip("needs Hopper")
    schemes = []

    def schedule(op, hardware):
        hardware = replace(
            hardware, capabilities=replace(hardware.capabilities, convolves=convolves)
        )
        whole = rng.random() < 0.6
        chosen = (sum_cut_every(op.depth) if whole else random_schedule(rng))(op, hardware)
        schemes.append(op.scheme(hardware.capabilities, chosen.grid.tile, chosen.grid.step))
        return chosen

    for _ in range(60):
        problem = half_problem(rng)
        got = run_with_schedule(engine, "conv", problem.operands, problem.options, schedule)
        assert_each_close(got, problem.exact, problem.size)
    implicit = sum(isinstance(scheme, Implicit) for scheme in schemes)
    assert implicit > 20 if convolves else not implicit


@pytest.mark.gpu
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("channels", "filters"), [(24, 40), (67, 130), (8, 256)])
def test_a_convolution_with_many_tiles_for_each_multiprocessor(
    engine, rng, channels, filters, last
):
    """Small integers sum exactly. An infinity reaches only the outputs whose windows hold it."""
    x = rng.integers(-2, 3, (7, channels, 30, 31)).astype("f4")
    w = rng.choice([-1, 1], (filters, channels, 3, 3)).astype("f4")
    x[2, -1, 0, -1] = np.inf
    images = rng.integers(len(x), size=150)
    x, expected = (
        np.moveaxis(y[images], 1, -1 if last else 1).astype("f2") for y in (x, loops(x, w, pads=1))
    )
    options = {"pads": 1, "channels_last": last}
    got = run_with_schedule(engine, "conv", [x, w.astype("f2")], options, sum_cut_every(channels))
    assert np.array_equal(got, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("group", [1, 3])
def test_channels_last_outputs_that_start_and_end_anywhere_in_a_word(engine, rng, group):
    """Small integers sum exactly."""
    x = rng.integers(-2, 3, (3, 8 * group, 11, 13)).astype("f4")
    options = {"pads": 1, "group": group}
    for filters in [*range(5, 18), *range(23, 140, 7)]:
        w = rng.integers(-2, 3, (group * filters, 8, 3, 3)).astype("f4")
        operands = [np.moveaxis(x, 1, -1).astype("f2"), w.astype("f2")]
        last = options | {"channels_last": True}
        got = run_with_schedule(engine, "conv", operands, last, sum_cut_every(8))
        assert np.array_equal(np.moveaxis(got, -1, 1), loops(x, w, **options)), filters


@pytest.mark.gpu
@pytest.mark.parametrize("orders", ["CCC", "CFC", "FCF", "FFF", "FCC"])
@pytest.mark.parametrize(("out_dtype", "step"), [("f2", 777), ("f4", 777), ("f2", 300)])
def test_ragged_half_products(engine, rng, orders, out_dtype, step):
    """Small integers sum exactly. Hopper has a kernel for these, and other GPUs use cuBLAS."""
    shapes = ((3, 2309, 777), (3, 777, 1021), (3, 2309, 1021))
    a, b, out = (
        rng.integers(-2, 3, shape if order == "C" else swap_last(shape)).astype(dtype)
        for shape, order, dtype in zip(shapes, orders, ("f2", "f2", out_dtype), strict=True)
    )
    a, b, out = (x if x.shape in shapes else x.swapaxes(1, 2) for x in (a, b, out))
    b[1, 0, 0] = a[2, 0, 0] = np.nan  # just past the end of a line, or of a matrix
    run_with_schedule(
        engine, "matmul", [a, b], {"out": out, "out_dtype": out_dtype}, sum_cut_every(step)
    )
    np.testing.assert_array_equal(out, a.astype("f4") @ b.astype("f4"))


@pytest.mark.gpu
@pytest.mark.parametrize("batches", [(1, 1), (3, 3), (1, 3)])
@pytest.mark.parametrize("columns", [1000, 1021])
def test_layers_of_halves(engine, rng, batches, columns):
    """Hopper's kernel stores rows of whole words in its own way, and must stop at their ends."""
    shapes = ((batches[0], 2309, 200), (batches[1], 200, columns), (columns,))
    a, b, bias = (rng.integers(-2, 3, shape).astype("f2") for shape in shapes)
    a[0, -1, 0] = 2**15  # the last row overflows, and no other
    with np.errstate(over="ignore"):
        expected = np.maximum(a.astype("f4") @ b.astype("f4") + bias, 0).astype("f2")
    options = {"bias": bias, "activation": "relu"}
    with pytest.warns(RuntimeWarning, match="overflow"):
        got = run_with_schedule(engine, "matmul", [a, b], options, sum_cut_every(200))
    np.testing.assert_array_equal(got, expected)
