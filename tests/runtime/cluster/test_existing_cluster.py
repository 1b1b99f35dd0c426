"""Clusters that the engine did not start, made with Dask's own commands."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from distributed import Client

import distgemm as dg
from distgemm.api.engine import session_of
from distgemm.runtime.worker import calibration
from distgemm.transport.ipc_server import IpcServer
from tests.ops.conv import reference as conv
from tests.ops.spmm import reference as sparse
from tests.support import (
    BACKEND,
    ROOT,
    assert_product,
    bfloat16,
    held,
    output_of,
    python,
    random,
    wait_until,
)
from tests.support.places import assert_each_close, run

LOOPBACK = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]


@pytest.fixture(scope="module")
def scheduler_file(tmp_path_factory):
    """Two workers of one thread each, as Dask starts them by default on GPUs."""
    directory = tmp_path_factory.mktemp("cluster")
    path = directory / "scheduler.json"
    worker = (
        ["cuda", "worker"]
        if BACKEND == "cuda"
        else ["worker", "--nthreads=1", "--memory-limit=1GiB"]
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([ROOT, *sys.path])}
    with contextlib.ExitStack() as stack, open(directory / "log", "w") as log:
        for command in (["scheduler", "--port", "0"], worker, worker):
            arguments = [
                sys.executable,
                "-m",
                "dask",
                *command,
                "--scheduler-file",
                path,
                *LOOPBACK,
            ]
            process = subprocess.Popen(
                arguments, env=environment, stdout=log, stderr=log, cwd=directory
            )
            stack.callback(process.wait, 60)
            stack.callback(process.terminate)
        with Client(scheduler_file=str(path), set_as_default=False, timeout=60) as client:
            client.wait_for_workers(2, timeout=100)
        yield path


@pytest.fixture
def client(scheduler_file):
    with Client(scheduler_file=str(scheduler_file), set_as_default=False) as client:
        yield client


def contexts(client):
    return sum(
        client.run(lambda dask_worker: len(dask_worker.extensions.get("distgemm", ()))).values()
    )


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("way", ["file", "address", "bare address", "client"])
def test_the_cluster_is_used_and_left_running(scheduler_file, client, rng, way):
    address = json.loads(scheduler_file.read_text())["address"]
    ways = {
        "file": scheduler_file,
        "address": address,
        "bare address": address[6:],
        "client": client,
    }
    a = random(rng, (6, 100, 100))
    with dg.Engine(ways[way], BACKEND) as engine:
        assert_product(engine.matmul(a, a, tasks=6), a, a)
        assert (engine.last_report.workers, engine.last_report.backend) == (2, BACKEND)
    assert client.submit(abs, -1).result() == 1
    assert contexts(client) == 0


@pytest.mark.skipif(BACKEND != "cpu", reason="Dask's limit is on host memory")
def test_plans_stay_well_under_dasks_own_limit(client):
    spec = dg.Spec((50_000, 50_000), "f8")
    with dg.Engine(client, BACKEND) as engine:
        assert engine.plan("matmul", spec, spec).workspace_bytes <= 2**28


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="needs a host without a GPU")
def test_auto_falls_back_if_the_workers_gpus_do_not_start(client):
    def pretend(has_gpu):
        from distgemm.backends import gpus

        gpus.real = getattr(gpus, "real", gpus.inspect)
        gpus.inspect = (lambda _: (True, None)) if has_gpu else gpus.real

    client.run(pretend, True)
    try:
        with pytest.warns(UserWarning, match=r"not using the worker.*cuda back end cannot"):
            engine = dg.Engine(client)
    finally:
        client.run(pretend, False)
    with engine:
        assert (engine.backend, engine.matmul([2], [3])) == ("cpu", 6)


def test_workers_limits_how_many_are_used(client):
    with dg.Engine(client, BACKEND, workers=1) as engine:
        engine.matmul(np.eye(8), np.eye(8), tasks=4)
        assert engine.last_report.workers == 1
    with pytest.raises(dg.BackendUnavailable, match=r"has 2 workers after 0\.2 s, but 3"):
        dg.Engine(client, workers=3, wait_seconds=0.2)


@pytest.mark.slow
def test_a_worker_that_shuts_down_in_mid_job_hands_its_tasks_over(client):
    a, out = np.ones((900, 900)), np.zeros((900, 900))
    with dg.Engine(client, BACKEND, memory_limit="256KiB") as engine:
        job = engine.submit("matmul", a, a, out=out, tasks=24)
        wait_until(out.any)
        # What Dask does on a closing worker, which the scheduler may still list for a while.
        leaving = list(client.nthreads())[:1]
        client.run(lambda dask_worker: dask_worker.extensions["distgemm"].close(), workers=leaving)
        assert np.all(job.result() == 900)
        assert job.report.retries >= 1


def test_a_worker_that_is_new_under_its_old_address_is_set_up_again(client):
    def as_new(dask_worker):
        dask_worker.extensions.pop("distgemm").close()

    with dg.Engine(client, BACKEND, wait_seconds=20) as engine:
        tokens = {profile.token for profile in session_of(engine).pool.members().values()}
        client.run(as_new)
        assert np.all(engine.matmul(np.ones((8, 8)), np.ones((8, 8)), tasks=4) == 8)
        assert {profile.token for profile in session_of(engine).pool.members().values()} - tokens


def test_an_engine_that_closes_while_a_worker_is_being_set_up_leaves_nothing_there(client):
    def open_slowly(seconds):
        measure = getattr(calibration.measure, "real", calibration.measure)
        calibration.measure = lambda *arguments: time.sleep(seconds) or measure(*arguments)
        calibration.measure.real = measure

    def workspaces(dask_worker):
        return sum(thread.name.startswith("distgemm-compute") for thread in threading.enumerate())

    wait_until(lambda: contexts(client) == 0)
    try:
        with dg.Engine(client, BACKEND) as engine:
            client.run(open_slowly, 1)
            session_of(engine).pool.supervisor.forget(next(iter(session_of(engine).pool.members())))
            session_of(engine).pool.refresh()
            wait_until(lambda: session_of(engine).pool.setup.opening)
            time.sleep(0.3)
        wait_until(lambda: not session_of(engine).pool.setup.joining)
    finally:
        client.run(open_slowly, 0)
    assert contexts(client) == 0 and not any(client.run(workspaces).values())


def test_a_killed_client_frees_the_workers(scheduler_file, client, tmp_path):
    code = f"""
        import sys, numpy as np, distgemm as dg
        engine = dg.Engine(sys.argv[1], {BACKEND!r}, memory_limit="128KiB")
        a = np.ones((3000, 3000))
        job = engine.submit("matmul", a, a)
        print("running", flush=True)
        job.result()
    """
    with python(code, tmp_path, scheduler_file) as process:
        assert process.stdout.readline() == "running\n"
        assert contexts(client) == 2
        process.kill()
    wait_until(lambda: contexts(client) == 0, 20)


@pytest.mark.slow
def test_a_cluster_object_and_the_callers_default_client(tmp_path):
    code = """
        import numpy as np, distgemm as dg
        from distributed import Client, LocalCluster, default_client

        with LocalCluster(n_workers=2, processes=False, dashboard_address="127.0.0.1:0") as cluster:
            mine, a = Client(cluster), np.ones((40, 40))
            with dg.Engine(cluster, "cpu") as engine:
                assert np.all(engine.matmul(a, a, tasks=4) == 40)
                assert engine.last_report.workers == 2
            tasks = cluster.scheduler.n_tasks
            assert np.all(dg.matmul(a, a, tasks=2) == 40)
            assert cluster.scheduler.n_tasks == tasks
            assert default_client() is mine
            mine.close()
        print("done")
    """
    assert output_of(python(code, tmp_path))[0] == "done\n"


def test_workers_out_of_the_clients_reach_get_all_through_dask(client, tmp_path, monkeypatch):
    def unreachable(self, start=IpcServer.__init__):
        start(self)
        self.close()

    monkeypatch.setattr(IpcServer, "__init__", unreachable)
    with dg.Engine(client, BACKEND) as engine:
        for seed in range(12):
            rng = np.random.default_rng(seed)
            case = (
                sparse.random_problem(rng, seed > 8)
                if seed % 2
                else conv.random_problem(rng, "conv")
            )
            (directory := tmp_path / str(seed)).mkdir()
            arguments = (case.op, case.operands, case.exact, case.dtype)
            got = run(rng, engine, directory, *arguments, **case.options)
            assert_each_close(got, case.exact, case.size)
        a = np.ones((300, 300), "f4")
        assert np.all(engine.matmul(a, a, tasks=4) == 300)
        assert engine.last_report.relayed_bytes == 3 * a.nbytes


def test_dask_spills_resident_chunks_and_brings_them_back(client, rng):
    """Each worker may hold 40 MiB, and gets 64."""

    def spilled(dask_worker):
        return len(getattr(dask_worker.data, "device_buffer", dask_worker.data).slow)

    def limit(size, dask_worker):
        fast = getattr(dask_worker.data, "device_buffer", dask_worker.data).fast
        fast.n, before = size, fast.n
        return before

    a, b = random(rng, (64, 1024, 1024), bfloat16), random(rng, (1024, 8), bfloat16)
    before = min(client.run(limit, 40 * 2**20).values())
    try:
        with dg.Engine(client, BACKEND) as engine:
            resident = engine.put(a, tasks=8)
            assert min(client.run(spilled).values()) >= 2
            assert_product(engine.matmul(resident, b)[::9], a[::9], b)
            assert engine.last_report.peer_bytes == 0
            assert np.array_equal(resident.get().view("u2"), a.view("u2"))
        wait_until(lambda: not held(client))
        assert max(client.run(spilled).values()) == 0
    finally:
        client.run(limit, before)


def test_chunks_that_dask_has_moved_are_found(client, rng):
    a = random(rng, (8, 300, 300))
    client.amm.stop()  # Dask's memory manager would drop the new replicas again
    with dg.Engine(client, BACKEND) as engine, contextlib.ExitStack() as afterwards:
        afterwards.callback(client.amm.start)
        resident = engine.put(a, tasks=4)
        wait_until(lambda: sum(map(len, client.has_what().values())) == 4)
        (first, keys), (second, _) = client.has_what().items()

        def evict(dask_scheduler):
            dask_scheduler.request_remove_replicas(first, keys, stimulus_id="test")

        def fetch(dask_scheduler):
            dask_scheduler.request_acquire_replicas(second, keys, stimulus_id="test")

        client.run_on_scheduler(fetch)
        wait_until(lambda: len(client.has_what()[second]) == 4)
        client.run_on_scheduler(evict)
        wait_until(lambda: len(held(client)) == 4)
        assert_product(engine.matmul(resident, resident), a, a)
        assert np.array_equal(resident.get(), a)


@pytest.mark.slow
def test_no_scheduler_at_the_address():
    with socket.socket() as reserved:  # bound, so that nobody else answers there
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(dg.BackendUnavailable, match="no Dask scheduler answers"):
            dg.Engine(f"tcp://127.0.0.1:{reserved.getsockname()[1]}")
