"""What it costs to bring an operand to the workers' devices, or to take the result away."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

from distgemm.core.geometry import ceil_div
from distgemm.core.locations import Locations, MemoryKind
from distgemm.planning.hardware import Hardware, Rates, Traits
from distgemm.planning.op import Op, Port
from distgemm.planning.passes import ONCE, Passes
from distgemm.planning.schedule import Grid
from distgemm.planning.traffic import Traffic

RESULT = "out"
# A round trip to the client, which copies a panel or tile of its tensor, and the GPU's switch
# between the two processes.
_CLIENT_COPY_SECONDS = 0.5e-3


@dataclass(frozen=True)
class TransferCost:
    """The time and traffic of moving each operand, by the kind of memory that holds it."""

    op: Op
    locations: Locations
    traits: Traits
    rates: Rates
    workers: int
    workers_per_host: int

    @classmethod
    def measured(cls, op: Op, locations: Locations, hardware: Hardware, workers: int) -> Self:
        """Return the costs at the hardware's own rates, from which a time is predicted."""
        traits, per_host = hardware.traits, hardware.workers_per_host
        return cls(op, locations, traits, hardware.rates, workers, per_host)

    @classmethod
    def reference(cls, op: Op, locations: Locations, hardware: Hardware, workers: int) -> Self:
        """Return the costs at the back end's fixed rates, under which tiles are chosen."""
        traits, per_host = hardware.traits, hardware.workers_per_host
        rates, staging = traits.reference, traits.host_staging_bytes / min(workers, per_host)
        if staging < rates.staging_bytes:
            rates = replace(rates, staging_bytes=staging)
        return cls(op, locations, traits, rates, workers, per_host)

    @property
    def hosts(self) -> int:
        return ceil_div(self.workers, self.workers_per_host)

    def traffic(self, port: Port, nbytes: float, passes: Passes = ONCE) -> Traffic:
        """Return the traffic of an operand of which the workers read or write `nbytes` in all."""
        kind = self.locations[port.name].memory_kind
        if port.name == RESULT:
            if kind is MemoryKind.RESIDENT:
                return Traffic()
            return Traffic(nbytes, host=0 if kind is MemoryKind.DEVICE else nbytes)
        if kind is MemoryKind.DEVICE:
            return Traffic(nbytes, direct=nbytes)
        if kind is MemoryKind.RESIDENT:
            direct, peer = (nbytes * share for share in self._fetched(port, passes))
            return Traffic(direct + peer, upload=peer, direct=direct, peer=peer)
        upload = nbytes * passes.entering
        return Traffic(nbytes, upload=upload, direct=nbytes - upload, host=upload)

    def seconds_per_byte(self, port: Port, passes: Passes = ONCE) -> float:
        """Return the time for a byte that a worker moves itself, not through a neighbour's slot."""
        kind, rates = self.locations[port.name].memory_kind, self.rates
        if kind is MemoryKind.RESIDENT:
            if port.name == RESULT:
                return 0
            direct, peer = self._fetched(port, passes)
            fetching = direct / rates.direct_bytes + peer / rates.network_bytes
            return 1 / self.traits.memory_bytes_per_second + fetching
        if kind is MemoryKind.DEVICE:
            return self.workers / rates.direct_bytes  # all go through the client's one GPU
        if kind is MemoryKind.DIRECT:
            return 1 / rates.link_bytes
        staged = min(rates.link_bytes, rates.staging_bytes)
        if kind is MemoryKind.STAGED:
            return 1 / staged
        return 1 / min(staged, rates.write_bytes if port.name == RESULT else rates.read_bytes)

    def staging_seconds(self, traffic: Traffic) -> float:
        """Return a worker's time for copying through page-locked memory, both ways on the same
        cores.

        While the pipeline fills and drains, those cores work at about half their rate.
        """
        sizes: Counter[MemoryKind] = Counter()
        for port in (*self.op.inputs, self.op.output):
            sizes[self.locations[port.name].memory_kind] += port.nbytes
        staged = sizes[MemoryKind.STAGED] + sizes[MemoryKind.FILE]
        on_host = staged + sizes[MemoryKind.DIRECT]
        worker_bytes = traffic.host * staged / max(1, on_host) / self.workers
        filling_bytes = min(worker_bytes, self.traits.lookahead_bytes)
        return (worker_bytes + filling_bytes) / self.rates.staging_bytes

    def pass_seconds(self, grid: Grid, port: Port, passes: Passes = ONCE) -> float:
        """Return the time of one pass over an operand, as the mean of all its `passes`."""
        kind, nbytes = self.locations[port.name].memory_kind, grid.covered_bytes(port)
        if kind is MemoryKind.DEVICE:
            return nbytes * self.seconds_per_byte(port) + grid.panels(port) * _CLIENT_COPY_SECONDS
        if kind is MemoryKind.RESIDENT:
            in_place = port.name != RESULT and self.in_place(grid, port)
            saved = in_place / self.traits.memory_bytes_per_second
            return nbytes * (self.seconds_per_byte(port, passes) - saved)
        seconds = self._host_pass_seconds(grid, port, kind)
        if passes.entering == 1:
            return seconds
        # A panel has one uploader, so with few panels some workers wait for the busiest.
        each = max(1e-9, grid.panels(port) * passes.hosts / self.workers)
        uploaded = min(1, passes.entering * math.ceil(each) / each)
        return seconds * uploaded + nbytes * (1 - passes.entering) / self.rates.direct_bytes

    def stalling_seconds(self, grid: Grid, port: Port, passes: Passes = ONCE) -> float:
        """Return the part of `pass_seconds` that no cut into smaller tiles hides behind compute.

        A client's tensor is copied by another process on one worker's GPU, and a resident panel is
        gathered by the device that computes. Fetching it within the host counts too, because later
        jobs find the copy, and would have only the cost of the smaller tiles.
        """
        kind = self.locations[port.name].memory_kind
        if kind is MemoryKind.DEVICE:
            return self.pass_seconds(grid, port) / self.workers
        if kind is not MemoryKind.RESIDENT or port.name == RESULT or self.workers == 1:
            return 0
        crossing = grid.covered_bytes(port) * self._fetched(port, passes)[1]
        return self.pass_seconds(grid, port, passes) - crossing / self.rates.network_bytes

    def extra_copies(self, grid: Grid, port: Port) -> int:
        """Return how many more copies than panels one pass over an input takes.

        A resident panel is gathered with one copy from each chunk that it meets.
        """
        location = self.locations[port.name]
        if location.memory_kind is not MemoryKind.RESIDENT or not location.grain:
            return 0
        edges = zip(grid.first_region(port), location.grain, strict=False)
        chunks = math.prod(max(1, ceil_div(len(cut), max(1, edge))) for cut, edge in edges)
        return grid.panels(port) * (chunks - 1)

    def in_place(self, grid: Grid, port: Port) -> bool:
        """Whether several workers can count on reading a resident input without gathering it.

        Each panel must be whole rows of one chunk, and have all of the sum: cutting that to suit
        the chunks would cost a pass over the tile for each step.
        """
        grain = self.locations[port.name].grain
        if self.workers == 1 or grid.steps > 1 or not grain or len(grain) != len(port.shape):
            return False
        rows, *inner = map(len, grid.first_region(port))
        return tuple(inner) == grain[1:] and (grain[0] >= port.shape[0] or not grain[0] % rows)

    def _fetched(self, port: Port, passes: Passes) -> tuple[float, float]:
        """Return the shares of a resident input's reads that are fetched within a host, and from
        another host.

        A worker keeps what it has fetched, and a chunk crosses the network once for each host.
        """
        location = self.locations[port.name]
        if location.replicated or not passes.read:
            return 0, 0
        # Every tile reads all chunks along the sum. Other chunks lie with a worker that needs them.
        axis, factors = location.sharded_axis, enumerate(self.op.inputs[:2])
        along_sum = axis is not None and any(
            factor is port and self.op.summed_axis(side) == axis for side, factor in factors
        )

        def foreign(needed: float, takers: int, holders: int) -> float:
            near = needed if along_sum else max(min(holders, takers), needed)
            local = near / max(holders, takers)
            return max(0, 1 - local / max(1, needed)) * needed / passes.read

        fetched = foreign(passes.workers, self.workers, location.holders)
        holding_hosts = ceil_div(location.holders, self.workers_per_host)
        crossing = min(fetched, foreign(passes.hosts, self.hosts, holding_hosts))
        return fetched - crossing, crossing

    def _host_pass_seconds(self, grid: Grid, port: Port, kind: MemoryKind) -> float:
        """Return the time of one pass over host memory or a file, with a charge for each run."""
        traits, writing, byte_seconds = (
            self.traits,
            port.name == RESULT,
            self.seconds_per_byte(port),
        )
        if kind is not MemoryKind.FILE:
            return link_bytes(grid, port, traits.row_bytes[writing]) * byte_seconds
        # System calls take no longer for a slower file system, and run while it is waited for.
        usual = min(byte_seconds, replace(self, rates=traits.reference).seconds_per_byte(port))
        row_bytes = max(traits.file_row_bytes[writing], self.locations[port.name].run_cost_bytes)
        calls = link_bytes(grid, port, row_bytes) * usual
        return max(calls, grid.covered_bytes(port) * byte_seconds)


def link_bytes(grid: Grid, port: Port, row_bytes: int) -> float:
    """Return the bytes of one pass over an operand, plus `row_bytes` for each contiguous run."""
    return grid.covered_bytes(port) * (1 + row_bytes / grid.run_bytes(port))
