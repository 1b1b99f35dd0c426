"""The benchmark's entry point, which measures on a GPU if there is one, and then on the CPU."""

import platform
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version

import numpy as np

from distgemm.api.engine import Engine, session_of
from distgemm.backends.host_limits import core_count
from distgemm.bench import listed, monitoring, safeguards, startup
from distgemm.bench.conv.on_cpu import measure_conv_on_cpu
from distgemm.bench.gemm.dense_layers import measure_dense_layers
from distgemm.bench.gemm.einsum import measure_einsum
from distgemm.bench.gemm.float8 import measure_float8
from distgemm.bench.gemm.grouped import measure_grouped
from distgemm.bench.gemm.on_cpu import measure_gemm_on_cpu, measure_tiny_job
from distgemm.bench.gemm.scale_cpu import measure_memory, measure_planner
from distgemm.bench.recorder import Bench
from distgemm.bench.results import Results
from distgemm.bench.shape_lists import Case
from distgemm.bench.spmm.on_cpu import measure_balance, measure_spmm_on_cpu
from distgemm.bench.spmm.unstructured import measure_unstructured
from distgemm.bench.topk import measure_topk
from distgemm.bench.workers.driver import measure_driver
from distgemm.bench.workers.products import measure_products
from distgemm.core.version import VERSION


@dataclass(frozen=True)
class Settings:
    """The flags of `distgemm bench`."""

    backend: str
    workers: int | None
    repeats: int
    works: tuple[str, ...]  # the values of --only
    quick: bool
    directory: str | None
    cases: tuple[Case, ...] = ()  # from --shapes; they replace `works`


def run(settings: Settings, results: Results, announce: Callable[[str], None]) -> None:
    """Measure what `settings` asks for, into `results`. `announce` gets lines of progress."""
    bench = Bench(results, settings.repeats, settings.quick, announce)
    bench.results.machine = {
        "software": f"distgemm {VERSION}, Python {platform.python_version()}, "
        f"NumPy {np.__version__}, Dask {version('distributed')}",
        "cores": core_count(),
    }
    with Engine(backend=settings.backend, workers=settings.workers) as engine:
        if settings.cases:
            members = session_of(engine).pool.members().values()
            devices = ", ".join(dict.fromkeys(profile.device.name for profile in members))
            bench.results.machine |= {f"{engine.backend}_workers": len(members), "device": devices}
            listed.run(engine, bench, settings.cases)
            return
        if "jobs" in settings.works:
            startup.run(engine, bench, settings.directory)
        if "gemm" in settings.works:
            measure_tiny_job(engine, bench)
        _measure_backend(engine, bench, settings)
        if "layers" in settings.works:
            measure_dense_layers(engine, bench)
        if "monitoring" in settings.works:
            monitoring.run(engine, bench)
        if "safeguards" in settings.works:
            safeguards.run(engine, bench, settings.directory)
    if "scale" in settings.works:
        measure_planner(bench)
        measure_memory(bench, engine.backend, settings.directory)
    if "workers" in settings.works:
        measure_products(bench, engine.backend)
        measure_driver(bench)
    on_both = {"gemm", "conv", "spmm", "csr", "einsum", "topk", "grouped"} & set(settings.works)
    if settings.backend == "auto" and engine.backend != "cpu" and on_both:
        with Engine(backend="cpu") as engine:
            _measure_backend(engine, bench, settings)


def _measure_backend(engine: Engine, bench: Bench, settings: Settings) -> None:
    """Measure the rows that depend on the engine's back end."""
    bench.results.machine[f"{engine.backend}_workers"] = len(engine.client.nthreads())
    if "spmm" in settings.works:
        measure_balance(engine, bench)
    if engine.backend == "cpu":
        _measure_on_cpu(engine, bench, settings)
    else:
        _measure_on_gpu(engine, bench, settings)
    if "csr" in settings.works:
        measure_unstructured(engine, bench)
    if "einsum" in settings.works:
        measure_einsum(engine, bench)
    if "topk" in settings.works:
        measure_topk(engine, bench)
    if "grouped" in settings.works:
        measure_grouped(engine, bench)


def _measure_on_cpu(engine: Engine, bench: Bench, settings: Settings) -> None:
    if "gemm" in settings.works:
        measure_gemm_on_cpu(engine, bench, settings.directory)
    if "conv" in settings.works:
        measure_conv_on_cpu(engine, bench)
    if "spmm" in settings.works:
        measure_spmm_on_cpu(engine, bench)


def _measure_on_gpu(engine: Engine, bench: Bench, settings: Settings) -> None:
    # These modules import CuPy, which a machine without a GPU lacks.
    from distgemm.bench import floor
    from distgemm.bench.conv.on_gpu import measure_conv_on_gpu
    from distgemm.bench.gemm.gram import measure_gram
    from distgemm.bench.gemm.on_gpu import measure_gemm_on_gpu
    from distgemm.bench.gemm.resident import measure_resident
    from distgemm.bench.gemm.scale_gpu import measure_scale_on_gpu
    from distgemm.bench.spmm.on_gpu import measure_spmm_on_gpu

    link = floor.measure_link()
    bench.results.machine |= floor.describe(link)
    if "gemm" in settings.works:
        measure_gemm_on_gpu(engine, bench, link)
    if "conv" in settings.works:
        measure_conv_on_gpu(engine, bench, link)
    if "spmm" in settings.works:
        measure_spmm_on_gpu(engine, bench)
    if "gram" in settings.works:
        measure_gram(engine, bench)
    if "float8" in settings.works:
        measure_float8(engine, bench)
    if "scale" in settings.works:
        measure_scale_on_gpu(engine, bench, link, settings.directory)
    if {"scale", "resident"}.intersection(settings.works):
        measure_resident(engine, bench)
