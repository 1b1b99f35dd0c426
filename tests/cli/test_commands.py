"""The command line, as real processes."""

import gzip
import json
import os
import pty
import signal
import subprocess
import sys

import numpy as np
import pytest
import scipy.io
from click.testing import CliRunner

import distgemm as dg
from distgemm.cli.main import program
from tests.ops.conv.reference import loops
from tests.support import (
    BACKEND,
    ROOT,
    assert_close,
    assert_product,
    random,
    saved,
    wait_until,
    wide,
)


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ROOT, prepend=os.pathsep)
    np.save("a.npy", random(np.random.default_rng(1), (2, 30, 30)))
    np.save("b.npy", random(np.random.default_rng(2), (30, 20)))


@pytest.fixture
def cluster(engine):
    return f"--scheduler {engine.client.scheduler.address} --backend {BACKEND}"


def command(line):
    return [sys.executable, "-m", "distgemm", *line.split()]


def run(line, status=0):
    done = subprocess.run(command(line), capture_output=True, text=True, timeout=280)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def test_matmul_on_an_embedded_cluster():
    done = run(
        f"matmul a.npy b.npy -o c.npy --backend {BACKEND} --workers 2 --tasks 4 --report r.json"
    )
    assert_product(np.load("c.npy"), np.load("a.npy"), np.load("b.npy"))
    with open("r.json") as file:
        report = json.load(file)
    assert (report["op"], report["backend"], report["workers"]) == ("matmul", BACKEND, 2)
    assert done.stdout == ""
    assert done.stderr.startswith("matmul: ")
    assert done.stderr.count("\n") == 1


@pytest.mark.slow
def test_closed_standard_streams():
    line = command("matmul a.npy b.npy -o c.npy --backend cpu --workers 1")
    subprocess.run(line, preexec_fn=lambda: os.closerange(0, 3), check=True)
    assert_product(np.load("c.npy"), np.load("a.npy"), np.load("b.npy"))


def test_gemm(cluster):
    np.save("c.npy", np.arange(20, dtype="f4"))
    flags = "--alpha -2 --beta 5e-1 --trans-a t --out-dtype float64 --memory-limit 1MiB --quiet"
    done = run(f"gemm a.npy b.npy c.npy -o c.npy {flags} {cluster}")
    product = wide(np.load("a.npy")).swapaxes(1, 2) @ wide(np.load("b.npy"))
    assert_close(np.load("c.npy"), -2 * product + np.arange(20) / 2, "f8")
    assert (done.stdout, done.stderr) == ("", "")


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("points", ["zero.npy 1", "--a-zero-point 1,2 --b-zero-point 1"])
def test_matmul_integer(cluster, points):
    np.save("x.npy", np.array([[1, 2], [3, 4]], "u1"))
    np.save("zero.npy", np.array([1, 2], "u1"))
    run(f"matmul-integer x.npy x.npy {points} -o c.npy {cluster}")
    np.testing.assert_array_equal(np.load("c.npy"), np.array([[2, 3], [4, 7]], "i4"), strict=True)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    ("line", "options"),
    [
        (
            "conv x.npy w.npy bias.npy --strides 2,1 --pads 1,0,2,1 --dilations 2 --group 2",
            {"strides": (2, 1), "pads": (1, 0, 2, 1), "dilations": 2, "group": 2},
        ),
        (
            "conv-transpose x.npy w.npy bias.npy --strides 2 --output-padding 1,0 --group 2",
            {"transposed": True, "strides": 2, "output_padding": (1, 0), "group": 2},
        ),
        (
            "conv-transpose x.npy w.npy bias.npy --output-shape 5,9 --group 2 --channels-last",
            {"transposed": True, "output_shape": (5, 9), "group": 2, "channels_last": True},
        ),
        (
            "conv x.npy w.npy bias.npy --auto-pad same_lower --kernel-shape 3,2 --group 2",
            {"auto_pad": "SAME_LOWER", "group": 2},
        ),
    ],
)
def test_convolutions(cluster, rng, line, options):
    shapes = {"x": (2, 4, 9, 4), "w": (4, 2, 3, 2), "bias": 4}
    operands = [wide(np.load(saved(f"{n}.npy", random(rng, s)))) for n, s in shapes.items()]
    run(f"{line} -o y.npy --tasks 3 {cluster}")
    assert_close(np.load("y.npy"), loops(*operands, **options), "f4")


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("points", ["3 zero.npy", "--x-zero-point 3 --w-zero-point 1,2"])
def test_conv_integer(cluster, points):
    np.save("x.npy", np.array([[[4, 5, 6]]], "u1"))
    np.save("w.npy", np.array([[[2, 3]], [[0, 2]]], "i1"))
    np.save("zero.npy", np.array([1, 2], "i1"))
    run(f"conv-integer x.npy w.npy {points} --pads 1,0 -o y.npy {cluster}")
    expected = np.array([[[2, 5, 8], [0, -2, -4]]], "i4")
    np.testing.assert_array_equal(np.load("y.npy"), expected, strict=True)


def test_spmm_chooses_a_block_size_and_reports_the_fill(cluster, rng):
    dense = np.kron(np.eye(5), random(rng, (6, 6), "f8"))
    dense[0, 0] = 0
    with gzip.open("a.mtx.gz", "wb") as file:
        scipy.io.mmwrite(file, scipy.sparse.coo_array(dense))
    done = run(f"spmm a.mtx.gz b.npy -o c.npy --trans-a T --alpha 2 {cluster}")
    assert_close(np.load("c.npy"), 2 * dense.T @ np.load("b.npy"), "f8")
    assert (done.stdout, done.stderr.splitlines()[0]) == (
        "",
        "a: block size 6, 5 blocks, fill 99.4%",
    )
    done = run(f"spmm a.mtx.gz b.npy --block-size 30 --dry-run {cluster}")
    assert "1x30x30 float64" in done.stdout
    assert "fill 19.9%" in done.stderr


@pytest.mark.slow
def test_spmm_of_a_saved_matrix(cluster):
    dg.BlockEll.from_dense(np.load("a.npy")[0], 4).save("a.bell")
    done = run(f"spmm a.bell b.npy b.npy -o c.npy --beta -1 --tasks 3 -q {cluster}")
    b = wide(np.load("b.npy"))
    assert_close(np.load("c.npy"), np.load("a.npy")[0] @ b - b, "f4")
    assert done.stderr == ""
    assert "would replace" in run("spmm a.bell b.npy -o a.bell", 2).stderr
    assert "also an operand" in run("spmm a.bell b.npy -o c.npy --report a.bell", 2).stderr


def test_dry_run_prints_the_plan_and_writes_no_result(cluster):
    done = run(f"matmul a.npy b.npy -o c.npy --dry-run --tasks 2 --report plan.json {cluster}")
    assert "2x30x30 float32" in done.stdout
    assert "workspace" in done.stdout
    with open("plan.json") as file:
        assert json.load(file)["tasks"] >= 2
    assert sorted(os.listdir()) == ["a.npy", "b.npy", "plan.json"]


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("matmul b.npy a.npy -o c.npy", "(30, 20)"),
        ("matmul a.npy missing.npy -o c.npy", "missing.npy"),
        ("matmul a.npy b.npy", "--out"),
        ("matmul a.npy b.npy -o -", "standard output"),
        ("matmul a.npy b.npy -o c.npy --memory-limit much", "memory_limit is 'much'"),
        ("matmul a.npy b.npy -o c.npy --report a.npy", "also an operand"),
        ("matmul a.npy b.npy -o c.npy --report no/r.json", "does not exist"),
        ("gemm a.npy b.npy -o c.npy --alpha two", "not a number"),
        ("conv a.npy a.npy -o c.npy --pads 1,2,3", "pads has 3 values"),
        ("conv a.npy a.npy -o c.npy --strides 2x2", "not an integer"),
        ("spmm a.npy b.npy -o c.npy", "a.npy is a dense array"),
        ("multiply a.npy b.npy", "No such command"),
    ],
)
def test_bad_input_exits_with_2(line, message):
    done = run(line, status=2)
    assert message in done.stderr
    assert done.stdout == ""
    assert sorted(os.listdir()) == ["a.npy", "b.npy"]


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    ("fault", "status"),
    [(signal.SIGINT, 130), (signal.SIGTERM, 75), (signal.SIGHUP, 129), (None, 1)],
)
def test_a_stopped_or_failed_job_keeps_the_old_output(cluster, tmp_path, fault, status):
    np.save("a.npy", np.ones((2000, 2000)))
    line = f"matmul a.npy a.npy -o b.npy --memory-limit 128KiB --tasks 1000 {cluster}"
    with subprocess.Popen(command(line), stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: any(p.stat().st_blocks > 64 for p in tmp_path.glob(".*.partial")))
        if fault is None:
            os.truncate("a.npy", 200)
        else:
            process.send_signal(fault)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == status
    assert np.load("b.npy").shape == (30, 20)
    saves_progress = fault in (signal.SIGTERM, signal.SIGHUP)
    assert sorted(x for x in os.listdir() if x[0] != "." or not saves_progress) == [
        "a.npy",
        "b.npy",
    ]


def test_a_terminal_gets_a_progress_bar(cluster):
    ours, theirs = pty.openpty()
    line = f"matmul a.npy b.npy -o c.npy --tasks 2 --progress --name [bold]job {cluster}"
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
    subprocess.run(command(line), stderr=theirs, env=environment, check=True)
    shown = b""
    while b"moved" not in shown:
        shown += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    for part in ("[bold]job", "━", "100%", "2/2 tasks"):
        assert part in shown.decode()


def test_version_and_help_import_nothing_heavy():
    assert run("--version").stdout == f"distgemm {dg.__version__}\n"
    arguments = [sys.executable, "-X", "importtime", "-m", "distgemm", "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "matmul-integer" in done.stdout
    assert "numpy" not in done.stderr


def test_demo(cluster):
    assert "Checked against float64" in run(f"demo {cluster}").stdout


@pytest.mark.parametrize("line", ["demo", "matmul a.npy b.npy -o c.npy"])
def test_every_flag_reaches_the_engine(monkeypatch, line):
    def refuse(**arguments):
        raise dg.BackendUnavailable(arguments)

    monkeypatch.setattr("distgemm.api.engine.Engine", refuse)
    line += " --scheduler s.json --backend cpu --workers 3 --memory-limit 1GiB"
    line += " --host-memory-limit 2MiB --protocol ucx"
    assert CliRunner().invoke(program, line).exception.args[0] == {
        "cluster": "s.json",
        "backend": "cpu",
        "workers": 3,
        "memory_limit": "1GiB",
        "host_memory_limit": "2MiB",
        "protocol": "ucx",
    }


@pytest.mark.parametrize(
    "line",
    [
        "cluster wait --wait-seconds",
        "bench cublas-function --eps",
        "bench cublas-function --slow-percent",
        "plan spmm 4x4 4x4 --block-size 2 --density",
    ],
)
def test_nan_is_within_no_range(line):
    assert "nan is not a number" in run(f"{line} nan", status=2).stderr


@pytest.mark.slow
def test_bench():
    done = run(f"bench --quick --repeats 1 --backend {BACKEND} -o bench.json")
    with open("bench.json") as file:
        results = json.load(file)
    ours = [timing for timing in results["timings"] if timing["contender"].startswith("distgemm")]
    ours = [timing for timing in ours if "kernels" not in timing["contender"]]
    by_workers = [timing for timing in ours if " worker" in timing["contender"]]
    assert len(ours) - len(by_workers) == (111 if BACKEND == "cuda" else 22)
    assert len(by_workers) >= 6
    for timing in by_workers:
        assert f", {timing['details']['report']['workers']} " in timing["contender"]
    assert all(0 < timing["error"] < timing["bound"] for timing in ours)
    assert [why for why in results["skipped"] if not why.startswith("PyTorch (Module")] == []
    assert "distgemm, journal, run 1 of 1: " in done.stderr
    assert any("simulated workers" in row["contender"] for row in results["comparisons"])
    for comparison in results["comparisons"]:
        assert f"{comparison['speedup']:.2f}x" in done.stdout


@pytest.mark.slow
def test_a_benchmark_that_is_stopped_keeps_what_it_has_measured():
    line = command(f"bench --quick --repeats 1 --backend {BACKEND} -o bench.json")
    process = subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    announced = (line for line in process.stderr if line.startswith("measuring"))
    next(announced), next(announced), next(announced)
    process.terminate()
    out, _ = process.communicate(timeout=60)
    with open("bench.json") as file:
        results = json.load(file)
    assert process.returncode == 75 and "ended early" in out
    assert results["timings"] and results["timings"][0]["work"] in out
