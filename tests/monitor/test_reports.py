"""`--report FILE.html`, and how objects look in a notebook."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest

import distgemm as dg
from tests.cli.program import run
from tests.monitor.watching import MARKUP, finished, record_in
from tests.support import BACKEND


@pytest.fixture
def flags(engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", np.ones((64, 64), "f4"))
    return ["--scheduler", engine.client.scheduler.address, "--backend", BACKEND]


def states(path):
    return {job["name"]: job["status"] for job in record_in(path)["overview"]["jobs"]}


def test_a_command_writes_both_kinds_of_report(engine, flags, tmp_path):
    reports = ["--report", "r.HTML", "--report", "r.json", "--name", MARKUP, "--progress"]
    _, err = run("matmul", "a.npy", "a.npy", "-o", "c.npy", "--tasks=4", *reports, *flags)
    assert f"dashboard: {engine.dashboard_url}\n" in err
    assert states(tmp_path / "r.HTML") == {MARKUP: "done"}, "and no job of another client"
    assert MARKUP[:12] not in (tmp_path / "r.HTML").read_text()
    (details,) = record_in(tmp_path / "r.HTML")["details"].values()
    assert details["tasks"] == json.loads((tmp_path / "r.json").read_text())["tasks"] == 4
    assert details["timelines"] and details["operands"][0]["path"] == "a.npy"


def test_a_dry_run_writes_the_plan(flags, tmp_path):
    run("matmul", "a.npy", "a.npy", "--dry-run", "--report", "plan.html", *flags)
    assert "Plan for matmul" in parsed((tmp_path / "plan.html").read_text())[0]


@pytest.mark.slow
def test_the_page_of_a_job_file_has_every_job_however_the_run_ends(flags, tmp_path):
    zarr = pytest.importorskip("zarr")
    zarr.create_array("bad.zarr", data=np.ones((64, 64), "f4"))
    (tmp_path / "bad.zarr/c/0/0").write_bytes(b"spoilt")
    jobs = [
        {"name": name, "op": "matmul", "inputs": [source, "a.npy"], "out": f"{name}.npy"}
        for name, source in (("good", "a.npy"), ("bad", "bad.zarr"), ("after", "bad.npy"))
    ]
    (tmp_path / "jobs.json").write_text(json.dumps({"jobs": jobs}))
    run("run", "jobs.json", "--report", "jobs.html", *flags, status=1)
    assert states(tmp_path / "jobs.html") == {"good": "done", "bad": "failed", "after": "blocked"}
    assert (tmp_path / "jobs.report.json").exists()
    (tmp_path / "jobs.json").write_text(json.dumps({"jobs": jobs[:1]}))
    run("run", "jobs.json", "--report", "jobs.html", *flags)
    assert states(tmp_path / "jobs.html") == {"good": "skipped"}


def test_a_bad_path_for_a_page_is_refused(engine, tmp_path):
    for path in (tmp_path, tmp_path / "absent/page.html", 7):
        with pytest.raises(dg.InvalidInput, match="path"):
            engine.save_dashboard(path)


def parsed(html):
    """Return the text and the tags of some HTML."""
    parser, texts, tags = HTMLParser(), [], set()
    parser.handle_data, parser.handle_starttag = texts.append, lambda tag, _: tags.add(tag)
    parser.feed(html)
    return " ".join(texts), tags


def test_plans_reports_and_residents_in_a_notebook(engine):
    a = np.ones((300, 200), "f4")
    resident, report = (
        engine.put(a, tasks=2),
        finished(engine, "matmul", a, a.T, name=MARKUP).report,
    )
    for shown, words in (
        (engine.plan("matmul", a, a.T), ["Plan for matmul", "300x300 float32", "bottleneck"]),
        (report, [MARKUP, "FLOP/s", "compute", "download"]),
        (resident, ["300x200", "float32", "234.4 KiB, in 2 chunks"]),
    ):
        text, tags = parsed(shown._repr_html_())
        assert all(word in text for word in words)
        assert tags <= {"div", "b", "table", "tr", "th", "td", "span"}
    resident.free()
    assert "freed" in resident._repr_html_()
