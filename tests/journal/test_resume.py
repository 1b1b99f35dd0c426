"""Jobs that are stopped or killed, and go on from their journals."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from dataclasses import replace

import numpy as np
import psutil
import pytest

import distgemm as dg
from distgemm.operands.files import replacing
from tests.support import BACKEND, ROOT, assert_close, python, run_in_parts, wait_until
from tests.support.places import values_of
from tests.support.workloads import LIMIT, OPS, alive, hidden, long_sum, stop, workload


def stopped(work, engine, out, after=8, **options):
    with pytest.raises(SystemExit):
        work.disturbed(engine, stop, after, out=out, **options)
    return out.with_name(f".{out.name}.journal")


def saved_tiles(journal):
    lines = journal.read_text().split("\n")[2:-1] if journal.exists() else []
    return sum(len(tiles) for line in lines for _, tiles in json.loads(line[9:])["tiles"])


@pytest.mark.sampled(every=12)
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("in_files", "name", "options"),
    [
        (True, "c.npy", {}),
        (False, "c.npy", {"verify": True}),
        (False, "c.zarr", {}),
        (True, "c.zarr", {"zarr_format": 2}),
    ],
)
def test_the_same_call_goes_on_with_fewer_workers(
    small, limited, tmp_path, op, in_files, name, options
):
    work, out = workload(op), tmp_path / name
    work = work.in_files(tmp_path) if in_files else work
    expected, whole = work.bits(small, out=out, **options), small.last_report
    stopped(work, small, out, 8 if name == "c.npy" else 18, **options)
    assert values_of(out).tobytes() == expected, "the earlier result stays meanwhile"
    alone = limited(workers=1, memory_limit="64MiB")
    assert work.bits(alone, out=out, **options) == expected
    report = alone.last_report
    assert (report.tasks, report.workers) == (whole.tasks, 1)
    least = 8 if name == "c.npy" else 0  # a tile waits for those that share its Zarr chunks
    assert report.tiles_resumed and least <= report.tasks_resumed < report.tasks
    assert report.traffic_bytes < whole.traffic_bytes
    assert not hidden(tmp_path)


def test_resuming_again_and_again_with_more_workers(small, limited, tmp_path):
    work, out, alone = workload("gemm"), tmp_path / "c.npy", limited(workers=1, memory_limit=LIMIT)
    expected, counts = work.bits(alone, out=out), []
    for engine in (alone, small, alone, small):
        counts.append(saved_tiles(stopped(work, engine, out, after=2)))
    assert work.bits(small, out=out) == expected
    assert counts == sorted(set(counts)) and small.last_report.tiles_resumed == counts[-1]


@pytest.mark.parametrize("after", [2, 7], ids=["in the parts", "in the totals"])
def test_a_sum_that_is_cut_across_workers_keeps_its_parts(small, tmp_path, after):
    work, out = long_sum(), tmp_path / "c.npy"
    expected = run_in_parts(small, "matmul", work.operands, {}, 6)
    stopped(work, small, out, after, parts=6)
    assert work.bits(small, out=out) == expected.tobytes()
    assert small.last_report.tasks_resumed >= min(after, 6)
    assert not hidden(tmp_path)


@pytest.mark.slow
def test_resident_operands_that_are_put_again_are_recognised(small, tmp_path):
    work, out = workload("spmm"), tmp_path / "c.npy"
    expected = work.resident(small).bits(small, out=out)
    stopped(work.resident(small), small, out)
    assert work.resident(small).bits(small, out=out) == expected
    assert small.last_report.tasks_resumed


def test_a_file_that_is_both_input_and_output_is_updated_once(small, tmp_path):
    work = workload("gemm").in_files(tmp_path)
    stopped(work, small, work.operands[2])
    work.bits(small, out=work.operands[2])
    assert small.last_report.tasks_resumed


def change_element(work, number):
    work.operands[number][100, 100] += 1


def change_file(work, number):
    """Its size and modification time stay."""
    path = work.operands[number]
    status, mapped = path.stat(), np.load(path, "r+")
    mapped[100, 100] += 1
    mapped.flush()
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.sampled(every=6)
@pytest.mark.parametrize("change", [change_element, change_file])
@pytest.mark.parametrize(("op", "number"), [("gemm", 0), ("gemm", 2), ("spmm", 1)])
def test_a_changed_input_starts_afresh_and_says_so(small, tmp_path, op, number, change):
    work, out = workload(op), tmp_path / "c.npy"
    work = work.in_files(tmp_path) if change is change_file else work
    stopped(work, small, out)
    change(work, number)
    with pytest.warns(UserWarning, match=f"afresh, because the operand {'abc'[number]} has chan"):
        work.run(small, out=out)
    assert small.last_report.tiles_resumed == 0
    assert_close(np.load(out), work.run(small).astype("f8"))
    assert not hidden(tmp_path)


@pytest.mark.sampled(every=6)
@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("gemm", {"alpha": 2}),
        ("gemm", {"out_dtype": "f8"}),
        ("gemm", {"verify": True}),
        ("gemm", {"tasks": 30}),
        ("spmm", {"beta": 4}),
        ("conv", {"pads": (0, 0, 2, 2), "dilations": 2}),  # the same shape
    ],
    ids=str,
)
def test_changed_options_start_afresh_and_say_so(small, tmp_path, op, options):
    work, out = workload(op), tmp_path / "c.npy"
    expected = np.load(work.run(small, out=out, **options))
    stopped(work, small, out)
    with pytest.warns(UserWarning, match="started afresh, because .* changed"):
        work.run(small, out=out, **options)
    assert (np.load(out).tobytes(), small.last_report.tiles_resumed) == (expected.tobytes(), 0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*afresh")
def test_no_damage_to_a_journal_gives_a_wrong_result(small, tmp_path, rng):
    work, out = workload("gemm"), tmp_path / "c.npy"
    expected = work.bits(small, out=out)
    for trial in range(8):
        stopped(work, small, out, after=3)
        journal = stopped(work, small, out, after=3)
        data = bytearray(journal.read_bytes())
        place = len(data) - 1 - int(rng.integers(len(data) if trial % 4 < 2 else 60))
        data[place] ^= 1
        journal.write_bytes(data[:place] if trial % 2 else data)
        assert work.bits(small, out=out) == expected


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 4096)])
def test_a_partial_file_that_is_gone_or_cut_short_starts_afresh(small, tmp_path, harm):
    work, out = workload("gemm"), tmp_path / "c.npy"
    stopped(work, small, out)
    harm(*tmp_path.glob(".*.partial"))
    with pytest.warns(UserWarning, match="partial result is gone or damaged"):
        work.bits(small, out=out)


def test_a_zarr_draft_that_has_lost_chunks_starts_afresh(small, tmp_path):
    """As after a kill during its removal, or a purge of old files. Zarr would read zeros."""
    work, out = workload("gemm"), tmp_path / "c.zarr"
    expected = work.bits(small, out=tmp_path / "expected.zarr")
    assert saved_tiles(stopped(work, small, out, after=20))
    shutil.rmtree(*tmp_path.glob(".*.partial/new/c"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert work.bits(small, out=out) == expected
    assert any("partial result is gone or damaged" in str(x.message) for x in caught)


def test_a_tile_is_recorded_after_its_data_is_synced_and_within_a_second(
    small, tmp_path, monkeypatch
):
    work, out, journal = workload("gemm"), tmp_path / "c.npy", tmp_path / ".c.npy.journal"
    seen, sync = [], replacing.sync
    monkeypatch.setattr(replacing, "sync", lambda x: (seen.append(saved_tiles(journal)), sync(x)))

    def wait(worker):
        wait_until(lambda: saved_tiles(journal), 5)
        assert seen[0] == 0
        assert journal.stat().st_mode == next(tmp_path.glob(".*.partial")).stat().st_mode
        assert not out.exists()

    work.disturbed(small, wait, after=1, out=out)


SLOW = ["--memory-limit=128KiB", f"--backend={BACKEND}", "--report=report.json", "--tasks=2"]


@pytest.fixture
def long_job(tmp_path):
    """The command's arguments. Each of its two tasks has very many tiles."""
    a = np.random.default_rng(0).standard_normal((1000, 1000))
    np.save(tmp_path / "a.npy", a)
    return replace(long_sum(), operands=(tmp_path / "a.npy",) * 2, exact=a @ a)


def command(directory, *flags):
    return subprocess.Popen(
        [sys.executable, "-m", "distgemm", "matmul", "a.npy", "a.npy", "-oc.npy", *SLOW, *flags],
        cwd=directory,
        env={**os.environ, "PYTHONPATH": os.pathsep.join([ROOT, *sys.path]), "TMPDIR": directory},
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.mark.slow
def test_after_kill_9_of_everything_the_same_command_goes_on(limited, long_job, tmp_path):
    journal = tmp_path / ".c.npy.journal"
    expected = long_job.bits(limited(memory_limit="128KiB"), out=tmp_path / "whole.npy", tasks=2)
    with command(tmp_path, f"--workers={len(limited().client.nthreads())}") as first:
        wait_until(lambda: saved_tiles(journal), 100)
        family = [psutil.Process(first.pid), *psutil.Process(first.pid).children(recursive=True)]
        for process in family:
            process.kill()
    wait_until(lambda: not alive(family))
    done = saved_tiles(journal)
    assert not (tmp_path / "c.npy").exists()
    with command(tmp_path, "--workers=1") as second:
        assert f"{done} tile" in second.stderr.read()
    assert json.loads((tmp_path / "report.json").read_text())["tiles_resumed"] == done
    assert (second.returncode, np.load(tmp_path / "c.npy").tobytes()) == (0, expected)
    assert not hidden(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "everyone"), [(signal.SIGTERM, True), (signal.SIGUSR1, False)], ids=["TERM", "USR1"]
)
def test_a_signal_saves_progress_and_exits_with_75(engine, long_job, tmp_path, number, everyone):
    """A batch system may signal every process of the job at once."""
    flags = [] if everyone else [f"--scheduler={engine.client.scheduler.address}"]
    code = "import os, sys; from distgemm.cli.main import main; os.chdir(sys.argv.pop(1)); main()"
    arguments = (tmp_path, "matmul", "a.npy", "a.npy", "-oc.npy", *SLOW, *flags)
    with python(code, tmp_path, *arguments) as client:
        wait_until(lambda: saved_tiles(tmp_path / ".c.npy.journal"), 100)
        family = [psutil.Process(client.pid), *psutil.Process(client.pid).children(recursive=True)]
        start = time.monotonic()
        for process in family:
            process.send_signal(number)
        _, err = client.communicate(timeout=60)
    assert (client.returncode, time.monotonic() - start < 20) == (75, True), err
    assert err == "distgemm: stopped by a signal; run the same command to go on\n"
    wait_until(lambda: not alive(family), 20)
    long_job.bits(engine, out=tmp_path / "c.npy", tasks=2)
    assert engine.last_report.tiles_resumed


@pytest.mark.slow
def test_a_script_exits_with_75_too(engine, long_job, tmp_path):
    code = f"""
        import sys, distgemm as dg
        with dg.Engine(sys.argv[1], {BACKEND!r}, memory_limit="128KiB") as engine:
            engine.matmul("a.npy", "a.npy", out="c.npy")
    """
    with python(code, tmp_path, engine.client.scheduler.address, cwd=tmp_path) as client:
        wait_until(lambda: saved_tiles(tmp_path / ".c.npy.journal"), 100)
        client.terminate()
        assert (client.communicate(timeout=60)[1], client.returncode) == ("", 75)
    long_job.bits(engine, out=tmp_path / "c.npy")
    assert engine.last_report.tiles_resumed


def test_a_journal_of_a_later_format_is_left_alone(small, tmp_path):
    from distgemm.journal.file import LocalJournalFile

    file, journal = LocalJournalFile.open(str(tmp_path / "c.npy")), tmp_path / ".c.npy.journal"
    file.append({"format": "distgemm-journal", "version": 3})
    file.close(remove=False)
    before = journal.read_bytes()
    with pytest.raises(dg.InvalidInput, match="journal of format 3, and this distgemm reads up to"):
        workload("gemm").run(small, out=tmp_path / "c.npy")
    assert journal.read_bytes() == before
