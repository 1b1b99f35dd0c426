"""The page in a real browser, when its cluster ends or stops answering."""

import math
import os
import signal
import time

import numpy as np
import pytest

import distgemm as dg
from distgemm.runtime.cluster import standing
from tests.cli.program import finish, start
from tests.monitor.browser import click, faint_texts, is_in_view, shows, text_of
from tests.monitor.watching import finished, job_file, record_in, slowed, spoilt
from tests.support import BACKEND, injected, wait_until
from tests.support.workloads import name_of, signalling, workload


@pytest.mark.slow
@pytest.mark.parametrize("tab", ["in front", "in the background"])
def test_the_last_failure_of_an_embedded_cluster_reaches_the_page(browser, tmp_path, tab):
    path = job_file(tmp_path, good="a.npy", bad=spoilt(tmp_path / "bad.zarr"), after="bad.npy")
    page = browser.current_window_handle
    with dg.Engine(backend=BACKEND, workers=1) as engine:
        browser.get(engine.dashboard_url)
        shows(browser, "#connection", "Live")
        if tab == "in the background":
            browser.switch_to.new_window("tab")
        error = dg.run_jobs(path, engine).jobs[1].error
    if tab == "in the background":
        browser.close()
        browser.switch_to.window(page)
    shows(browser, "#connection", "Disconnected")
    assert text_of(browser, "#jobs .pill").split() == ["done", "failed", "blocked"]
    assert "bad failed at" in text_of(browser, "#alerts") and is_in_view(browser, "#alerts")
    assert text_of(browser, "#error") == error and "has stopped" in text_of(browser, "#banner")


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("how", ["cluster stop", "SIGTERM"])
def test_a_job_says_that_its_cluster_was_stopped(browser, tmp_path, how):
    file, path = tmp_path / "scheduler.json", job_file(tmp_path, long="a.npy", next="long.npy")
    flags = ("--scheduler-file", file, "--backend", BACKEND, "--workers=1")
    with start("cluster", *flags) as cluster:
        try:
            with dg.Engine(file, BACKEND) as engine:
                browser.get(engine.dashboard_url)
                engine.client.run(injected.after_last_steps, injected.pause, math.inf, 0.5)
                run = start("run", path, "--scheduler", file, "--report", tmp_path / "r.html")
                shows(browser, "#jobs", "% of 32 tasks")
                wait_until(lambda: not text_of(browser, "#jobs .caption").startswith("0%"))
            standing.stop(str(file)) if how == "cluster stop" else cluster.terminate()
            assert "long: its cluster was stopped" in finish(run, 1)[1]
            cluster.communicate(timeout=60)
        finally:
            cluster.kill()
    shows(browser, "#connection", "Disconnected")
    assert text_of(browser, "#jobs .pill").split() == ["failed", "blocked"]
    assert text_of(browser, "#error").startswith("its cluster was stopped")
    assert record_in(tmp_path / "r.html")["overview"]["jobs"][0]["error"].startswith("its cluster")


@pytest.mark.slow
def test_a_lost_worker_shows_at_the_top_and_a_silent_scheduler_makes_all_stale(browser, mortal):
    a, killed = np.ones((256, 256)), []

    def kill(worker):
        killed.append(name_of(mortal, worker))
        signalling(mortal)(worker)

    finished(mortal, "matmul", a, a, name="never looked at")
    workload("gemm").disturbed(mortal, kill, name="survivor", keep=True)
    cost = f"That cost {mortal.last_report.retries} tasks and "
    browser.get(mortal.dashboard_url)
    shows(browser, "#alerts", f"Worker {killed[0]} was lost at")
    shows(browser, "#alerts", "It has been restarted")
    assert cost in text_of(browser, "#alerts") and is_in_view(browser, "#alerts")
    assert f" on {killed[0]}: " in browser.find_element("id", "loss-list").get_property(
        "textContent"
    )

    scheduler = mortal.client.run_on_scheduler(os.getpid)
    with slowed(mortal, 0.3, 0.3):
        job = mortal.submit("matmul", a, a, tasks=200, name="under way")
        shows(browser, "#detail-name", "under way")
        os.kill(scheduler, signal.SIGSTOP)
        try:
            began = time.monotonic()
            shows(browser, "#connection", "Disconnected")
            assert time.monotonic() - began < 8 and "was running" in text_of(browser, "#jobs")
            cards = browser.find_elements("css selector", ".card")
            assert all("Stale, as of" in card.text for card in cards) and len(cards) == 8
            assert not faint_texts(browser)
            click(browser, "#jobs tr:nth-child(3)")
            assert text_of(browser, "#detail-name") == "never looked at"
            assert "not fetched" in text_of(browser, "#bottleneck")
            assert not text_of(browser, "#pictures"), "which were another job's"
        finally:
            os.kill(scheduler, signal.SIGCONT)
        shows(browser, "#connection", "Live")
        job.cancel()
    shows(browser, "#tile-count", "tile")
    assert not text_of(browser, ".stale-mark, #banner")
