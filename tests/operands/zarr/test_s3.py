"""Operands and results in a real object store. A URL gets the promise that a path has."""

import io
import itertools
import json
import os
import signal
import traceback
from dataclasses import replace

import dask.array
import numpy as np
import pytest
import safetensors.numpy
import xarray as xr
import zarr

import distgemm as dg
from distgemm.api.engine import session_of
from distgemm.operands.common import snapshots
from distgemm.operands.files import store_errors
from distgemm.operands.files.objects import Prefix
from distgemm.operands.registry import resolve
from distgemm.operands.zarr.nodes import Node
from distgemm.operands.zarr.url_drafts import UrlDrafts
from tests.operands.zarr import proxy as proxies
from tests.operands.zarr import s3
from tests.support import BACKEND, assert_close, assert_product, python, wait_until
from tests.support.shards import model_files
from tests.support.workloads import LIMIT, Workload, long_sum, staffed, stop, workload

s3fs = pytest.importorskip("s3fs")
pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

OLD = np.arange(1.0, 10).reshape(3, 3)
_buckets = itertools.count()


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    with (
        s3.server(tmp_path_factory.mktemp("s3")) as environment,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in environment.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        yield environment
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture(scope="module")
def cloud(variables):
    """An engine whose workers know the server."""
    with dg.Engine(backend=BACKEND, workers=2, memory_limit=LIMIT) as engine:
        yield engine


@pytest.fixture
def bucket(variables):
    s3fs.S3FileSystem().mkdir(name := f"bucket{next(_buckets)}")
    return f"s3://{name}"


@pytest.fixture
def out(bucket):
    zarr.create_array(url := f"{bucket}/c.zarr", data=OLD, chunks=(1, 2), attributes={"a": 1})
    return url


@pytest.fixture
def proxy(variables, monkeypatch):
    """Is between this process and the server. S3's client repeats no request by itself."""
    with proxies.before(variables["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        s3fs.S3FileSystem.clear_instance_cache()
        yield proxy
    s3fs.S3FileSystem.clear_instance_cache()


def put(url, array):
    np.save(buffer := io.BytesIO(), array)
    s3fs.S3FileSystem().pipe_file(url, buffer.getvalue())
    return url


def signed(url):
    """An HTTP URL of the object, whose query is a credential."""
    return s3fs.S3FileSystem().sign(url)


def in_objects(work, bucket):
    urls = (put(f"{bucket}/{number}.npy", x) for number, x in enumerate(work.operands))
    return replace(work, operands=tuple(urls))


def values(url):
    return zarr.open_array(url, mode="r")[...]


@pytest.mark.slow
def test_workers_read_and_write_it_by_themselves(cloud, bucket, out, rng, monkeypatch):
    a = rng.standard_normal((512, 512), "f4")
    zarr.create_array(source := f"{bucket}/a.zarr", data=a, chunks=(128, 128))
    with dg.Engine(cloud.client, BACKEND) as unlimited:  # whose tiles hold whole chunks
        monkeypatch.setattr(session_of(unlimited).pool.ipc_server, "_copy", None)
        assert unlimited.matmul(source, source, out=out, tasks=4) == out
    assert_close(values(out), a.astype("f8") @ a)
    assert dict(zarr.open(out, mode="r").attrs) == {"a": 1}
    assert sorted(Prefix.of(bucket).children()) == ["a.zarr", "c.zarr"]


@pytest.mark.slow
def test_the_earlier_array_is_whole_during_a_job_and_after_its_failure(cloud, bucket, out):
    before = sorted(Prefix.of(bucket).keys())

    def look_and_fail(worker):
        assert np.array_equal(values(out), OLD)
        drafts = set(Prefix.of(bucket).keys()) - set(before)
        assert any("/c/" in key for key in drafts), "the job has written nothing yet"
        assert not any(key.endswith("zarr.json") for key in drafts), "a part opens as an array"
        raise dg.JobFailed("on purpose")

    with pytest.raises(dg.JobFailed, match="on purpose"):
        workload("gemm").disturbed(cloud, look_and_fail, after=20, out=out)
    assert np.array_equal(values(out), OLD) and sorted(Prefix.of(bucket).keys()) == before


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1], ids=["by queries", "by database"])
def test_the_two_results_of_a_search_resume_and_are_replaced_together(
    cloud, bucket, out, seed, monkeypatch
):
    def switch(drafts, draft, real=UrlDrafts._switch):
        seen.append([Node.at(Prefix.of(url)) is not None for url in both])
        real(drafts, draft)

    work, both, seen = workload("topk", seed, tasks=12), (out, f"{bucket}/i.zarr"), []
    zarr.create_array(both[1], data=OLD)
    with pytest.raises(SystemExit):
        work.disturbed(cloud, stop, after=12 if seed == 0 else 6, out=both)
    assert all(np.array_equal(values(url), OLD) for url in both)
    monkeypatch.setattr(UrlDrafts, "_switch", switch)
    work.bits(cloud, out=both)
    assert cloud.last_report.tiles_resumed and seen == [[False, True]] * 2
    assert sorted(Prefix.of(bucket).children()) == ["c.zarr", "i.zarr"]


KILLED = """
    import os, signal, sys, numpy as np, distgemm as dg
    from distgemm.operands.files.objects import Prefix
    out, method, count, number = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
    calls, original = [], getattr(Prefix, method)

    def then_die(self, *arguments):
        original(self, *arguments)
        calls.append(not self.path.endswith("writers"))
        if calls[-1] and sum(calls) == count:
            os.kill(os.getpid(), number)

    setattr(Prefix, method, then_die)
    dg.matmul(out, 2 * np.eye(3), out=out)
"""


def killed(tmp_path, out, method, count, number=signal.SIGKILL):
    with python(KILLED, tmp_path, out, method, count, int(number)) as process:
        _, errors = process.communicate(timeout=100)
    assert process.returncode == (-number if number == signal.SIGKILL else 75), errors


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize(
    ("method", "count", "left"),
    [
        ("write", 2, OLD),  # before the draft is whole
        ("write", 3, OLD),
        ("remove", 1, None),  # the earlier metadata has gone
        ("copy", 1, None),
        ("copy", 2, 2 * OLD),
    ],
)
def test_a_kill_at_any_step_of_the_switch(tmp_path, bucket, out, method, count, left):
    killed(tmp_path, out, method, count)
    if left is None:
        with pytest.raises(FileNotFoundError):
            values(out)
        keys = Prefix.of(bucket).keys()
        (whole,) = (key for key in keys if key.endswith("zarr.json"))
        assert np.array_equal(values(f"{bucket}/{whole.removesuffix('/zarr.json')}"), 2 * OLD)
    else:
        assert np.array_equal(values(out), left)
    assert np.array_equal(values(dg.matmul(OLD, OLD, out=out)), OLD @ OLD)
    assert dict(zarr.open(out, mode="r").attrs) == {"a": 1}
    assert sorted(Prefix.of(bucket).keys()) == ["c.zarr/c/0/0", "c.zarr/zarr.json"]


@pytest.mark.slow
def test_a_rerun_completes_the_switch_and_does_not_apply_an_update_twice(tmp_path, bucket, out):
    killed(tmp_path, out, "remove", 1)
    with pytest.raises(dg.InvalidInput, match="has now been completed, so call again"):
        dg.matmul(out, 2 * np.eye(3), out=out)
    assert np.array_equal(values(out), 2 * OLD)
    assert Prefix.of(bucket).children() == ["c.zarr"]


@pytest.mark.slow
def test_sigterm_waits_for_the_switch(tmp_path, bucket, out):
    killed(tmp_path, out, "remove", 1, signal.SIGTERM)
    assert np.array_equal(values(out), 2 * OLD)
    assert Prefix.of(bucket).children() == ["c.zarr"]


@pytest.mark.slow
def test_two_jobs_with_one_url_do_not_mix(cloud, bucket, out):
    work = workload("gemm")
    work.disturbed(cloud, lambda _: dg.matmul(OLD, OLD, out=out), out=out)
    assert_close(values(out), work.exact)
    assert Prefix.of(bucket).children() == ["c.zarr"]


def test_an_input_that_changes_fails_a_job_and_a_lazy_result(cloud, bucket):
    ones = np.ones((400, 400), "f4")
    array = zarr.create_array(url := f"{bucket}/a.zarr", data=ones, chunks=(200, 200))
    lazy = cloud.matmul(url, dask.array.ones(400))
    assert np.all(lazy.compute(scheduler=cloud.client) == 400)
    work = Workload("matmul", (url, ones), {"tasks": 8}, None)
    with pytest.raises(dg.JobFailed, match=f"the operand a, {url}, has changed"):
        work.disturbed(cloud, lambda _: array.__setitem__((0, 0), 2))
    with pytest.raises(dg.JobFailed, match=f"the operand a, {url}, has changed"):
        lazy.compute(scheduler=cloud.client)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("form", [2, 3])
def test_xarrays_store_and_a_buckets_root(bucket, form):
    store = f"{bucket}/s.zarr"
    xr.Dataset({"t": (("y", "x"), OLD)}).to_zarr(store, zarr_format=form)
    for name in ("t", "new"):
        dg.matmul(OLD, 0 * OLD, out=f"{store}/{name}")
        assert np.all(xr.open_zarr(store)[name].values == 0)
    assert np.array_equal(values(dg.matmul(OLD, OLD, out=bucket)), OLD @ OLD)
    assert xr.open_zarr(store).t.dims == ("y", "x")


def test_an_object_is_not_taken_for_a_place(bucket):
    Prefix.of(bucket).write("mine", b"mine")
    for name, message in [("mine", "is no Zarr array"), ("data.nc", "names a format")]:
        with pytest.raises(dg.InvalidInput, match=message):
            dg.matmul(OLD, OLD, out=f"{bucket}/{name}")
    assert Prefix.of(bucket).keys() == ["mine"]


def test_workers_read_npy_and_safetensors_by_themselves(cloud, bucket, rng, monkeypatch):
    a, b = rng.standard_normal((2, 256, 256), "f4")
    model = f"{bucket}/m.safetensors"
    s3fs.S3FileSystem().pipe_file(model, safetensors.numpy.save({"a": a, "b": b}))
    fortran = put(f"{bucket}/a b#1.npy", np.asfortranarray(a, ">f4"))
    monkeypatch.setattr(session_of(cloud).pool.ipc_server, "_copy", None)
    with cloud.gemm(fortran, f"{model}:b", f"{signed(model)}:a", keep=True) as kept:
        monkeypatch.undo()
        assert all(cloud.last_report.transports[name] == ["file"] for name in "abc")
        assert_close(kept.get(), a.astype("f8") @ b + a)
    sparse = np.kron([[0, 1, 0, 0, 0, 0, 1, 0]], np.ones((32, 32), "f4"))
    assert_close(cloud.spmm(dg.BlockEll.from_dense(sparse, 32), f"{model}:b"), sparse @ b)


def test_only_the_bytes_of_a_tensor_are_fetched(proxy, bucket):
    tensors = {"large": np.zeros(1_000_000), "small": OLD}
    s3fs.S3FileSystem().pipe_file(url := f"{bucket}/m.safetensors", safetensors.numpy.save(tensors))
    assert np.array_equal(dg.matmul(f"{url}:small", OLD), OLD @ OLD)
    assert 0 < sum(size for _, _, size in proxy.served) < 20_000


def test_no_bytes_of_a_replaced_object_are_used(cloud, bucket):
    ones = np.ones((128, 128), "f4")
    url = put(f"{bucket}/a.npy", ones)
    handles = [resolve("a", x).open() for x in (url, signed(url))]
    lazy = cloud.matmul(url, dask.array.ones(128))
    assert np.all(lazy.compute(scheduler=cloud.client) == 128)
    work = Workload("matmul", (url, ones), {"tasks": 8}, None)
    with pytest.raises(dg.JobFailed, match=f"the operand a, {url}, has changed"):
        work.disturbed(cloud, lambda _: put(url, 2 * ones))
    with pytest.raises(dg.JobFailed, match=f"the operand a, {url}, has changed"):
        lazy.compute(scheduler=cloud.client)
    fs = s3fs.S3FileSystem()
    for change in (lambda _: None, lambda url: fs.pipe_file(url, b""), fs.rm_file):
        change(url)
        for handle in handles:
            with pytest.raises(dg.JobFailed, match="has changed or vanished"):
                handle.read((range(1, 2), range(128)), ones[:1].copy())


def test_a_zarr_array_that_is_replaced_just_after_its_opening(out):
    operand = resolve("a", out)
    zarr.create_array(out, data=OLD.astype("i8"), chunks=(1, 2), overwrite=True)
    with pytest.raises(dg.JobFailed, match="has changed"):
        operand.version()


@pytest.mark.slow
def test_a_rerun_skips_a_job_until_an_object_changes(cloud, bucket, out, tmp_path):
    a = put(f"{bucket}/a.npy", OLD)
    jobs = [
        {"op": "matmul", "inputs": [a, out], "out": f"{bucket}/d.zarr"},
        {"op": "matmul", "inputs": [signed(put(f"{bucket}/b.npy", OLD)), out], "out": "e.npy"},
    ]
    (file := tmp_path / "jobs.json").write_text(json.dumps(jobs))

    def would_run():
        return [job.state == "pending" for job in dg.run_jobs(file, dry_run=True).jobs]

    summary = dg.run_jobs(file, cloud)
    assert summary.ok and would_run() == [False, False]
    records = [summary.to_json(), session_of(cloud).dashboard_html()]
    assert not any("Signature" in x for x in (*records, (tmp_path / ".e.npy.done").read_text()))
    put(a, 2 * OLD)
    assert [job.state for job in dg.run_jobs(file, cloud).jobs] == ["done", "skipped"]
    assert np.array_equal(values(f"{bucket}/d.zarr"), 2 * OLD @ OLD)
    zarr.open_array(f"{bucket}/d.zarr", mode="r+")[0, 0] = 0
    assert would_run() == [True, False]
    zarr.open_array(out, mode="r+")[2, 2] = 0
    assert would_run() == [True, True]


@pytest.mark.sampled(every=4)
def test_a_pattern_does_not_take_the_users_array_for_an_earlier_result(bucket, out, tmp_path):
    zarr.create_array(f"{bucket}/c-c.zarr", data=OLD)
    job = {"op": "matmul", "foreach": {"x": f"{bucket}/*.zarr"}, "inputs": ["${x}", "${x}"]}
    job["out"] = f"{bucket}/${{x.stem}}-c.zarr"
    (file := tmp_path / "jobs.json").write_text(json.dumps([job]))
    with pytest.raises(dg.InvalidInput, match="but a result would replace it"):
        dg.run_jobs(file, dry_run=True)
    Prefix.of(bucket).write(".c-c.zarr.done", b"{}")
    assert len(dg.run_jobs(file, dry_run=True).jobs) == 1


def stopped(work, engine, out, after, **options):
    with pytest.raises(SystemExit):
        work.disturbed(engine, stop, after, out=out, **options)


def wide_product():
    """A job whose tiles are each about a chunk of a Zarr result."""
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((512, 16), "f4"), rng.standard_normal((16, 512), "f4")
    return Workload("matmul", (a, b), {"tasks": 8}, a.astype("f8") @ b)


def test_a_job_from_and_to_urls_goes_on(cloud, bucket, out):
    work = in_objects(wide_product(), bucket)
    stopped(work, cloud, out, 4)
    assert np.array_equal(values(out), OLD)
    dg.matmul(OLD, OLD, out=out)  # a job without a journal leaves the other's draft alone
    assert_close(values(work.run(cloud, out=out)), work.exact)
    assert 0 < cloud.last_report.tasks_resumed < cloud.last_report.tasks
    assert sorted(Prefix.of(bucket).children()) == ["0.npy", "1.npy", "c.zarr"]
    assert sorted(Prefix.of(out).children()) == ["c", "zarr.json"]


@pytest.mark.sampled(every=8)
@pytest.mark.parametrize("change", ["npy", "zarr", "chunks", "journal"])
def test_a_job_starts_afresh_after_a_change(cloud, bucket, out, change):
    a, b = wide_product().operands
    array = zarr.create_array(source := f"{bucket}/b.zarr", data=b)
    work = replace(wide_product(), operands=(put(f"{bucket}/a.npy", a), source))
    stopped(work, cloud, out, 4)
    drafts = Prefix.of(f"{bucket}/.c.zarr.drafts")
    if change == "npy":
        put(f"{bucket}/a.npy", a := -a)
    elif change == "zarr":
        array[...] = b = -b
    elif change == "chunks":
        drafts.remove(filter(lambda key: "/c/" in key, drafts.keys()))
    else:
        drafts.write("journal", b"damaged")
    reasons = {"npy": "operand a has", "zarr": "operand b has", "chunks": "partial result is gone"}
    with pytest.warns(UserWarning, match=reasons.get(change, "its journal is damaged")):
        assert_close(values(work.run(cloud, out=out)), a.astype("f8") @ b)
    assert not cloud.last_report.tiles_resumed and not drafts.keys()


@pytest.mark.sampled(every=6)
@pytest.mark.parametrize("after", [3, 7], ids=["in the parts", "in the totals"])
def test_the_parts_of_a_sum_are_kept_in_the_store(cloud, bucket, out, after):
    stopped(work := long_sum(), cloud, out, after, parts=6)
    assert_close(values(work.run(cloud, out=out)), work.exact)
    assert cloud.last_report.tasks_resumed >= min(after, 6)
    assert Prefix.of(bucket).children() == ["c.zarr"]


@pytest.mark.thorough
def test_a_journal_of_version_1_knows_an_array_at_a_url_by_its_values(
    cloud, bucket, tmp_path, monkeypatch
):
    work = wide_product()
    zarr.create_array(source := f"{bucket}/b.zarr", data=work.operands[1])
    work = work.with_operand(1, source)
    with monkeypatch.context() as as_released:
        as_released.setattr("distgemm.journal.journal.VERSION", 1)
        as_released.setattr("distgemm.operands.zarr.arrays.ZarrOperand.stamp", lambda _: None)
        stopped(work, cloud, tmp_path / "c.npy", 4)
    assert_close(np.load(work.run(cloud, out=tmp_path / "c.npy")), work.exact)
    assert cloud.last_report.tasks_resumed


@pytest.mark.thorough
def test_a_command_goes_on_after_a_kill_and_through_passing_errors(proxy, bucket, out, tmp_path):
    work, drafts = in_objects(wide_product(), bucket), Prefix.of(f"{bucket}/.c.zarr.drafts")
    arguments = ["matmul", *work.operands, "-o", out, "--tasks=8", "--workers=1"]
    arguments += [f"--backend={BACKEND}", "--report=report.json"]
    command, chunks = "from distgemm.cli.main import main\nmain()", set()

    def refuse_later_chunks(method, path):
        if method == "PUT" and "/c/" in path and len(chunks) < 5:
            chunks.add(path)
        return 503 if method == "PUT" and "/c/" in path and path not in chunks else None

    proxy.fault = refuse_later_chunks
    with python(command, tmp_path, *arguments, cwd=tmp_path, start_new_session=True) as process:
        wait_until(lambda: "journal" in drafts.children(), 200)
        os.killpg(process.pid, signal.SIGKILL)
    assert np.array_equal(values(out), OLD)
    proxy.fault = failing_now_and_then()
    with python(command, tmp_path, *arguments, cwd=tmp_path) as process:
        _, errors = process.communicate(timeout=250)
    proxy.fault = lambda method, path: None
    report = json.loads((tmp_path / "report.json").read_text())
    assert not process.returncode and report["tiles_resumed"] and not report["retries"], errors
    assert_close(values(out), work.exact)
    assert not drafts.keys()


def failing_now_and_then():
    """Every fifth request fails, each time in another way."""
    faults = itertools.cycle(x for y in (503, "drop", 500, "cut", 429) for x in (y, *[None] * 4))
    return lambda method, path: next(faults)


def test_passing_errors_are_retried(proxy, bucket, out, monkeypatch):
    monkeypatch.setattr(store_errors, "_PAUSE_SECONDS", (0.001, 0.001))
    a = put(f"{bucket}/a.npy", OLD)
    over_http = signed(a)
    proxy.fault = failing_now_and_then()
    dg.gemm(a, over_http, out, out=out)
    proxy.fault = lambda method, path: None
    assert np.array_equal(values(out), OLD @ OLD + OLD) and len(set(proxy.faults)) == 5
    assert sorted(Prefix.of(bucket).children()) == ["a.npy", "c.zarr"]


def test_a_server_that_keeps_failing_is_not_taken_for_a_change(proxy, bucket, monkeypatch):
    monkeypatch.setattr(store_errors, "PATIENCE_SECONDS", 0.05)
    url = signed(put(f"{bucket}/a.npy", OLD))
    guarded = snapshots.for_job("a", resolve("a", url), deferred=False)
    for fault, message in [(503, r"keeps failing \(503\)"), ("drop", "does not answer")]:
        proxy.fault = lambda method, path, fault=fault: fault
        with pytest.raises(dg.JobFailed, match=f"a.npy, cannot be read: the server {message}"):
            guarded.check()
        with pytest.raises(dg.InvalidInput, match=f"a.npy cannot be read: the server {message}"):
            dg.matmul(url, OLD)
    proxy.fault = lambda method, path: "no tag"
    assert resolve("a", url).stamp() is None, "only its values can tell"
    assert np.array_equal(dg.matmul(url, OLD), OLD @ OLD)


def test_each_refusal_has_its_message_and_shows_no_credential(proxy, bucket, out, monkeypatch):
    a = put(f"{bucket}/a.npy", OLD)

    def refused(message, url, out=None):
        with pytest.raises(dg.InvalidInput, match=message) as caught:
            dg.matmul(url, OLD, out=out)
        shown = "".join(traceback.format_exception(caught.value, limit=0))
        assert not any(x in shown for x in ("Signature=", "hunter2", "tester"))

    for name in ("a.npy", "a.zarr", "m.safetensors:w"):
        refused("its bucket does not exist", f"s3://absent/{name}")
    refused("out: .* its bucket does not exist", OLD, "s3://absent/c.zarr")
    refused("b.npy does not exist", f"{bucket}/b.npy")
    refused("b.npy does not exist", signed(f"{bucket}/b.npy"))
    refused("access is denied", signed(a).replace("a.npy", "b.npy"))
    refused("has a key in it", a.replace("://", "://tester:hunter2/x@"))
    refused("cannot be written over HTTP", OLD, signed(out))
    proxy.fault = lambda method, path: 403 if method == "PUT" else None
    refused("out: .* access is denied", OLD, out)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    s3fs.S3FileSystem.clear_instance_cache()
    refused(r"access is denied \(SignatureDoesNotMatch\)", a)
    refused("access is denied", out)
    refused("out: .* access is denied", OLD, out)


@pytest.mark.thorough
def test_a_lost_resident_is_read_again_from_its_object(cloud, bucket):
    a = np.ones((1024, 1024), "f4")
    with cloud.put(put(f"{bucket}/a.npy", a), tasks=2) as resident:
        for pid in staffed(cloud).values():
            os.kill(pid, signal.SIGKILL)
        staffed(cloud)
        assert np.array_equal(resident.get(), a)


@pytest.mark.slow
def test_a_pattern_joins_objects(cloud, bucket, out, rng, tmp_path):
    a = rng.standard_normal((40, 6), "f4")
    for number, shard in zip([2, 3, 10, 11], np.split(a, [7, 7, 30]), strict=True):
        put(f"{bucket}/in/x-{number}.npy", shard)
    job = {"op": "gemm", "inputs": [f"{bucket}/*/x-*.npy"] * 2, "trans_a": True, "out": out}
    (jobs := tmp_path / "jobs.json").write_text(json.dumps([job]))
    assert [dg.run_jobs(jobs, cloud).jobs[0].state for _ in range(2)] == ["done", "skipped"]
    assert set(cloud.last_report.transports["a"]) - {"direct"} == {"file"}
    assert_close(values(out), a.T.astype("f8") @ a)
    put(f"{bucket}/in/x-2.npy", a[:1])
    assert dg.run_jobs(jobs, cloud).jobs[0].state == "done"
    assert np.array_equal(resolve("a", f"{bucket}/in/x-?.npy").load(), a[:1])
    with pytest.raises(dg.InvalidInput, match=r"y-\*.npy matches no file"):
        resolve("a", f"{bucket}/in/y-*.npy")


@pytest.mark.thorough
def test_a_pattern_joins_zarr_arrays(cloud, bucket, rng):
    a = rng.standard_normal((8, 6), "f4")
    for number, shard in enumerate(np.split(a, 2)):
        zarr.create_array(f"{bucket}/x-{number}.zarr", data=shard)
    assert np.array_equal(cloud.put(f"{bucket}/x-*.zarr").get(), a)


def test_an_object_with_a_wildcard_in_its_name_is_no_pattern(bucket, proxy):
    put(f"{bucket}/x1.npy", [1])
    url = put(f"{bucket}/x[1].npy", [2])
    assert resolve("a", url).load().tolist() == resolve("a", signed(url)).load().tolist() == [2]
    proxy.fault = lambda method, path: 403 if "list-type" in path else None
    assert resolve("a", url).load().tolist() == [2] and proxy.faults
    with pytest.raises(dg.InvalidInput, match="cannot be listed: access is denied"):
        resolve("a", f"{bucket}/x*.npy")


def test_an_index_of_safetensors_objects(cloud, bucket, rng):
    tensors = {
        "up": rng.standard_normal((6, 9), "f4"),
        "down[0]": rng.standard_normal((9, 4), "f4"),
    }
    for name, contents in model_files(tensors).items():
        s3fs.S3FileSystem().pipe_file(f"{bucket}/m/{name}", contents)
    index = f"{bucket}/m/model.safetensors.index.json"
    assert_product(cloud.matmul(f"{index}:up", f"{index}:down[0]"), *tensors.values())
    name = bucket.removeprefix("s3://")
    anyone = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    policy = {
        "Version": "2012-10-17",
        "Statement": [anyone | {"Resource": f"arn:aws:s3:::{name}/*"}],
    }
    s3fs.S3FileSystem().call_s3("put_bucket_policy", Bucket=name, Policy=json.dumps(policy))
    http = index.replace("s3:/", os.environ["AWS_ENDPOINT_URL"])
    for given in (f"{http}:up", f"{http}:up?download=true", f"{http}?download=true:up"):
        assert np.array_equal(resolve("a", given).load(), tensors["up"])
    s3fs.S3FileSystem().rm_file(f"{bucket}/m/model 0.safetensors")
    with pytest.raises(dg.InvalidInput, match=r"0.safetensors, which cannot be read: it does not"):
        resolve("a", f"{index}:up")


@pytest.mark.thorough
def test_a_slice_of_objects_reads_only_itself(bucket, proxy, rng):
    a = rng.standard_normal((12, 2**18), "f4")  # with rows of 1 MiB
    for number, shard in enumerate(np.split(a, 3)):
        put(f"{bucket}/x-{number}.npy", shard)
    stored = zarr.create_array(
        f"{bucket}/x.zarr", shape=(2**20, 2**18), dtype="f4", chunks=(1, 2**18)
    )
    stored[:8] = a[:8]
    for url, needed_bytes in [(f"{bucket}/x-*.npy", 3 * 4000), (f"{bucket}/x.zarr", 3 * 2**20)]:
        x = dg.open(url)
        proxy.served.clear()
        assert np.array_equal(x[3:6, 500:1500], a[3:6, 500:1500])
        assert sum(size for _, _, size in proxy.served) < needed_bytes + 2**16
        assert not any("x-2" in path or "c/7" in path for _, path, _ in proxy.served)
