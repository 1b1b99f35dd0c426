"""An einsum that is cancelled, or is stopped and goes on. test_lost_workers.py kills workers."""

import os

import numpy as np
import pytest

import distgemm as dg
from distgemm.api.engine import session_of
from tests.support import held, injected, wait_until
from tests.support.places import values_of
from tests.support.workloads import chain, hidden, stop, striking, tasks_before


def test_an_intermediate_is_freed_as_soon_as_it_has_been_read(small):
    work, before = chain(5), set(held(small.client))

    def arrays():
        return {key[0] for key in set(held(small.client)) - before}

    def in_the_last_product(_):
        wait_until(lambda: len(arrays()) == 1, 20)

    work.disturbed(small, in_the_last_product, tasks_before(work, small, 3) + 1)
    wait_until(lambda: not arrays())


def test_a_cancelled_job_leaves_nothing(small, tmp_path):
    work, before, out = chain(), set(held(small.client)), tmp_path / "out.npy"
    with striking(small, list(session_of(small).pool.members()), injected.pause, 99, 0.1):
        job = small.submit(work.op, *work.operands, out=out, **work.options)
        wait_until(lambda: set(held(small.client)) - before)
        assert job.cancel()
    with pytest.raises(dg.JobCancelled):
        job.result()
    assert not os.listdir(tmp_path)
    wait_until(lambda: set(held(small.client)) <= before)


def test_a_file_that_changes_before_its_product_fails_the_job(small, tmp_path):
    work, path = chain(), tmp_path / "last.npy"
    np.save(path, work.operands[-1])
    with pytest.raises(dg.JobFailed, match=r"the operand x3, .* has changed"):
        work.with_operand(4, path).disturbed(small, lambda _: np.save(path, work.operands[2]), 1)


def test_verify_finds_a_wrong_intermediate(small):
    work, workers = chain(), list(session_of(small).pool.members())
    expected = work.bits(small)
    with striking(small, workers, injected.flip, 1, -2), pytest.warns(UserWarning, match="wrong"):
        assert work.run(small, verify=True).tobytes() == expected


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("changed", [None, 1, 4])
def test_the_last_product_is_resumed_unless_an_operand_has_changed(small, tmp_path, changed):
    work, out = chain(), tmp_path / "out.npy"
    expected, whole = work.bits(small, out=out), small.last_report
    with pytest.raises(SystemExit):
        work.disturbed(small, stop, tasks_before(work, small, 2) + 2, out=out)
    if changed is None:
        assert work.bits(small, out=out) == expected
        assert 2 <= small.last_report.tasks_resumed < small.last_report.tasks == whole.tasks
        job = session_of(small).publisher.read_board(lambda board: [*board.ended.values()][-1])
        assert (job.tasks_done, job.tasks_resumed) == (whole.tasks, small.last_report.tasks_resumed)
    else:
        work.operands[changed][...] *= -1
        with pytest.warns(UserWarning, match="started afresh, because the operand .* has changed"):
            assert (-values_of(work.run(small, out=out))).tobytes() == expected
    assert not hidden(tmp_path)
