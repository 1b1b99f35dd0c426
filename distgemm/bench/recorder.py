"""Timing a contender, and checking what it returns."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distgemm.bench.checking import Reference, assign
from distgemm.bench.results import Comparison, Results, Timing
from distgemm.dtypes import HostArray

# Lets the threads of the contender before, which may spin for a while, go to sleep.
_SETTLE_SECONDS = 0.2


@dataclass
class Recorder:
    """Adds the timings of one piece of work to the results."""

    results: Results
    work: str
    reference: Reference
    repeats: int
    with_targets: bool

    def time(self, contender: str, call: Callable[[], Any], out: HostArray | None = None) -> Timing:
        """`call` returns an array or the path of one. `out` is the array that it fills, if any."""
        call()
        if out is not None:
            assign(out, np.nan)
        time.sleep(_SETTLE_SECONDS)
        samples, result = [], None
        for _ in range(self.repeats):
            result = None  # freed outside the timed part, for every contender alike
            start = time.perf_counter()
            result = call()
            samples.append(time.perf_counter() - start)
        return self.add(contender, samples, np.load(result) if isinstance(result, str) else result)

    def time_best(
        self, contender: str, call: Callable[[int], HostArray], sizes: Sequence[int]
    ) -> Timing:
        """Time a peer at whichever of its block sizes is fastest."""
        out, trials = call(sizes[0]), {}
        for size in sizes:
            start = time.perf_counter()
            call(size)
            trials[size] = time.perf_counter() - start
        best = min(trials, key=trials.__getitem__)
        timing = self.time(f"{contender}, blocks of {best}", lambda: call(best), out)
        timing.details["seconds_by_block_size"] = trials
        return timing

    def add(self, contender: str, samples: list[float], result: HostArray | None) -> Timing:
        timing = Timing(self.work, contender, samples)
        if result is not None:
            timing = replace(timing, error=self.reference.error(result), bound=self.reference.bound)
        self.results.timings.append(timing)
        return timing

    def compare(self, ours: Timing, peer: Timing, target: float | None = None) -> None:
        self.compare_seconds(ours, peer.contender, peer.seconds, target)

    def compare_seconds(
        self, ours: Timing, peer: str, seconds: float, target: float | None
    ) -> None:
        wanted = target if self.with_targets else None
        self.results.comparisons.append(
            Comparison(self.work, ours.contender, peer, seconds / ours.seconds, wanted)
        )
