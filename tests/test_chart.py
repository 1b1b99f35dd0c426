import re
import runpy
from pathlib import Path
from xml.etree import ElementTree

from tests.support import ROOT


def test_the_chart_shows_the_table_of_targets():
    """If not, run scripts/chart.py."""
    chart = runpy.run_path(str(Path(ROOT, "scripts", "chart.py")))
    page = (chart["DOCS"] / "performance.md").read_text("utf-8")
    rows = chart["rows"](page)
    texts = ElementTree.parse(chart["DOCS"] / "performance.svg").iterfind(".//{*}text")
    shown = [element.text for element in texts]
    assert [text for text in shown if ", against " in text] == [row.label for row in rows]
    assert [text for text in shown if "(target " in text] == [row.figures for row in rows]
    lines = re.findall(r"^\| .*", page.split("## Targets")[1].split("\n## ")[0], re.MULTILINE)
    assert ["missed" in line for line in lines[1:]] == [row.speed < row.target for row in rows]
