"""The planner on sparse products, for hardware that need not exist."""

import math

import numpy as np
import pytest

from distgemm import DoesNotFit, Spec
from distgemm.api.request import make_request
from distgemm.operands.sparse.block_ell import block_ell_of
from distgemm.operands.sparse.stored import compact, stored_of
from distgemm.ops.spmm.search import make_sparse_plan
from tests.planning.test_plan import hardware


def matrix(lengths, width, block=32, dtype="f2"):
    """Its values take no memory."""
    starts = np.append(0, np.cumsum(lengths))
    columns = np.random.default_rng(0).integers(0, width, starts[-1])
    pool = np.broadcast_to(np.zeros((), dtype), (len(columns), block, block))
    return block_ell_of(compact((len(lengths) * block, width * block), pool, starts, columns))


def plan_of(a, columns, machine, tasks=1, batch=(), **options):
    op = make_request("spmm", (a, Spec((*batch, a.shape[1], columns), a.dtype)), options).op
    return make_sparse_plan(op, stored_of(a).pattern, machine, tasks)


def work_by_worker(plan, a):
    """Blocks times columns, counted from the tiles of each worker's tasks."""
    starts, grid, found = stored_of(a).pattern.starts, plan.schedule.grid, []
    for worker in range(plan.workers):
        numbers = (tile for task in plan.share(worker) for tile in plan.tiles_of(task))
        found.append(0)
        for *batch, rows, columns in (plan.schedule.order.locate(grid, tile) for tile in numbers):
            blocks = starts[rows.stop // a.block_size] - starts[rows.start // a.block_size]
            found[-1] += blocks * math.prod(map(len, (*batch, columns)))
    return np.array(found)


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("columns", [64, 4096])
@pytest.mark.parametrize("exponent", [0.5, 1, 1.5])
def test_a_power_law_is_balanced_by_blocks(rng, exponent, columns, shuffled, backend):
    lengths = np.ceil(4096 / np.arange(1, 2049) ** exponent).astype(int)
    a = matrix(rng.permutation(lengths) if shuffled else lengths, 4096)
    plan = plan_of(a, columns, hardware(backend, 8), tasks=8)
    work = work_by_worker(plan, a)
    assert (len(work), work.sum()) == (8, a.blocks * columns)
    assert plan.balance == pytest.approx(work.max() / work.mean())
    assert plan.balance <= 1.15


def test_the_kernel_is_chosen_by_cost():
    def kernel(a, columns, **options):
        return plan_of(a, columns, hardware(), **options).to_dict()["kernel"]

    for block in (16, 48, 128):
        assert kernel(matrix([10] * 100, 100, block), 4096) == "fused"
    assert kernel(matrix([10] * 100, 100, 24), 4096) == "gathering"
    assert kernel(matrix([10] * 100, 100, 32, "f4"), 4096) == "gathering"
    assert kernel(matrix([10] * 100, 100, 32, "f4"), 1) == "csr"
    assert kernel(matrix([16] * 100_000, 100_000, 1, "f4"), 128) == "csr"
    assert kernel(matrix([16] * 1000, 1000, 1, "i4"), 1) == "gathering"
    # One thread block would work through this row alone.
    assert kernel(matrix([200_000], 100, 16), 64) == "gathering"


def test_with_room_to_spare_everything_moves_once():
    plan = plan_of(matrix([51] * 512, 512), 4096, hardware())
    assert plan.schedule.grid.tiles > 1
    assert 1 <= plan.traffic_bytes / plan.traffic_lower_bound_bytes < 1.01


def test_a_block_that_cannot_fit_is_refused():
    with pytest.raises(DoesNotFit, match="memory_limit"):
        plan_of(matrix([1], 1, 1024), 1, hardware(memory=2**20))


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("seed", range(60))
def test_random_plans_keep_their_limits(seed):
    rng = np.random.default_rng(seed)
    height, width, columns, batch = (int(2 ** rng.uniform(0, top)) for top in (11, 14, 13, 4))
    lengths = np.minimum(rng.pareto(rng.uniform(0.5, 3), height), 5000).astype(int)
    a = matrix(
        lengths, width, int(rng.choice([1, 3, 16, 64])), rng.choice(["f2", "f4", "c16", "i1"])
    )
    memory, tasks = int(2 ** rng.uniform(21, 36)), int(2 ** rng.uniform(0, 8))
    machine = hardware(["cpu", "cuda"][seed % 2], int(rng.integers(1, 9)), memory)
    plan = plan_of(a, columns, machine, tasks, (batch,))

    assert 0 < plan.workspace_bytes <= memory
    assert plan.tasks >= min(tasks, height * columns * batch)
    assert max(plan.schedule.footprint.buffers) < 2**31
    assert plan.traffic_bytes >= plan.traffic_lower_bound_bytes
    assert 0 < plan.predicted_seconds < math.inf
    assert all(map(plan.tiles_of, range(plan.tasks)))
    assert work_by_worker(plan, a).sum() == a.blocks * columns * batch
