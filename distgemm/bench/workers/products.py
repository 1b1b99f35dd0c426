"""One product on engines with different numbers of workers, all of this host.

With several GPUs each worker has its own, and the figures are speed-ups. With one GPU the workers
share it, and the best that they can do is to lose nothing.
"""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from distgemm.api.engine import Engine
from distgemm.api.resident import Resident
from distgemm.backends import gpus
from distgemm.bench.checking import assign
from distgemm.bench.gemm.rows import CPU_ROWS, Row
from distgemm.bench.recorder import Bench, Recorder
from distgemm.bench.results import Timing
from distgemm.bench.workers.turns import Contender, time_in_turns
from distgemm.core import dtypes
from distgemm.core.dtypes import HostArray
from distgemm.core.geometry import ceil_div
from distgemm.core.units import format_count

_GPU_ROW = Row(dtypes.FLOAT16, (), 16384)
_SHARING_WORKERS, _CPU_WORKERS = 4, 2
_PLAIN, _FIRST, _RESIDENT = "plain with out", "resident, first job", "resident, later jobs"
_SHARING_TARGETS = {_PLAIN: 0.9, _RESIDENT: 0.75}
_TENSOR_TARGET, _MOST_UPLOADS = 0.65, 1.1
_OPERANDS_PER_WORKER = 8  # a worker's GPU memory, with its context, in units of one operand's size


def measure_products(bench: Bench, backend: str) -> None:
    """Compare each number of workers with one worker, and one worker with PyTorch."""
    devices = len(gpus.visible(os.environ)) if backend == "cuda" else 0
    a, b, whole = (_GPU_ROW if devices else CPU_ROWS[0]).prepare(bench)
    whole = replace(whole, with_targets=whole.with_targets and devices > 0)
    recorders = {kind: replace(whole, work=f"{whole.work}, {kind}") for kind in _CONTENDERS}
    counts = worker_counts(devices)
    timings: defaultdict[str, list[Timing]] = defaultdict(list)
    largest: dict[str, Contender] = {}  # by kind of job: the one with the most workers
    for group in [counts] if _fit_together(counts, devices, a.nbytes) else [[n] for n in counts]:
        with contextlib.ExitStack() as stack:
            engines = {}
            for n in group:
                engines[n] = stack.enter_context(Engine(backend=backend, workers=n))
                if devices and n == 1:  # while it is the only engine, as a user's would be
                    _measure_tensors(engines[1], bench, whole, a, b)
            for kind, make in _CONTENDERS.items():
                bench.announce(f"measuring {recorders[kind].work}")
                contenders = [
                    make(_Product(engine, _name(n, devices), a, b, n if bench.quick else 1))
                    for n, engine in engines.items()
                ]
                timings[kind] += time_in_turns(recorders[kind], contenders)
                largest[kind] = contenders[-1]
    for kind, (one, *several) in timings.items():
        recorder, target = recorders[kind], _SHARING_TARGETS.get(kind) if devices == 1 else None
        for timing in several:
            recorder.compare_seconds(timing, "1 worker", one.seconds, target)
        limits = {"upload_bytes": _MOST_UPLOADS} if kind == _PLAIN else {}
        for key, limit in (limits | {"peer_bytes": 0.0}).items():
            most = max(getattr(report, key) for report in largest[kind].reports)
            ratio = most / (a.nbytes + b.nbytes)
            recorder.add_cost(several[-1], f"{key} over the operands' size", ratio, limit)


def worker_counts(devices: int) -> list[int]:
    """Return the numbers of workers to measure on a host with so many GPUs."""
    most = {0: _CPU_WORKERS, 1: _SHARING_WORKERS}.get(devices, devices)
    return [*(2**power for power in range((most - 1).bit_length())), most]


def _name(workers: int, devices: int) -> str:
    if not devices:
        return f"distgemm, {format_count(workers, 'CPU worker')}"
    where = "sharing 1 GPU" if workers > devices else f"on {format_count(workers, 'GPU')}"
    return f"distgemm, {format_count(workers, 'worker')} {where}"


def _fit_together(counts: Sequence[int], devices: int, operand_bytes: int) -> bool:
    """Whether the first GPU has room for its workers of all the engines at once."""
    if not devices:
        return True
    import cupy

    workers = sum(ceil_div(count, devices) for count in counts)
    free_bytes: int = cupy.cuda.runtime.memGetInfo()[0]
    return workers * _OPERANDS_PER_WORKER * operand_bytes <= free_bytes


class _Product:
    """The product of `a` and `b` on one engine. Each public method makes a contender of it."""

    def __init__(self, engine: Engine, name: str, a: HostArray, b: HostArray, tasks: int) -> None:
        self._engine, self._name, self._arrays = engine, name, (a, b)
        self._matmul = partial(engine.matmul, tasks=tasks, progress=False)
        self._tasks = tasks  # so that every worker takes part in a small product too
        self._residents: list[Resident] = []

    def plain(self) -> Contender:
        """Return the job between plain arrays. `out` is spoilt before each timed call."""
        out = np.empty_like(self._arrays[0])
        call = partial(self._matmul, *self._arrays, out=out)
        return Contender(self._name, call, np.asarray, self._engine, partial(assign, out, np.nan))

    def first_resident(self) -> Contender:
        """Return the job on operands that have just been put, whose chunks it must copy."""
        return replace(self.resident(), prepare=self._put)

    def resident(self) -> Contender:
        """Return the job on resident operands that earlier jobs have used."""
        self._put()
        return Contender(
            self._name,
            lambda: self._matmul(*self._residents, keep=True),
            Resident.get,
            self._engine,
        )

    def _put(self) -> None:
        self._residents.clear()
        self._residents += [self._engine.put(x, tasks=self._tasks) for x in self._arrays]


_CONTENDERS: dict[str, Callable[[_Product], Contender]] = {
    _PLAIN: _Product.plain,
    _FIRST: _Product.first_resident,
    _RESIDENT: _Product.resident,
}


def _measure_tensors(
    engine: Engine, bench: Bench, whole: Recorder, a: HostArray, b: HostArray
) -> None:
    """Compare a job that takes and returns PyTorch's CUDA tensors with PyTorch's own product."""
    tensors = []
    with bench.optional("PyTorch"):
        from distgemm.bench import torch_peers

        tensors = [torch_peers.to_tensor(x, "cuda") for x in (a, b)]
    if not tensors:
        return
    recorder = replace(whole, work=f"{whole.work}, CUDA tensors")
    bench.announce(f"measuring {recorder.work}")
    to_host = partial(torch_peers.to_array, dtype=a.dtype)
    job = partial(engine.matmul, *tensors, progress=False)
    contenders = (
        Contender(_name(1, 1), job, to_host, engine),
        Contender("PyTorch", partial(torch_peers.matmul, *tensors), to_host),
    )
    ours, peer = time_in_turns(recorder, contenders)
    recorder.compare(ours, peer, _TENSOR_TARGET)
