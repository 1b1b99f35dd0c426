"""A repeated short job is replayed, with the bits of a usual run, and falls back to one."""

import gc
import os
import signal
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import scipy.sparse

import distgemm as dg
from distgemm.api import repeated_calls
from distgemm.api.engine import session_of
from distgemm.api.request import make_request
from distgemm.core.events import TaskDone
from distgemm.monitor import wire
from distgemm.runtime.client import replays
from distgemm.runtime.client.driver import Driver
from tests.support import BACKEND, assert_product, held, injected, random, wait_until
from tests.support.workloads import injecting, staffed


@pytest.fixture
def driven(monkeypatch):
    """The names of the rounds that have not been replayed."""
    names, run = [], Driver.run
    monkeypatch.setattr(
        Driver, "run", lambda self, *rest: names.append(self._round.name) or run(self, *rest)
    )
    monkeypatch.setattr(replays, "_PATIENCE_SECONDS", 30)  # whatever else the machine is doing
    return names


@pytest.fixture(scope="module")
def one(engine):
    with dg.Engine(engine.client, BACKEND, workers=1) as one:
        yield one


def until_replayed(driven, call):
    """Repeat a call until no round of it is driven. A slow first run is not recorded."""
    for _ in range(10):
        driven.clear()
        result = call()
        if not driven:
            return result
    raise AssertionError(f"{driven} is never replayed")


def sparse(seed):
    return scipy.sparse.random(300, 200, 0.05, "csr", dtype="f4", rng=np.random.default_rng(seed))


# The shapes of the operands, into how many chunks each is put, and the call.
CALLS = {
    "product": ([(70, 40), (40, 90)], 1, lambda e, a, b: a @ b),
    "of chunks": ([(70, 40), (40, 90)], 3, lambda e, a, b: a @ b),
    "of views": ([(3, 64, 48), (64, 96)], 2, lambda e, a, b: a[1, 16:].T @ b[16:, 32:]),
    "of a reshape": ([(6, 10, 16), (16,)], 2, lambda e, a, b: a.reshape(60, 16) @ b),
    "with itself": ([(80, 48)], 1, lambda e, a: a.T @ a),
    "layer": (
        [(128, 64), (64, 256), (256,)],
        1,
        lambda e, x, w, b: e.matmul(x, w, bias=b, activation="gelu", keep=True),
    ),
    "gemm": (
        [(2, 30, 20), (50, 20), (30, 50)],
        2,
        lambda e, a, b, c: e.gemm(a, b, c, alpha=2, beta=-1, trans_b="C", keep=True),
    ),
    "conv": (
        [(2, 8, 12, 12), (16, 8, 3, 3)],
        2,
        lambda e, x, w: e.conv(x, w, pads=1, keep=True),
    ),
    "einsum": (
        [(2, 24, 16), (16, 8), (2, 40, 8), (2, 40, 12)],
        1,
        lambda e, *x: e.einsum("bqd,de,bke,bkv->bqv", *x, keep=True),
    ),
    "grouped": (
        [(50, 16), (3, 16, 24)],
        1,
        lambda e, a, b: e.grouped_matmul(a, b, (10, 10, 50), keep=True),
    ),
}


@pytest.mark.parametrize("dtype", ["f4", "f2", "c8"])
@pytest.mark.parametrize("name", CALLS)
def test_a_replay_on_other_residents_gives_the_bits_of_a_usual_run(one, driven, rng, name, dtype):
    shapes, chunks, call = CALLS[name]
    if (name, dtype) == ("layer", "c8"):
        dtype = "bfloat16"
    first, second = ([one.put(random(rng, x, dtype), tasks=chunks) for x in shapes] for _ in "12")
    with injecting(one, injected.forget_recordings):
        expected, usual = call(one, *second), one.last_report
    until_replayed(driven, lambda: call(one, *first))
    result, report = call(one, *second), one.last_report
    assert not driven
    assert result.get().tobytes() == expected.get().tobytes()
    for key in ("tasks", "workers", "flops", "retries", "peak_bytes", "transports"):
        assert getattr(report, key) == getattr(usual, key)
    assert 0 < report.kernel_seconds < report.seconds + 0.01
    assert report.stage_seconds["compute"] > 0


def test_jobs_that_share_a_block_of_working_memory_do_not_disturb_each_other(one, rng):
    """Small jobs of any kind get the same block on a GPU, and jobs of one size on a CPU."""
    calls = [
        partial(call, one, *(one.put(random(rng, x, "f2"), tasks=chunks) for x in shapes))
        for shapes, chunks, call in CALLS.values()
    ]
    a, b = (one.put(random(rng, (64, 64), "f2")) for _ in "ab")
    calls += [partial(one.gemm, *x, keep=True) for x in ((a, b), (b.T, a), (b, a.T))]
    expected = [call().get().tobytes() for call in calls]
    results = [[call() for call in calls] for _ in range(3)]
    assert [[x.get().tobytes() for x in row] for row in results] == [expected] * 3


def test_a_loop_feeds_each_result_to_the_next_replay_and_leaves_nothing(
    one, driven, rng, collected
):
    before = set(held(one.client))
    rotation = np.linalg.qr(random(rng, (48, 48), "f8"))[0]
    w, x = one.put(rotation), one.put(np.eye(48))
    for _ in range(200):
        x = x @ w
    assert driven.count("matmul") < 20
    np.testing.assert_allclose(x.get(), np.linalg.matrix_power(rotation, 200), atol=1e-11)
    del w, x
    wait_until(lambda: set(held(one.client)) <= before, 10)


def test_a_recording_keeps_no_resident_in_memory(one, driven, rng):
    def chunks(dask_worker):
        gc.collect()
        context = dask_worker.extensions["distgemm"].get(engine_id)
        return context and {key[0] for key in context.chunk_store._unspilled}

    engine_id, a = session_of(one).id, one.put(random(rng, (33, 33)), tasks=2)
    results = [a @ a, until_replayed(driven, lambda: a @ a), a]
    names = {x._chunk_refs().ref.name for x in results}
    for resident in results:
        resident.free()
    wait_until(lambda: not any(x and x & names for x in one.client.run(chunks).values()), 10)


@pytest.mark.parametrize("block_size", [1, 16])
def test_each_sparse_resident_is_replayed_with_its_own_pattern(one, driven, rng, block_size):
    matrices, x = [sparse(1), sparse(2)], random(rng, (2, 200, 8))
    residents = [one.put(matrix, block_size=block_size) for matrix in matrices]
    for matrix, resident in zip(matrices * 2, residents * 2, strict=True):
        for values in x:
            b = one.put(values)
            result = until_replayed(driven, lambda: resident @ b)  # noqa: B023
            assert_product(result.get(), matrix.toarray(), values)


def test_arrays_of_the_client_are_read_and_written_anew(one, driven, rng):
    a, b, out = random(rng, (20, 30)), random(rng, (30, 10)), np.empty((20, 10), "f4")
    w = one.put(b)
    until_replayed(driven, lambda: (one.matmul(a, b, out=out), one.matmul(a, w, keep=True)))
    a[...] = random(rng, a.shape)
    one.matmul(a, b, out=out)
    assert one.last_report.upload_bytes == a.nbytes + b.nbytes
    kept = one.matmul(a, w, keep=True)
    assert not driven
    assert_product(out, a, b)
    assert_product(kept.get(), a, b)


@pytest.mark.gpu
def test_tensors_are_replayed(one, driven, rng):
    import cupy

    a, b = (cupy.asarray(random(rng, (256, 256))) for _ in "ab")
    until_replayed(driven, lambda: one.matmul(a, b))
    a *= 3
    assert_product(one.matmul(a, b).get(), a.get(), b.get())
    assert not driven and one.last_report.upload_bytes == 0


def test_what_an_abandoned_replay_could_write_by_itself_is_not_replayed(one, driven, rng, tmp_path):
    a = random(rng, (512, 512))
    for out in (one.empty(a.shape, "f4"), tmp_path / "c.npy"):
        driven.clear()
        for _ in range(3):
            one.matmul(a, a, out=out)
        assert len(driven) == 3


def test_a_verified_job_is_never_replayed(one, driven, rng):
    a = one.put(random(rng, (16, 16)))
    for _ in range(3):
        one.matmul(a, a, keep=True, verify=True)
    assert driven.count("matmul") == 3


def test_two_workers_replay_their_tasks_on_replicas(limited, driven, rng):
    engine, values = limited(workers=2), random(rng, (2, 1024, 512))
    x, other, w = *map(engine.put, values), engine.put(values[0, :512, :64], replicate=True)
    until_replayed(driven, lambda: engine.matmul(x, w, keep=True, tasks=2))
    result = engine.matmul(other, w, keep=True, tasks=2)
    assert not driven and engine.last_report.workers == 2
    assert_product(result.get(), values[1], values[0, :512, :64])


def test_a_replay_goes_to_the_worker_that_the_job_is_to_begin_on(limited, driven, rng):
    session, a = session_of(limited(workers=2)), random(rng, (16, 16))

    def on_each_worker():
        for worker in session.pool.members():
            events = []
            job = session.new_job(make_request("matmul", (a, a), {}), listeners=[events.append])
            job.begin_on(worker)
            session.run_to_end(job)
            assert [x.worker for x in events if isinstance(x, TaskDone)] == [worker]

    until_replayed(driven, on_each_worker)


def test_replayed_results_of_plain_arrays_are_spread_over_the_workers(limited, rng):
    engine, a = limited(workers=2), random(rng, (16, 16))
    results = [engine.matmul(a, a, keep=True) for _ in range(8)]
    assert sorted(Counter(x._chunk_refs().ref.holder(0) for x in results).values()) == [4, 4]


def test_workers_that_share_an_upload_do_not_replay_it_each(limited, driven, rng):
    engine, a, b = limited(workers=2), random(rng, (64, 256)), random(rng, (256, 64))
    for _ in range(3):
        engine.matmul(a, b, out=np.empty((64, 64), "f4"), tasks=2)
    assert driven == ["matmul"] * 3


def test_only_the_replay_that_overflows_warns(one, driven):
    small, large = (one.put(np.full((32, 32), x, "f2")) for x in (1, 300))
    until_replayed(driven, lambda: small @ small)
    with pytest.warns(RuntimeWarning, match="overflow"):
        large @ large
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        small @ small
    assert not driven


def test_a_declined_replay_runs_as_usual_and_is_recorded_again(one, driven, rng):
    values = random(rng, (24, 24))
    a = one.put(values)
    until_replayed(driven, lambda: a @ a)
    one.client.run(injected.release_working_memory)
    result = a @ a
    assert driven == ["matmul"] and (one.last_report.tasks, one.last_report.retries) == (1, 0)
    assert_product(result.get(), values, values)
    until_replayed(driven, lambda: a @ a)


@pytest.mark.parametrize("name", ["product", "einsum"])
def test_a_replay_that_fails_leaves_no_chunk(one, driven, rng, collected, name):
    shapes, _, call = CALLS[name]
    operands = [one.put(random(rng, shape)) for shape in shapes]
    expected = until_replayed(driven, lambda: call(one, *operands)).get()
    kept = {x._chunk_refs().ref.name for x in operands}
    with injecting(one, injected.in_replays, injected.throw, RuntimeError("injected")):
        driven.clear()
        result = call(one, *operands)
    assert driven and one.last_report.tasks == len(operands) - 1
    assert result.get().tobytes() == expected.tobytes()
    del result
    engine_id = session_of(one).id
    wait_until(lambda: {k[0] for k in held(one.client) if engine_id in k[0]} == kept, 10)


def test_a_slow_replay_is_abandoned_and_its_result_freed(one, driven, rng, monkeypatch, collected):
    values, out = random(rng, (24, 24)), np.empty((24, 24), "f4")
    a, engine_id = one.put(values), session_of(one).id
    monkeypatch.setattr(replays, "_PATIENCE_SECONDS", 0.3)
    for call in (lambda: a @ a, lambda: one.matmul(a, a, out=out)):
        until_replayed(driven, call)
        out[...] = 0
        with injecting(one, injected.in_replays, injected.pause, 0.8):
            result = call()
        assert driven == ["matmul"]
        assert_product(np.asarray(result), values, values)
    wait_until(lambda: sum(engine_id in key[0] for key in held(one.client)) == 1, 10)


def test_ctrl_c_ends_the_wait_for_a_replay(one, driven, rng, collected):
    a, engine_id = one.put(random(rng, (24, 24))), session_of(one).id
    until_replayed(driven, lambda: a @ a)
    with injecting(one, injected.in_replays, injected.pause, 1.5):
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        start = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            a @ a
        assert time.monotonic() - start < 1.4 and not driven
    a.get(), a @ a  # which waits for the abandoned one
    wait_until(lambda: sum(engine_id in key[0] for key in held(one.client)) == 1, 10)


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)]
)
def test_a_worker_is_lost_in_a_replay(mortal, driven, rng, monkeypatch, number):
    values = random(rng, (24, 24))
    a = mortal.put(values)
    expected = until_replayed(driven, lambda: a @ a).get()
    monkeypatch.setattr(replays, "_PATIENCE_SECONDS", 1)
    processes = staffed(mortal)
    with injecting(mortal, injected.in_replays, injected.signal_self, number):
        result = a @ a
    assert result.get().tobytes() == expected.tobytes()
    assert mortal.last_report.pieces_rebuilt == 1 and staffed(mortal) != processes


def test_a_wrong_guess_of_the_call_is_not_used(one, driven, rng, monkeypatch, collected):
    a, b = random(rng, (2, 24, 24))
    x, y, engine_id = one.put(a), one.put(b), session_of(one).id
    describe = repeated_calls.describe
    monkeypatch.setattr(  # as if alpha made no difference
        repeated_calls, "describe", lambda name, arguments, _: describe(name, arguments, {})
    )
    until_replayed(driven, lambda: one.gemm(x, y, alpha=2, keep=True))
    assert_product(one.gemm(x, y, alpha=3, keep=True).get(), 3 * a, b)
    until_replayed(driven, lambda: one.gemm(x, y, alpha=2, keep=True))
    with pytest.raises(dg.InvalidInput, match="alpha"):
        one.gemm(x, y, alpha="two", keep=True)
    assert_product(one.gemm(y, x, alpha=2, keep=True).get(), 2 * b, a)
    y.free()
    with pytest.raises(dg.InvalidInput, match="freed"):
        one.gemm(x, y, alpha=2, keep=True)
    wait_until(lambda: sum(engine_id in key[0] for key in held(one.client)) == 1, 10)


def test_threads_repeat_their_calls_side_by_side(one, rng):
    def loop(values):
        w = x = one.put(values)
        for _ in range(25):
            x = x @ w
        return x.get()

    permutations = [np.eye(16)[rng.permutation(16)] for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for values, got in zip(permutations, pool.map(loop, permutations), strict=True):
            assert np.array_equal(got, np.linalg.matrix_power(values, 26))


def test_dask_finds_a_replayed_result_at_once(one, driven):
    a = one.put(np.ones((8, 8), "f4"))
    result = until_replayed(driven, lambda: a @ a)
    assert one.client.compute(result.to_dask().sum()).result(100) == 8**3


def test_the_dashboard_shows_a_replayed_job(one, driven, rng):
    a = one.put(random(rng, (24, 24)))
    until_replayed(driven, lambda: one.matmul(a, a, keep=True, name="again"))
    jobs = session_of(one).publisher.read_board(lambda board: [*board.entries(wire.now())])
    shown = [(x["state"], x["tasks"], x["tasks_done"]) for x in jobs if x["name"] == "again"]
    assert set(shown) == {("done", 1, 1)}
