"""`distgemm run`, as a real process."""

import contextlib
import json
import os
import pty
import signal

import numpy as np
import psutil
import pytest
import zarr

from tests.cli.program import await_progress, finish, long_jobs, run, start, states
from tests.support import BACKEND, assert_close

JOBS = """
jobs:
  - {op: matmul, inputs: [c.npy, a.npy], out: d.npy}
  - {op: matmul, inputs: [a.npy, a.npy], out: c.npy, name: "[red]\\e[2J$(touch ran)"}
"""


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", np.ones((8, 8), "f4"))
    (tmp_path / "jobs.yaml").write_text(JOBS)


@pytest.fixture
def cluster(engine):
    return ("--scheduler", engine.client.scheduler.address, "--backend", BACKEND)


def test_a_run_and_a_rerun_that_needs_no_cluster(tmp_path):
    listing, _ = run("run", "jobs.yaml", "--dry-run")
    assert listing.splitlines()[3].split()[:6] == ["d.npy", "matmul", "(8,", "8)", "float32", "run"]
    assert sorted(os.listdir()) == ["a.npy", "jobs.yaml"]
    out, err = run("run", "jobs.yaml", "--backend", BACKEND, "--workers=1")
    assert np.all(np.load("d.npy") == 64)
    assert out.splitlines()[2].split()[:3] == ["d.npy", "matmul", "done"]
    assert out.endswith(": 2 done\n") and states(tmp_path / "jobs.report.json") == ["done"] * 2
    assert [line[:12] for line in err.splitlines()] == ["[1/2] [red]\\", "[2/2] d.npy:"]
    assert "\x1b" not in out + err and not os.path.exists("ran")
    process = start("run", "-", "--scheduler=absent.json", "--report=r.json", stdin=-1)
    assert finish(process, text=JOBS)[0].endswith(": 2 skipped\n")
    assert json.loads((tmp_path / "r.json").read_text())["ok"]


def test_jobs_go_on_when_nobody_reads_the_log(cluster, tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    process = start("run", "jobs.yaml", *cluster, stdout=writing, stderr=writing)
    os.close(writing)
    assert process.wait(250) == 0
    assert states(tmp_path / "jobs.report.json") == ["done"] * 2
    assert np.all(np.load("d.npy") == 64)


@pytest.mark.thorough
def test_a_second_run_waits_for_the_first_and_goes_on_after_its_kill(cluster, tmp_path):
    exact = long_jobs(tmp_path)
    first = start("run", "jobs.json", *cluster)
    await_progress(tmp_path)
    first.send_signal(signal.SIGSTOP)
    second = start("run", "jobs.json", *cluster)
    said = second.stderr.readline()
    first.kill()
    finish(first, -9)
    assert f"jobs.json is already running, as process {first.pid}" in said
    finish(second)
    assert states(tmp_path / "jobs.report.json") == ["skipped", "done", "done"]
    assert_close(np.load("last.npy"), exact)


def test_bars_on_a_terminal(cluster):
    ours, theirs = pty.openpty()
    process, shown = start("run", "jobs.yaml", *cluster, stderr=theirs, env={"TERM": "xterm"}), b""
    os.close(theirs)
    with contextlib.suppress(OSError), open(ours, "rb", 0) as terminal:
        while data := terminal.read(4096):
            shown += data
    assert process.communicate()[0].endswith(": 2 done\n")
    assert b"2/2 jobs" in shown and b"[red]\\x1b[2J" in shown and b"\x1b[2J" not in shown


@pytest.mark.slow
def test_a_bad_file_exits_with_2_and_a_failed_job_with_1(cluster, tmp_path):
    (tmp_path / "bad.yaml").write_text(JOBS.replace("op: matmul", "op: matmul, task: 2"))
    out, err = run("run", "bad.yaml", status=2)
    assert out == "" and err.count("distgemm: error: bad.yaml, job") == 2
    assert "is also an operand" in run("run", "jobs.yaml", "--report=d.npy", status=2)[1]
    zarr.create_array("z.zarr", data=np.ones((8, 8), "f4"))
    (tmp_path / "z.zarr/c/0/0").write_bytes(b"damaged")
    (tmp_path / "jobs.yaml").write_text(JOBS.replace("[a.npy,", "[z.zarr,"))
    out, err = run("run", "jobs.yaml", "--quiet", *cluster, status=1)
    assert out.endswith(": 1 failed, 1 blocked\n") and "2 jobs did not finish" in err
    assert states(tmp_path / "jobs.report.json") == ["blocked", "failed"]


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 75), (signal.SIGINT, 130)]
)
def test_a_run_that_is_stopped_goes_on(cluster, tmp_path, number, status):
    exact, report = long_jobs(tmp_path), tmp_path / "jobs.report.json"
    process = start("run", "jobs.json", *cluster)
    await_progress(tmp_path)
    process.send_signal(number)
    finish(process, status)
    assert number == signal.SIGKILL or states(report) == ["done", "stopped", "pending"]
    run("run", "jobs.json", *cluster)
    assert states(report) == ["skipped", "done", "done"]
    resumed = json.loads(report.read_text())["jobs"][1]["report"]["tiles_resumed"]
    assert bool(resumed) == (number != signal.SIGINT)
    assert_close(np.load("last.npy"), exact)


@pytest.mark.slow
def test_without_its_scheduler_a_run_ends_and_says_what_is_left(tmp_path):
    long_jobs(tmp_path)
    process = start("run", "jobs.json", "--backend", BACKEND, "--workers=1", "--parallel=1")
    await_progress(tmp_path)
    (host,) = psutil.Process(process.pid).children()
    host.kill()
    assert "progress is saved" in finish(process, 1)[1]
    assert states(tmp_path / "jobs.report.json") == ["done", "failed", "blocked"]
