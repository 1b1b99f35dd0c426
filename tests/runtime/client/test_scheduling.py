"""Which worker gets which task, and what that costs the client: on simulated workers."""

import math
import random
import sys
from collections import Counter
from dataclasses import replace

import pytest

from distgemm.bench.workers.driver import Job
from distgemm.bench.workers.simulation import Simulation, resident, round_of
from distgemm.core import dtypes
from distgemm.core.chunks import Chunks
from distgemm.core.dtypes import Spec
from distgemm.core.events import TaskDone, TaskLost, TaskOvertaken
from distgemm.ops.forecast import PROFILES
from distgemm.ops.gemm.signatures import matmul
from distgemm.ops.planner import plan_in_parts
from distgemm.planning.plan import make_plan
from distgemm.runtime.client.rounds import Round, chunk_batch
from distgemm.runtime.client.scheduling.placement import place
from distgemm.runtime.messages import Copy

SHAPE = (8192, 8192)
SPEC = Spec(SHAPE, dtypes.FLOAT32)
FOUR = ["a0", "b0", "a1", "b1"]  # in the order in which they joined; the letter is the host


def hosts_of(workers):
    return {worker: worker[0] for worker in workers}


def planned(workers, tasks, **rates):
    cpu = PROFILES["cpu"]
    hardware = replace(cpu, workers=workers, rates=replace(cpu.rates, **rates))
    plan = make_plan(matmul(SPEC, SPEC), hardware, tasks)
    return replace(plan, tasks=tasks)


def held_by(holders):
    return resident(SHAPE, dtypes.FLOAT32, holders)


def placed(round_, workers):
    """Return the worker of each task."""
    queues = place(round_, hosts_of(workers)).queues
    by_task = {task: worker for worker, tasks in queues.items() for task in tasks}
    return [by_task[task] for task in round_.tasks]


def copying(source, chunks, shares):
    message = Copy("job", (source,), None, chunks, dtypes.FLOAT32)
    return Round("copy", [chunk_batch(message, chunks, shares)])


class Run:
    """A product on four workers of two hosts, whose tasks take 1 s times their `slowness`."""

    def __init__(self, tasks, slowness=(), held=(), lost=(), jitter=0.0, **rates):
        self.plan = planned(4, 4 * tasks, **rates)
        round_, generator = round_of(self.plan, 1.0, held), random.Random(tasks)

        def seconds(worker, _):
            return dict(slowness).get(worker, 1) * generator.uniform(1 - jitter, 1 + jitter)

        self.owners = placed(round_, FOUR)
        simulation = Simulation(self.plan.hardware, hosts_of(FOUR), seconds)
        for worker, at in dict(lost).items():
            simulation.lose(worker, at)
        simulation.run(self.plan, round_)
        self.seconds, self.events = simulation.now(), Counter(map(type, simulation.events))
        done = [event for event in simulation.events if isinstance(event, TaskDone)]
        assert sorted(event.task for event in done) == list(round_.tasks)
        self.makers = [round_.done[task] for task in round_.tasks]

    def moved(self, level=slice(None)):
        """Return how many tasks were done on another worker than they started on."""
        return sum(x[level] != y[level] for x, y in zip(self.owners, self.makers, strict=True))

    @property
    def crossed(self):
        return self.moved(slice(1))

    def panel_elements(self, workers):
        """Return what enters the hosts, once for each, if these workers do the tasks."""
        plan, panels = self.plan, set()
        for task, worker in enumerate(workers):
            for tile in plan.schedule.boxes(plan.tiles_of(task)):
                for port in plan.op.inputs:
                    panels.add((worker[0], port.name, plan.op.reads(port, tile, plan.op.depth)))
        return sum(math.prod(map(len, box)) for _, _, box in panels)


def lines_run(function):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(earlier)
    return count


def resident_product(workers):
    return Job(workers, 4, is_resident=True).prepare()[0]


def split_sum_with_a_frozen_worker(workers):
    hardware = replace(PROFILES["h100"], workers=workers)
    specs = (Spec(shape, dtypes.FLOAT32) for shape in ((64, 64 * workers), (64 * workers, 64)))
    plan = plan_in_parts(matmul(*specs), None, hardware, workers, 4 * workers)
    hosts = {f"w{number}": f"h{number // 8}" for number in range(workers)}
    simulation = Simulation(hardware, hosts, lambda w, _: math.inf if w == "w0" else 0.4)
    return lambda: simulation.run(plan, round_of(plan, 0.1))


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("prepare", [resident_product, split_sum_with_a_frozen_worker])
def test_the_work_for_a_task_does_not_grow_with_the_workers(prepare):
    few, many = (lines_run(prepare(workers)) / workers for workers in (64, 256))
    assert many < 1.1 * few


def test_neighbouring_shares_go_to_one_host():
    assert placed(round_of(planned(4, 4), 1.0), FOUR) == ["a0", "a1", "b0", "b1"]
    put = copying(None, Chunks.regular((8,), (1,)), 4)
    assert placed(put, FOUR[1:] + FOUR[:1])[::2] == ["b0", "b1", "a1", "a0"]


@pytest.mark.parametrize(
    ("shares", "used"),
    [(1, "a0"), (2, "b1 b0"), (3, "c0 c1 c2"), (4, "c0 c1 c2 a0"), (5, "c0 c1 c2 b1 b0")],
)
def test_a_small_job_stays_on_the_fewest_hosts_and_then_on_the_preferred(shares, used):
    put = copying(None, Chunks.regular((shares,), (1,)), 6)
    assert placed(put, ["a0", "b1", "c0", "b0", "c1", "c2"]) == used.split()


def test_workers_without_a_share_are_taken_from_the_host_in_use():
    assert place(round_of(planned(1, 8), 1.0), hosts_of(FOUR)).spare == ["a1", "b0", "b1"]


def test_shares_go_to_the_host_of_their_resident_data_even_if_its_holder_is_taken():
    assert sorted(placed(round_of(planned(2, 2), 1.0, [held_by(["b1"])]), FOUR)) == ["b0", "b1"]


def test_data_that_all_shares_read_alike_separates_no_neighbours():
    round_ = round_of(planned(4, 4), 1.0, [None, held_by(FOUR)])
    assert [worker[0] for worker in placed(round_, FOUR)] == list("aabb")


def test_a_repeated_job_on_resident_data_has_the_same_workers_whatever_its_turn():
    round_ = round_of(planned(4, 4), 1.0, [held_by(FOUR), held_by(FOUR)])
    assert len({tuple(placed(round_, FOUR[turn:] + FOUR[:turn])) for turn in range(4)}) == 1


@pytest.mark.parametrize("chunks_per_task", [1, 16])  # so many chunks are only sampled
def test_a_copy_of_resident_data_is_made_by_its_holders(chunks_per_task):
    holders = random.Random(0).choices(FOUR[:3], k=8)
    source = held_by([holder for holder in holders for _ in range(chunks_per_task)])
    assert placed(copying(source, held_by(holders).chunks, 8), FOUR) == holders


def test_a_small_gain_is_not_worth_stealing_from_another_host():
    assert not Run(48, {"b0": 1.06, "b1": 1.06}, jitter=0.1).crossed


def test_a_slow_worker_is_relieved_by_its_own_host_first():
    run = Run(16, {"a0": 2, "a1": 2 / 3})  # together as fast as the other host
    assert run.moved() >= 6
    assert not run.crossed
    assert run.seconds < 19


def test_a_slow_host_is_relieved_unless_the_network_is_slower_still():
    slowness = {"b0": 2.5, "b1": 2.5}
    run = Run(16, slowness)
    assert run.seconds < 28  # of 40 without stealing, and 23 at best
    assert run.panel_elements(run.makers) <= 1.2 * run.panel_elements(run.owners)
    assert not Run(16, slowness, network_bytes=1e6).crossed


def test_resident_data_is_stolen_within_a_host_at_the_rate_of_direct_copies():
    options = {"slowness": {"a0": 2.5}, "held": [held_by(FOUR), held_by(FOUR)]}
    assert Run(16, **options, network_bytes=1e5).moved() >= 4
    assert not Run(16, **options, network_bytes=1e5, direct_bytes=1e5).moved()


def test_a_lost_workers_tasks_stay_on_its_host_if_the_network_is_slow():
    slow, fast = (Run(16, lost={"b0": 2.5}, network_bytes=rate) for rate in (1e6, 1e10))
    assert slow.events[TaskLost] == 2
    assert not slow.crossed
    assert fast.seconds < 0.8 * slow.seconds


def test_a_lost_or_frozen_host_is_replaced_however_slow_the_network():
    assert Run(8, lost={"b0": 2.5, "b1": 2.5}, network_bytes=1e3).crossed == 12
    frozen = Run(8, {"b0": math.inf, "b1": math.inf}, network_bytes=1e3)
    assert (frozen.crossed, frozen.events[TaskOvertaken]) == (16, 4)
    assert frozen.seconds < 18
