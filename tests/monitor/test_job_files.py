"""A job file on the routes of a real cluster: whole, in order, and to its end."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import distgemm as dg
from distgemm.api.engine import session_of
from distgemm.runtime.admin import jobs as admin
from tests.monitor.watching import get, job_file, named, overview, series, slowed, spoilt
from tests.support import BACKEND, WORKERS, python, wait_until


def latest_file(engine):
    """Return the state, status and cause of each job of the first file on the page, by name."""
    jobs = overview(engine)["jobs"]
    return {
        job["name"]: (job["state"], job["status"], job["error"] or job["reason"])
        for job in jobs
        if job["file"] and job["file"] == jobs[0]["file"]
    }


def test_every_job_shows_from_the_start_with_why_it_does_not_run(engine, tmp_path):
    dg.run_jobs(job_file(tmp_path, old="a.npy"), engine)
    (tmp_path / "x.npy").write_bytes((tmp_path / "a.npy").read_bytes())
    inputs = {"last": "slow.npy", "old": "a.npy", "slow": "a.npy", "early": "x.npy"}
    inputs |= {"bad": spoilt(tmp_path / "bad.zarr"), "after": "bad.npy", "then": "after.npy"}
    path = job_file(tmp_path, **inputs)
    with ThreadPoolExecutor() as threads:
        with slowed(engine, *[0.1] * WORKERS):
            run = threads.submit(dg.run_jobs, path, engine, parallel=1)
            wait_until(lambda: named(engine, "slow").get("state") == "running")
            (tmp_path / "x.npy").unlink()
            at_first, metrics = latest_file(engine), series(engine)
            ids = [job["id"] for job in overview(engine)["jobs"][:7]]
        assert not run.result().ok
    assert list(at_first) == list(inputs) and metrics['distgemm_jobs{state="queued"}'] == 5
    assert at_first["old"][:2] == ("done", "skipped")
    assert at_first["last"] == ("queued", "waiting", "it waits for slow")
    assert at_first["early"] == ("queued", "waiting", "it waits for its turn")
    wait_until(lambda: all(job["ended"] for job in overview(engine)["jobs"][:7]))
    at_last = latest_file(engine)
    assert list(at_last) == list(inputs) and ids == [x["id"] for x in overview(engine)["jobs"][:7]]
    assert at_last["last"] == at_last["slow"] == ("done", "done", None)
    assert at_last["early"][:2] == at_last["bad"][:2] == ("failed", "failed")
    assert "x.npy" in at_last["early"][2] and named(engine, "early")["tasks"] == 0
    blocked = ("cancelled", "blocked", "it needs bad, which failed")
    assert at_last["after"] == at_last["then"] == blocked


def test_a_viewer_gets_only_the_jobs_that_have_changed(engine, tmp_path):
    def since(revision):
        session_of(engine).publisher.flush()
        answer = json.loads(get(f"{engine.dashboard_url}/jobs.json?since={revision}"))
        return {job["name"] for job in answer["jobs"] if job["file"]}

    dg.run_jobs(job_file(tmp_path, one="a.npy"), engine)
    wait_until(lambda: named(engine, "one").get("state") == "done")
    revision = overview(engine)["revision"]
    assert since(revision) == set()
    dg.run_jobs(job_file(tmp_path, two="a.npy"), engine)
    wait_until(lambda: since(revision) == {"two"})
    for other in (f"other{revision}", revision.replace("-", "-x"), "-", "%C2%B2"):
        assert since(other) >= {"one", "two"}


@pytest.mark.slow
def test_a_job_that_waits_can_be_cancelled(engine, tmp_path):
    path = job_file(tmp_path, first="a.npy", doomed="first.npy", third="doomed.npy", free="a.npy")
    with ThreadPoolExecutor() as threads:
        with slowed(engine, *[0.2] * WORKERS):
            run = threads.submit(dg.run_jobs, path, engine, parallel=1)
            wait_until(lambda: named(engine, "doomed"))
            assert admin.cancel(engine.client, named(engine, "doomed")["id"], 30)["tasks"] == 0
            assert admin.cancel(engine.client, named(engine, "first")["id"], 30)["tasks"] > 0
        states = [job.state for job in run.result().jobs]
    assert states == ["failed", "failed", "blocked", "done"]
    assert not (tmp_path / "doomed.npy").exists()


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    ("number", "running", "waiting"),
    [
        (signal.SIGKILL, ("failed", "failed", "its client has gone"), "its client has gone"),
        (
            signal.SIGTERM,
            ("cancelled", "stopped"),
            "it never began: the run was stopped by a signal",
        ),
        (signal.SIGINT, ("cancelled", "cancelled"), "it never began: the run was interrupted"),
    ],
    ids=["kill", "term", "interrupt"],
)
def test_no_job_is_left_waiting_when_its_client_ends(engine, tmp_path, number, running, waiting):
    path = job_file(tmp_path, **{f"x{number:d}": "a.npy", "y": f"x{number:d}.npy"})
    code = "import sys, distgemm as dg; dg.run_jobs(sys.argv[1], dg.Engine(*sys.argv[2:]))"
    with (
        slowed(engine, *[0.3] * WORKERS),
        python(code, tmp_path, path, engine.client.scheduler.address, BACKEND) as client,
    ):
        wait_until(lambda: named(engine, f"x{number:d}").get("tasks_done"))
        client.send_signal(number)
        client.communicate()
    wait_until(lambda: latest_file(engine).get("y") == ("cancelled", "cancelled", waiting))
    assert latest_file(engine)[f"x{number:d}"][: len(running)] == running
