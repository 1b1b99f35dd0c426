#!/usr/bin/env python3
"""Draws docs/performance.svg from the table of targets in docs/performance.md.

Needs matplotlib, which the extra `docs` installs.
"""

import re
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).resolve().parent.parent / "docs"
MET, MISSED, INK = "#2b6cb0", "#c2410c", "#1a202c"
_TIMES = "\N{MULTIPLICATION SIGN}"


class Row(NamedTuple):
    label: str
    speed: float
    target: float

    @property
    def figures(self) -> str:
        missed = ", missed" * (self.speed < self.target)
        return f"{self.speed:.2f}{_TIMES} (target {self.target:g}{_TIMES}{missed})"


def rows(page: str) -> list[Row]:
    section = page.split("\n## Targets\n")[1].split("\n## ")[0]
    _header, _rule, *lines = re.findall(r"^\| ?(.*?) ?\|$", section, re.MULTILINE)
    found = []
    for line in lines:
        work, peer, *figures = line.replace("`", "").split(" | ")
        speed, target = (float(figure.split(_TIMES)[0]) for figure in figures)
        found.append(Row(f"{work}, against {peer}", speed, target))
    return found


def draw(table: list[Row], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # Text stays text, and the same table gives the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "distgemm", "font.size": 9}):
        figure = Figure(figsize=(10, 1 + 0.27 * len(table)), layout="constrained")
        axes, places = figure.subplots(), range(len(table))
        colours = [MISSED if row.speed < row.target else MET for row in table]
        axes.barh(places, [row.speed for row in table], 0.6, color=colours)
        targets = [row.target for row in table]
        axes.scatter(targets, places, 150, INK, marker="|", label="Target", zorder=3)
        for place, row in enumerate(table):
            end = max(row.speed, row.target, 1), place
            axes.annotate(row.figures, end, (6, 0), textcoords="offset points", va="center")
        axes.axvline(1, color="grey", linestyle=":", linewidth=1, label="The peer's speed")
        axes.set_yticks(places, [row.label for row in table])
        axes.set_xlim(0, 1.45 * max(row.speed for row in table))
        axes.set_ylim(len(table) - 0.4, -0.6)
        axes.set_xlabel("distgemm's speed over the peer's, on one H100")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="lower right", frameon=False)
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(rows((DOCS / "performance.md").read_text("utf-8")), DOCS / "performance.svg")
