"""The stand-in for SuperBench's cublas_benchmark."""

import ctypes
import json
import os
import re
import shutil
import signal
import subprocess
import threading
import time

import numpy as np
import pytest
from click.testing import CliRunner

import distgemm as dg
from distgemm.batch import documents
from distgemm.bench.functions import calls, devices, measuring, native, peer
from distgemm.cli.main import program
from tests.cli.program import run
from tests.support import BACKEND, WORKERS


def config(name="cublasGemmStridedBatchedEx", **changes):
    shape = {"m": 5, "n": 3, "k": 7, "transa": 0, "transb": 0, "batchCount": 2}
    return json.dumps({"name": name, **shape, "datatype": "half"} | changes)


def call_of(*arguments, **changes):
    return calls.parse("test", documents.parse(config(*arguments, **changes), "test"))


def invoke(*arguments):
    line = ["bench", "cublas-function", "--backend", BACKEND, *arguments]
    return CliRunner().invoke(program, line, standalone_mode=False)


def test_the_lines_that_superbench_reads():
    flags = "--num_test 3 --warm_up 0 --num_in_step 2 --random_seed 7 --correctness --eps 1e-6"
    out, err = run("bench", "cublas-function", "--backend", BACKEND, *flags.split())
    device, header, samples, verdict = out.splitlines()
    assert header == (
        "[function config]: { k :32, m :512, n :512, name : cublasCgemm , transa :1, transb :0}"
    )
    assert re.fullmatch(r"\[raw_data\]: (\d[\d.e+]*,){3}", samples)
    assert verdict == "[correctness]: Result = PASS, error rate: 0"
    assert device.startswith("[device]: CPU") == ("on the CPU" in err) == (BACKEND == "cpu")


def test_the_wrappers_flags_and_keys_that_only_name_a_metric():
    other = "{name: cublasGemmEx, m: 4, n: 4, k: 4, transa: 2, transb: 0, datatype: float, tag: x,"
    done = invoke("--num_steps=2", "--config_json_str", config(), other + " use_tensor_core: True}")
    headers = re.findall(r"config\]: \{(.*)\}", done.stdout)
    assert [header.replace(" ", "") for header in headers] == [
        "batchCount:2,datatype:half,k:7,m:5,n:3,name:cublasGemmStridedBatchedEx,transa:0,transb:0",
        "datatype:float,k:4,m:4,n:4,name:cublasGemmEx,tag:x,transa:2,transb:0,use_tensor_core:true",
    ]
    assert "[correctness]" not in done.stdout


@pytest.mark.parametrize(("transa", "transb"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("datatype", ["half", "float"])
@pytest.mark.parametrize("name", calls.FUNCTIONS)
def test_each_function_follows_cublas_conventions(name, datatype, transa, transb):
    call = call_of(name, datatype=datatype, transa=transa, transb=transb)
    settings = measuring.Settings(1, 1, 1, 0, False, True, None)
    a, b, c = measuring.operands(call, settings)
    exact = np.zeros(c.size, complex)
    for batch, i, j, p in np.ndindex(2 if "Batched" in name else 1, 5, 3, 7):
        left = a.flat[35 * batch + (p + 7 * i if transa else i + 5 * p)]
        right = b.flat[21 * batch + (j + 3 * p if transb else p + 7 * j)]
        exact[15 * batch + i + 5 * j] += complex(left) * complex(right)
    exact += c.ravel() * ("Sgemm" in name or name == "cublasGemmStridedBatchedEx")
    caller = measuring._caller(call, a, b, BACKEND)
    np.testing.assert_allclose(caller.once(c).ravel(), exact, 1e-3 if c.itemsize == 2 else 1e-5)
    caller.close()
    assert measuring.measure(call, settings, BACKEND).wrong_share == 0


@pytest.mark.parametrize("wrong", [np.nan, np.inf, 0])
@pytest.mark.parametrize("k", [1, 4000])
def test_one_wrong_element_fails_the_check(wrong, k):
    call = call_of(k=k)
    a, b, c = measuring.operands(call, measuring.Settings(1, 1, 1, 0, False, True, None))
    result = measuring.CpuCaller(call, a, b).once(c)
    assert measuring.wrong_share(call, a, b, c, result, None) == 0
    result[1, 2, 3] = wrong
    assert measuring.wrong_share(call, a, b, c, result, None) == 1 / 30


def test_a_failed_check_is_printed_and_fails_the_command():
    done = invoke("--correctness", "--eps=1e-12", "--config_json", config())
    assert 0.5 < float(re.search("Result = FAIL, error rate: (.*)", done.stdout)[1]) <= 1
    assert isinstance(done.exception, dg.JobFailed)


@pytest.mark.thorough
def test_superbenchs_own_shapes(test_data):
    path = test_data / "superbench_shapes.json"
    done = invoke("--shapes", str(path), "--num_in_step=1", "--correctness")
    assert done.exception is None and done.stdout.count("Result = PASS") == 19


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (config("cublasSgem"), "did you mean cublasSgemm"),
        (config(m=0), "m is 0"),
        (config(k=2**31), "k is 2147483648"),
        (config(datatype="double"), "needs float or half"),
        (config(datatype=[]), "needs float or half"),
        (config(transb=None), "transb is missing"),
        (config(m=2**30, n=2**30), "use a smaller shape"),
        ("[]", "empty list"),
        ("{", "--config_json, line"),
    ],
)
def test_a_bad_call(text, message):
    with pytest.raises(dg.DistgemmError, match=message):
        raise invoke("--config_json", text).exception


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_loop_passes_the_longest_list_of_arguments_and_stops_at_a_failure(tmp_path):
    kinds = ["int" if n % 3 else "long long" for n in range(23)]
    code = f"""long long seen[23], count;
        int f({", ".join(f"{kind} a{n}" for n, kind in enumerate(kinds))}) {{
            {" ".join(f"seen[{n}] = a{n};" for n in range(23))} return ++count == 9 ? 13 : 0;
        }}"""
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "f.so"],
        input=code.encode(),
        check=True,
    )
    library = ctypes.CDLL(tmp_path / "f.so")
    arguments = [-n if kind == "int" else 2**40 + n for n, kind in enumerate(kinds)]
    loop, count = native.Loop(library.f, arguments), ctypes.c_int64.in_dll(library, "count")
    assert loop.is_native
    for _ in range(2):
        assert (loop(5), count.value, loop(100), count.value) == (0, 5, 13, 9)
        assert list((ctypes.c_int64 * 23).in_dll(library, "seen")) == arguments
        count.value, loop._repeat = 0, None  # as without a compiler


def test_the_arguments_are_in_cublas_order():
    def of(*arguments, **changes):
        return native.arguments_of(call_of(*arguments, **changes), "h", "ABC", "alpha", "beta")

    assert of("cublasCgemm", transa=1) == [
        *("h", 1, 0, 5, 3, 7, "alpha", "A", 7, "B", 7),
        *("beta", "C", 5),
    ]
    assert of(transb=1, use_tensor_core=True) == [
        *("h", 0, 1, 5, 3, 7, "alpha", "A", 2, 5, 35, "B", 2, 3, 21),
        *("beta", "C", 2, 5, 15, 2, 68, 99),
    ]


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "cpu" or WORKERS != 2, reason="needs two CPU workers")
def test_on_a_cluster_the_worker_that_is_held_back_is_flagged(engine, tmp_path):
    (slow, process), _ = engine.client.run(os.getpid).items()
    done = threading.Event()

    def hold_back():
        while not done.wait(0.002):
            os.kill(process, signal.SIGSTOP)
            time.sleep(0.02)
            os.kill(process, signal.SIGCONT)

    flags = ["--scheduler", engine.client.scheduler.address, "--report", tmp_path / "r.json"]
    flags += ["--num_test=5", "--num_in_step=30", "--config_json", config(m=200, n=200, k=200)]
    (thread := threading.Thread(target=hold_back)).start()
    try:
        result = invoke(*map(str, flags))
    finally:
        done.set()
        thread.join()
    assert result.stdout.count("[raw_data]") == 2, result.exception
    assert re.findall(r"\[slow\]: .* worker (\S+)", result.stdout) == [slow]
    rows = json.loads((tmp_path / "r.json").read_text())["results"]
    assert [row["device"].endswith(slow) for row in rows if row["slow"]] == [True]


def test_a_device_is_compared_with_its_own_kind_and_one_hiccup_does_not_count():
    times = {"H100": [[10], [10.5], [10, 10, 90], [12]], "A100": [[30], [31]]}
    results = {
        devices.DeviceId(kind, str(number), "host"): measuring.Measurement(samples, None, None)
        for kind, by_device in times.items()
        for number, samples in enumerate(by_device)
    }
    assert list(devices.slow_devices(results, 10)) == [(devices.DeviceId("H100", "3", "host"), 1.2)]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_peer_compiles_and_says_what_it_lacks():
    with pytest.raises(dg.JobFailed, match="cublasSgemm_v2 cannot be loaded"):
        peer.microseconds(call_of("cublasSgemm"), measuring.Settings(*[1] * 7), "/absent.so")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_peer_is_compiled_once(monkeypatch):
    for _ in range(2):
        with pytest.raises(dg.JobFailed, match="cublasCgemm_v2 cannot be loaded"):
            peer.microseconds(call_of("cublasCgemm"), measuring.Settings(*[1] * 7), "/absent.so")
        monkeypatch.setattr(native, "built", None)


@pytest.mark.gpu
@pytest.mark.parametrize("name", calls.FUNCTIONS)
def test_the_peer_runs(name):
    done = invoke("--peer", "--config_json", config(name))
    assert float(re.search(r"\[peer\]: (\S+)", done.stdout)[1]) > 0, done.exception
