"""Jobs on hosts that share neither files nor memory. test_hosts.py runs these."""

import os
import shutil
import socket
import threading
import time

import h5py
import numpy as np
import psutil
import pytest
import zarr
from distributed import Client

import distgemm as dg
from distgemm.api.engine import session_of
from distgemm.api.request import make_request
from distgemm.api.resident import operand_of
from distgemm.core.events import TaskDone
from distgemm.core.geometry import index
from distgemm.runtime.cluster import standing
from tests.ops.conv import reference as conv
from tests.ops.spmm import reference as sparse
from tests.runtime.cluster.hosts import SCHEDULER, Host, Network, ip
from tests.support import (
    BACKEND,
    assert_close,
    assert_product,
    held,
    python,
    random,
    saved,
    wait_until,
    wide,
)
from tests.support.places import assert_each_close, run, values_of
from tests.support.shards import sharded
from tests.support.workloads import LIMIT, workload

MiB = 2**20


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    network = Network(tmp_path_factory.mktemp("hosts"))
    try:
        network.workers = [network.worker(), network.worker()]
        yield network
    finally:
        network.close()


@pytest.fixture(scope="module")
def client(network):
    with Client(SCHEDULER, set_as_default=False, timeout=100) as client:
        client.wait_for_workers(2, timeout=100)
        yield client


@pytest.fixture
def engine(client):
    with dg.Engine(client, BACKEND, memory_limit="4MiB") as engine:
        yield engine
    wait_until(lambda: not held(client))


@pytest.fixture
def disk(network, request):
    (path := network.disk / request.node.name).mkdir()
    yield path
    shutil.rmtree(path)


def test_the_hosts_are_apart(engine, client, disk):
    paths = [disk / "mark", "/dev/shm/mark"]
    for path in paths:
        open(path, "w").close()
    assert list(client.run(lambda: any(map(os.path.exists, paths))).values()) == [False, False]
    assert not any(profile.reaches_client for profile in session_of(engine).pool.members().values())


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("in_files", [False, True])
def test_each_panel_of_each_workload_leaves_the_client_once(engine, client, disk, rng, in_files):
    def check(op, operands, exact, extra_bytes=0, **options):
        placed, out = operands, None
        if in_files:
            placed, out = [disk / f"{op}{number}" for number in range(2)], disk / "out.npy"
            for path, operand in zip(placed, operands, strict=True):
                with open(path, "wb") as file:
                    operand.save(path) if isinstance(operand, dg.BlockEll) else np.save(
                        file, operand
                    )
        result = getattr(engine, op)(*placed, out=out, tasks=8, **options)
        assert_close(np.load(out) if in_files else result, exact, "f4")
        report = engine.last_report
        once = sum(getattr(x, "nbytes", extra_bytes) for x in operands) + exact.size * 4
        assert report.workers == 2
        assert once <= report.relayed_bytes < 1.01 * once
        assert report.peer_bytes
        wait_until(lambda: not held(client))

    a, b = random(rng, (1500, 1200)), random(rng, (1200, 1400))
    check("matmul", (a, b), wide(a) @ b)
    assert engine.last_report.traffic_bytes > 1.3 * engine.last_report.relayed_bytes
    x, w = random(rng, (64, 64, 20, 20)), random(rng, (32, 64, 3, 3))
    windows = np.lib.stride_tricks.sliding_window_view(wide(x), (3, 3), (2, 3))
    check("conv", (x, w), np.einsum("ncyxij,fcij->nfyx", windows, w, optimize=True))
    a *= np.kron(rng.random((75, 60)) < 0.3, np.ones((20, 20), "f4"))
    matrix = dg.BlockEll.from_dense(a, 20)
    check("spmm", (matrix, b), wide(a) @ b, matrix.blocks * 20 * 20 * 4)


@pytest.mark.thorough
def test_random_problems_in_every_kind_of_place(engine, disk, network):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        problem = (
            sparse.random_problem(rng, False) if seed % 2 else conv.random_problem(rng, "conv")
        )
        # The tasks of a lazy result have no client to turn to, so their files are shared ones.
        for directory in (disk, network.directory):
            (place := directory / str(seed)).mkdir()
            arguments = (problem.op, problem.operands, problem.exact, problem.dtype)
            try:
                got = run(np.random.default_rng(seed), engine, place, *arguments, **problem.options)
                break
            except dg.JobFailed as error:
                assert "lazy result" in str(error)
        assert_each_close(got, problem.exact, problem.size)


def test_workers_use_a_shared_file_system_directly(engine, network, rng):
    a = random(rng, (600, 600))
    path = saved(network.directory / "a.npy", a)
    out = engine.matmul(path, np.load(path, "r"), out=network.directory / "c.zarr", tasks=4)
    assert_product(zarr.open(out, mode="r")[...], a, a)
    assert (engine.last_report.workers, engine.last_report.relayed_bytes) == (2, 0)


def test_only_the_client_writes_a_memmap_on_a_shared_file_system(engine, network, rng):
    """The client's pages would not show what another host has written."""
    a = random(rng, (600, 600))
    path = saved(network.directory / "a.npy", a)
    out = np.load(saved(network.directory / "mapped.npy", 0 * a), "r+")
    assert_product(engine.matmul(path, path, out=out, tasks=4), a, a)
    assert (engine.last_report.workers, engine.last_report.relayed_bytes) == (2, out.nbytes)


def test_a_path_with_other_contents_on_a_worker_is_not_used(engine, network, disk):
    def write(directory, value):
        directory.mkdir(exist_ok=True)
        values = np.ones((300, 300))
        values[150, 150] = value
        np.save(directory / "a.npy", values)
        np.save(directory / "out.npy", values)
        zarr.create_array(directory / "a.zarr", data=values, chunks=(100, 100))
        with h5py.File(directory / "a.h5", "w") as file:
            file.create_dataset("a", data=values, chunks=(100, 100))
        for path in directory.rglob("*"):
            os.utime(path, ns=(0, 0))
        return values

    values, impostor = write(disk, 2), network.workers[0].disk / disk.name
    write(impostor, 3)  # and the other worker has none
    for a in (disk / "a.npy", np.load(disk / "a.npy", "r"), disk / "a.zarr", f"{disk}/a.h5:a"):
        for out in (
            np.load(disk / "out.npy", "r+"),
            zarr.create_array(disk / "c", shape=(300, 300), dtype="f8", overwrite=True),
        ):
            engine.matmul(a, a, out=out, tasks=8)
            assert engine.last_report.workers == 2
            assert np.array_equal(out[...], values @ values)
    assert np.load(impostor / "out.npy")[150, 150] == 3


def test_shards_come_from_the_client_only_if_workers_lack_them(engine, network, disk, rng):
    a, w = random(rng, (600, 64)), engine.put(random(rng, (64, 8)))
    sharded(network.workers[0].disk / disk.name, -a, [5] * 120)  # under the client's paths
    for directory, way in [(disk, "relay"), (network.directory / "shards", "file")]:
        pattern = sharded(directory, a, [5] * 120)
        for given, values in [(pattern, a), (dg.open(pattern)[103:422], a[103:422])]:
            assert_product(engine.matmul(given, w, tasks=4), values, w.get())
            assert {"relay", "file"} & set(engine.last_report.transports["a"]) == {way}


def test_equal_numbers_and_times_prove_nothing_on_two_disks(network, disk):
    from dataclasses import replace

    from distgemm.operands.files.origins import Origin

    path = saved(disk / "a.npy", np.ones(3))
    origin = Origin.of(str(path))
    origin.check()
    for other in (
        replace(origin, boot_id="another host"),
        replace(origin, device=origin.device + 1),
    ):
        with pytest.raises(dg.JobFailed, match="is not the client's file"):
            other.check()


def test_a_resident_chain_moves_nothing_through_the_client(engine, rng):
    a = random(rng, (800, 800)) / 30
    resident = engine.put(a)
    result = engine.matmul(engine.matmul(resident, resident, keep=True), resident, keep=True)
    assert (engine.last_report.workers, engine.last_report.relayed_bytes) == (2, 0)
    assert_close(result.get(), wide(a) @ a @ a, "f4")


def test_views_fetch_only_their_own_elements_from_another_host(engine, rng):
    a = random(rng, (800, 801))
    resident = engine.put(a)
    for change in (lambda x: x[:, 5:70].T, lambda x: x.reshape(400, -1)[3:, :65].T):
        view = change(resident)
        assert_product(engine.matmul(view.T, view, tasks=4), change(a).T, change(a))
        assert 0 < engine.last_report.peer_bytes <= 8 * view.nbytes


def test_the_clients_memory_is_bounded(client, network, disk):
    a = np.lib.format.open_memmap(disk / "a.npy", "w+", "f4", (1200, 4096, 32))
    a[::100] = 1
    del a
    process, peak, done = psutil.Process(), [], threading.Event()

    def watch():
        while not done.wait(0.01):
            peak.append(process.memory_info().rss)

    with dg.Engine(client, BACKEND, memory_limit="64MiB") as engine:
        before = process.memory_info().rss
        threading.Thread(target=watch).start()
        try:
            engine.matmul(disk / "a.npy", np.ones((32, 32), "f4"), out=disk / "c.npy")
        finally:
            done.set()
        assert engine.last_report.relayed_bytes > 1200 * MiB
    assert max(peak) - before < 250 * MiB
    assert np.load(disk / "c.npy", "r")[::50, -1, -1].tolist() == [32, 0] * 12


@pytest.mark.slow
def test_workers_that_only_the_scheduler_can_reach(network, client, rng):
    a = random(rng, (700, 700))
    for worker in network.workers:
        ip(f"route add unreachable {worker.ip}")
    try:
        with dg.Engine(SCHEDULER, BACKEND, memory_limit="4MiB") as engine:
            assert_product(engine.matmul(a, a, tasks=4), a, a)
            assert list(session_of(engine).pool.link.behind_scheduler.values()) == [True, True]
    finally:
        for worker in network.workers:
            ip(f"route del unreachable {worker.ip}")


@pytest.mark.thorough
def test_a_slow_worker_does_less_and_one_that_joins_with_less_memory_helps(network, client, rng):
    def slow_down(seconds, dask_worker):
        import time

        for context in dask_worker.extensions["distgemm"].values():
            run = type(context.pipeline).run.__get__(context.pipeline)
            context.pipeline.run = lambda *arguments, run=run: (
                time.sleep(seconds) or run(*arguments)
            )

    a, done = random(rng, (1500, 1500)), []
    with dg.Engine(client, BACKEND, memory_limit="12MiB") as engine:
        expected = engine.matmul(a, a, tasks=200)
        slow, fast = client.nthreads()
        client.run(slow_down, 2, workers=[slow])
        client.run(slow_down, 0.3, workers=[fast])
        planned = engine.last_report.peak_bytes
        allowed = session_of(engine).pool.budget.working_bytes
        session_of(engine).pool.budget.working_bytes = lambda *arguments: {  # as on a smaller GPU
            worker: size if worker in (slow, fast) else planned // 2
            for worker, size in allowed(*arguments).items()
        }
        job = session_of(engine).new_job(make_request("matmul", (a, a), {"tasks": 200}))
        job.rounds.emit = lambda event, emit=job.rounds.emit: done.append(event) or emit(event)
        host = network.worker()

        def newcomer():
            return next((address for address in client.nthreads() if host.ip in address), None)

        session_of(engine).run_to_end(job)
        assert job.result().tobytes() == expected.tobytes()
        by_worker = {
            worker: [e.usage for e in done if isinstance(e, TaskDone) and e.worker == worker]
            for worker in client.nthreads()
        }
        assert 0 < len(by_worker[slow]) < len(by_worker[fast]) / 2
        assert 0 < max(usage.peak_bytes for usage in by_worker[newcomer()]) <= planned // 2
        assert job.report.tasks_shrunk == len(by_worker[newcomer()])
    host.kill()
    wait_until(lambda: len(client.nthreads()) == 2)


@pytest.mark.thorough
def test_a_host_that_dies_with_panels_that_others_need(engine, client, network, rng):
    a, out = random(rng, (2500, 2500)), np.zeros((2500, 2500), "f4")
    job = engine.submit("matmul", a, a, out=out, tasks=100)
    wait_until(lambda: out.any() and all(client.has_what().values()))
    network.workers[0].kill()
    assert_product(job.result(), a, a)
    assert job.report.retries


@pytest.mark.slow
def test_a_worker_that_is_cut_off_costs_its_tasks_and_is_used_again(client, network):
    host = network.worker()
    host.join(client)
    work, out = workload("gemm", tasks=60).in_files(network.directory), network.directory / "c.npy"
    with dg.Engine(client, BACKEND, memory_limit=LIMIT, silence_seconds=4) as engine:
        expected, link = work.bits(engine, out=out), f"link set v{host.ip.rpartition('.')[2]}"
        everyone = set(client.nthreads())
        work.disturbed(engine, lambda _: ip(f"{link} down"), out=out)
        assert (np.load(out).tobytes(), bool(engine.last_report.retries)) == (expected, True)
        # The job ends as soon as the other worker has repeated the tasks, which can be sooner.
        wait_until(lambda: set(session_of(engine).pool.present()) != everyone, 100)
        ip(f"{link} up")
        wait_until(lambda: set(session_of(engine).pool.members(fresh=True)) == everyone, 100)

        def uses_everyone():
            """Until TCP has sent again what was lost, others repeat the worker's tasks."""
            assert work.bits(engine, out=out) == expected
            return engine.last_report.workers == len(everyone)

        wait_until(uses_everyone, 60)
    host.leave(client)


@pytest.mark.slow
def test_a_worker_that_freezes_with_a_result_holds_up_no_other(client, network):
    def freeze_when_asked(dask_worker):
        def get_data(comm, **arguments):
            time.sleep(60 * os.path.exists(flag))
            return dask_worker.get_data(comm, **arguments)

        dask_worker.handlers["get_data"] = get_data

    def pause():  # so that the client hears of several workers' tasks at once
        open(flag, "w").close()
        time.sleep(1)

    host, flag = network.worker(), str(network.directory / "freeze")
    host.join(client)
    client.run(freeze_when_asked, workers=host.addresses(client))
    work, out = workload("gemm", tasks=60).in_files(network.directory), network.directory / "c.npy"
    try:
        with dg.Engine(client, BACKEND, memory_limit=LIMIT, silence_seconds=4) as engine:
            expected, start = work.bits(engine, out=out), time.monotonic()
            work.disturbed(engine, lambda _: client.run_on_scheduler(pause), out=out)
            assert time.monotonic() - start < 30
            assert (np.load(out).tobytes(), bool(engine.last_report.retries)) == (expected, True)
    finally:
        host.leave(client)


def test_workers_forget_a_client_that_is_killed_on_another_host(client, tmp_path):
    def contexts(dask_worker):
        return len(dask_worker.extensions["distgemm"])

    code = f"""
        import numpy as np, distgemm as dg
        engine = dg.Engine({SCHEDULER!r}, {BACKEND!r}, memory_limit="128KiB", silence_seconds=3)
        a = engine.put(np.ones((2000, 2000)))
        job = engine.submit("matmul", a, a, keep=True)
        print("running", flush=True)
        job.result()
    """
    with python(code, tmp_path) as other:
        assert other.stdout.readline() == "running\n"
        wait_until(lambda: any(client.processing().values()))
        other.kill()
    wait_until(lambda: not any(client.run(contexts).values()) and not held(client))


@pytest.mark.slow
def test_a_standing_cluster_spans_hosts_under_tls_and_keeps_its_dashboard_at_home(network, rng):
    file, a = str(network.directory / "scheduler.json"), random(rng, (500, 500))
    one = ("--backend", BACKEND, "--workers=1")
    head = Host(network, ["cluster", "--host=auto", *one], "distgemm")
    other = Host(network, ["cluster", "join", *one], "distgemm")
    assert standing.wait_for(file, 2, 2, 100) == (2, 2)
    with dg.Engine(file, BACKEND) as engine:
        places = {address.rpartition(":")[0] for address in engine.client.nthreads()}
        assert places == {f"tls://{head.ip}", f"tls://{other.ip}"}
        assert_product(engine.matmul(a, a, tasks=8), a, a)
        assert engine.last_report.workers == 2
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(
                (head.ip, engine.client.scheduler_info()["services"]["dashboard"])
            )
    standing.stop(file)
    assert [host.process.wait(60) for host in (head, other)] == [0, 0]


@pytest.mark.slow
def test_a_panel_crosses_the_network_once_for_each_host(network, rng):
    """Two hosts have two workers each, and the client is on a third."""
    file, two = str(network.directory / "pairs.json"), ("--backend", BACKEND, "--workers=2")
    hosts = [
        Host(network, ["cluster", "--host=auto", *two, "--scheduler-file", file], "distgemm"),
        Host(network, ["cluster", "join", file, *two], "distgemm"),
    ]
    assert standing.wait_for(file, 2, 4, 100) == (2, 4)
    a, b = random(rng, (1536, 1536)), random(rng, (1536, 1536))
    exact = wide(a) @ b

    def received_over_needed(engine, *operands, **options):
        """Run a product, and compare the bytes that enter the hosts with those that must."""
        plan, events = engine.plan("matmul", *operands, tasks=4, **options), []
        request = make_request("matmul", operands, options)
        job = session_of(engine).new_job(request, plan, listeners=[events.append])
        before = sum(host.bytes_received() for host in hosts)
        session_of(engine).run_to_end(job)
        received = sum(host.bytes_received() for host in hosts) - before
        assert_close(values_of(job.result()), exact, "f4")
        assert (job.report.workers, plan.hosts, job.report.retries) == (4, 2, 0)
        done = [event for event in events if isinstance(event, TaskDone)]
        needed = sum(_bytes_needed(host.ip, plan, done, operands) for host in hosts)
        print(f"{received / needed:.3f} of {needed} bytes: {job.report}")
        return received / needed

    for limit in (None, "4MiB"):
        # With such patience, a busy machine makes no task overdue.
        with dg.Engine(file, BACKEND, memory_limit=limit, silence_seconds=900) as engine:
            assert 1 <= received_over_needed(engine, a, b) < 1.2
            assert engine.last_report.relayed_bytes == 3 * a.nbytes
            residents = engine.put(a), engine.put(b)
            assert 1 <= received_over_needed(engine, *residents, keep=True) < 1.2
            assert received_over_needed(engine, *residents, keep=True) < 0.05
    with dg.Engine(file, BACKEND) as engine:
        before = sum(host.bytes_received() for host in hosts)
        engine.put(b, replicate=True)
        assert 2 < (sum(host.bytes_received() for host in hosts) - before) / b.nbytes < 2.2
    standing.stop(file)


def _bytes_needed(ip, plan, done, operands):
    """Return the size of what a host's tasks have read of both factors, but for what it holds."""
    is_computed, total = np.zeros(plan.op.output.shape, bool), 0
    for event in filter(lambda event: f"//{ip}:" in event.worker, done):
        for box in plan.schedule.boxes(plan.tiles_of(event.task)):
            is_computed[index(box)] = True
    for side, operand in enumerate(operands):
        is_read = np.broadcast_to(is_computed.any(1 - side, keepdims=True), operand.shape).copy()
        if isinstance(operand, dg.Resident):
            ref = operand_of("a", operand).chunk_refs.ref
            for number in range(ref.chunks.count):
                is_read[index(ref.chunks.box(number))] &= f"//{ip}:" not in ref.holder(number)
        total += int(is_read.sum()) * operand.dtype.itemsize
    return total
