"""A scheduler, workers and a client as separate hosts, and Dask's UCX protocol."""

import importlib.util
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import distgemm as dg
from tests.support import BACKEND, ROOT, output_of, python

HAS_UCX = importlib.util.find_spec("distributed_ucxx") is not None


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_across_hosts(pytestconfig, commit_seed):
    """The cases run in a network of their own, as its client host."""
    unshare = ["unshare", "--net", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    can = all(map(shutil.which, ("ip", "unshare", "nsenter")))
    if (
        not can
        or subprocess.run([*unshare, "ip", "link", "add", "bridge0", "type", "bridge"]).returncode
    ):
        assert not os.environ.get("CI"), "CI must be able to make network namespaces"
        pytest.skip("needs iproute2, and the right to make network namespaces")
    cases = os.path.join(os.path.dirname(__file__), "across_hosts.py")
    command = [*unshare, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases]
    command += ["--thorough"] * pytestconfig.getoption("thorough")
    command += [f"--seed={commit_seed}"]  # the seed that chose this test would repeat its sample
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-2000:]


@pytest.mark.skipif(not HAS_UCX, reason="needs distributed-ucxx")
def test_ucx_carries_the_chunks_of_workers_that_are_not_neighbours(tmp_path):
    code = f"""
        import numpy as np, distgemm as dg
        from tests.support import injected
        with dg.Engine(backend={BACKEND!r}, workers=2, protocol="ucx") as engine:
            assert all(address.startswith("ucx://") for address in engine.client.nthreads())
            engine.client.run(injected.part_from_neighbours, engine._session.id)
            a = np.random.default_rng(0).integers(9, size=(1000, 1000)).astype("f4")
            resident = engine.put(a)
            assert np.array_equal(engine.matmul(resident, resident), a @ a)
            report = engine.last_report
            assert report.peer_bytes and bool(report.upload_bytes) == (engine.backend == "cpu")
            with dg.Engine(engine.client.scheduler.address) as second:
                print(second.matmul([2], [3]))
    """
    assert output_of(python(code, tmp_path))[0].endswith("6\n")


@pytest.mark.skipif(HAS_UCX, reason="needs distributed-ucxx to be absent")
@pytest.mark.parametrize("arguments", [{"protocol": "ucx"}, {"cluster": "ucx://127.0.0.1:1"}])
def test_ucx_says_what_to_install(arguments):
    with pytest.raises(dg.BackendUnavailable, match="extra ucx12 or ucx13"):
        dg.Engine(**arguments)


def test_a_protocol_must_be_the_clusters(engine):
    for cluster in (engine.client, engine.client.scheduler.address):
        with pytest.raises(dg.InvalidInput, match="protocol is ucx, but the cluster is at tls://"):
            dg.Engine(cluster, protocol="ucx")
    with pytest.raises(dg.InvalidInput, match="choose one of tcp, ucx"):
        dg.Engine(protocol="udp")
    assert np.all(engine.matmul([1], [1]) == 1)
