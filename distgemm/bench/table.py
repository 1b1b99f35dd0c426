"""A benchmark's results as text."""

from collections.abc import Sequence

from distgemm.bench.results import Results
from distgemm.units import format_bytes


def render(results: Results) -> str:
    machine = "\n".join(f"{key}: {value}" for key, value in results.machine.items())
    timings = [
        (
            t.work,
            t.contender,
            f"{t.seconds * 1000:.2f}",
            f"{min(t.samples) * 1000:.1f} to {max(t.samples) * 1000:.1f}" if t.samples[1:] else "",
            "" if t.error is None else f"{t.error:.1e}{'' if t.correct else ' WRONG'}",
            format_bytes(t.details["report"]["peak_bytes"]) if "report" in t.details else "",
        )
        for t in results.timings
    ]
    verdicts = {None: "", True: "met", False: "MISSED"}
    comparisons = [
        (
            c.work,
            c.contender,
            c.peer,
            f"{c.speedup:.2f}x",
            "" if c.target is None else f"{c.target:.2f}x {verdicts[c.met]}",
        )
        for c in results.comparisons
    ]
    parts = [
        machine,
        _table(("Work", "Contender", "Median, ms", "Range, ms", "Error", "Memory"), timings),
        _table(("Work", "Contender", "Against", "Speed", "Target"), comparisons),
        *(f"Not measured: {reason}" for reason in results.skipped),
    ]
    return "\n\n".join(parts)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
