"""The figures of a benchmark run, and their JSON."""

import json
import math
import statistics
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Timing:
    """The times of one contender on one work, and the error of its result."""

    work: str
    contender: str
    samples: list[float]  # seconds
    error: float | None = None  # relative; None for a figure that has no result of its own
    bound: float | None = None
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def correct(self) -> bool:
        return self.error is None or self.error < (self.bound or 0)


@dataclass(frozen=True)
class Comparison:
    """A contender's speed relative to a peer's, and the target that it should reach, if any."""

    work: str
    contender: str
    peer: str
    speedup: float  # the peer's time over the contender's
    target: float | None
    at_most: bool = False  # whether `speedup` is a ratio of costs, and `target` its upper limit

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        return self.speedup <= self.target if self.at_most else self.speedup >= self.target


@dataclass
class Results:
    """Everything that a run measured, and why anything else was skipped."""

    machine: dict[str, Any] = field(default_factory=dict)
    timings: list[Timing] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    def to_json(self) -> str:
        """Return the report's text. A figure may be a scalar of NumPy's."""
        document = {
            "version": 1,
            "machine": self.machine,
            "timings": [
                asdict(t) | {"seconds": t.seconds, "error": _finite(t.error), "correct": t.correct}
                for t in self.timings
            ],
            "comparisons": [asdict(c) | {"met": c.met} for c in self.comparisons],
            "skipped": self.skipped,
        }
        return json.dumps(document, indent=2, default=np.generic.item)


def _finite(value: float | None) -> float | None:
    """Return None in the place of NaN or infinity, which JSON lacks."""
    return value if value is not None and math.isfinite(value) else None
