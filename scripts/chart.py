#!/usr/bin/env python3
"""Draws docs/performance.svg from the summary table of docs/performance.md.

Needs matplotlib, which the extra `docs` installs.
"""

import re
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).resolve().parent.parent / "docs"
COLOUR = "#2b6cb0"
_TIMES = "\N{MULTIPLICATION SIGN}"


class Row(NamedTuple):
    label: str
    figure: str  # as the table has it, with its multiplication sign

    @property
    def speed(self) -> float:
        return float(self.figure.removesuffix(_TIMES))


def rows(page: str) -> list[Row]:
    """Return the rows of the table under "Summary"."""
    section = page.split("\n## Summary\n")[1].split("\n## ")[0]
    _header, _rule, *lines = re.findall(r"^\| ?(.*?) ?\|$", section, re.MULTILINE)
    cells = (line.replace("`", "").split(" | ") for line in lines)
    return [Row(f"{work}, against {peer}", figure) for work, peer, figure in cells]


def draw(table: list[Row], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # Text stays text, and the same table gives the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "distgemm", "font.size": 9}):
        figure = Figure(figsize=(10, 1 + 0.27 * len(table)), layout="constrained")
        axes, places = figure.subplots(), range(len(table))
        axes.barh(places, [row.speed for row in table], 0.6, color=COLOUR)
        for place, row in enumerate(table):
            end = max(row.speed, 1), place
            axes.annotate(row.figure, end, (6, 0), textcoords="offset points", va="center")
        axes.axvline(1, color="grey", linestyle=":", linewidth=1, label="The peer's speed")
        axes.set_yticks(places, [row.label for row in table])
        axes.set_xlim(0, 1.12 * max(row.speed for row in table))
        axes.set_ylim(len(table) - 0.4, -0.6)
        axes.set_xlabel("distgemm's speed over the peer's, on one H200")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="lower right", frameon=False)
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(rows((DOCS / "performance.md").read_text("utf-8")), DOCS / "performance.svg")
