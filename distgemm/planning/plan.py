"""A plan: an operation, its tile schedule, its tasks, and what running it should cost."""

import json
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, wraps
from typing import Any, Self, TypeVar

from distgemm.core import notebook
from distgemm.core.chunks import Chunks
from distgemm.core.geometry import Shape, ceil_div, round_up, shape_of
from distgemm.core.locations import IN_MEMORY, Locations
from distgemm.core.units import format_bytes, format_count, format_seconds, format_shape
from distgemm.planning.cost import DISPATCH_SECONDS, Cost, estimate, traffic_lower_bound_bytes
from distgemm.planning.hardware import Hardware, Rates
from distgemm.planning.op import Op, Port
from distgemm.planning.schedule import TileSchedule
from distgemm.planning.search import best_schedule
from distgemm.planning.traffic import Traffic
from distgemm.planning.transfer_cost import TransferCost
from distgemm.planning.worker_count import count_workers

T = TypeVar("T")

MOST_TASKS = 1_000_000
_CLIENT_SECONDS = 1e-3  # to check a call, offer its operands and wind it up
# A worker's share becomes this many tasks, as far as that keeps their length within the bounds.
_TASKS_PER_WORKER = 50
_TASK_SECONDS = (0.25, 5.0)
_SCHEDULER_LOAD = 0.5  # tasks are made longer still to keep the scheduler no busier than this


@dataclass(frozen=True)
class Shares:
    """The division of tiles into tasks, and of tasks among workers, where tiles differ in work."""

    tiles: Shape  # where each task starts, and the last one ends
    tasks: Shape  # the same for each worker's share
    balance: float  # the busiest worker's work over the mean


@dataclass(frozen=True)
class SplitK:
    """The parts of a sum that is split across workers, and the tasks that merge them."""

    op: Op
    bounds: Shape  # of the parts, in terms or in a sparse matrix's block columns
    plans: tuple["Plan", ...]
    totals: Chunks  # of the output; each is the task of adding up its parts


@dataclass(frozen=True)
class Plan:
    """How an operation is cut into tiles and tasks, and what that is predicted to cost."""

    schedule: TileSchedule
    hardware: Hardware
    workers: int
    tasks: int
    traffic: Traffic
    predicted_seconds: float
    bottleneck: str
    shares: Shares | None
    locations: Locations
    split: SplitK | None  # with one, `schedule` are those of its largest part

    @property
    def op(self) -> Op:
        """The whole operation, even if its sum is split."""
        return self.split.op if self.split else self.schedule.grid.op

    @property
    def stages(self) -> tuple["Plan", ...]:
        """The plans that run one after another: those of a `CompositePlan`, or else this one."""
        return (self,)

    @property
    def parts(self) -> tuple["Plan", ...]:
        """The plans whose tasks are runs of tiles: those of the parts of K, or else this one."""
        return self.split.plans if self.split else (self,)

    @property
    def tiling(self) -> Chunks:
        """The boxes in which the result is written."""
        return self.split.totals if self.split else self.schedule.grid.tiling

    @cached_property
    def precision(self) -> str:
        """The method of multiplication that will be used, such as "full" or "tf32"."""
        return self.schedule.grid.op.method(self.schedule.capabilities).precision

    @property
    def workspace_bytes(self) -> int:
        """The peak working memory of one worker."""
        return self.schedule.workspace_bytes if self.tasks else 0

    @property
    def hosts(self) -> int:
        """The number of hosts whose workers it uses."""
        return ceil_div(self.workers, self.hardware.workers_per_host)

    @property
    def traffic_bytes(self) -> int:
        """The bytes into and out of all workers, by any way."""
        return round(self.traffic.total)

    @property
    def upload_bytes(self) -> int:
        """The bytes that all workers copy from their hosts to their devices."""
        return round(self.traffic.upload)

    @property
    def direct_bytes(self) -> int:
        """The bytes that all workers read straight from the device memory of another process."""
        return round(self.traffic.direct)

    @property
    def peer_bytes(self) -> int:
        """The bytes that cross from a worker of one host to a worker of another."""
        return round(self.traffic.peer)

    @property
    def traffic_lower_bound_bytes(self) -> int:
        """The traffic that no even split over these workers, in this memory, can go below."""
        return traffic_lower_bound_bytes(self.op, self.hardware, self.workers, self.locations)

    def verified(self, checked: bool = True) -> Self:
        """Return this plan with or without the check of each tile, and the memory for it."""
        if checked == self.schedule.checked and all(
            checked == p.schedule.checked for p in self.parts
        ):
            return self
        split = self.split and replace(
            self.split, plans=tuple(plan.verified(checked) for plan in self.parts)
        )
        return replace(self, schedule=replace(self.schedule, checked=checked), split=split)

    def tiles_of(self, task: int) -> range:
        """Return the numbers of a task's tiles, which are a run of the schedule's order."""
        if self.shares:
            return range(*self.shares.tiles[task : task + 2])
        return _part(self.schedule.grid.tiles, task, self.tasks)

    def share(self, worker: int) -> range:
        """Return the tasks meant for the worker of this number: neighbours, which share panels."""
        if self.shares:
            return range(*self.shares.tasks[worker : worker + 2])
        return _part(self.tasks, worker, self.workers)

    @property
    def balance(self) -> float:
        """The busiest worker's planned work, as a multiple of the mean."""
        if self.split:
            work = [plan.op.flops * plan.balance / plan.workers for plan in self.parts]
            busiest = max(work) * math.ceil(len(work) / self.workers)
            return busiest * self.workers / max(1, sum(plan.op.flops for plan in self.parts))
        if self.shares:
            return self.shares.balance
        tiles = self.schedule.grid.tiles
        return math.ceil(tiles / self.workers) * self.workers / tiles if tiles else 1.0

    def to_dict(self) -> dict[str, Any]:
        """Return the plan's figures by name, as docs/planning.md lists them.

        >>> a = dg.Spec((512, 256), "float32")
        >>> engine.plan("gemm", a, a, trans_b=True).to_dict()["gemm"]
        {'batch': 1, 'm': 512, 'n': 512, 'k': 256}
        """
        op, grid = self.op, self.schedule.grid
        keys = {
            "tiles": sum(plan.schedule.grid.tiles for plan in self.parts),
            "sum_parts": len(self.parts),
            "gemm": self.op.product(self.op.space, self.op.depth)._asdict(),
            "tile_shape": list(grid.tile),
            "steps": grid.steps,
        }
        return self._totals() | keys | op.plan_keys(grid.op)

    def _totals(self) -> dict[str, Any]:
        """Return the figures of `to_dict` that do not describe tiles."""
        return {
            "op": self.op.name,
            "backend": self.hardware.backend,
            "precision": self.precision,
            "workers": self.workers,
            "hosts": self.hosts,
            "tasks": self.tasks,
            "balance": self.balance,
            "flops": self.op.flops,
            "workspace_bytes": self.workspace_bytes,
            "traffic_bytes": self.traffic_bytes,
            "traffic_lower_bound_bytes": self.traffic_lower_bound_bytes,
            "upload_bytes": self.upload_bytes,
            "direct_bytes": self.direct_bytes,
            "peer_bytes": self.peer_bytes,
            "predicted_seconds": self.predicted_seconds,
            "bottleneck": self.bottleneck,
        }

    def to_json(self) -> str:
        """Return the figures of `to_dict` as JSON text.

        >>> a = dg.Spec((512, 512), "float32")
        >>> '"op": "matmul"' in engine.plan("matmul", a, a).to_json()
        True
        """
        return json.dumps(self.to_dict(), indent=2)

    def __str__(self) -> str:
        rows = self._rows()
        width = max(map(len, rows))
        lines = (f"  {label:<{width}}  {text}" for label, text in rows.items())
        return "\n".join((f"Plan for {self.op.name}", *lines))

    def _repr_html_(self) -> str:
        return notebook.card(f"Plan for {self.op.name}", self._rows())

    def _rows(self) -> dict[str, str]:
        op, grid = self.op, self.schedule.grid
        batch, m, n, k = op.product(op.space, op.depth)
        tile = shape_of(op.region(op.output, tuple(map(range, grid.tile)), range(0)))
        rows = {
            **{port.name: describe_port(port) for port in (*op.inputs, op.output)},
            "GEMM": f"M={m}, N={n}, K={k}" + (f", in a batch of {batch}" if batch != 1 else ""),
            **self._total_rows(
                tasks=f"{self.tasks}, over {format_count(grid.tiles, 'tile')} of "
                f"{format_shape(tile)}, each in {format_count(grid.steps, 'step')} of {grid.step}"
            ),
        }
        if self.split:
            rows["tasks"] += f", for each of {len(self.parts)} parts of K"
        return op.plan_rows(rows, grid.op, self.balance)

    def _total_rows(self, tasks: str) -> dict[str, str]:
        """Return the rows on workers, memory, traffic and time, with this text on the tasks."""
        hardware = self.hardware
        ways = {
            "hosts": f"{self.hosts}, with {format_bytes(self.peer_bytes)} between them",
            "copies": f"{format_bytes(self.upload_bytes)} uploaded, "
            f"{format_bytes(self.direct_bytes)} from device to device",
        }
        return {
            "workers": f"{self.workers} of {hardware.workers}, "
            f"{hardware.backend}, {hardware.device}",
            "precision": self.precision,
            "tasks": tasks,
            "workspace": f"{format_bytes(self.workspace_bytes)} per worker, of "
            f"{format_bytes(hardware.memory_bytes)} allowed",
            "traffic": f"{format_bytes(self.traffic_bytes)}, lower bound "
            f"{format_bytes(self.traffic_lower_bound_bytes)}",
            **(ways if self.workers > 1 else {}),
            "predicted": f"{format_seconds(self.predicted_seconds)}, bottleneck {self.bottleneck}",
        }


def once_per_plan(derive: Callable[..., T]) -> Callable[..., T]:
    """Have a plan keep what `derive(plan, *arguments)` returns, because jobs repeat their plans."""
    name = f"{derive.__module__}.{derive.__name__}"

    @wraps(derive)
    def derived(plan: Plan, *arguments: Hashable) -> T:
        known: dict[Hashable, T] = vars(plan).setdefault(name, {})
        if arguments not in known:
            known[arguments] = derive(plan, *arguments)
        return known[arguments]

    return derived


def describe_port(port: Port) -> str:
    """Return the shape, type and size of an operand or a result, for a printed plan."""
    return f"{format_shape(port.shape)} {port.dtype}, {format_bytes(port.nbytes)}"


@lru_cache(maxsize=512)
def make_plan(
    op: Op, hardware: Hardware, least_tasks: int = 1, locations: Locations = IN_MEMORY
) -> Plan:
    """Return the plan of a dense operation in which each tile is summed by one worker."""
    workers = count_workers(op, hardware, least_tasks, locations)
    schedule = best_schedule(op, hardware, workers, least_tasks, locations)
    return plan_from(schedule, hardware, workers, least_tasks, locations)


def plan_from(
    schedule: TileSchedule,
    hardware: Hardware,
    workers: int,
    least_tasks: int = 1,
    locations: Locations = IN_MEMORY,
) -> Plan:
    """Return the plan that groups the tiles of `schedule` into tasks, by the measured rates."""
    workers = max(1, min(workers, schedule.grid.tiles))
    transfer_cost = TransferCost.measured(schedule.grid.op, locations, hardware, workers)
    cost = estimate(schedule, schedule.grid.op.method(hardware.capabilities), transfer_cost)
    tasks = count_tasks(cost.seconds, schedule.grid.tiles, workers, least_tasks, hardware.rates)
    return Plan(
        schedule,
        hardware,
        workers,
        tasks,
        *forecast(cost, transfer_cost),
        None,
        locations,
        None,
    )


def forecast(cost: Cost, transfer_cost: TransferCost) -> tuple[Traffic, float, str]:
    """Return a plan's traffic, time and bottleneck, with the host's share added to `cost`."""
    if not transfer_cost.op.output.nbytes:
        return Traffic(), 0.0, cost.bottleneck
    staging = transfer_cost.staging_seconds(cost.traffic) + DISPATCH_SECONDS
    bottleneck = cost.bottleneck
    if staging > cost.seconds and bottleneck != "download":
        bottleneck = "upload"
    seconds = max(staging, cost.seconds) + _CLIENT_SECONDS
    return cost.traffic, seconds, bottleneck


def with_scheduler_time(plan: Plan) -> Plan:
    """Return a whole job's plan with the time in which the scheduler takes its tasks one by one.

    The workers of one host, the client's, get their first tasks without waiting for that.
    """
    rates, first = plan.hardware.rates, min(plan.workers, plan.hardware.workers_per_host)
    if plan.workers == 1 or plan.tasks <= first:
        return plan
    handling = (plan.tasks - first) / rates.scheduler_tasks
    last_start = (plan.workers - first) * rates.start_seconds
    return replace(
        plan,
        predicted_seconds=max(handling, last_start + plan.predicted_seconds),
        bottleneck="overhead" if handling > plan.predicted_seconds else plan.bottleneck,
    )


def count_tasks(seconds: float, tiles: int, workers: int, least_tasks: int, rates: Rates) -> int:
    """Return the number of tasks for a job of this predicted time: a multiple of `workers`."""
    task_seconds = min(max(seconds / _TASKS_PER_WORKER, _TASK_SECONDS[0]), _TASK_SECONDS[1])
    task_seconds = max(task_seconds, workers / rates.scheduler_tasks / _SCHEDULER_LOAD)
    wanted = min(workers * max(1, math.floor(seconds / task_seconds)), MOST_TASKS)
    return min(tiles, round_up(max(wanted, least_tasks), workers))


def _part(total: int, number: int, parts: int) -> range:
    return range(total * number // parts, total * (number + 1) // parts)
