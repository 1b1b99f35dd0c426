"""Which task makes which tile, in plain values that a monitor can draw."""

import bisect
import math

from distgemm.core.chunks import Chunks
from distgemm.core.events import TileLayout
from distgemm.planning.plan import Plan, once_per_plan
from distgemm.planning.schedule import TileOrder


@once_per_plan
def of_plan(plan: Plan) -> list[TileLayout]:
    """Return the layouts of all the plan's tasks, stage by stage."""
    return [layout for stage in plan.stages for layout in _of_stage(stage)]


def _of_stage(plan: Plan) -> list[TileLayout]:
    """Return a layout for each part of the sum, and then one for the tasks that merge them."""
    layouts, flops = list[TileLayout](), sum(part.op.flops for part in plan.parts)
    merged_bytes = sum(part.op.output.nbytes for part in plan.parts) if plan.split else 0
    merging_seconds = min(  # roughly
        merged_bytes / plan.hardware.rates.link_bytes / plan.workers, plan.predicted_seconds / 2
    )
    for part in plan.parts:
        grid = part.schedule.grid
        share = part.op.flops / flops if flops else 1 / len(plan.parts)
        layouts.append(
            TileLayout(
                batches=grid.count(grid.op.axes.batch),
                rows=grid.sides[0],
                columns=grid.sides[1],
                order=list(vars(part.schedule.order).values()),
                tasks=part.tasks,
                starts=part.shares.tiles if part.shares else None,
                flops=float(part.op.flops),
                seconds=share * (plan.predicted_seconds - merging_seconds),
                follows=not layouts,
            )
        )
    return [*layouts, of_chunks(plan.split.totals, merging_seconds)] if plan.split else layouts


def of_chunks(chunks: Chunks, seconds: float = 0.0) -> TileLayout:
    """Return the layout of a job in which each chunk is a task."""
    *batches, rows, columns = (1, 1, *chunks.counts)
    return TileLayout(
        batches=math.prod(batches),
        rows=rows,
        columns=columns,
        order=[],
        tasks=chunks.count,
        starts=None,
        flops=0.0,
        seconds=seconds,
        follows=True,
    )


def task_at(tile_layout: TileLayout, batch: int, row: int, column: int) -> int | None:
    """Return the task of a tile, counted within its layout, or None if the job leaves it out."""
    sides, starts = (tile_layout["rows"], tile_layout["columns"]), tile_layout["starts"]
    tile = TileOrder(*tile_layout["order"]).number(sides, batch, row, column)
    if starts is None:
        return ((tile + 1) * tile_layout["tasks"] - 1) // (
            tile_layout["batches"] * math.prod(sides)
        )
    return bisect.bisect_right(starts, tile) - 1 if starts[0] <= tile < starts[-1] else None
