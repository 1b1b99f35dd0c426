"""Resident data whose worker has died."""

import gc
import os
import signal

import numpy as np
import pytest

import distgemm as dg
from distgemm.api.engine import session_of
from tests.support import held, random, saved, wait_until
from tests.support.workloads import staffed, workload


def lose_all(engine):
    for pid in staffed(engine).values():
        os.kill(pid, signal.SIGKILL)


@pytest.mark.slow
def test_what_still_has_a_source_is_rebuilt_with_the_same_bits(mortal, rng, tmp_path):
    a, matrix = random(rng, (600, 600)) / 25, workload("spmm").operands[0]
    array, file = mortal.put(a), mortal.put(saved(tmp_path / "a.npy", a))
    chain = mortal.matmul(mortal.matmul(array, file, keep=True), a, keep=True)
    contracted = mortal.einsum("ij,jk,kk->ki", array, a, file, keep=True)
    residents = [chain, contracted, array, file, mortal.put(a[:9].copy())]
    residents.append(mortal.put(mortal.put(array.T.to_dask() * 2).to_dask() + 1))
    sparse, before = mortal.put(matrix), [resident.get() for resident in residents]
    product = mortal.spmm(sparse, a[:384])
    lose_all(mortal)
    for resident, values in zip(residents, before, strict=True):
        assert resident.get().tobytes() == values.tobytes()
    assert mortal.spmm(sparse, a[:384]).tobytes() == product.tobytes()
    assert mortal.last_report.pieces_rebuilt
    del array, file, chain, contracted, residents, resident, sparse
    wait_until(lambda: not held(mortal.client))


@pytest.mark.slow
def test_what_has_none_is_reported_and_never_replaced_by_other_values(mortal, rng, tmp_path):
    changed, paths = random(rng, (600, 600)), [tmp_path / name for name in ("a.npy", "b.npy")]
    cases = {
        "has changed since": [mortal.put(changed), mortal.put(saved(paths[0], changed))],
        "no longer exists": [mortal.put(changed.copy()), mortal.put(saved(paths[1], changed))],
    }
    cases["has changed since"].append(mortal.matmul(changed, changed, keep=True))
    changed[300, 300] += 1
    saved(paths[0], changed)
    paths[1].unlink()
    gc.collect()
    lose_all(mortal)
    for reason, residents in cases.items():
        for resident in residents:
            message = f"lost with a worker, and cannot be rebuilt: .*{reason}"
            with pytest.raises(dg.JobFailed, match=message):
                resident.get()
            with pytest.raises(dg.JobFailed, match=f"^b .*{message}"):
                mortal.matmul(changed, resident)
    assert np.array_equal(mortal.put(changed).get(), changed)


def test_a_holder_whose_gpu_has_failed_is_dropped_though_none_of_its_tasks_says_so(mortal):
    def fail(engine, dask_worker):
        contexts = dask_worker.extensions["distgemm"]
        contexts.gpu_fault = "its GPU has failed (a test)"
        contexts[engine].neighbours.close()

    original = workload("gemm")
    work, (victim, pid) = original.resident(mortal), next(iter(staffed(mortal).items()))
    expected = original.resident(mortal).bits(mortal)
    mortal.client.run(fail, session_of(mortal).id, workers=[victim])
    try:
        assert work.run(mortal).tobytes() == expected
        assert mortal.last_report.pieces_rebuilt
        assert victim not in session_of(mortal).pool.members()
    finally:
        os.kill(pid, signal.SIGKILL)
