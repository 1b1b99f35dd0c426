"""A search that is stopped, killed, corrupted, or loses a worker."""

import itertools
import os
import signal
import threading

import numpy as np
import pytest

import distgemm as dg
from distgemm.api.engine import session_of
from distgemm.backends.cpu import ranking
from distgemm.operands.files import replacing
from tests.support import BACKEND, injected, wait_until
from tests.support.places import values_of
from tests.support.workloads import hidden, injecting, staffed, stop, striking, workload

BY_QUERIES, BY_DATABASE = 0, 1  # the seeds of the workloads that are cut so


@pytest.mark.parametrize("cut", [BY_QUERIES, BY_DATABASE])
def test_files_resume(small, tmp_path, cut):
    work, out = workload("topk", cut, tasks=12), (tmp_path / "s.npy", tmp_path / "i.npy")
    assert len(small.plan("topk", *work.operands, **work.options).parts) == (1, 12)[cut]
    with pytest.raises(SystemExit):
        work.disturbed(small, stop, 5, out=out)
    assert not any(path.exists() for path in out)
    work.bits(small, out=out)
    assert small.last_report.tasks_resumed >= 5
    assert not hidden(tmp_path)


def test_a_job_starts_afresh_if_one_draft_is_gone(small, tmp_path):
    work, out = workload("topk", tasks=12), (tmp_path / "s.npy", tmp_path / "i.npy")
    with pytest.raises(SystemExit):
        work.disturbed(small, stop, 5, out=out)
    next(tmp_path.glob(".i.npy.*.partial")).unlink()
    with pytest.warns(UserWarning, match="its partial result is gone"):
        work.bits(small, out=out)
    assert not hidden(tmp_path)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    "endings", [("npy", "npy"), ("zarr", "zarr"), ("npy", "zarr")], ids="+".join
)
def test_old_scores_are_never_beside_new_indices(tmp_path, endings):
    """A child is killed before each step that changes a name, in turn."""
    out = tuple(tmp_path / f"{name}.{ending}" for name, ending in zip("si", endings, strict=True))
    old, new = np.array([[1.0], [0.0]]), np.array([[0.0], [2.0]])
    is_new = ((lambda score: score == 2), (lambda index: index == 1))

    def search_and_die(steps):
        def counted(function):
            def call(*arguments, **keywords):
                if next(count) == steps:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*arguments, **keywords)

            return call

        count = itertools.count()
        for name in ("rename", "replace", "unlink", "fsync"):
            setattr(os, name, counted(getattr(os, name)))
        replacing.put_directory_in_place = counted(replacing.put_directory_in_place)
        dg.topk([[1.0]], new, 1, out=out)

    states, status = [], 1
    while status:
        dg.topk([[1.0]], old, 1, out=out)
        if not (child := os.fork()):
            try:
                search_and_die(len(states))
            finally:
                os._exit(0)
        status, present = os.waitpid(child, 0)[1], zip(is_new, out, strict=True)
        states.append(
            tuple(test(values_of(x).item()) if x.exists() else None for test, x in present)
        )
    assert list(dict.fromkeys(states)) == [
        (False, False),
        (False, None),
        (True, None),
        (True, True),
    ]


def test_two_searches_that_end_at_once_leave_the_pair_of_one(tmp_path, monkeypatch):
    """The second runs while the first has replaced only one of its files."""

    def replace(source, target, real=os.replace):
        real(source, target)
        if not rival.ident:
            rival.start()
            rival.join(1)

    out = (tmp_path / "s.npy", tmp_path / "i.npy")
    rival = threading.Thread(target=lambda: dg.topk([[1.0]], [[0.0], [2.0]], 1, out=out))
    monkeypatch.setattr(os, "replace", replace)
    dg.topk([[1.0]], [[1.0], [0.0]], 1, out=out)
    rival.join()
    assert [np.load(path).item() for path in out] == [2, 1] and not hidden(tmp_path)


def test_the_old_pair_survives_a_failure_to_finish_either_new_one(tmp_path, monkeypatch):
    def sync(path, real=replacing.sync):
        if os.path.basename(path).startswith(".i.npy"):
            raise OSError(28, "No space left on device")
        real(path)

    out = (tmp_path / "s.npy", tmp_path / "i.npy")
    dg.topk([[1.0]], [[1.0], [0.0]], 1, out=out)
    monkeypatch.setattr(replacing, "sync", sync)
    with pytest.raises(dg.JobFailed, match=r"i\.npy cannot be written: No space"):
        dg.topk([[1.0]], [[0.0], [2.0]], 1, out=out)
    assert [np.load(path).item() for path in out] == [1, 0] and not hidden(tmp_path)


@pytest.mark.parametrize("bit", [0, -2])
def test_verify_finds_a_wrong_score(small, bit):
    work, workers = workload("topk", BY_DATABASE, tasks=2), list(session_of(small).pool.members())
    with striking(small, workers, injected.flip, 1, bit), pytest.warns(UserWarning, match="wrong"):
        work.bits(small, verify=True)


def _lose_half_of_the_keys():
    def form_keys(keys, *arguments, real=ranking._form_keys):
        real(keys, *arguments)
        keys[::2] = -np.inf

    injected._state["undo"].append((ranking, "_form_keys", ranking._form_keys))
    ranking._form_keys = form_keys


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "cpu", reason="the fault is in the CPU's kernel")
def test_verify_finds_vectors_that_a_wrong_product_has_ruled_out(mortal):
    work = workload("topk", tasks=1)
    with injecting(mortal, _lose_half_of_the_keys), pytest.raises(dg.JobFailed, match="its check"):
        work.run(mortal, verify=True)


@pytest.mark.slow
def test_kept_results_are_rebuilt_after_a_loss(mortal):
    work = workload("topk", tasks=4)
    kept = work.run(mortal, keep=True)
    expected, victim = work.bits_of(kept), next(iter(staffed(mortal).values()))
    os.kill(victim, signal.SIGKILL)
    wait_until(lambda: victim not in staffed(mortal).values())
    assert work.bits_of(kept) == expected
