"""Reading a dashboard's routes, slowing real jobs down, and making events up."""

import contextlib
import json
import math
import re
import time
import urllib.request

import numpy as np
import zarr
from distributed import LocalCluster

from distgemm.api.engine import session_of
from distgemm.core import events, spans
from distgemm.monitor import wire
from distgemm.monitor.board import Board
from tests.support import injected
from tests.support.workloads import striking

MARKUP = '</script><img src=x onerror="window.hit=1"><!-- $x {{y}} &amp;'
_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def get(url, **request):
    with _open(urllib.request.Request(url, **request), timeout=30) as reply:
        return reply.read().decode()


def overview(engine):
    return json.loads(get(f"{engine.dashboard_url}/jobs.json"))


def detail(engine, job):
    session_of(engine).publisher.flush()
    return json.loads(get(f"{engine.dashboard_url}/job.json?id={job.id}"))


def series(engine):
    """Return the values of /metrics by name and labels, and assert that none comes twice."""
    session_of(engine).publisher.flush()
    text = get(engine.dashboard_url.removesuffix("distgemm") + "metrics")
    pairs = [line.rsplit(" ", 1) for line in text.splitlines() if line and line[0] != "#"]
    assert len(dict(pairs)) == len(pairs)
    return {key: float(value) for key, value in pairs}


def record_in(path):
    """Return the data inside an HTML report."""
    script = re.search(r'type="application/json">(.*?)</script>', path.read_text(), re.DOTALL)
    return json.loads(script[1])


def in_process(**scheduler):
    """Return a cluster whose scheduler and worker run in this process."""
    return LocalCluster(
        n_workers=1,
        processes=False,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False} | scheduler,
    )


def finished(engine, op, *operands, **options):
    job = engine.submit(op, *operands, **options)
    job.result()
    return job


@contextlib.contextmanager
def slowed(engine, *seconds):
    """Make each worker pause for its number of seconds after every tile."""
    with contextlib.ExitStack() as faults:
        for worker, pause in zip(sorted(session_of(engine).pool.members()), seconds, strict=False):
            faults.enter_context(striking(engine, [worker], injected.pause, math.inf, pause))
        yield


def made_up(name, tasks, seconds_by_worker, start=0.0, until=None, report_seconds=None):
    """Return the stamped events of a job on workers that take so many seconds for each task.

    With `report_seconds`, they also report their progress within tasks that often.
    """
    rows = next(n for n in range(math.isqrt(tasks), 0, -1) if not tasks % n)
    tile_layout = {"batches": 1, "rows": rows, "columns": tasks // rows, "order": [0, 12, 2, 1]}
    tile_layout |= {"tasks": tasks, "starts": None, "flops": 1e14 * tasks}
    tile_layout |= {"seconds": 9.0, "follows": True}
    array = {"shape": [1 << 20] * 2, "dtype": "float32", "memory_kind": "file", "path": None}
    operands = [array | {"name": key} for key in ("a", "b", "out")]
    stamped = [
        (
            start,
            events.JobSubmitted(name, name, "matmul", "cuda", "full", operands, [tile_layout], 9.0),
        ),
        (start, events.JobStarted(name, name, "matmul", "cuda", "full", tasks, 0)),
    ]
    shares = np.array_split(np.arange(tasks), len(seconds_by_worker))
    for number, (worker_tasks, seconds) in enumerate(zip(shares, seconds_by_worker, strict=True)):
        steps = [at * seconds / 40 for n in range(40) for at in (n, n + 0.9)]
        packed, busy = spans.packed_union(steps, 0, 96)
        reading = {"name": f"gpu-{number}", "device": "H100", "celsius": 60, "utilization": 0.9}
        trace = {
            "seconds": seconds,
            "flops": 1e14,
            "spans": [packed] * 5,
            "busy_seconds": [busy] * 5,
        }
        usage = events.Usage(
            0, 0, 0, 0, 0, trace=trace | {"link_bytes": [9, 9], "reading": reading}
        )
        for place, task in enumerate(worker_tasks.tolist()):
            at, worker = start + place * seconds, f"tcp://{number}"
            stamped.append((at, events.TaskSent(name, task, worker, reading["name"])))
            for done in np.arange(0, seconds, report_seconds or seconds)[1:] / seconds:
                advance = events.Advance(float(done), float(done) * 1e14, True)
                stamped.append(
                    (at + done * seconds, events.TaskAdvanced(name, task, worker, advance))
                )
            stamped.append((at + seconds, events.TaskDone(name, task, worker, usage)))
    stamped.sort(key=lambda pair: pair[0])
    stamped.append((stamped[-1][0], events.JobEnded(name, "done", stamped[-1][0] - start)))
    return [pair for pair in stamped if until is None or pair[0] <= until]


def board_of(stamped):
    board = Board()
    for at, event in stamped:
        board.add_event(event, at, "client")
    return board


def listed(file, statuses, first=0):
    """Return the events that list a job file's jobs, which are named by their numbers."""
    return [
        events.JobListed(
            f"{file}{n}", f"out/{n}.npy", "matmul", file, f"{file}.yaml", status, "why"
        )
        for n, status in enumerate(statuses, first)
    ]


def deliver(engine, scheduler, stamped):
    """Send made-up events to an in-process scheduler. Return the time taken."""
    batches = [wire.pack(stamped[first : first + 250]) for first in range(0, len(stamped), 250)]
    publisher, board = session_of(engine).publisher, scheduler.extensions["distgemm"].board
    board.update_members = lambda *_: None  # Dask has no such workers
    start = time.perf_counter()
    for batch in batches:
        engine.client.sync(publisher._deliver, next(publisher._numbers), batch)
    return time.perf_counter() - start


def play(engine, scheduler, tasks, seconds_by_worker):
    """Deliver a made-up job that is nearly done."""
    now, length = wire.now(), tasks // len(seconds_by_worker) * min(seconds_by_worker)
    stamped = made_up("huge", tasks, seconds_by_worker, start=now - 0.98 * length, until=now)
    return deliver(engine, scheduler, stamped)


def named(engine, name):
    return next((job for job in overview(engine)["jobs"] if job["name"] == name), {})


def job_file(directory, **inputs_by_name):
    """Write a file of products, each of one input and a.npy, and return its path."""
    if not (directory / "a.npy").exists():
        np.save(directory / "a.npy", np.ones((256, 256), "f4"))
    jobs = [
        {
            "name": name,
            "op": "matmul",
            "inputs": [source, "a.npy"],
            "out": f"{name}.npy",
            "tasks": 32,
        }
        for name, source in inputs_by_name.items()
    ]
    (path := directory / "jobs.json").write_text(json.dumps({"jobs": jobs}))
    return path


def spoilt(path):
    """Write a Zarr array that passes the checks of a job file, and fails the job that reads it."""
    zarr.create_array(path, data=np.ones((256, 256), "f4"), chunks=(256, 256))
    (path / "c/0/0").write_bytes(b"spoilt")
    return path.name
