"""What a board makes of events, without a cluster."""

import itertools
import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import distgemm as dg
from distgemm.api.request import make_request
from distgemm.core import events, spans
from distgemm.monitor import board as boards
from distgemm.monitor import metrics, tile_map, wire
from distgemm.monitor.board import Board
from distgemm.ops.in_process import HARDWARE
from distgemm.ops.planner import plan_for, plan_in_parts
from distgemm.planning import tile_layouts
from distgemm.planning.plan import plan_from
from tests.monitor.watching import board_of, listed, made_up
from tests.support import random_schedule


@pytest.mark.parametrize("seed", range(30))
def test_each_tile_is_drawn_with_the_task_that_makes_it(seed):
    rng = np.random.default_rng(seed)
    request = make_request("matmul", [dg.Spec((3, 40, 40), "f4")] * 2, {})
    schedule = random_schedule(rng)(request.op, HARDWARE)
    plan = plan_from(schedule, HARDWARE, 1, int(rng.integers(1, 30)))
    drawn = tile_map.draw(tile_layouts.of_plan(plan))
    maker = {box: task for task in range(plan.tasks) for box in schedule.boxes(plan.tiles_of(task))}
    assert drawn.tasks.size == drawn.tiles == len(maker)
    assert all(
        maker[schedule.grid.box(*place)] == task for place, task in np.ndenumerate(drawn.tasks)
    )


def test_sparse_products_and_sums_in_parts_have_all_their_tasks_on_the_map(rng):
    a = dg.BlockEll.from_dense(np.tril(rng.standard_normal((256, 256))), 16)
    request, hardware = (
        make_request("spmm", [a, np.ones((256, 64))], {}),
        replace(HARDWARE, workers=4),
    )
    for plan in (
        plan_for(request.op, request.pattern, hardware, 7),
        plan_in_parts(request.op, request.pattern, hardware, 2),
    ):
        assert set(tile_map.draw(tile_layouts.of_plan(plan)).tasks.flat) == set(range(plan.tasks))


@pytest.mark.parametrize("counts", [(1, 1000, 1000), (10**6, 1, 1), (1, 1, 10**6), (90, 90, 90)])
def test_a_huge_map_is_sampled_from_end_to_end(counts):
    tile_layout = dict(zip(("batches", "rows", "columns"), counts, strict=True))
    drawn = tile_map.draw([tile_layout | {"order": [], "tasks": 100, "starts": None}])
    assert 1000 < drawn.tasks.size <= tile_map.MAX_CELLS and drawn.tiles == np.prod(counts)
    assert drawn.tasks.min() == 0 and drawn.tasks.max() == 99


def test_spans_keep_their_busy_time_however_often_they_are_merged(rng):
    packed, seconds = spans.packed_union([8, 9, 5, 7, 6, 6.5, 6, 7.5], 5, 9)
    assert seconds == 3.5
    assert spans.unpacked([(10, packed)]).tolist() == [[10, 12.5, 2.5], [13, 14, 1]]
    kept = spans.NONE
    for start in range(0, 1000, 10):  # busy for a tenth, but not from 400 to 600
        new = [(t, t + 0.1, 0.1) for t in range(start, start + 10) if not 400 <= t < 600]
        kept = spans.coarsened(np.concatenate([kept, np.reshape(new, (-1, 3))]), 64)
    assert len(kept) <= 65 and kept[:, 2].sum() == pytest.approx(80)
    assert spans.rates(kept, np.arange(0, 1001, 200)) == pytest.approx(
        [0.1, 0.1, 0, 0.1, 0.1], abs=3e-3
    )


def test_progress_and_rates():
    board = board_of(made_up("j", 40, [2, 2], until=11))
    overview = json.loads(json.dumps(board.overview(11), allow_nan=False))
    (job,) = overview["jobs"]
    assert [job[key] for key in ("state", "tasks_done", "seconds", "workers")] == [
        "running",
        10,
        11,
        2,
    ]
    assert job["flops_per_second"] == pytest.approx(1e14) and job["progress"] == pytest.approx(0.25)
    assert [w["flops_per_second"] for w in overview["workers"]] == pytest.approx([5e13] * 2)
    assert overview["history"][-23:] == pytest.approx([0] + [1e14] * 22)
    assert [board.overview(now)["history_seconds"] for now in (11, 40, 999)] == [30, 60, 120]


def test_a_failed_job_outlasts_the_newer_ones_for_a_day():
    def jobs(first, start):
        return [x for n in range(first, first + 250) for x in made_up(f"j{n}", 1, [1], start + n)]

    failure = [*made_up("bad", 1, [1])[:2], (1, events.JobEnded("bad", "failed", 1, "no"))]
    board = board_of([*failure, *jobs(0, 1)])
    assert board.entry("bad", 300)["error"] == "no" and len(board.ended) == 200
    for at, event in jobs(250, 90_000):
        board.add_event(event, at, "client")
    assert board.entry("bad", at) is None


def test_a_page_of_job_files_is_bounded_but_for_the_latest():
    board = Board()
    for number, count in enumerate([3000, 900, 900, 900, 5000, 1, 1]):
        for event in listed(f"f{number}-", ["skipped"] * count):
            board.add_event(event, number, "client")
        assert len(board.files.by_id[f"f{number}-"].jobs) == count
    assert board.overview(9)["order"] == ["f6-", "f5-"] and board.entry("f4-0", 9) is None


@pytest.mark.slow
def test_history_is_bounded(monkeypatch):
    monkeypatch.setattr(boards, "_DETAIL_BYTES", 200_000)
    board, numbers, sizes = Board(), itertools.count(), []
    board.max_ended_jobs = 50
    this_file = tracemalloc.Filter(True, __file__, all_frames=True)  # Dask's threads allocate too
    tracemalloc.start(8)
    for _ in range(3):
        for number in itertools.islice(numbers, 100):
            for at, event in made_up(f"j{number}", 2, [1], start=10.0 * number):
                moved = replace(event, worker=f"w{number}") if hasattr(event, "worker") else event
                board.add_event(moved, at, "client")
            board.update_members({}, ["client"], at)
        sizes.append(
            sum(x.size for x in tracemalloc.take_snapshot().filter_traces([this_file]).traces)
        )
    tracemalloc.stop()
    assert sizes[2] < 1.1 * sizes[1] and len(board.ended) == 50 and len(board.workers) <= 64
    assert board.detail("j0", at) is None and board.detail("j250", at)["tiles"] is None
    assert board.detail("j299", at)["tiles"]["states"] == [2, 2]
    assert b"distgemm_worker_info{" not in metrics.exposition(board, at), "they have all left"
    assert board.totals["jobs", "matmul", "done"] == 300


def test_events_reach_the_scheduler_unchanged():
    stamped = [*made_up("j", 4, [1], report_seconds=0.4), (9, *listed("f", ["waiting"]))]
    assert list(wire.unpack(wire.pack(stamped))) == stamped


def test_a_job_may_have_more_flops_than_64_bits_count():
    event = events.JobStarted("j", None, "matmul", "cuda", "full", np.int64(9), 2**70)
    assert list(wire.unpack(wire.pack([(0, event)]))) == [(0, event)]


def test_what_is_published_is_short_printable_and_without_secrets():
    error = "cannot read s3://key:secret@bucket/a.zarr?token=abc (\x1b[2J\udcff)" + "x" * 5000
    shown = wire.redact_event(events.JobEnded("j", "failed", 1, error)).cause
    assert (
        shown.startswith(r"cannot read s3://bucket/a.zarr (\x1b[2J\udcff)") and len(shown) == 2000
    )
    job = wire.redact_event(events.JobListed("j", error, "matmul", "f", error, "failed", error))
    assert job.reason == shown and job.name == job.file_name == f"{shown[:199]}…"
