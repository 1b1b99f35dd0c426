"""Products from host memory to host memory through a GPU."""

from functools import partial
from typing import Any

import numpy as np

from distgemm.bench import floor, peers
from distgemm.bench.checking import assign
from distgemm.bench.gemm_rows import ROWS, Row
from distgemm.bench.recorder import Bench
from distgemm.bench.results import Timing
from distgemm.dtypes import HostArray
from distgemm.engine import Engine

_CUPY_TARGET, _DASK_ARRAY_TARGET, _CUBLAS_XT_TARGET = 3.0, 8.0, 1.2


def run(engine: Engine, bench: Bench, link: floor.Link) -> None:
    for row in ROWS:
        _measure(engine, bench, row, link)
        peers.free_cupy_memory()


def _measure(engine: Engine, bench: Bench, row: Row, link: floor.Link) -> None:
    a, b, record = row.prepared(bench)

    def ours(contender: str, *operands: HostArray, out: HostArray | None = None) -> Timing:
        timing = record.job(contender, engine, "matmul", operands, out)
        if out is not None:  # the plan leaves out the page faults of a new result
            record.compare_with_plan(timing)
        return timing

    resident = record.best("cuBLAS, resident", floor.resident_product(a, b))
    moving = record.add("link alone", [link.seconds(a.nbytes + b.nbytes, a.nbytes)], None)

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
        with bench.optional(name), peer as multiply:
            sizes = [len(a) // part for part in parts]
            record.compare(against, record.time_best(name, multiply, sizes), target)

    for name, pinning in (("cuBLASXt, pageable", False), ("cuBLASXt, pinning", True)):
        peer = peers.cublas_xt(a, b, out, pinning)
        tiled(name, peer, (1, 2, 4), plain_out, _CUBLAS_XT_TARGET)
    tiled("dask.array", peers.dask_array(engine.client, a, b), (2, 4), plain, _DASK_ARRAY_TARGET)
