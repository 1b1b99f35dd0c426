"""The planner alone, for hardware that need not exist."""

import itertools
import math
import pickle
from dataclasses import replace

import numpy as np
import pytest

from distgemm import DoesNotFit, Spec
from distgemm.api.resident import resident_chunks
from distgemm.backends.capabilities import Capabilities
from distgemm.core import dtypes
from distgemm.core.geometry import index, shape_of
from distgemm.core.locations import Location, Locations, MemoryKind
from distgemm.ops.gemm.signatures import gemm, matmul
from distgemm.ops.planner import plan_for
from distgemm.planning.hardware import TRAITS, Hardware, Rates
from distgemm.planning.plan import make_plan
from distgemm.planning.schedule import Grid, TileOrder

GiB = 2**30


def hardware(backend="cuda", workers=1, memory=60 * GiB, per_host=1):
    factors = frozenset([dtypes.INT8, *dtypes.HALVES])
    tensor_cores = Capabilities(
        factors,
        accumulates=True,
        correlates=True,
        preferred_scratch_bytes=GiB // 2,
        block_factors=frozenset(dtypes.HALVES),
    )
    capabilities = tensor_cores if backend == "cuda" else Capabilities()
    return Hardware(
        backend, "test", workers, memory, capabilities, TRAITS[backend].reference, per_host
    )


def square(edge, dtype="f4"):
    return matmul(Spec((edge, edge), dtype), Spec((edge, edge), dtype))


@pytest.mark.parametrize("width", [0, 2, 4])
@pytest.mark.parametrize(
    ("side", "band", "ramp"), [*itertools.product([0, 1], [1, 2, 3, 9], [1, 2, 9])]
)
def test_every_order_covers_the_output_once(side, band, ramp, width):
    op = matmul(Spec((2, 3, 1, 7, 4), "f4"), Spec((2, 1, 2, 4, 5), "f4"))
    grid, covered = Grid(op, (1, 2, 1, 2, 2), 4), np.zeros(op.space, int)
    order = TileOrder(side, band, ramp, min(2, ramp), width)
    for run in (range(2), range(2, 19), range(19, grid.tiles)):
        for group in order.groups(grid, run):
            for box in group:
                covered[index(box)] += 1
    assert np.all(covered == 1)
    for place in np.ndindex(grid.count(op.axes.batch), *grid.sides):
        assert order.locate(grid, order.number(grid.sides, *place)) == grid.box(*place)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("seed", range(150))
def test_random_plans_keep_their_limits(seed):
    rng = np.random.default_rng(seed)
    batch, m, n, k = (int(2 ** rng.uniform(0, top)) for top in (12, 18, 18, 18))
    dtype = dtypes.SUPPORTED[rng.integers(len(dtypes.SUPPORTED))]
    batches = [(batch,) * (rng.random() < 0.5) for _ in "abc"]
    shapes = [(*x, *y) for x, y in zip(batches, [(m, k), (k, n), (m, n)], strict=True)]
    op = gemm(*map(Spec, shapes, (dtype, dtype, dtypes.promote(dtype))), beta=int(rng.integers(2)))
    memory, tasks = int(2 ** rng.uniform(17, 36)), int(2 ** rng.uniform(0, 10))
    workers, per_host = map(int, rng.integers(1, 9, 2))
    plan = make_plan(op, hardware(["cpu", "cuda"][seed % 2], workers, memory, per_host), tasks)

    assert 0 < plan.workspace_bytes <= memory
    assert plan.tasks >= min(tasks, math.prod(op.space))
    sizes = plan.schedule.footprint
    assert max(*sizes.panels, *sizes.prepared, sizes.output, *sizes.scratch) < 2**31
    assert plan.traffic_bytes >= plan.traffic_lower_bound_bytes
    assert 0 < plan.predicted_seconds < math.inf
    shares = [plan.share(worker) for worker in range(plan.workers)]
    assert [share.start for share in shares] == [0, *(share.stop for share in shares[:-1])]
    assert shares[-1].stop == plan.tasks
    assert all(shares)
    assert plan.tiles_of(plan.tasks - 1).stop == plan.schedule.grid.tiles


def test_with_room_to_spare_everything_moves_once():
    plan = make_plan(square(16384), hardware())
    assert plan.traffic_bytes == plan.traffic_lower_bound_bytes == 3 * GiB
    assert plan.schedule.grid.tiles > 1  # or nothing could overlap
    assert plan.bottleneck == "compute"
    assert make_plan(square(16384, "f2"), hardware()).bottleneck == "upload"


@pytest.mark.parametrize("workers", [2, 8, 64])
def test_workers_get_shares_that_are_nearly_square(workers):
    plan = make_plan(square(65536), hardware(workers=workers))
    assert plan.workers == workers
    assert plan.traffic_bytes < 1.5 * plan.traffic_lower_bound_bytes


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_traffic_stays_near_its_bound_up_to_thousands_of_workers(dtype):
    for workers, most in [*((n, 1.5) for n in (3, 7, 13, 31, 48, 63, 64)), (4096, 3)]:
        plan = plan_for(square(131072, dtype), None, hardware(workers=workers), workers)
        assert plan.workers == workers
        assert 1 <= plan.traffic_bytes / plan.traffic_lower_bound_bytes <= most


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize("workers", [2, 8, 64])
def test_a_small_result_has_its_sum_cut_across_the_workers(backend, workers):
    op = matmul(Spec((1024, 500_000), "f4"), Spec((500_000, 16), "f4"))
    plan = plan_for(op, None, hardware(backend, workers), least_tasks=workers)
    assert plan.workers == workers
    assert len(plan.parts) >= min(workers, 16)
    assert plan.traffic_bytes < 1.05 * plan.traffic_lower_bound_bytes
    assert plan_for(square(16384), None, hardware(backend, workers)).split is None


def test_tiles_suit_where_the_operands_are():
    def tile(op, **places):
        return make_plan(op, hardware(), 1, Locations(tuple(places.items()))).schedule.grid.tile

    file, batch = Location(MemoryKind.FILE), Spec((2000, 2048, 2048), "f2")
    assert tile(square(16384), a=file, b=file, out=file)[1] == 16384  # whole rows
    assert not any(edge % 1000 for edge in tile(square(30000), out=Location(grain=(1000, 1000))))
    pieces = Location(MemoryKind.RESIDENT, (125, 2048, 2048), holders=1)
    assert tile(matmul(batch, batch), a=pieces, b=pieces, out=pieces)[0] in (25, 125)


def test_tiles_do_not_gather_from_the_chunks_of_a_resident_millions_of_times():
    """Tiles of 8 x 8 would read the file only once, but each would meet all 188 chunks."""
    file, slabs = Location(MemoryKind.FILE), Location(MemoryKind.RESIDENT, (8, 1500), holders=1)
    locations = Locations((("a", file), ("b", slabs), ("out", file)))
    grid = make_plan(square(1500), hardware(memory=256 * 1024), 100, locations).schedule.grid
    assert grid.tiles * 188 < 100_000


def test_the_batch_is_cut_first():
    spec = Spec((4096, 256, 256), "f4")
    plan = make_plan(matmul(spec, spec), hardware(workers=4))
    assert (plan.schedule.grid.tile[1:], plan.schedule.grid.step) == ((256, 256), 256)


def test_a_small_job_is_one_task():
    plan = make_plan(square(64), hardware(workers=8))
    assert (plan.workers, plan.tasks, plan.schedule.grid.tiles) == (1, 1, 1)


def test_measured_rates_size_the_tasks_but_not_the_tiles():
    fast = hardware()
    slow = replace(fast, rates=Rates(*(rate / 10 for rate in vars(fast.rates).values())))
    plans = [make_plan(square(32768), machine) for machine in (fast, slow)]
    assert plans[0].schedule == plans[1].schedule
    assert plans[1].tasks == plans[1].schedule.grid.tiles > 3 * plans[0].tasks
    assert plans[1].predicted_seconds == pytest.approx(10 * plans[0].predicted_seconds, rel=0.1)


def test_a_job_that_cannot_fit_is_refused_with_both_figures():
    """Two slots for each of a, b and out, and one for the product, at 16 x 16 float32 each."""
    with pytest.raises(DoesNotFit, match=r"at least 7\.0 KiB.*memory_limit is 4\.0 KiB"):
        make_plan(square(1000), hardware("cpu", memory=4096))


@pytest.mark.parametrize("count", [2048, 2047, 1999])
def test_tiles_follow_the_pieces_of_a_resident_batch(count):
    spec = Spec((count, 2047, 2047), "f2")
    pieces = resident_chunks(spec, "cuda", 1, 1)
    place = Location(MemoryKind.RESIDENT, grain=shape_of(pieces.box(0)), holders=1)
    locations = Locations((("a", place), ("b", place), ("out", Location(MemoryKind.RESIDENT))))
    op = matmul(spec, spec)
    tiling = plan_for(op, None, hardware(), 1, locations).tiling
    assert all(len(list(pieces.intersections(tiling.box(n)))) == 1 for n in range(tiling.count))


def test_cuts_that_are_sent_again_are_converted_once():
    schedule = make_plan(square(8192), hardware()).schedule
    first, second = (pickle.loads(pickle.dumps(schedule)) for _ in range(2))
    assert first == schedule
    assert first is second
    for changed in (replace(schedule, checked=True), replace(first, output_slots=9)):
        assert pickle.loads(pickle.dumps(changed)) == changed != schedule
