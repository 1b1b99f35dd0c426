"""Full disks, rival jobs, and clients that are interrupted or killed."""

import asyncio
import errno
import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
import zarr

import distgemm as dg
from distgemm.core import signals
from distgemm.core.chunks import Chunks
from distgemm.operands.files import replacing, writers
from distgemm.operands.registry import resolve_output
from tests.support import BACKEND, ROOT, held, output_of, python, wait_until
from tests.support.places import values_of
from tests.support.workloads import OPS, alive, hidden, workload


@pytest.mark.slow
def test_on_a_full_disk():
    """The cases run with mounts of their own."""
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*unshare, "mount", "-t", "tmpfs", "own", "/tmp"]).returncode:
        assert not os.environ.get("CI"), "CI must be able to mount a tmpfs"
        pytest.skip("needs the right to mount a tmpfs")
    cases = os.path.join(ROOT, "tests", "operands", "full_disk.py")
    command = [*unshare, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-2000:]


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("name", ["c.npy", "c.zarr"])
@pytest.mark.parametrize("op", OPS)
def test_two_jobs_with_one_output_do_not_mix(small, tmp_path, op, name):
    first, second, out = workload(op, seed=1), workload(op, seed=2), tmp_path / name
    expected = first.bits(small, out=out)

    def rival(worker):
        with pytest.warns(UserWarning, match="without a journal, because another job is writing"):
            second.bits(small, out=out)

    assert values_of(first.disturbed(small, rival, out=out)).tobytes() == expected
    assert os.listdir(tmp_path) == [name]


@pytest.fixture
def no_flock(monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, "as on Lustre without its flock option")

    monkeypatch.setattr(fcntl, "flock", refuse)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["c.npy", "c.zarr"])
def test_two_jobs_do_not_mix_on_a_file_system_without_flock(small, tmp_path, no_flock, name):
    test_two_jobs_with_one_output_do_not_mix(small, tmp_path, "gemm", name)


def test_a_job_that_is_taken_for_dead_spoils_nothing(small, tmp_path, no_flock, monkeypatch):
    """This happens to a job of another host that has been suspended for minutes."""
    first, second, out = workload("gemm", seed=1), workload("gemm", seed=2), tmp_path / "c.npy"
    expected = second.bits(small, out=out)  # a file has its own plan, and so its own bits
    out.unlink()

    def rival(worker):
        monkeypatch.setattr(writers.Writer, "is_alive", lambda *arguments, **options: False)
        with warnings.catch_warnings(action="ignore"):
            second.bits(small, out=out)

    with pytest.raises(dg.JobFailed):
        first.disturbed(small, rival, out=out)
    assert np.load(out).tobytes() == expected and os.listdir(tmp_path) == ["c.npy"]


def test_a_file_that_has_changed_is_read_again(small, tmp_path):
    """Dask by itself would reuse the result for equal arguments."""
    for seed in (1, 2):
        workload("gemm", seed).in_files(tmp_path).bits(small)


@pytest.mark.sampled(every=3)
@pytest.mark.filterwarnings("ignore:.*(started afresh|without a journal)")
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda x: x.name)
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.usefixtures("collected")
def test_what_a_lost_client_left_running_spoils_no_later_job(engine, tmp_path, number, mapped):
    code = f"""
        import sys, numpy as np, distgemm as dg
        engine = dg.Engine(sys.argv[1], {BACKEND!r}, memory_limit="128KiB", silence_seconds=2)
        out = np.load("c.npy", "r+") if {mapped} else "c.npy"
        engine.matmul("ones.npy", "ones.npy", out=out, tasks=2)
    """
    np.save(tmp_path / "ones.npy", np.ones((2500, 2500), "f4"))
    np.save(path := tmp_path / "c.npy", np.zeros((2500, 2500), "f4"))
    out, column = np.load(path, "r+") if mapped else path, np.ones((2500, 1), "f4")
    with python(code, tmp_path, engine.client.scheduler.address, cwd=tmp_path) as client:
        try:
            drafts = (p.stat().st_blocks > 64 for _ in iter(int, 1) for p in tmp_path.glob(".*ial"))
            wait_until(out.any if mapped else lambda: next(drafts))
            client.send_signal(number)
            if number == signal.SIGKILL:
                client.wait()
            elif mapped:
                time.sleep(2.5)  # its workers' leases run out
            engine.matmul(column, column.T, out=out)
            time.sleep(0.5)
            assert np.all(np.load(path) == 1)
        finally:
            client.kill()
    wait_until(lambda: not held(engine.client))


def test_ctrl_c_stops_a_call_and_leaves_the_engine_usable(engine, tmp_path):
    code = f"""
        import os, signal, sys, time, numpy as np, distgemm as dg
        signal.signal(signal.SIGINT, signal.default_int_handler)
        a = np.ones((4000, 4000))
        with dg.Engine(sys.argv[1], {BACKEND!r}, memory_limit="128KiB") as engine:
            try:
                engine.matmul(a, a, out="c.npy")
            except KeyboardInterrupt:
                print(engine.matmul(a[0], a[0]), os.listdir())
    """
    with python(code, tmp_path, engine.client.scheduler.address, cwd=tmp_path) as client:
        wait_until(lambda: any(p.stat().st_blocks > 64 for p in tmp_path.glob(".*.partial")))
        client.send_signal(signal.SIGINT)
        start = time.monotonic()
        assert output_of(client) == ("4000.0 ['script.py']\n", "")
    assert time.monotonic() - start < 15


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("op", OPS)
@pytest.mark.usefixtures("collected")
def test_a_cancelled_job_leaves_nothing(small, tmp_path, op):
    work = workload(op, tasks=200)
    for options in ({"out": tmp_path / "c.zarr"}, {"keep": True}):
        job = small.submit(op, *work.operands, **work.options | options)
        time.sleep(0.05)
        assert job.cancel()
        with pytest.raises(dg.JobCancelled):
            job.result()
    assert not os.listdir(tmp_path)
    wait_until(lambda: not held(small.client))
    workload(op).bits(small)


@pytest.mark.slow
def test_nothing_outlives_a_client_that_is_killed_in_mid_job(tmp_path):
    code = f"""
        import numpy as np, distgemm as dg
        engine = dg.Engine(backend={BACKEND!r}, workers=2, memory_limit="128KiB")
        a = engine.empty((3000, 3000))
        a[...] = 1
        job = engine.submit("matmul", engine.put(a), a)
        print("running", flush=True)
        job.result()
    """
    (temporary := tmp_path / "tmp").mkdir()
    with python(code, tmp_path, env={"TMPDIR": str(temporary)}) as client:
        assert client.stdout.readline() == "running\n"
        family = psutil.Process(client.pid).children(recursive=True)
        maps = (Path(f"/proc/{process.pid}/maps").read_text() for process in (client, *family))
        shared = {int(x.split()[4]) for x in "".join(maps).splitlines() if " /dev/shm/" in x}
        assert not shared & {entry.inode() for entry in os.scandir("/dev/shm")}, "it has a name"
        family[-1].suspend()
        client.kill()
    wait_until(lambda: not alive(family), 20)
    assert not os.listdir(temporary) and not hidden(tmp_path)


@pytest.mark.parametrize("error", [dg.JobFailed, SystemExit])
def test_a_write_that_fails_leaves_no_chunk_of_a_zarr_array_under_way(error):
    class FailingStore(zarr.storage.MemoryStore):
        async def set(self, key, value):
            if key == "c/1" and error is SystemExit:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            elif key == "c/1":
                raise OSError(errno.EIO, "the disk has failed")
            under_way.add(key)
            await asyncio.sleep(0.05)
            await super().set(key, value)
            under_way.remove(key)

    under_way, tiling = set(), Chunks.regular((400,), (400,))
    array = zarr.create_array(FailingStore(), shape=(400,), chunks=(2,), dtype="f8")
    with (
        resolve_output(array, dg.Spec((400,), "f8"), ()).target(tiling) as out,
        signals.exiting_on(),
        pytest.raises(error, match=r"the disk has failed|75"),
    ):
        out.open(writable=True).write(tiling.box(0), np.ones(400))
    assert not under_way
    assert 0 < array[...].sum() < 100


def test_a_signal_while_a_zarr_draft_is_created_leaves_none(tmp_path, monkeypatch):
    async def signalling_set(store, *arguments, **options):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        await asyncio.sleep(0.1)
        await plain_set(store, *arguments, **options)
        stored.set()

    plain_set, stored = zarr.storage.LocalStore.set, threading.Event()
    monkeypatch.setattr(zarr.storage.LocalStore, "set", signalling_set)
    output = resolve_output(tmp_path / "c.zarr", dg.Spec((4,), "f8"), ())
    with pytest.raises(SystemExit), signals.exiting_on(), output.target(Chunks.regular((4,), (4,))):
        pass
    assert stored.wait(10)
    assert not os.listdir(tmp_path)


def test_ctrl_c_while_the_old_array_is_removed_leaves_it_to_the_next_job(engine, tmp_path):
    def interrupted(path):
        if os.path.isdir(os.path.join(path, "new.ready")):
            raise KeyboardInterrupt
        remove(path)

    a, out, remove = np.ones((8, 8)), tmp_path / "c.zarr", replacing.remove
    engine.matmul(a, a, out=out)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(replacing, "remove", interrupted)
        engine.matmul(a, a, out=out)
    assert hidden(tmp_path)
    engine.matmul(a, 2 * a, out=out)
    assert not hidden(tmp_path) and np.all(values_of(out) == 16)


def test_a_zarr_draft_that_loses_a_chunk_during_its_job_is_not_put_in_place(tmp_path):
    tiling = Chunks.regular((4, 4), (4, 4))
    output = resolve_output(tmp_path / "c.zarr", dg.Spec((4, 4), "f8"), ())
    with pytest.raises(dg.JobFailed, match="only 0 of its 1 chunks"), output.target(tiling) as out:
        out.open(writable=True).write(tiling.box(0), np.ones((4, 4)))
        os.remove(*tmp_path.glob(".*.partial/new/c/0/0"))
    assert not os.listdir(tmp_path)


def test_a_late_write_does_not_bring_a_removed_zarr_draft_back(tmp_path):
    tiling, values = Chunks.regular((4, 4), (4, 4)), np.ones((4, 4))
    output = resolve_output(tmp_path / "c.zarr", dg.Spec((4, 4), "f8"), ())
    with output.target(tiling) as draft:
        (late := draft.open(writable=True)).write(tiling.box(0), values)
    with pytest.raises(dg.JobFailed, match="not the file that the job began with"):
        late.write(tiling.box(0), values)
    assert os.listdir(tmp_path) == ["c.zarr"]
