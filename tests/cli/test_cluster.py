"""`distgemm cluster`, as real processes."""

import json
import os
import shutil
import signal
from datetime import UTC, datetime, timedelta

import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from cryptography import x509
from distributed import Client
from distributed.security import Security

import distgemm as dg
from distgemm.cli.main import program
from distgemm.runtime.cluster import scheduler_files, standing
from tests.cli.nvml import one_gpu_for_nvml
from tests.cli.program import finish, run, start
from tests.support import BACKEND, wait_until
from tests.support.workloads import alive

ONE_WORKER = ("--backend", BACKEND, "--workers=1")


@pytest.fixture
def started(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    processes = []

    def begin(*arguments, env=None):
        processes.append(start("cluster", *arguments, env=env))
        return processes[-1]

    yield begin
    for process in processes:
        process.kill()
        process.communicate()


def family(*processes):
    return [x for p in processes for x in psutil.Process(p.pid).children(recursive=True)]


def invoke(*arguments):
    raise CliRunner().invoke(program, ["cluster", *arguments], standalone_mode=False).exception


@pytest.mark.slow
def test_a_cluster_is_joined_shared_closed_to_strangers_and_stopped(started, tmp_path):
    joiner, head = started("join", *ONE_WORKER), started(*ONE_WORKER)
    if BACKEND == "cuda":
        assert run("cluster", "wait", "--hosts=2", "--check-gpus")[0].endswith(", 2 on GPUs\n")
    assert run("cluster", "wait", "--hosts=2")[0] == "2 hosts, 2 workers\n"
    processes, folder = family(head, joiner), tmp_path / "scheduler.json.credentials"
    sockets = (x for process in processes for x in process.net_connections())
    assert {x.laddr.ip for x in sockets if x.status == "LISTEN"} == {"127.0.0.1"}
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))
    address = json.loads((tmp_path / "scheduler.json").read_text())["address"]

    head.send_signal(signal.SIGUSR1)  # which is meant for jobs
    ones = np.ones((300, 300))
    with dg.Engine("scheduler.json", BACKEND) as one, dg.Engine(address, BACKEND) as other:
        jobs = [engine.submit("matmul", ones, ones, tasks=8) for engine in (one, other)]
        assert all(np.all(job.result() == 300) and job.report.workers == 2 for job in jobs)
    with pytest.raises(dg.InvalidInput, match="a cluster is running under"):
        invoke()
    with pytest.raises(dg.InvalidInput, match="--port: this host cannot listen"):
        invoke("--scheduler-file=other.json", f"--port={address.rpartition(':')[2]}")
    with pytest.raises(dg.BackendUnavailable, match="has 2 hosts and 2 workers after"):
        invoke("wait", "--hosts=3", "--wait-seconds=0.5")

    stranger = Security.temporary()
    stranger.tls_ca_file = str(folder / "certificate.pem")  # which is no secret
    for place, security in ((address, stranger), (address.replace("tls", "tcp"), None)):
        with pytest.raises(OSError):
            Client(place, security=security, timeout=1, set_as_default=False)
    shutil.copy("scheduler.json", "copy.json")
    with pytest.raises(dg.BackendUnavailable, match="admits only clients with its credentials"):
        dg.Engine("copy.json")
    os.unlink("copy.json")

    with dg.Engine("scheduler.json", BACKEND, memory_limit="128KiB") as engine:
        large = np.ones((2000, 2000), "f4")
        job = engine.submit("matmul", large, large, out=(out := np.zeros_like(large)), tasks=500)
        wait_until(out[0].any)
        standing.stop("scheduler.json")
        with pytest.raises(dg.JobFailed):
            job.result()
    joiner.wait(60)  # its workers end tasks just as the scheduler closes
    assert "is ready, with 1" in finish(head)[1]
    assert "has been joined" in (log := finish(joiner)[1]) and "Restarting worker" not in log
    assert not os.listdir() and not alive(processes)


@pytest.mark.slow
def test_a_worker_that_cannot_use_its_gpu_fails_the_check(started, tmp_path):
    head = started("--backend=cpu", "--workers=1", env=one_gpu_for_nvml(tmp_path))
    out, err = run("cluster", "wait", "--hosts=1", "--check-gpus", status=2)
    assert not out and "cupy" in err and "cannot be imported" in err
    head.terminate()
    finish(head)


@pytest.mark.gpu
def test_one_such_worker_fails_the_check_although_another_is_usable(started, tmp_path):
    head = started("--backend=cpu", "--workers=1", env=one_gpu_for_nvml(tmp_path))
    joiner = started("join", "--require-gpus=1", "--workers=1")
    _, err = run("cluster", "wait", "--hosts=2", "--check-gpus", status=2)
    assert "1 worker of 2 cannot use a GPU" in err
    run("cluster", "stop")
    finish(head)
    assert "joined by 1 cuda worker" in finish(joiner)[1]


@pytest.mark.thorough
def test_a_killed_cluster_takes_its_hosts_along_and_can_be_started_again(started):
    head, joiner = started("--workers=0"), started("join", *ONE_WORKER)
    standing.wait_for("scheduler.json", 1, 1, 100)
    processes, first = family(head, joiner), scheduler_files.read("scheduler.json")
    key = first.security().tls_client_key
    head.kill()
    joiner.communicate(timeout=100)
    wait_until(lambda: not alive(processes))
    joiner, waiting = started("join", *ONE_WORKER), started("wait", "--workers=1")
    with pytest.raises(dg.BackendUnavailable, match="was killed, start a new one"):
        invoke("status")  # which gives the two the time to read the stale file
    head = started("--workers=0", "--protocol=tls")
    assert finish(waiting)[0] == "1 host, 1 worker\n"
    assert scheduler_files.read("scheduler.json").security().tls_client_key != key
    head.terminate()
    finish(head)
    finish(joiner)
    assert not os.listdir()


@pytest.fixture
def detached(tmp_path, monkeypatch):
    """Runs `distgemm cluster ... --detach`. Returns what it says, and the process that stays."""
    monkeypatch.chdir(tmp_path)
    processes = []

    def begin(*arguments, **popen):
        # This waits until the command's pipes are closed, so the process must not keep them.
        out, err = run("cluster", *arguments, "--detach", **popen)
        processes.append(psutil.Process(int(err.rpartition("process: ")[2])))
        assert not out and os.getsid(processes[-1].pid) == processes[-1].pid
        return err, processes[-1]

    yield begin
    for process in alive(processes):
        process.kill()


def test_a_detached_cluster_is_ready_names_its_log_and_is_stopped(detached, tmp_path):
    said, head = detached("--workers=0")
    log = tmp_path / "scheduler.json.log"
    assert "log: scheduler.json.log\n" in said and "is ready" in said
    assert said.startswith(log.read_text()) and not log.stat().st_mode & 0o077
    assert scheduler_files.read("scheduler.json").address in said
    processes = [head, *family(head)]
    standing.stop("scheduler.json")
    wait_until(lambda: not alive(processes))
    assert os.listdir() == [log.name]


@pytest.mark.thorough
def test_detaching_a_join_and_a_start_that_fails(detached, tmp_path):
    for arguments, message in (
        (["--interface=ib77"], "has no 'ib77'"),
        (["join", "--wait-seconds=0.1"], "there is no scheduler.json"),
        (["--log-file=absent/x.log"], "the folder of the log absent/x.log does not exist"),
    ):
        assert message in run("cluster", *arguments, "--detach", status=2)[1]
    interrupted = start("cluster", "join", "--detach")
    wait_until(lambda: family(interrupted))
    processes = family(interrupted)
    interrupted.send_signal(signal.SIGINT)
    finish(interrupted, 130)
    assert not alive(processes) and all(name.endswith(".log") for name in os.listdir())

    head = detached("--workers=0", "--log-file=head.log")[1]
    joiner = detached("join", *ONE_WORKER, before=["sh", "-c", 'exec "$@" <&- >&-', "sh"])[1]
    assert standing.wait_for("scheduler.json", 0, 0, 1) == (1, 1)
    assert "a cluster is running" in run("cluster", "--detach", "--log-file=head.log", status=2)[1]
    assert "is ready" in (tmp_path / "head.log").read_text()
    processes = [head, joiner, *family(head, joiner)]
    head.terminate()
    wait_until(lambda: not alive(processes))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--scheduler-file=mine.json"], "holds something else"),
        (["--scheduler-file=taken"], "taken.credentials is in the way"),
        (["--scheduler-file=absent/s.json"], "does not exist"),
        (["--interface=ib77"], "has no 'ib77'"),
        (["--host=lo", "--interface=lo"], "both given"),
        (["--dashboard-address=http"], "give PORT or HOST:PORT"),
        (["--workers=2", "join"], "Give the flags after 'join'"),
        (["join", "--wait-seconds=0.1"], "there is no scheduler.json after 0.1 s"),
        (["join", "--require-gpus=999"], "should have 999 GPUs but sees"),
        (["join", "--require-gpus=0", "--backend=cpu"], "both given"),
        (["--log-file=x.log"], "needs --detach"),
        (["--detach", "--log-file=mine.json"], "may hold something else"),
        (["status"], "there is no scheduler.json; check"),
        (["stop", "mine.json"], "nor a readable scheduler file"),
    ],
)
def test_bad_input_loses_nothing(started, tmp_path, arguments, message):
    (tmp_path / "mine.json").write_text("{}")
    (tmp_path / "taken.credentials").mkdir()
    (tmp_path / "taken.credentials/notes").touch()
    with pytest.raises(Exception, match=message):
        invoke(*arguments)
    assert sorted(path.name for path in tmp_path.rglob("*")) == [
        *("mine.json", "notes", "taken.credentials")
    ]


def test_a_certificate_suits_a_host_whose_clock_is_behind(engine):
    certificate = x509.load_pem_x509_certificate(engine.client.security.tls_ca_file.encode())
    assert certificate.not_valid_before_utc < datetime.now(UTC) - timedelta(days=1)
