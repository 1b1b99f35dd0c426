"""`distgemm bench --only monitoring`: what monitoring adds to products while a page is open.

One engine runs both contenders in turns, because two sets of processes differ by more than
monitoring costs.
"""

import contextlib
import re
import statistics
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from distgemm.api.engine import Engine, session_of
from distgemm.bench.checking import assign
from distgemm.bench.gemm.rows import CPU_ROWS, ROWS
from distgemm.bench.recorder import Bench, Recorder
from distgemm.bench.results import Comparison
from distgemm.core.dtypes import HostArray
from distgemm.runtime import rpc

_TARGET = 1 / 1.02
_TURN_SECONDS, _QUICK_TURN_SECONDS = 0.5, 0.01  # long enough for events to be sent meanwhile
_POLL_SECONDS = 0.75  # as the page's
_ON, _OFF = "monitored", "unmonitored"
# Parsing all of jobs.json is a browser's work. Here it would hold the client's GIL for 3 ms.
_JOB_ID = re.compile(r'"id":"(\w+)"')


def run(engine: Engine, bench: Bench) -> None:
    ratios = []
    for row in ROWS if engine.backend == "cuda" else CPU_ROWS:
        a, b, recorder = row.prepare(bench)
        shared = [engine.empty(a.shape, a.dtype) for _ in range(3)]
        assign(shared[0], a)
        assign(shared[1], b)
        for kind, arrays in (
            ("engine.empty", shared),
            ("plain with out", [a, b, np.empty_like(a)]),
        ):
            ratios.append(_compare(engine, recorder, kind, *arrays))
    mean, target = statistics.geometric_mean(ratios), None if bench.quick else _TARGET
    bench.results.comparisons.append(Comparison("those rows together", _ON, _OFF, mean, target))


def _compare(
    engine: Engine, recorder: Recorder, kind: str, a: HostArray, b: HostArray, out: HostArray
) -> float:
    """Time a product with and without monitoring, and return the monitored one's relative speed.

    A sample is the mean of a whole turn, so that costs which arise only now and then count. Each is
    compared with the other contender's next to it, because a shared host's speed drifts.
    """
    call = partial(engine.matmul, a, b, out=out, progress=False)
    call()
    assign(out, np.nan)
    turn_seconds = _TURN_SECONDS if recorder.with_targets else _QUICK_TURN_SECONDS
    samples: dict[bool, list[float]] = {True: [], False: []}
    for turn in range(recorder.repeats):
        for monitored in (turn % 2 == 0, turn % 2 == 1):
            with _watched(engine) if monitored else _unmonitored(engine):
                samples[monitored].append(_mean_seconds(call, turn_seconds))
    ours = recorder.add(f"{_ON}, {kind}", samples[True], out)
    peer = recorder.add(f"{_OFF}, {kind}", samples[False], None)
    pairs = zip(samples[False], samples[True], strict=True)
    speed = statistics.median(off / on for off, on in pairs)
    recorder.add_comparison(ours, peer.contender, speed, None)
    return speed


def _mean_seconds(call: Callable[[], object], turn_seconds: float) -> float:
    """Return the mean time of `call`, repeated for `turn_seconds` after one warm-up."""
    call()
    start, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < turn_seconds or not count:
        call()
        count += 1
    return seconds / count


@contextlib.contextmanager
def _unmonitored(engine: Engine) -> Iterator[None]:
    """Switch monitoring off, in the client and on the workers."""
    switch = partial(engine.client.run, rpc.set_monitored, session_of(engine).id)
    publisher, session_of(engine).publisher = session_of(engine).publisher, None
    try:
        switch(False)
        yield
    finally:
        session_of(engine).publisher = publisher
        switch(True)


@contextlib.contextmanager
def _watched(engine: Engine) -> Iterator[None]:
    """Poll the dashboard as an open page does.

    All events are sent at the end, so that none is left for the other contender's turn.
    """
    get, stop = urllib.request.build_opener(urllib.request.ProxyHandler({})).open, threading.Event()

    def watch() -> None:
        pause = _POLL_SECONDS / 4
        while not stop.wait(pause):
            first = _JOB_ID.search(get(f"{engine.dashboard_url}/jobs.json").read().decode())
            get(f"{engine.dashboard_url}/job.json?id={first[1] if first else ''}").read()
            pause = _POLL_SECONDS

    publisher = session_of(engine).publisher
    assert publisher is not None
    (thread := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        publisher.flush()
