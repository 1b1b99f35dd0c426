"""`distgemm doctor`, on machines and clusters that have real faults."""

import itertools
import json
import math
import os
import re
import resource
import shutil
import subprocess
import sys

import pytest
from distributed import LocalCluster

from distgemm.api.engine import session_of
from distgemm.doctor import examination, facts, findings
from distgemm.doctor.examination import examine
from tests.cli.program import run
from tests.support import BACKEND, ROOT, WORKERS, injected, wait_until
from tests.support.workloads import injecting, name_of, striking


def test_this_machine():
    out, _ = run("doctor", "--backend", BACKEND, "--workers=1")
    assert "correct" in out and "0 problems" in out and "python 3." in out
    assert all((word in out) == (BACKEND == "cuda") for word in ("GPU-", "cuBLAS 1", "driver "))


@pytest.mark.slow
def test_a_limit_that_stops_workers_is_named_with_its_remedy():
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        resource.setrlimit(resource.RLIMIT_NOFILE, (500, 500))

    exam = json.loads(run("doctor", "--json", "--workers=1", status=1, preexec_fn=limit)[0])
    told = [(x["level"], x["remedy"].split("`")[1]) for x in exam["findings"]]
    assert not exam["ok"] and told == [
        ("problem", "ulimit -f unlimited"),
        ("warning", "ulimit -n 65536"),
    ]


@pytest.mark.slow
@pytest.mark.skipif(WORKERS < 2, reason="needs two workers")
def test_each_pair_of_workers_has_its_rate_or_a_warning(engine):
    out, _ = run("doctor", "--scheduler", engine.client.scheduler.address, "--backend", BACKEND)
    names = [name_of(engine, worker) for worker in session_of(engine).pool.members()]
    pairs = re.findall(r"^(\S+) +(\S+) +\S+ GB/s$", out, re.MULTILINE)
    assert sorted(pairs) == sorted(itertools.permutations(names, 2)), "named as on the dashboard"
    with injecting(engine, injected.garble_probes):
        exam = examine(engine.client.scheduler.address, BACKEND, None)
    assert {x for w in exam.workers.values() for x in w["direct_bytes_per_second"].values()} == {0}
    (finding,) = [x for x in exam.findings if "through host memory" in x.what]
    assert (finding.level, len(finding.where)) == ("warning", WORKERS)


def test_a_sound_cluster(engine):
    exam = examine(engine.client.scheduler.address, BACKEND, None)
    assert [worker["correct"] for worker in exam.workers.values()] == [True] * WORKERS
    shared = (
        BACKEND == "cuda"
        and len({x["device"]["identity"] for x in exam.workers.values()}) < WORKERS
    )
    assert ["workers share" in x.what for x in exam.findings] == [True] * shared


@pytest.mark.parametrize(
    ("fault", "argument", "message"),
    [(injected.flip, -2, "came out wrong"), (injected.throw, OSError("no"), "failed: OSError: no")],
)
def test_the_worker_that_computes_wrongly_is_named(engine, fault, argument, message):
    session = session_of(engine)
    exam, culprit = examination.Examination(), list(session.pool.members())[-1]
    examination._collect_worker_facts(exam, session.pool.link)
    with striking(engine, [culprit], fault, math.inf, argument):
        examination._try_workers(exam, session)
    (finding,) = exam.findings
    assert (finding.level, finding.where) == ("problem", (culprit,)) and message in finding.what
    assert [w for w, x in exam.workers.items() if not x["correct"]] == [culprit]


@pytest.mark.slow
def test_workers_with_other_versions_and_a_cluster_without_tls(tmp_path):
    for name in ("other", "older"):
        shutil.copytree(f"{ROOT}/distgemm", tmp_path / name / "distgemm")
        version = tmp_path / name / "distgemm/core/version.py"
        version.write_text(version.read_text() + 'VERSION = "0.0.1"')
    (tmp_path / "older/distgemm/doctor/facts.py").write_text("raise ModuleNotFoundError")
    with LocalCluster(n_workers=0, dashboard_address="127.0.0.1:0", host="127.0.0.1") as cluster:
        empty = examine(cluster.scheduler_address, "cpu", None)
        assert [x.what[:17] for x in empty.findings] == ["it has no worker", "it has no TLS, so"]
        command = [sys.executable, "-m", "dask", "worker", cluster.scheduler_address, "--no-nanny"]
        command += ["--dashboard-address=127.0.0.1:0", "--host=127.0.0.1"]
        paths = {folder: os.pathsep.join([str(folder), *sys.path]) for folder in tmp_path.iterdir()}
        workers = [
            subprocess.Popen(
                [*command, f"--name={folder.name}"],
                cwd=folder,
                env=os.environ | {"PYTHONPATH": path},
            )
            for folder, path in paths.items()
        ]
        try:
            wait_until(lambda: len(cluster.scheduler.workers) == 2)
            out, _ = run("doctor", "--scheduler", cluster.scheduler_address, status=1)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert re.search(r"other: it has distgemm 0\.0\.1\+\w+, and the client has", out)
    assert "older: it lacks this version of distgemm" in out
    assert out.count("remedy: ") == 3 and "2 problems, 1 warning" in out


def test_what_facts_about_gpus_mean():
    """Only the rules. `test_this_machine` and `test_a_sound_cluster` read a real GPU."""

    def worker(identity, cublas="13.1.0", **changes):
        software = {"CUDA": "13.0", "driver's CUDA": "13.0", "cuBLAS": cublas}
        device = {"name": "H100", "identity": identity}
        return facts.collect() | {"gpu_software": software, "device": device} | changes

    workers = {"a": worker("GPU-1"), "b": worker("GPU-1"), "c": worker("GPU-2", "12.9.1")}
    assert [x.where for x in findings.of_devices(workers)] == [("a", "b"), ("c",)]
    old = worker("GPU-1", gpu_software={"CUDA": "13.0", "driver's CUDA": "12.4"})
    sick = worker("GPU-1", gpu_memory_errors={"GPU-1": 2, "GPU-2": 0})
    noted = [x for w in (old, sick, workers["a"]) for x in findings.of_process("w", w, False)]
    assert [x.remedy[-12:] for x in noted if x.level == "problem"] == [
        "extra cuda12",
        "fy meanwhile",
    ]
