"""The one cluster that the functions use in a program and in its children of `multiprocessing`."""

import contextlib
import json
import os
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import distgemm as dg
from distgemm.api.functions import _DefaultEngine
from distgemm.core.units import MiB
from distgemm.runtime.cluster import credentials, members, sharing
from distgemm.runtime.cluster.members import Members
from distgemm.runtime.cluster.sharing import SharedCluster
from distgemm.runtime.worker.turns import Turns
from distgemm.transport import wire
from tests.support import BACKEND, output_of, python, wait_until
from tests.support.workloads import alive

PROGRAM = """
    import json, multiprocessing, os, signal, sys, time
    import numpy as np, psutil
    import distgemm as dg
    from distgemm.api import functions

    def product(n):
        a = np.full((200, 200), n, "f4")
        assert np.all(dg.matmul(a, a, tasks=2) == 200 * n * n)
        return functions._engine.client.run_on_scheduler(os.getpid)

    def for_ever():
        while True:
            product(1)

    def family(host):
        return [host, *(x.pid for x in psutil.Process(host).children(recursive=True))]

    if __name__ == "__main__":
        context = multiprocessing.get_context(sys.argv[1])
"""


def run_and_check_nothing_is_left(tmp_path, code, method):
    """Run a program that prints the processes of its clusters."""
    with tempfile.TemporaryDirectory() as temporary:  # tmp_path can be too long for a socket
        out, err = output_of(python(PROGRAM + code, tmp_path, method, env={"TMPDIR": temporary}))
        assert err == ""
        for pid in json.loads(out):
            with contextlib.suppress(psutil.NoSuchProcess):
                wait_until(lambda pid=pid: not alive([psutil.Process(pid)]))
        assert not [name for name in os.listdir(temporary) if name.startswith("distgemm")]


THOROUGH = [pytest.param(x, marks=pytest.mark.thorough) for x in ("spawn", "forkserver")]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", *THOROUGH])
def test_a_pool_shares_one_cluster_that_outlives_the_child_that_started_it(tmp_path, method):
    code = """
        with context.Pool(3) as pool:
            (host,) = set(pool.map(product, range(6), 1))
            assert product(7) == host
            starter = psutil.Process(host).ppid()
            assert starter in [child.pid for child in multiprocessing.active_children()]
        assert not psutil.pid_exists(starter)
        with context.Pool(1) as pool:  # after the parent has an engine
            assert pool.apply(product, [8]) == product(9) == host
        print(json.dumps(family(host)))
    """
    run_and_check_nothing_is_left(tmp_path, code, method)


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_may_be_killed_at_any_moment(tmp_path, method):
    code = """
        first = context.Process(target=for_ever)
        first.start()
        while not (started := psutil.Process(first.pid).children()):
            time.sleep(0.01)
        with context.Pool(2) as pool:
            hosts = pool.map_async(product, range(4), 1)
            first.kill()  # while its cluster starts
            (host,) = set(hosts.get(100))
            for pause in (2, 3, 4):
                busy = context.Process(target=for_ever)
                busy.start()
                hosts = pool.map_async(product, range(20), 1)
                time.sleep(pause)
                busy.kill()
                assert set(hosts.get(100)) == {host} == set(pool.map(product, range(4), 1))
            print(json.dumps([started[0].pid, *family(host)]))
            pool.close()
            pool.join()
        while os.listdir(os.environ["TMPDIR"]):  # it ends although this program goes on
            time.sleep(0.1)
    """
    run_and_check_nothing_is_left(tmp_path, code, method)


@pytest.mark.thorough
def test_a_child_goes_on_after_the_parent_that_started_the_cluster(tmp_path):
    code = """
        def outlast(parent, host, joined):
            assert product(2) == host
            joined.set()
            while os.getppid() == parent:
                time.sleep(0.01)
            time.sleep(1)
            assert product(3) == host
            print(json.dumps(family(host)), flush=True)

        joined = context.Event()
        context.Process(target=outlast, args=(os.getpid(), product(1), joined)).start()
        joined.wait()
        os._exit(0)
    """
    run_and_check_nothing_is_left(tmp_path, code, "fork")


def test_engines_that_share_workers_keep_to_one_memory_limit_together(engine):
    def watch(dask_worker):
        """Note the working memory of the engines that take turns, whenever one has grown."""
        contexts, dask_worker.totals = dask_worker.extensions["distgemm"], []
        pipelines = [x.pipeline for x in contexts.values() if x.pipeline._turns]
        for pipeline in pipelines:

            def noting(message, original=pipeline._new_workspace):
                workspace = original(message)
                dask_worker.totals.append([x.working_bytes for x in pipelines])
                return workspace

            pipeline._new_workspace = noting

    def multiply(own, n):
        a = np.full((700, 700), n, "f4")
        return all(np.all(own.matmul(a, a, tasks=4) == 700 * n * n) for _ in range(2))

    limit_bytes = (2 if BACKEND == "cpu" else 6) * MiB
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(3) as threads:
        engines = [
            stack.enter_context(_DefaultEngine(engine.client, BACKEND, memory_limit=limit_bytes))
            for _ in range(3)
        ]
        engine.client.run(watch)
        assert all(threads.map(multiply, engines, range(3)))
        by_worker = engine.client.run(lambda dask_worker: vars(dask_worker).pop("totals"))
    totals = np.concatenate([x for x in by_worker.values() if x])
    assert totals.sum(axis=1).max() <= limit_bytes < totals.max(axis=0).sum()


class Idle:
    working_bytes = 0


def test_turns_go_in_order_and_a_cancelled_task_gives_its_place_up():
    turns, first, second, order = Turns(), Idle(), Idle(), []

    def take(name, holder, check=lambda: None):
        with turns.taken(holder, 0, check):
            order.append(name)

    def cancelled():
        raise dg.JobCancelled("no more")

    with ThreadPoolExecutor(2) as threads, turns.taken(first, 0, cancelled):
        with pytest.raises(dg.JobCancelled):
            take("cancelled", second, cancelled)
        take("beside its own engine's", first)
        for name, holder in (("second", second), ("first again", first)):
            threads.submit(take, name, holder, (waits := threading.Event()).set)
            assert waits.wait(30)
    assert order == ["beside its own engine's", "second", "first again"]


@pytest.fixture
def served(tmp_path):
    """The socket of a cluster that has no workers, and the thread that serves it."""
    credentials.create(str(tmp_path))
    with wire.new_socket() as listener:
        listener.bind(sharing.socket_name("cpu", ["none"]))
        listener.listen()
        service = Members(os.dup(listener.fileno()))
    service.announce("tls://127.0.0.1:1", str(tmp_path))
    (thread := threading.Thread(target=service.serve, daemon=True)).start()
    yield thread
    thread.join(30)
    for own in (service._listener, service._wake, service._woken, service._selector):
        own.close()


def member(parent):
    connection = wire.connect(sharing.socket_name("cpu", ["none"]))
    wire.send(connection, [parent])
    assert wire.receive(connection)[0][0] == "tls://127.0.0.1:1"
    return connection


def goes_on_without(connection):
    with connection:
        wire.send(connection, [])
        return wire.receive(connection)[0] == [True]


def test_a_cluster_waits_for_further_children_but_not_after_the_main_process(served, monkeypatch):
    monkeypatch.setattr(members, "LINGER_SECONDS", 600)
    assert goes_on_without(member(os.getpid()))
    main, child = member(None), member(os.getpid())
    assert goes_on_without(child)
    assert not goes_on_without(main)
    served.join(30)
    assert not served.is_alive()


class StartsItsOwn(Exception):
    pass


def test_another_users_socket_is_not_used_and_another_user_is_not_served(served, monkeypatch):
    def start(*arguments, listener):
        raise StartsItsOwn(listener.getsockname().decode())

    name, own = sharing.socket_name("cpu", ["none"]), os.geteuid()
    with member(None), monkeypatch.context() as patch:
        patch.setattr(sharing, "EmbeddedCluster", start)
        patch.setattr(wire, "is_same_user", lambda x: name.encode() not in ends_of(x))
        with pytest.raises(StartsItsOwn) as started:
            SharedCluster("cpu", ["none"], 30)
        assert str(started.value) != name
        with wire.new_socket() as stranger, pytest.raises(ConnectionError):
            stranger.connect(name)
            wire.send(stranger, [None])
            wire.receive(stranger)
        patch.setattr(os, "geteuid", lambda: own + 1)
        assert sharing.socket_name("cpu", ["none"]) != name


def ends_of(connection):
    return connection.getsockname(), connection.getpeername()


def test_a_cluster_that_never_answers_is_an_error():
    with wire.new_socket() as silent:
        silent.bind(sharing.socket_name("cpu", ["silent"]))
        silent.listen()
        with pytest.raises(dg.BackendUnavailable, match=r"did not answer in 0\.1 s"):
            SharedCluster("cpu", ["silent"], 0.1)
