"""The benchmark's run: GPU rows if there is a GPU, a tiny job, and CPU workers on files."""

import os
import platform
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version

import numpy as np
from dask.system import cpu_count

from distgemm import dtypes
from distgemm.bench.checking import Reference, random_array
from distgemm.bench.recorder import Recorder
from distgemm.bench.results import Results
from distgemm.dtypes import HostArray
from distgemm.engine import Engine
from distgemm.version import VERSION

_TINY_SECONDS, _TINY_REPEATS = 0.020, 50
_FILE_EDGE, _QUICK_FILE_EDGE, _NUMPY_TARGET = 6000, 600, 1 / 1.15


@dataclass(frozen=True)
class Settings:
    backend: str
    workers: int | None
    repeats: int
    quick: bool
    directory: str | None


def run(settings: Settings, announce: Callable[[str], None]) -> Results:
    results = Results()
    results.machine = {
        "software": f"distgemm {VERSION}, Python {platform.python_version()}, "
        f"NumPy {np.__version__}, Dask {version('distributed')}",
        "cores": cpu_count(),
    }

    def recorder(work: str, a: HostArray, b: HostArray) -> Recorder:
        announce(f"measuring {work}")
        return Recorder(results, work, Reference(a, b), settings.repeats, not settings.quick)

    def note_workers(engine: Engine) -> None:
        results.machine[f"{engine.backend}_workers"] = len(engine.client.nthreads())

    with Engine(backend=settings.backend, workers=settings.workers) as engine:
        note_workers(engine)
        _tiny_job(engine, recorder)
        if engine.backend == "cpu":
            _file_to_file(engine, settings, recorder)
            return results
        from distgemm.bench import gpu_rows

        gpu_rows.run(engine, results, settings.quick, recorder)
    if settings.backend == "auto":
        with Engine(backend="cpu") as engine:
            note_workers(engine)
            _file_to_file(engine, settings, recorder)
    return results


def _tiny_job(engine: Engine, recorder: Callable[[str, HostArray, HostArray], Recorder]) -> None:
    a = random_array((64, 64), dtypes.FLOAT32, seed=1)
    record = replace(recorder("float32 64^3", a, a), repeats=_TINY_REPEATS)
    timing = record.time(f"distgemm, {engine.backend}", partial(engine.matmul, a, a))
    record.compare_seconds(timing, f"{_TINY_SECONDS * 1000:.0f} ms", _TINY_SECONDS, 1.0)


def _file_to_file(
    engine: Engine, settings: Settings, recorder: Callable[[str, HostArray, HostArray], Recorder]
) -> None:
    edge = _QUICK_FILE_EDGE if settings.quick else _FILE_EDGE
    operands = [random_array((edge, edge), dtypes.FLOAT32, seed) for seed in (1, 2)]
    record = recorder(f"float32 {edge}^3, files", *operands)
    with tempfile.TemporaryDirectory(prefix="distgemm-", dir=settings.directory) as directory:
        a, b, ours, theirs = (os.path.join(directory, f"{name}.npy") for name in "abcd")
        for path, operand in zip((a, b), operands, strict=True):
            with open(path, "wb") as file:
                np.save(file, operand)
                os.fsync(file.fileno())  # or its writeback would fall into a timed run

        def by_numpy() -> str:
            np.save(theirs, np.load(a) @ np.load(b))
            return theirs

        peer = record.time("NumPy", by_numpy)
        os.unlink(theirs)
        timing = record.time(
            "distgemm, cpu", partial(engine.matmul, a, b, out=ours, progress=False)
        )
        record.compare(timing, peer, _NUMPY_TARGET)
