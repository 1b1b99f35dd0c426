"""Running the program as a real process."""

import json
import os
import subprocess
import sys

import numpy as np

from tests.support import ROOT, random, wait_until

ENVIRONMENT = {"PYTHONPATH": os.pathsep.join(filter(None, [ROOT, os.environ.get("PYTHONPATH")]))}
PROGRAM = [sys.executable, "-m", "distgemm"]


def start(*arguments, before=(), env=None, **popen):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | ENVIRONMENT | (env or {})
    command = [*before, *PROGRAM, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, **pipes | popen)


def finish(process, status=0, text=None):
    out, err = process.communicate(text, timeout=250)
    assert process.returncode == status, f"{out}\n{err}"
    assert "Traceback" not in err, err
    return out, err


def run(*arguments, status=0, **popen):
    return finish(start(*arguments, **popen), status)


def long_jobs(directory):
    """A job file whose second job takes seconds, and the exact result of the third."""
    a = random(np.random.default_rng(0), (1500, 1500)) / 40
    np.save(directory / "a.npy", a)
    np.save(directory / "x.npy", a[0])
    jobs = [
        {"op": "matmul", "inputs": ["x.npy", "a.npy"], "out": "first.npy"},
        {"op": "matmul", "inputs": ["a.npy", "a.npy"], "out": "long.npy", "tasks": 300},
        {"op": "matmul", "inputs": ["long.npy", "first.npy"], "out": "last.npy"},
    ]
    text = json.dumps({"engine": {"memory_limit": "256KiB"}, "jobs": jobs})
    (directory / "jobs.json").write_text(text)
    a = a.astype("f8")
    return a @ (a @ (a[0] @ a))


def await_progress(directory):
    """Until the first job of `long_jobs` is done, and some tiles of the second are durable."""
    journal, receipt = directory / ".long.npy.journal", directory / ".first.npy.done"
    wait_until(
        lambda: receipt.exists() and journal.exists() and b'"tiles"' in journal.read_bytes(), 150
    )


def states(report):
    return [job["state"] for job in json.loads(report.read_text())["jobs"]]
