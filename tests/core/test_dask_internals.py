"""What core/dask_internals.py assumes of Dask and Tornado, checked on one real cluster.

CI runs this file against the oldest and the newest Dask that pyproject.toml allows. To allow a
newer one, install it, run the whole suite, and raise the bound.
"""

import asyncio
import importlib.util
import os
import secrets
import socket
import sys
import threading
import time
import urllib.request
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, Event, Nanny, Scheduler, SchedulerPlugin, Worker, get_worker
from distributed.protocol import deserialize, serialize
from distributed.scheduler import DEFAULT_EXTENSIONS
from tornado import web
from tornado.iostream import IOStream, SSLIOStream

import distgemm as dg
from distgemm.core import dask_internals as internals
from tests.support import BACKEND, wait_until

ABSENT_WORKER = "tls://absent:1"  # a name that is only looked up, never connected to


@pytest.fixture(scope="module")
def engine():
    """Not the suite's, because these tests leave handlers and routes behind."""
    with dg.Engine(backend=BACKEND, workers=2) as engine:
        yield engine


@pytest.fixture
def client(engine):
    return engine.client


@pytest.fixture
def worker(client):
    return min(client.nthreads())


@pytest.fixture
def key():
    return ("test", secrets.token_hex(4))


def on(client, worker, function, **options):
    """Return the result of `function(dask_worker)` on one worker."""
    return client.run(function, workers=[worker], **options)[worker]


def call(client, function, *arguments, **keywords):
    """Await `function(client, ...)` on the client's event loop."""

    async def awaited():
        return await function(client, *arguments, **keywords)

    return asyncio.run_coroutine_threadsafe(awaited(), internals.event_loop(client)).result(30)


def second_client(client):
    address = internals.scheduler_address(client)
    return Client(address, security=client.security, set_as_default=False)


def http_get(client, path):
    host, port = client.run_on_scheduler(
        lambda dask_scheduler: internals.http_address(dask_scheduler)
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{host}:{port}{path}") as response:
        return response.read().decode()


@pytest.mark.skipif("DISTGEMM_TEST_DASK" not in os.environ, reason="no version of Dask is named")
def test_every_process_has_the_version_of_dask_that_ci_means_to_test(client):
    versions = client.get_versions()
    for process in (versions["client"], versions["scheduler"], *versions["workers"].values()):
        packages = process["packages"]
        assert packages["dask"] == packages["distributed"] == os.environ["DISTGEMM_TEST_DASK"]


def test_a_job_runs_on_resident_chunks(engine):
    ones = engine.put(np.ones((64, 64)), tasks=4)
    assert np.all(engine.matmul(ones, ones, tasks=4) == 64)


def test_event_loops(client, worker):
    async def runs_on_it(dask_worker):
        return internals.event_loop(dask_worker) is asyncio.get_running_loop()

    loops = []
    assert internals.call_soon(client, lambda: loops.append(asyncio.get_running_loop()))
    wait_until(lambda: loops)
    assert loops == [internals.event_loop(client)]
    assert on(client, worker, runs_on_it)


def test_addresses(client):
    address = internals.scheduler_address(client)
    assert address == client.scheduler_info()["address"]
    assert internals.local_ip_towards(address) == "127.0.0.1"
    assert internals.dashboard_link("127.0.0.1", 8787) == "http://127.0.0.1:8787/status"


def test_a_workers_handler_is_called_directly_or_through_the_scheduler(client):
    first, second = client.nthreads()

    def install(dask_worker):
        internals.add_handlers(dask_worker, test_echo=lambda value: [value, dask_worker.address])

    async def ask_peer(dask_worker):
        return await internals.call_worker(dask_worker, second, "test_echo", value=1)

    client.run(install)
    for function in (internals.call_worker, internals.call_worker_via_scheduler):
        assert list(call(client, function, second, "test_echo", value=1)) == [1, second]
    assert list(on(client, first, ask_peer)) == [1, second]


def test_the_schedulers_handlers_and_extensions(client):
    def install(dask_scheduler):
        internals.add_handlers(dask_scheduler, test_double=lambda value: 2 * value)
        made = [internals.extension(dask_scheduler, "test", lambda _: object()) for _ in range(2)]
        return made[0] is made[1]

    assert client.run_on_scheduler(install)
    assert call(client, internals.call_scheduler, "test_double", value=2) == 4


def test_the_scheduler_tells_which_clients_it_has_and_which_have_left(client, worker):
    def client_ids():
        return client.run_on_scheduler(
            lambda dask_scheduler: [*internals.client_ids(dask_scheduler)]
        )

    def has_left(client_id):
        async def ask(dask_worker):
            return await internals.has_client_left(dask_worker, client_id)

        return on(client, worker, ask)

    with second_client(client) as other:
        assert other.id in client_ids()
        assert not has_left(other.id) and not has_left("unknown")
    wait_until(lambda: has_left(other.id))
    assert other.id not in client_ids()
    assert internals.scheduler_address(other) == ""


def test_a_running_task_is_assigned_and_pending_and_once_cancelled_unwanted(client, worker, key):
    def task():
        dask_worker = get_worker()
        Event(f"started-{key}").set()
        while internals.is_task_wanted(dask_worker, dask_worker.get_current_task()):
            time.sleep(0.01)
        Event(f"unwanted-{key}").set()

    future = client.submit(task, key=key, workers=[worker])
    assert Event(f"started-{key}", client).wait(30)
    assert key in map(tuple, call(client, internals.assigned_keys, worker))
    assert key in internals.pending_keys(client)
    assert internals.pending_keys(client, [key, "unknown"]) == [key]
    assert not Event(f"unwanted-{key}", client).is_set()
    future.release()
    assert Event(f"unwanted-{key}", client).wait(30)


def test_one_result_is_fetched_by_its_key(client, key):
    assert call(client, internals.fetch_result, key) == {}
    future = client.submit(abs, -3, key=key)
    assert future.exception() is None
    assert call(client, internals.fetch_result, key) == {key: 3}
    assert internals.pending_keys(client, [key]) == []


def stored(client, worker, key):
    """Return whether the worker knows the key, and its value there."""

    def look(dask_worker):
        return key in internals.known_keys(dask_worker), internals.get_data(dask_worker, key)

    return on(client, worker, look)


def test_data_that_is_put_on_a_worker_is_freed_without_the_scheduler(client, worker, key):
    on(client, worker, lambda dask_worker: internals.put_data(dask_worker, key, 5))
    assert stored(client, worker, key) == (True, 5)
    assert not call(client, internals.who_has, [key])[key]
    on(client, worker, lambda dask_worker: internals.free_data(dask_worker, [key]))
    assert stored(client, worker, key) == (False, None)


def test_all_workers_are_listed_with_their_names_and_hosts(client):
    listed = call(client, internals.listed_workers)
    assert listed.keys() == client.nthreads().keys()
    assert {(x["name"], x["host"]) for x in listed.values()} == {
        (f"{BACKEND}-{number}", "127.0.0.1") for number in range(2)
    }


def test_announced_data_lives_as_long_as_its_future(client, worker, key):
    on(client, worker, lambda dask_worker: internals.put_data(dask_worker, key, 5))
    future = internals.new_future(client, key)
    call(client, internals.announce_data, worker, {key: 123})
    assert future.result(30) == 5
    assert list(call(client, internals.who_has, [key])[key]) == [worker]
    assert client.nbytes([key], summary=False) == {key: 123}
    future.release()
    wait_until(lambda: stored(client, worker, key) == (False, None))


def test_data_announced_for_a_worker_that_has_left_is_lost(client, key):
    future = internals.new_future(client, key)
    call(client, internals.announce_data, ABSENT_WORKER, {key: 1})
    assert future.status == "lost"


@pytest.mark.skipif(BACKEND != "cpu", reason="for CPU workers")
def test_a_worker_without_dask_cuda_has_nothing_to_spill_from_a_device(client, worker):
    assert not on(client, worker, lambda dask_worker: internals.spill_from_device(dask_worker))


def test_a_nannys_environment_can_be_changed_before_its_worker_starts():
    async def seen():
        local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        async with Scheduler(dashboard=False, **local) as scheduler:
            nanny = Nanny(scheduler.address, nthreads=1, env={"DISTGEMM_MARK": "old"}, **local)
            internals.set_environment(nanny, {"DISTGEMM_MARK": "new"})
            async with (
                nanny,
                Client(scheduler.address, asynchronous=True, set_as_default=False) as own,
            ):
                return await own.run(os.getenv, "DISTGEMM_MARK")

    assert list(asyncio.run(seen()).values()) == ["new"]


@pytest.mark.gpu
def test_dask_cuda_spills_from_the_device_on_request(client, worker, key):
    def spill_all(dask_worker):
        import cupy

        internals.put_data(dask_worker, key, cupy.ones(8))
        spills = sum(iter(lambda: internals.spill_from_device(dask_worker), False))
        total = float(internals.get_data(dask_worker, key).sum())
        internals.free_data(dask_worker, [key])
        return spills > 0, total

    assert on(client, worker, spill_all) == (True, 8)


def test_a_worker_under_a_nanny(client, worker):
    def describe(dask_worker):
        facts = (internals.has_nanny, internals.thread_count, internals.is_closing)
        return [fact(dask_worker) for fact in facts]

    assert on(client, worker, describe) == [True, client.nthreads()[worker], False]
    pids = client.run(
        lambda dask_worker: internals.worker_pid(dask_worker), workers=[worker], nanny=True
    )
    assert list(pids.values()) == [on(client, worker, os.getpid)]


def test_a_worker_without_a_nanny_has_a_limit_sends_metrics_and_closes_extensions(client):
    async def lifetime(dask_scheduler):
        class Extension:
            def __init__(self, worker):
                self.close = lambda: facts.update(closing=internals.is_closing(worker))

        options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tls"}
        options |= {"security": dask_scheduler.security, "nthreads": 1, "name": "extra"}
        async with Worker(dask_scheduler.address, memory_limit=2**31, **options) as worker:
            internals.extension(worker, "test", Extension)
            internals.add_metric(worker, "test", lambda: 7)
            await worker.heartbeat()
            metrics = internals.worker_metrics(dask_scheduler, "test")
            facts = {
                "metrics": [(at == worker.address, name, x) for at, name, x in metrics if x],
                "named": "extra" in internals.worker_names(dask_scheduler),
                "limit": internals.memory_limit_bytes(worker),
                "nanny": internals.has_nanny(worker),
            }
        return [facts]

    (facts,) = client.run_on_scheduler(lifetime)
    assert [tuple(metric) for metric in facts.pop("metrics")] == [(True, "extra", 7)]
    assert facts == {"named": True, "limit": 2**31, "nanny": False, "closing": True}


def test_streams_batch_until_told_not_to(client):
    """The embedded cluster has told its own already. A client of Dask's own is left alone."""

    def unbatch(dask_scheduler, peer):
        before = dask_scheduler.client_comms[peer].interval
        for name in (peer, "unknown"):
            internals.unbatch_scheduler(dask_scheduler, name)
        to_workers = [stream.interval for stream in dask_scheduler.stream_comms.values()]
        return [before > 0, dask_scheduler.client_comms[peer].interval, max(to_workers)]

    with second_client(client) as other:
        assert other.scheduler_comm.interval > 0
        internals.unbatch_client(other)
        assert other.scheduler_comm.interval == 0
        assert list(client.run_on_scheduler(unbatch, peer=other.id)) == [True, 0, 0]
        assert other.submit(abs, -1).result(30) == 1
    assert not any(client.run(lambda dask_worker: dask_worker.batched_stream.interval).values())


def test_the_lean_scheduler_keeps_no_spans_and_accepts_heartbeats(client):
    async def heartbeat(dask_worker):
        await dask_worker.heartbeat()

    assert {"stealing", "spans"} <= DEFAULT_EXTENSIONS.keys()
    assert "stealing" not in internals.lean_scheduler_extensions()
    assert client.submit(abs, -2).result(30) == 2
    client.run(heartbeat)  # which raises what the scheduler does
    assert not client.run_on_scheduler(
        lambda dask_scheduler: bool(dask_scheduler.extensions["spans"])
    )


def test_added_routes_come_before_dasks_own(client):
    def install(dask_scheduler):
        class Replaced(web.RequestHandler):
            def get(self):
                self.write("replaced")

        internals.add_routes(dask_scheduler, [("/health", Replaced)])

    assert http_get(client, "/health") == "ok"
    client.run_on_scheduler(install)
    assert http_get(client, "/health") == "replaced"


def test_dasks_metrics_handler_is_found_and_extended(client):
    text = http_get(client, "/metrics")
    assert "dask_scheduler_workers" in text and "distgemm_" in text


def test_the_prefix_of_dasks_routes_is_found(client):
    async def prefixes(dask_scheduler):
        options = {"host": "127.0.0.1", "port": 0, "dashboard_address": "127.0.0.1:0"}
        async with type(dask_scheduler)(http_prefix="/a/b", dashboard=False, **options) as other:
            return [internals.http_prefix(dask_scheduler), internals.http_prefix(other)]

    assert list(client.run_on_scheduler(prefixes)) == ["", "/a/b"]


@pytest.mark.skipif(not importlib.util.find_spec("bokeh"), reason="needs Bokeh")
def test_dasks_dashboard_loads_on_demand_and_links_to_our_page(client):
    def is_loaded():
        return "distributed.dashboard.scheduler" in sys.modules

    assert not client.run_on_scheduler(is_loaded)
    assert 'href="distgemm"' in http_get(client, "/status")


def test_the_wrapped_methods_carry_a_tls_connection(client, monkeypatch):
    called = set()

    def noting(method):
        def wrapper(*arguments, **keywords):
            called.add(wrapper)
            return method(*arguments, **keywords)

        return wrapper

    methods = [(SSLIOStream, "read_from_fd"), (SSLIOStream, "write_to_fd"), (IOStream, "start_tls")]
    for owner, name in methods:
        monkeypatch.setattr(owner, name, getattr(owner, name))  # to be restored afterwards
    internals.wrap_tls_io(noting)
    internals.wrap_tls_start(noting)
    second_client(client).close()
    assert called == {getattr(owner, name) for owner, name in methods}


def test_dask_arrays_show_their_chunks_class_and_their_sources():
    class Source:
        shape, dtype, ndim = (4, 4), np.dtype("f4"), 2

        def __getitem__(self, index):
            return np.ones(self.shape, self.dtype)[index]

    source = Source()
    for inline in (False, True):
        array = da.from_array(source, 2, name=False, inline_array=inline).T + 1
        assert any(item is source for item in internals.graph_constants(array))
    prototype = internals.chunk_prototype(array)
    assert (type(prototype), prototype.size) == (np.ndarray, 0)


def test_an_array_class_computes_on_its_client():
    def get(graph, keys, **options):
        requests.append(keys)
        return dask.get(graph, keys, **options)

    requests, ones = [], da.ones(2)
    array_class = internals.array_class_on(SimpleNamespace(get=get))
    assert array_class(ones.dask, ones.name, ones.chunks, ones.dtype).compute().tolist() == [1, 1]
    assert len(requests) == 1


def test_a_client_that_nobody_answers_leaves_no_thread():
    """A worker's host may try for an hour to reach its scheduler."""
    before = set(threading.enumerate())
    with socket.socket() as silent, pytest.raises(OSError, match="Timed out"):
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        internals.start_client(address, timeout=0.05, set_as_default=False)
    assert "IO loop" not in {thread.name for thread in set(threading.enumerate()) - before}


def test_a_graph_is_pickled_under_a_lock_that_can_be_let_go(client):
    def is_free():
        def try_lock():
            if taken := client._refcount_lock.acquire(timeout=0.2):
                client._refcount_lock.release()
            found.append(taken)

        (thread := threading.Thread(target=try_lock)).start()
        thread.join()

    class Probe:
        def __reduce__(self):
            is_free()
            with internals.outside_graph_lock(client):
                is_free()
            return int, ()

    found = []
    assert client.submit(abs, Probe(), pure=False).result() == 0
    assert found[-2:] == [False, True]


def test_the_scheduler_unpickles_a_graph_and_a_plugin_places_its_tasks(client, key):
    first, second = sorted(client.nthreads())

    class Plugin(SchedulerPlugin):
        def __init__(self, scheduler):
            self.scheduler = scheduler

        def transition(self, changed, start, finish, *_, **__):
            if finish != "waiting":
                return
            for task in internals.tasks_made_ready(self.scheduler, changed):
                inputs = [x[1:] for x in internals.inputs_of(task)]
                if inputs == [(key, 1000, {first}, 1)]:
                    internals.prefer_workers(task, {second})

    def install():
        scheduler = internals.scheduler_of(key)
        if scheduler is not None and internals.scheduler_of("absent") is None:
            scheduler.add_plugin(Plugin(scheduler), name="probe", idempotent=True)

    class Probe:
        def __reduce__(self):
            return install, ()

    data = client.submit(np.zeros, 1000, "u1", key=key, workers=[first])
    wait_until(data.done)
    placed = client.submit(lambda *_: get_worker().address, data, Probe(), pure=False)
    assert placed.result() == second


def test_serializers_can_be_wrapped(monkeypatch):
    for name in ("dask", "cuda"):  # which are put back afterwards
        monkeypatch.setitem(internals.families, name, internals.families[name])
    marked = np.arange(3, dtype="u2")
    internals.wrap_serializers(lambda x: "i2" if x is marked else None, np.ndarray.view)
    got, other = (deserialize(*serialize(x)) for x in (marked, marked.copy()))
    assert (got.dtype, other.dtype, got.tolist()) == ("i2", "u2", [0, 1, 2])
