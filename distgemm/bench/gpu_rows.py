"""Products from host memory to host memory through a GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import cupy
import numpy as np

from distgemm import dtypes
from distgemm.bench import floor, peers
from distgemm.bench.checking import assign, random_array
from distgemm.bench.recorder import Recorder
from distgemm.bench.results import Results, Timing
from distgemm.dtypes import DType, HostArray
from distgemm.engine import Engine


@dataclass(frozen=True)
class Row:
    dtype: DType
    batch: tuple[int, ...]
    edge: int
    floor_target: float
    with_tiling_peers: bool = False


ROWS = (
    Row(dtypes.FLOAT32, (), 16384, floor_target=0.8, with_tiling_peers=True),
    Row(dtypes.FLOAT16, (), 16384, floor_target=0.5),
    Row(dtypes.FLOAT32, (4096,), 256, floor_target=0.5),
    Row(dtypes.FLOAT16, (64,), 2048, floor_target=0.5),
)
_CUPY_TARGET, _DASK_ARRAY_TARGET, _CUBLAS_XT_TARGET = 3.0, 8.0, 1.2
_QUICK_DIVISOR = 8


def run(
    engine: Engine,
    results: Results,
    quick: bool,
    recorder: Callable[[str, HostArray, HostArray], Recorder],
) -> None:
    link = floor.measure_link()
    runtime = cupy.cuda.runtime
    results.machine |= {
        "gpu": runtime.getDeviceProperties(0)["name"].decode(),
        "cuda": f"runtime {runtime.runtimeGetVersion()}, CuPy {cupy.__version__}",
        "link_gb_per_second": {way: round(rate / 1e9, 1) for way, rate in vars(link).items()},
    }
    for row in ROWS:
        edge = row.edge // (_QUICK_DIVISOR if quick else 1)
        a, b = (random_array((*row.batch, edge, edge), row.dtype, seed) for seed in (1, 2))
        work = f"{row.dtype} {''.join(f'{n} x ' for n in row.batch)}{edge}^3"
        _measure(engine, recorder(work, a, b), row, link, a, b)
        peers.free_cupy_memory()


def _measure(
    engine: Engine, record: Recorder, row: Row, link: floor.Link, a: HostArray, b: HostArray
) -> None:
    def ours(contender: str, *operands: HostArray, out: HostArray | None = None) -> Timing:
        timing = record.time(contender, partial(engine.matmul, *operands, out=out), out)
        plan, report = engine.plan("matmul", *operands, out=out), engine.last_report
        timing.details.update(plan=plan.to_dict(), report=report and report.to_dict())
        return timing

    seconds, out = floor.resident_product(a, b)
    resident = record.add("cuBLAS, resident", [seconds], out)
    moving = record.add("link alone", [link.seconds(a.nbytes + b.nbytes, out.nbytes)], None)

    shared = [engine.empty(a.shape, a.dtype) for _ in range(3)]
    assign(shared[0], a)
    assign(shared[1], b)
    timing = ours("distgemm, engine.empty", *shared[:2], out=shared[2])
    record.compare_seconds(timing, "floor", max(resident.seconds, moving.seconds), row.floor_target)
    del shared

    by_cupy = record.time("CuPy", partial(peers.cupy_matmul, a, b))
    plain = ours("distgemm, plain", a, b)
    out = np.empty_like(a)
    plain_out = ours("distgemm, plain with out", a, b, out=out)
    record.compare(plain, by_cupy, _CUPY_TARGET)
    if not row.with_tiling_peers:
        return

    def tiled(name: str, peer: Any, parts: tuple[int, ...], against: Timing, target: float) -> None:
        try:
            with peer as multiply:
                sizes = [len(a) // part for part in parts]
                record.compare(against, record.time_best(name, multiply, sizes), target)
        except (ImportError, OSError, AttributeError, RuntimeError, MemoryError) as error:
            record.results.skipped.append(f"{name} ({type(error).__name__}: {error})")

    for name, pinning in (("cuBLASXt, pageable", False), ("cuBLASXt, pinning", True)):
        peer = peers.cublas_xt(a, b, out, pinning)
        tiled(name, peer, (1, 2, 4), plain_out, _CUBLAS_XT_TARGET)
    tiled("dask.array", peers.dask_array(engine.client, a, b), (2, 4), plain, _DASK_ARRAY_TARGET)
