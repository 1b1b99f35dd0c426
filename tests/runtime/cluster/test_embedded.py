"""The embedded cluster, as scripts and notebooks meet it."""

import asyncio
import gc
import json
import os
import select
import socket
import ssl
import struct

import psutil
import pytest
import threadpoolctl
from distributed.comm.tcp import TLSConnector

import distgemm as dg
from distgemm.backends import nvml
from distgemm.backends.host_limits import core_count
from distgemm.runtime import tls
from tests.support import BACKEND, WORKERS, output_of, python, wait_until
from tests.support.workloads import alive


@pytest.mark.slow
def test_a_script_without_a_main_guard_keeps_its_environment(tmp_path):
    code = """
        import asyncio, json, os, sys
        before = dict(os.environ)
        import dask, distributed, numpy as np, psutil
        import distgemm as dg

        print("once")
        config = json.dumps(dask.config.config, default=repr)
        assert dg.matmul(np.ones((9, 9)), np.ones(9))[0] == 9
        assert not psutil.Process().children(), "a small product started the default engine"

        async def cell():  # a notebook runs its cells inside an event loop
            return dg.matmul(np.ones((1500, 1500), "f4"), np.ones((1500, 1500), "f4"))

        assert np.all(asyncio.run(cell()) == 1500)
        assert dict(os.environ) == before
        assert json.dumps(dask.config.config, default=repr) == config
        assert distributed.client._get_global_client() is None
        assert not {"cupy", "nvmath", "dask_cuda"} & set(sys.modules)
        print(json.dumps([p.pid for p in psutil.Process().children(recursive=True)]))
    """
    out, err = output_of(python(code, tmp_path, cwd=tmp_path))
    first, pids = out.splitlines()
    assert (first, err) == ("once", "")
    assert len(json.loads(pids)) >= 2
    assert not alive(psutil.Process(pid) for pid in json.loads(pids) if psutil.pid_exists(pid))
    assert os.listdir(tmp_path) == ["script.py"]


@pytest.mark.slow
def test_a_message_that_the_scheduler_dies_before_leaves_no_traceback(tmp_path):
    code = """
        import psutil, distgemm as dg

        async def lose(stream):
            stream.send({"op": "heartbeat-client"})
            psutil.Process().children()[0].kill()
            stream.comm.abort()
            await stream.stopped.wait()

        with dg.Engine(backend="cpu", workers=1) as engine:
            engine.client.sync(lose, engine.client.scheduler_comm)
    """
    assert "Traceback" not in output_of(python(code, tmp_path, cwd=tmp_path))[1]


@pytest.mark.slow
def test_a_signal_handler_can_close_the_engine_in_mid_call(tmp_path):
    code = """
        import signal, sys, numpy as np, distgemm as dg
        engine = dg.Engine(backend="cpu", workers=1, memory_limit="128KiB")
        signal.signal(signal.SIGTERM, lambda *_: (engine.close(), sys.exit(0)))
        engine.matmul(np.ones((3000, 3000)), np.ones((3000, 3000)), out="c.npy")
    """
    with python(code, tmp_path, cwd=tmp_path) as client:
        wait_until(lambda: any(p.stat().st_blocks > 64 for p in tmp_path.glob(".*.partial")))
        client.terminate()
        output_of(client)
    assert [name for name in os.listdir(tmp_path) if name[0] != "."] == ["script.py"]


@pytest.mark.thorough
def test_the_default_engine_is_replaced_when_its_cluster_dies(tmp_path):
    code = """
        import time, psutil, distgemm as dg
        assert dg.matmul([1, 2], [[3, 0], [0, 4]], tasks=2).tolist() == [3, 8]
        psutil.Process().children()[0].kill()
        time.sleep(2)
        print(dg.matmul([1, 2], [[3, 0], [0, 4]], tasks=2))
    """
    process = python(code, tmp_path, env={"CUDA_VISIBLE_DEVICES": "", "TMPDIR": str(tmp_path)})
    assert output_of(process)[0] == "[3 8]\n"


def test_everything_listens_on_loopback(engine):
    host = psutil.Process(engine.client.run_on_scheduler(os.getpid))
    listening = [
        connection.laddr.ip
        for process in (host, *host.children(recursive=True))
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert len(listening) > WORKERS
    assert set(listening) == {"127.0.0.1"}


def test_a_worker_leaves_its_imported_modules_out_of_full_collections(engine):
    assert min(engine.client.run(gc.get_freeze_count).values()) > 10_000


@pytest.mark.skipif(BACKEND != "cpu", reason="for CPU workers")
def test_cpu_workers_share_the_cores_out(engine):
    def blas_threads():
        return max(
            i["num_threads"] for i in threadpoolctl.threadpool_info() if i["user_api"] == "blas"
        )

    assert set(engine.client.run(blas_threads).values()) == {max(1, core_count() // WORKERS)}


@pytest.mark.skipif(BACKEND != "cpu" or os.path.exists("/dev/nvidiactl"), reason="needs no GPU")
def test_auto_warns_of_a_gpu_that_it_cannot_use(monkeypatch):
    monkeypatch.setattr(nvml, "installed", lambda: [nvml.Gpu(0, "GPU-1234")])  # but not there
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.warns(UserWarning, match="using CPU workers although there is a GPU"):
        engine = dg.Engine(workers=1)
    with engine:
        assert (engine.backend, engine.matmul([2], [3])) == ("cpu", 6)


@pytest.mark.parametrize("resets", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_peer_that_dies_before_the_handshake_gives_an_error_that_dask_expects(turns, resets):
    """The peer hangs up so many turns of the event loop after the connection is made."""

    async def connect(server):
        address, context = f"127.0.0.1:{server.getsockname()[1]}", ssl.create_default_context()
        attempt = asyncio.ensure_future(TLSConnector().connect(address, ssl_context=context))
        while not select.select([server], [], [], 0)[0]:
            await asyncio.sleep(0)
        with server.accept()[0] as peer:
            for _ in range(turns):
                await asyncio.sleep(0)
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))
        await attempt

    tls.protect_connections()
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(OSError):
        asyncio.run(connect(server))
