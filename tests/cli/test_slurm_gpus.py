"""The files of cluster/ under a real Slurm that has GRES, with no real GPU behind them."""

import shlex
import subprocess
import sys

import numpy as np
import pytest

from tests.cli.nvml import one_gpu_for_nvml
from tests.cli.program import PROGRAM
from tests.cli.slurm import idle_slurm
from tests.support import BACKEND, ROOT, wait_until

NODES = {
    "two": ["a100"] * 2,
    "four": ["a100"] * 4,
    "mixed": ["a100", "h100", "h100"],
    "untyped": [""] * 2,
    "none": [],
}
needs_no_gpu = pytest.mark.skipif(BACKEND == "cuda", reason="the workers would find a real GPU")

# In the place of distgemm: records what each command was given, and has a worker for each GPU.
RECORDER = """#!/bin/bash
case "$1 $2" in
"cluster join")
    [[ $SLURMD_NODENAME != "${BROKEN_NODE-}" ]] || exit 2
    echo "${CUDA_VISIBLE_DEVICES-} $*" >"$SLURMD_NODENAME.part"
    mv "$SLURMD_NODENAME.part" "$SLURMD_NODENAME.joined" ;;
"cluster wait")
    until (($(ls | grep -c joined) == $4)); do sleep 0.05; done
    echo "$4 hosts, $(cut -d' ' -f1 ./*.joined | tr , ' ' | wc -w) on GPUs"
    exit ;;
"run --scheduler") echo "$*" >engine; exit ;;
"run --dry-run") exit ;;
"cluster stop") touch stopped ;;
"cluster --scheduler-file") touch "$3" ;;
esac
until [[ -e stopped ]]; do sleep 0.05; done
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with idle_slurm(tmp_path_factory.mktemp("slurm"), NODES) as slurm:
        yield slurm


@pytest.fixture
def directory(tmp_path):
    (path := tmp_path / "é $(touch ran) *; x").mkdir()
    np.save(path / "a.npy", np.ones((3, 3)))
    (path / "jobs.yaml").write_text("jobs: [{op: matmul, inputs: [a.npy, a.npy], out: c.npy}]")
    yield path
    assert not list(tmp_path.rglob("ran")), "a name has reached a shell"
    assert not list(path.glob(".distgemm-*")), "the credentials are still there"


def sbatch(slurm, directory, nodes, *flags, recorded=False, **variables):
    """Runs the script to its end, which comes long before WAIT_SECONDS. Returns status and log."""
    real = f'#!/bin/sh\nexec {shlex.join(PROGRAM)} "$@"\n'
    (program := directory / "distgemm").write_text(RECORDER if recorded else real)
    program.chmod(0o700)
    where = [f"--nodes={len(nodes)}", f"--nodelist={','.join(nodes)}", *flags]
    command = ["sbatch", "--parsable", "-o", "log", *where, f"{ROOT}/cluster/distgemm.sbatch"]
    number = slurm(*command, cwd=directory, DISTGEMM=program, **variables).strip()
    wait_until(lambda: slurm.job(number)["JobState"] in ("COMPLETED", "FAILED"), 100)
    return slurm.job(number)["ExitCode"], (directory / "log").read_text()


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize(
    ("nodes", "flags"),
    [
        ("two four mixed untyped none", ""),
        ("four none", ""),
        ("two four mixed untyped", "--gpus-per-node=1"),
        ("two mixed", "--gres=gpu:a100:1"),
        ("two four", "--gpus=3"),
        pytest.param("untyped", "", marks=pytest.mark.thorough),
        pytest.param("two four", "--gpus=a100:2", marks=pytest.mark.thorough),
        pytest.param("two four", "--gpus-per-task=1", marks=pytest.mark.thorough),
        pytest.param("mixed", "--gpus-per-node=h100:1", marks=pytest.mark.thorough),
    ],
)
def test_each_nodes_workers_get_all_its_gpus(slurm, directory, nodes, flags):
    status, log = sbatch(slurm, directory, nodes.split(), *flags.split(), recorded=True)
    assert status == "0:0", log
    counts = {node: len(NODES[node]) for node in nodes.split() if NODES[node]}
    given = {path.stem: path.read_text().split() for path in directory.glob("*.joined")}
    assert {node: (words[0], words[-1]) for node, words in given.items()} == {
        node: (",".join(map(str, range(count))), f"--require-gpus={count}")
        for node, count in counts.items()
    }
    assert f"--backend cuda --workers {sum(counts.values())} " in (directory / "engine").read_text()
    assert ("no workers start on none," in log) == ("none" in nodes)


@pytest.mark.parametrize(
    ("node", "variables"),
    [
        ("two", {"BACKEND": "cpu"}),
        ("none", {"SLURM_GPUS_ON_NODE": 8}),  # as if submitted from within a job that has GPUs
    ],
)
def test_cpus_are_used_on_request_or_where_there_is_no_gpu(slurm, directory, node, variables):
    status, log = sbatch(slurm, directory, [node], recorded=True, **variables)
    assert status == "0:0", log
    joined = (directory / f"{node}.joined").read_text()
    assert f"--backend {variables.get('BACKEND', 'auto')} " in joined
    assert ("--require-gpus" in joined) != ("BACKEND" in variables)
    assert "--backend cpu " in (directory / "engine").read_text()


@pytest.mark.slow
@needs_no_gpu
def test_the_job_fails_if_an_allocated_gpu_is_not_visible(slurm, directory):
    status, log = sbatch(slurm, directory, ["two", "none"])
    assert status == "2:0" and "should have 2 GPUs but sees 0" in log, log
    assert "BACKEND=cpu" in log and "Traceback" not in log, log
    assert not (directory / "c.npy").exists()


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    ("node", "variables", "message"),
    [
        ("four", {}, "should have 4 GPUs but sees 1"),
        ("four", {"WORKERS_PER_NODE": 1}, "cannot be used: cupy"),
        ("none", {}, "cannot be used: cupy"),  # a GPU that Slurm does not know of
    ],
)
def test_the_job_fails_if_a_gpu_would_be_idle(slurm, directory, node, variables, message):
    status, log = sbatch(slurm, directory, [node], **variables | one_gpu_for_nvml(directory))
    assert status == "2:0" and message in log, log
    assert not (directory / "c.npy").exists()


def test_the_job_fails_soon_if_one_node_of_several_does(slurm, directory):
    status, log = sbatch(slurm, directory, ["two", "four"], recorded=True, BROKEN_NODE="four")
    assert status == "2:0" and "the workers of four did not start" in log, log
    assert not (directory / "engine").exists()


@pytest.mark.thorough
def test_cpu_workers_compute_beside_gpus_on_request(slurm, directory):
    variables = {"BACKEND": "cpu", "WORKERS_PER_NODE": 1} | one_gpu_for_nvml(directory)
    status, log = sbatch(slurm, directory, ["two"], **variables)
    assert status == "0:0" and "warning" not in log, log
    np.testing.assert_array_equal(np.load(directory / "c.npy"), np.full((3, 3), 3.0))


@needs_no_gpu
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("gpus", "message"),
    [("--gpus=2", "Slurm gives a worker 2 GPUs"), ("--gpus=1", "no usable worker")],
)
def test_elastic_workers_leave_no_gpu_idle(slurm, directory, tmp_path, gpus, message):
    settings = {"WORKERS": 1, "GPUS": gpus, "CORES": 1, "MEMORY": "4GiB", "INTERFACE": "lo"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, f"{ROOT}/cluster/elastic.py", directory / "jobs.yaml"]
    with slurm.start(*command, variables=settings, cwd=tmp_path, **pipes) as process:
        try:
            _, err = process.communicate(timeout=100)
        finally:
            process.kill()
    assert process.returncode == 2 and message in err, err
    assert not (directory / "c.npy").exists()
    wait_until(lambda: not slurm("squeue", "-h"))
