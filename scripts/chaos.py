#!/usr/bin/env python
"""Put seeded random faults into real jobs, and fail on a wrong result, a hang or a leak.

    .venv/bin/python scripts/chaos.py --seed 0 --faults 200

The seed decides the jobs, the faults and their moments. It needs the `test` extra.
"""

import faulthandler
import json
import os
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import click
import numpy as np
import psutil
import zarr

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import distgemm as dg
from distgemm.api.request import make_request
from distgemm.backends.arguments import Activation
from distgemm.batch.entry import one_or_list
from tests.support import BACKEND, held, injected, python, saved, wait_until
from tests.support.places import pick
from tests.support.workloads import (
    FURTHER_OPS,
    LIMIT,
    OPS,
    alive,
    hidden,
    staffed,
    stop,
    striking,
    workload,
)

WORKERS, HANG_SECONDS, TASKS = 3, 180, 30

CLIENT = """
    import json, sys, distgemm as dg
    address, backend, limit, op, options, *operands = sys.argv[1:]
    with dg.Engine(address, backend, memory_limit=limit) as engine:
        print(flush=True)
        getattr(engine, op)(*operands, **json.loads(options))
"""


class Trial:
    """One job, first undisturbed and then with a fault. Each fault returns the job's result."""

    def __init__(self, engine: dg.Engine, rng: np.random.Generator, directory: Path, fault: str):
        self.engine, self.rng, self.directory, self.fault = engine, rng, directory, fault
        self.processes, self.struck = staffed(engine, WORKERS), True
        kind = pick(rng, [*OPS, *FURTHER_OPS, "einsum"])
        dtypes = {"topk": ["f2", "f4", "f8"], "float8": ["f4"], "einsum": ["f4"]}
        dtype = pick(rng, dtypes.get(kind, ["f2", "f4", "f4", "f8", "c8"]))
        self.original = workload(kind, int(rng.integers(2**32)), dtype, TASKS)
        has_activation = kind in OPS and dtype != "c8" and rng.random() < 0.5
        activation = pick(rng, list(Activation)) if has_activation else None
        if activation is not None:
            self.original = self.original.with_epilogue(activation)
            bias = saved(directory / "bias.npy", self.original.options["bias"])
            self.original.options["bias"] = str(bias)  # which another client can be given too
        place = pick(rng, ["arrays", "files", "resident", "views"])
        results = ["c.npy", "c.zarr"]
        if fault == "kill_client":
            place = "files"
        elif fault != "stop_and_resume":
            results += ["array", "kept", "shared"]
        self.work, result = self.original.placed(place, engine, directory), pick(rng, results)
        self.options: dict[str, object] = {"verify": fault == "flip_bits" or rng.random() < 0.3}
        specs = make_request(self.work.op, self.work.operands, self.work.options).results.values()
        self.outs: list[Any] = []  # one for each result
        if result == "kept":
            self.options["keep"] = True
        elif result == "shared":
            self.outs = [engine.empty(spec.shape, spec.dtype) for spec in specs]
        elif result != "array":
            self.outs = [str(directory / f"{number}{result}") for number in range(len(specs))]
        if self.outs:
            self.options["out"] = one_or_list(self.outs)
        self.title = f"{fault} in {dtype} {kind}, from {place} to {result}"
        self.title += f", with {activation}" if activation else ""

    def run(self) -> bool:
        """Whether the fault came while the job was running."""
        expected = self.work.bits(self.engine, **self.options)
        for out in self.outs:
            if isinstance(out, np.ndarray):
                out[...] = np.nan if out.dtype.kind in "fc" else -1
            else:
                os.rename(out, f"{out}.earlier")
        result = getattr(self, self.fault)()
        shrunk, bits = self.engine.last_report.tasks_shrunk, self.work.bits_of(result)
        assert bits == expected or (shrunk and self.fault == "run_out_of_memory")
        return self.struck

    def kill_worker(self) -> object:
        return self._signalled(self._some(1), signal.SIGKILL)

    def kill_workers(self) -> object:
        return self._signalled(self._some(int(self.rng.integers(2, WORKERS + 1))), signal.SIGKILL)

    def freeze_worker(self) -> object:
        """For a moment, or until it has been given up."""
        victims = self._some(1)
        waking = threading.Timer(self.rng.uniform(0.5, 9), _send, (victims, signal.SIGCONT))
        waking.start()
        result = self._signalled(victims, signal.SIGSTOP)
        waking.cancel()
        _send(victims, signal.SIGCONT)
        return result

    def strike_a_loop(self) -> object:
        """Kill or freeze the worker that replays a loop of short jobs, and then run the job."""
        values, number = self.rng.random((40, 40)), pick(self.rng, [signal.SIGKILL, signal.SIGSTOP])
        with self.engine.put(values) as a:
            expected = (a @ a @ a).get().tobytes()
            victims = [psutil.Process(self.processes[a._chunk_refs().ref.holder(0)])]
            strike = threading.Timer(self.rng.uniform(0.01, 0.1), _send, (victims, number))
            waking = threading.Timer(self.rng.uniform(0.2, 3), _send, (victims, signal.SIGCONT))
            strike.start()
            waking.start()
            results = []
            while not strike.finished.is_set():
                results = [*results[-2:], a @ a @ a]
            assert all(x.get().tobytes() == expected for x in [*results, a @ a @ a])
        waking.join()
        staffed(self.engine, WORKERS)
        return self.work.run(self.engine, **self.options)

    def flip_bits(self) -> object:
        return self._within(injected.flip, -2)

    def fail_kernels(self) -> object:
        return self._within(injected.throw, RuntimeError("injected"))

    def run_out_of_memory(self) -> object:
        return self._within(injected.throw, MemoryError("injected"))

    def break_context(self) -> object:
        return self._within(injected.trap)

    def cancel(self) -> object:
        work = self.work
        job = self.engine.submit(work.op, *work.operands, **work.options | self.options)
        time.sleep(self.rng.uniform(0, 0.1))
        self.struck = job.cancel()
        return work.run(self.engine, **self.options)

    def stop_and_resume(self) -> object:
        try:
            self.work.disturbed(self.engine, stop, self._moment(), **self.options)
        except SystemExit:
            assert not any(map(os.path.exists, self.outs))
        result = self.work.run(self.engine, **self.options)
        report, work = self.engine.last_report, self.work
        plan = self.engine.plan(work.op, *work.operands, **work.options | self.options)
        # Tiles that are smaller than a Zarr chunk count only once they have filled it.
        arrays = (zarr.open(out, mode="r") for out in self.outs if out.endswith(".zarr"))
        small = any(array.nchunks < plan.tiling.count for array in arrays)
        assert report.tiles_resumed or small or len(plan.stages) > 1  # only the last stage resumes
        return result

    def kill_client(self) -> object:
        work, address = self.work, self.engine.client.scheduler.address
        options = json.dumps(work.options | self.options)
        arguments = (address, BACKEND, LIMIT, work.op, options, *work.operands)
        with python(CLIENT, self.directory, *arguments) as client:
            assert client.stdout.readline(), client.stderr.read()
            wait_until(lambda: hidden(self.directory) or client.poll() is not None)
            time.sleep(self.rng.uniform(0, 0.8) ** 2)
            client.send_signal(pick(self.rng, [signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
        if all(map(os.path.exists, self.outs)):
            self.struck = False
            work.bits_of(self.outs[0] if len(self.outs) == 1 else tuple(self.outs))
        return work.run(self.engine, **self.options)

    def _some(self, count: int) -> list[psutil.Process]:
        chosen = self.rng.permutation(list(self.processes.values()))[:count]
        return [psutil.Process(int(pid)) for pid in chosen]

    def _moment(self) -> int:
        return int(self.rng.integers(1, TASKS - 2 * WORKERS))

    def _signalled(self, victims: list[psutil.Process], number: int) -> object:
        timer = threading.Timer(self.rng.uniform(0, 0.01), _send, (victims, number))
        strike = lambda _: timer.start()  # noqa: E731
        result = self.work.disturbed(self.engine, strike, self._moment(), **self.options)
        self.struck = timer.finished.is_set()
        timer.join()
        return result

    def _within(self, fault: object, *arguments: object) -> object:
        workers = [pick(self.rng, list(self.processes))]
        with striking(self.engine, workers, fault, pick(self.rng, [1, 2, 7]), *arguments) as count:
            result = self.work.run(self.engine, **self.options)
        self.struck = bool(count[0] or self.engine.last_report.retries)
        return result


FAULTS = ["kill_worker", "kill_workers", "freeze_worker", "flip_bits", "fail_kernels", "cancel"]
FAULTS += ["run_out_of_memory", "stop_and_resume", "kill_client", "strike_a_loop"]
FAULTS += ["break_context"] * (BACKEND == "cuda")


def _send(processes: list[psutil.Process], number: int) -> None:
    for process in alive(processes):
        process.send_signal(number)


def _check_for_leaks(engine: dg.Engine, directory: Path, descriptors: int) -> None:
    def contexts(dask_worker: object) -> int:
        return len(dask_worker.extensions["distgemm"])

    staffed(engine, WORKERS)
    assert not hidden(directory), hidden(directory)
    wait_until(lambda: not held(engine.client) and not engine.client.futures)
    wait_until(lambda: set(engine.client.run(contexts).values()) == {1})
    # A worker has two staging buffers for each of its cores, and each takes three in the client.
    found, most = psutil.Process().num_fds() - descriptors, 46 + 6 * psutil.cpu_count()
    print(f", {found} more descriptors", end="")
    assert found < most


@click.command(help=__doc__)
@click.option("--seed", default=0, show_default=True)
@click.option("--faults", default=200, show_default=True, help="How many must strike a job.")
@click.option("--first", default=0, help="The number of the trial to begin with.")
def main(seed: int, faults: int, first: int) -> None:
    warnings.filterwarnings("ignore", "verify found")
    struck, family, number = Counter[str](), set(), first
    with dg.Engine(
        backend=BACKEND, workers=WORKERS, memory_limit=LIMIT, silence_seconds=6
    ) as engine:
        descriptors = psutil.Process().num_fds()
        while struck.total() < faults:
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            fault = np.random.default_rng([seed, number // len(FAULTS)]).permutation(FAULTS)
            fault, rng = str(fault[number % len(FAULTS)]), np.random.default_rng([seed, number, 1])
            with tempfile.TemporaryDirectory(prefix="chaos-") as directory:
                trial, start = Trial(engine, rng, Path(directory), fault), time.monotonic()
                print(f"{number}: {trial.title}", end="", flush=True)
                struck[fault] += (hit := trial.run())
                del trial
                _check_for_leaks(engine, Path(directory), descriptors)
            print(f", {time.monotonic() - start:.1f} s{'' if hit else ', too late'}")
            family.update(psutil.Process().children(recursive=True))
            number += 1
    assert not alive(family)
    print(f"{struck.total()} faults, and no wrong result, hang or leak: {dict(struck)}")


if __name__ == "__main__":
    main()
