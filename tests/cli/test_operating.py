"""`distgemm jobs`, `cancel` and `cluster status`, called in this process on the suite's cluster."""

import contextlib
import json
import math
import shutil
import socket
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner

import distgemm as dg
from distgemm.cli.main import program
from distgemm.core.version import exact_version
from distgemm.monitor import server
from distgemm.runtime.admin.jobs import list_jobs
from distgemm.runtime.cluster import credentials
from tests.monitor.watching import get, in_process
from tests.support import BACKEND, WORKERS, injected, wait_until
from tests.support.workloads import striking


@pytest.fixture
def scheduler_file(engine, tmp_path_factory):
    """A scheduler file for the suite's cluster, as `distgemm cluster` writes one."""
    path = tmp_path_factory.mktemp("cluster") / "scheduler.json"
    path.write_text(json.dumps({"address": engine.client.scheduler.address, "distgemm": ""}))
    folder, security = path.with_name("scheduler.json.credentials"), engine.client.security
    folder.mkdir()
    texts = (security.tls_client_key, security.tls_client_cert)
    for name, text in zip(credentials.FILES, texts, strict=True):
        (folder / name).write_text(text)
    return path


def invoke(*arguments):
    """Return what a command prints, or raise its error."""
    options = {"standalone_mode": False, "catch_exceptions": False}
    return CliRunner().invoke(program, list(map(str, arguments)), **options).output


@contextlib.contextmanager
def slowed(engine, flag):
    """Have every tile take long, until the block ends."""
    flag.touch()
    try:
        with striking(engine, list(engine.client.nthreads()), injected.pause_while, math.inf, flag):
            yield
    finally:
        flag.unlink()


def job_named(scheduler_file, name, state):
    """Wait until `distgemm jobs` lists a job in this state, and return its entry."""
    found = []

    def is_listed():
        listed = json.loads(invoke("jobs", "--json", "--scheduler", scheduler_file))["jobs"]
        found.extend(job for job in listed if (job["name"], job["state"]) == (name, state))
        return found

    wait_until(is_listed)
    return found[0]


def test_status_shows_hosts_workers_devices_and_the_dashboard(engine, scheduler_file):
    status = json.loads(invoke("cluster", "status", scheduler_file, "--json"))
    assert status["dashboard"] == engine.dashboard_url
    assert status["hosts"] == [{"name": socket.gethostname(), "workers": WORKERS}]
    assert {x["address"] for x in status["workers"]} == set(engine.client.nthreads())
    text = invoke("cluster", "status", scheduler_file)
    assert f"1 host, {WORKERS} worker" in text and engine.dashboard_url in text
    for worker in status["workers"]:
        assert worker["version"] == exact_version() and worker["address"] in text
        if BACKEND == "cuda":
            assert worker["device"].startswith("NVIDIA") and worker["problem"] is None
        else:
            assert worker["device"] and worker["device"] in text


def test_one_job_of_another_client_is_cancelled_and_only_with_credentials(
    engine, limited, scheduler_file, tmp_path
):
    owner, a, name = limited(memory_limit="128KiB"), np.ones((900, 900), "f4"), "[b]\x1b[2J doomed"
    np.save(out := tmp_path / "c.npy", 7)
    with slowed(engine, scheduler_file.with_name("slow")):
        job = owner.submit("matmul", a, a, out=out, name=name)
        spared = owner.submit("matmul", a[:9], a[:, :9], name="spared")
        assert job_named(scheduler_file, shown := "[b]\\x1b[2J doomed", "running")["id"] == job.id

        for method in ("POST", "PUT", "DELETE"):
            with pytest.raises(urllib.error.HTTPError, match="405"):
                get(f"{engine.dashboard_url}/job.json?id={job.id}", method=method, data=b"")
        shutil.copy(scheduler_file, copy := scheduler_file.with_name("copy.json"))
        with pytest.raises(dg.BackendUnavailable, match="admits only clients with its credentials"):
            invoke("cancel", job.id, "--scheduler", copy)
        with pytest.raises(dg.InvalidInput, match="has no job with the id"):
            invoke("cancel", job.id[:-1], "--scheduler", scheduler_file)
        assert not job.done()

        for spelling in (f" {job.id.upper()}", job.id):  # the second finds it cancelled
            assert "is cancelled" in invoke("cancel", spelling, "--scheduler", scheduler_file)
    with pytest.raises(dg.JobCancelled, match="by `distgemm cancel`"):
        job.result(timeout=30)
    assert np.load(out) == 7 and list(tmp_path.iterdir()) == [out]
    assert np.all(spared.result() == 900)

    job_named(scheduler_file, "spared", "done")
    with pytest.raises(dg.InvalidInput, match="has already ended, with the state done"):
        invoke("cancel", spared.id, "--scheduler", scheduler_file)
    lines = invoke("jobs", "--scheduler", scheduler_file).splitlines()
    (line,) = (line for line in lines if line.startswith(job.id))
    assert shown in line and "cancelled" in line


@pytest.mark.slow
def test_the_other_jobs_of_a_file_go_on_unless_they_need_a_cancelled_one(
    engine, limited, scheduler_file, tmp_path
):
    np.save(tmp_path / "a.npy", np.ones((400, 400), "f4"))
    large = {"op": "matmul", "inputs": ["a.npy", "a.npy"], "tasks": 5 * WORKERS}
    jobs = [large | {"out": f"turn{number}.npy"} for number in range(3)]
    jobs += [
        {"op": "matmul", "inputs": [f"turn{number}.npy", "a.npy"], "out": f"after{number}.npy"}
        for number in range(3)
    ]
    (path := tmp_path / "jobs.json").write_text(json.dumps({"jobs": jobs}))

    def states():
        listed = (job for job in list_jobs(engine.client) if job["tasks"])  # which are planned
        return sorted((x["state"], x["name"], x["id"]) for x in listed if x["state"] in active)

    active, owner = ("queued", "running"), limited(memory_limit="64KiB")
    with ThreadPoolExecutor() as threads:
        with slowed(engine, scheduler_file.with_name("slow")):
            run = threads.submit(dg.run_jobs, path, owner)
            wait_until(lambda: [x[0] for x in states()] == ["queued", "queued", "running"])
            spared, *cancelled = states()
            for _, _, job_id in cancelled:  # one while it waits for its turn, and one as it runs
                invoke("cancel", job_id, "--scheduler", scheduler_file)
        outcomes = {job.name: job for job in run.result(60).jobs}
    for _, name, _ in cancelled:
        assert outcomes[name].state == "failed" and "distgemm cancel" in outcomes[name].error
        assert outcomes[name.replace("turn", "after")].state == "blocked"
    assert np.all(np.load(tmp_path / spared[1].replace("turn", "after")) == 400**2)


def test_a_cluster_of_dasks_own_that_no_engine_has_used(monkeypatch):
    with in_process() as cluster:
        address = cluster.scheduler_address
        assert json.loads(invoke("jobs", "--json", "--scheduler", address))["jobs"] == []
        monkeypatch.setattr(server, "exact_version", lambda: "0.0.1")
        with pytest.raises(dg.BackendUnavailable, match=r"scheduler lacks this version.*0\.0\.1"):
            invoke("jobs", "--scheduler", address)
