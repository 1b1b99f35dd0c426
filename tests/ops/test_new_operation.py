"""An operation that distgemm has never heard of gets all that its own have, by being registered."""

import json

import numpy as np
import pytest

import distgemm as dg
from distgemm.ops.registry import OPERATIONS
from tests.support import assert_close
from tests.support.workloads import Workload, hidden, signalling, stop


@pytest.fixture
def work(rng, monkeypatch):
    from tests.ops.row_dots import ROW_DOTS

    OPERATIONS.pop(ROW_DOTS.name, None)  # so that it is gone again after the test
    monkeypatch.setitem(OPERATIONS, ROW_DOTS.name, ROW_DOTS)
    a, b = rng.standard_normal((2, 960, 700))
    return Workload("row_dots", (a, b), {"alpha": 3, "tasks": 24}, 3 * np.vecdot(a, b))


def run(engine, work, **options):
    return engine.submit(work.op, *work.operands, **work.options | options).result()


def test_it_is_planned_within_the_limit_and_reported(small, work):
    plan = small.plan(work.op, *work.operands, **work.options)
    assert plan.tasks >= 24 and 0 < plan.workspace_bytes <= 512 * 1024
    assert "Plan for row_dots" in str(plan)
    assert_close(plan(*work.operands), work.exact)
    report = small.last_report
    assert (report.op, report.tasks, report.flops) == ("row_dots", plan.tasks, 2 * 960 * 700)


def test_a_long_sum_is_split_across_workers_and_scaled_once(small, work):
    a, b = (x.reshape(2, -1) for x in work.operands)
    plan = small.plan(work.op, a, b, **work.options)
    assert plan.to_dict()["sum_parts"] > 1
    assert_close(plan(a, b), 3 * np.vecdot(a, b))


@pytest.mark.slow
def test_it_survives_a_killed_worker(mortal, work):
    expected = run(mortal, work)
    assert work.disturbed(mortal, signalling(mortal)).tobytes() == expected.tobytes()
    assert mortal.last_report.retries


def test_it_resumes(small, work, tmp_path):
    with pytest.raises(SystemExit):
        work.disturbed(small, stop, 12, out=tmp_path / "c.npy")
    assert_close(np.load(run(small, work, out=tmp_path / "c.npy")), work.exact)
    assert small.last_report.tasks_resumed >= 12 and not hidden(tmp_path)


def test_a_job_file_can_name_it(small, work, tmp_path):
    inputs = [path.name for path in work.in_files(tmp_path).operands]
    job = {"op": "row_dots", "inputs": inputs, "alpha": 3, "out": "c.npy"}
    (tmp_path / "jobs.json").write_text(json.dumps([job]))
    assert dg.run_jobs(tmp_path / "jobs.json", small).ok
    assert_close(np.load(tmp_path / "c.npy"), work.exact)


def test_verify_is_refused_without_a_checker(small, work):
    with pytest.raises(dg.InvalidInput, match="row_dots has no check"):
        run(small, work, verify=True)
