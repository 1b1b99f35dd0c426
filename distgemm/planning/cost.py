"""The cost model: the predicted traffic and time of a tile schedule."""

import math
from dataclasses import dataclass

from distgemm.core.geometry import ceil_div
from distgemm.core.locations import Locations, MemoryKind
from distgemm.planning.hardware import Hardware, Traits
from distgemm.planning.op import Method, Op, Product
from distgemm.planning.passes import ONCE, count_passes
from distgemm.planning.schedule import TileSchedule
from distgemm.planning.traffic import Traffic, summed
from distgemm.planning.transfer_cost import TransferCost

_ISSUE_SECONDS = 400e-6  # Python's time to start one step, while the device works on others
_COPY_SECONDS = 50e-6  # and to start each further copy into one of its panels
CONTENTION = 0.15  # the part of that time by which it delays the copying threads
_GAP_SECONDS = 15e-6  # what the device loses between two steps
DISPATCH_SECONDS = 5e-3  # Dask's round trip


@dataclass(frozen=True)
class Cost:
    """What running a schedule is predicted to take."""

    traffic: Traffic
    seconds: float
    bottleneck: str  # "compute", "upload", "download" or "overhead"
    step_seconds: float


def estimate(schedule: TileSchedule, method: Method, transfer_cost: TransferCost) -> Cost:
    """Return the cost of a schedule when the workers each take one run of its tiles."""
    traits, rates, workers = transfer_cost.traits, transfer_cost.rates, transfer_cost.workers
    grid, op, order = schedule.grid, schedule.grid.op, schedule.order
    if not grid.tiles:
        return Cost(Traffic(), 0.0, "overhead", 0.0)
    share, steps = ceil_div(grid.tiles, workers), grid.steps
    part = share / grid.tiles
    locations = transfer_cost.locations
    passes = count_passes(schedule, locations, traits, workers, transfer_cost.hosts)
    inputs = list(zip(op.inputs, passes, strict=True))
    once = [transfer_cost.pass_seconds(grid, *pair) for pair in inputs]
    upload = part * sum(seconds * times.read for seconds, times in zip(once, passes, strict=True))
    download = part * transfer_cost.pass_seconds(grid, op.output)
    touched = (
        steps * sum(schedule.footprint.panels[:2]) + (2 * steps - 1) * schedule.footprint.output
    )
    passing = 2 * schedule.footprint.passed / traits.memory_bytes_per_second
    flops = part * method.flops * grid.overlap.computed
    compute = share * steps * (_GAP_SECONDS + passing) + max(
        flops / (rates.flops(method) * efficiency(op.product(grid.tile, grid.step), traits)),
        share * touched / traits.memory_bytes_per_second,
    )
    compute += part * sum(  # reading a resident panel again is a copy on the device
        port.nbytes * (times.read - 1) / traits.memory_bytes_per_second
        for port, times in inputs
        if locations[port.name].memory_kind is MemoryKind.RESIDENT and workers == 1
    )
    ports = (*inputs, (op.output, ONCE))
    stalling = part * sum(
        transfer_cost.stalling_seconds(grid, port, times) * times.read for port, times in ports
    )
    copies = sum(transfer_cost.extra_copies(grid, port) * times.read for port, times in inputs)
    overhead = share * steps * _ISSUE_SECONDS + part * copies * _COPY_SECONDS

    tile_compute, tile_download = compute / share, download / share
    height, batches = min(order.band, share), grid.count(op.axes.batch)
    held, streamed = (once[s] / (batches * grid.sides[s]) for s in (order.side, 1 - order.side))
    head = _idle_at_start(schedule, height, held, streamed, tile_compute)
    for port, times in inputs[:2]:
        if times.entering < 1 and locations[port.name].memory_kind is not MemoryKind.RESIDENT:
            # However many workers share a panel, one of them uploads all of it.
            head = max(head, transfer_cost.pass_seconds(grid, port) / grid.panels(port))
    first_tile = tile_compute * (1 + (order.together**2 - 1) * (1 - 1 / steps))
    # After the last panel: one step of each tile that waited for it, then their downloads.
    tail = tile_compute / steps + tile_download + (height - 1) * max(tile_compute, tile_download)
    seconds = CONTENTION * overhead + max(
        head + compute + tile_download,
        compute + stalling,
        upload + tail,
        head + first_tile + download,
        overhead,
    )
    if locations.independent_tiles:
        seconds += share * DISPATCH_SECONDS
    if traits.copies_steal_time:
        seconds += (upload + download + overhead) / 2
    busy = {"compute": compute, "upload": upload, "download": download}
    busy["overhead"] = overhead + DISPATCH_SECONDS
    traffic = summed(
        transfer_cost.traffic(port, grid.covered_bytes(port) * times.read, times)
        for port, times in ports
    )
    return Cost(
        traffic=traffic,
        seconds=seconds + DISPATCH_SECONDS,
        bottleneck=max(busy, key=busy.__getitem__),
        step_seconds=tile_compute / steps,
    )


def _idle_at_start(
    schedule: TileSchedule, height: int, held: float, streamed: float, tile: float
) -> float:
    """Return how long compute waits in all for the panels of the first band.

    `held` and `streamed` are the seconds to upload one line of panels, and `tile` to compute one
    tile.
    """
    steps, ramp, together = schedule.grid.steps, schedule.order.ramp, schedule.order.together

    def idle(lines: float, along: float, undone: float) -> float:
        """Return the wait for the panels of `lines` x `along` tiles, with `undone` left to do."""
        return lines * held + along * streamed - (lines * along - undone) * tile

    worst = max(1, ((held + streamed) / tile + 1) / 2)  # the square's edge at the longest wait
    edge = min(worst, together)
    waits = [idle(edge, edge, edge) / steps, idle(together, together, together / steps)]
    if ramp > together:
        edge = min(max(worst, together + 1), ramp)
        waits.append(idle(edge, edge, edge - 1 + 1 / steps))
    if height > ramp:
        waits.append(idle(height, ramp, ramp - 1 + 1 / steps))
    return max(waits)


def traffic_lower_bound_bytes(
    op: Op, hardware: Hardware, workers: int, locations: Locations
) -> int:
    """Return the traffic below which no schedule that shares the work evenly can go.

    A worker that does V multiplications touches at least 3 V^(2/3) elements, and with room for S of
    them it moves at least 2 V / sqrt(S) - 2 S. Every operand also moves once. What is resident need
    not move to the worker that has it, however often that one reads it, and every worker has
    what is replicated.
    """
    if not op.output.nbytes:
        return 0
    ports = (*op.inputs[:2], op.output)
    itemsize = min(port.dtype.itemsize for port in ports)
    room = hardware.memory_bytes / itemsize
    once, multiplications = op.reuse
    volume = multiplications / workers
    places = [(port.nbytes, locations[port.name]) for port in (*op.inputs, op.output)]
    resident = sum(size for size, place in places if place.memory_kind is MemoryKind.RESIDENT)
    copies = (workers - 1) * sum(size for size, place in places if place.replicated)
    streaming = 0 if resident else 2 * volume / math.sqrt(room) - 2 * room
    elements = max(3 * volume ** (2 / 3), streaming)
    return max(0, max(once, int(elements * itemsize * workers) - copies) - resident)


def efficiency(product: Product, traits: Traits) -> float:
    """Return the share of its full rate that the device reaches on one step."""
    batch, m, n, k = (max(1, length) for length in product)
    thin = traits.half_speed_edge / m + traits.half_speed_edge / n
    efficiency = 1 / (1 + thin + traits.half_speed_step / k)
    if traits.wave_elements:
        waves = batch * m * n / traits.wave_elements
        # Below one wave, cuBLAS wins part of the loss back with smaller blocks and a split sum.
        efficiency *= waves / math.ceil(waves) if waves > 1 else math.sqrt(waves)
    return efficiency
