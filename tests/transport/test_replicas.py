"""The copies that workers keep of each other's resident chunks."""

import gc
import os
import signal

import numpy as np
import pytest

import distgemm as dg
from distgemm.api.engine import session_of
from tests.support import WORKERS, assert_product, bfloat16, held, injected, random, wait_until
from tests.support.memory import await_no_device_memory, replica_bytes
from tests.support.workloads import OPS, injecting, staffed, workload

pytestmark = pytest.mark.skipif(WORKERS < 2, reason="needs two workers")
MiB = 2**20


@pytest.fixture
def fresh(limited):
    return limited()


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("is_far", [False, True], ids=["neighbours", "other hosts"])
def test_a_second_job_fetches_nothing_and_has_the_same_bits(fresh, op, is_far):
    if is_far:
        fresh.client.run(injected.part_from_neighbours, session_of(fresh).id)
    work, fetched = workload(op, tasks=WORKERS).resident(fresh), []
    for _ in range(2):
        bits = work.bits(fresh)
        fetched.append((bits, fresh.last_report.direct_bytes + fresh.last_report.peer_bytes))
    assert fetched[0][1] and fetched[1] == (fetched[0][0], 0)
    assert any("replica" in names for names in fresh.last_report.transports.values())


def test_they_go_with_their_resident_whether_it_is_freed_or_dropped(fresh, rng):
    a = random(rng, (1024, 1024))
    freed, dropped = fresh.put(a, replicate=True), fresh.put(a)
    assert_product(fresh.matmul(a, dropped, tasks=WORKERS), a, a)
    assert sum(replica_bytes(fresh)) > a.nbytes * (WORKERS - 1)
    del dropped
    wait_until(lambda: sum(replica_bytes(fresh)) == a.nbytes * (WORKERS - 1))
    freed.free()
    wait_until(lambda: not any(replica_bytes(fresh)))


@pytest.mark.parametrize("dtype", ["f4", bfloat16])
def test_replicate_places_them_before_the_first_job(fresh, rng, dtype):
    x, w = random(rng, (600, 1030), dtype), random(rng, (1030, 1050), dtype)
    weights = fresh.put(w, replicate=True, tasks=3)
    assert_product(fresh.matmul(x, weights, tasks=WORKERS), x, w)
    report = fresh.last_report
    assert (report.workers, report.peer_bytes) == (WORKERS, 0)
    assert set(report.transports["b"]) == {"local", "replica"}
    assert np.array_equal(weights.get(), w)


def test_anything_can_be_replicated(fresh):
    matrix = workload("spmm").operands[0]
    assert np.array_equal(fresh.put(matrix, replicate=True).get().to_dense(), matrix.to_dense())
    for values in (np.float32(3), np.ones((0, 4)), np.arange(5)):
        assert np.array_equal(fresh.put(values, replicate=True).get(), values)
    with pytest.raises(dg.InvalidInput, match="replicate is 'no'; give True or False"):
        fresh.put([1], replicate="no")


@pytest.mark.slow
def test_on_a_full_device_they_go_first_and_jobs_do_without(mortal, rng):
    a = random(rng, (2048, 2048))
    await_no_device_memory(mortal.client)
    weights = mortal.put(a, replicate=True)
    assert replica_bytes(mortal) == [8 * MiB] * 2
    with injecting(mortal, injected.limit_device_memory, 4 * MiB):
        other = mortal.put(a)
        assert replica_bytes(mortal) == [0, 0]
        assert_product(mortal.matmul(weights, a[:, :8], tasks=2), a, a[:, :8])
        x = a[:300]
        assert_product(mortal.matmul(x, mortal.put(a[:, :64])), x, a[:, :64])
        assert not mortal.last_report.retries
        del other
        wait_until(lambda: len(held(mortal.client)) == 2)
        with pytest.raises(dg.DoesNotFit, match="no room for a copy"):
            mortal.put(a, replicate=True)
    del weights
    await_no_device_memory(mortal.client)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("replicate", [True, False])
def test_a_lost_chunk_is_restored_from_one_although_its_source_is_gone(mortal, rng, replicate):
    a = random(rng, (768, 768))
    resident, left = mortal.put(a.copy(), replicate=replicate), mortal.put(a)
    gc.collect()
    # Not of `left`: a worker that took over a slower one's task would keep a replica of that too.
    product = mortal.matmul(mortal.put(a), resident, keep=True).get()
    os.kill(next(iter(staffed(mortal).values())), signal.SIGKILL)
    assert np.array_equal(resident.get(), a)
    staffed(mortal)
    assert mortal.matmul(left, resident, keep=True).get().tobytes() == product.tobytes()
    assert mortal.last_report.pieces_rebuilt == 1  # of `left`, which no worker had read
    del resident, left
    wait_until(lambda: not held(mortal.client))
    await_no_device_memory(mortal.client)
