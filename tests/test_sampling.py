"""Which cases of the `sampled` tests run."""

import os
import re
import subprocess
import sys

import pytest

from tests.sampling import sample, seed_of
from tests.support import ROOT

SUITE = """
import pytest

@pytest.mark.sampled(every=10)
@pytest.mark.parametrize("case", range(30))
def test_many(case): pass

@pytest.mark.thorough
def test_slow(): pass
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers =\n sampled\n slow\n thorough\n")
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_some.py").write_text(SUITE)
    return tmp_path


def commit(project):
    git = ["git", "-C", project, "-c", "user.name=A", "-c", "user.email=a@example.org"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "--no-gpg-sign", "-m", "A"], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)[:12]


def run_pytest(project, *arguments, **variables):
    """The seeds that it prints, and the cases that it runs."""
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": ROOT, **variables}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-rp",
        "-p",
        "tests.sampling",
        *arguments,
    ]
    out = subprocess.check_output(command, cwd=project, env=environment, text=True)
    return re.findall(r"^seed: (\S+)", out, re.M), set(re.findall(r"^PASSED .*::(\S+)", out, re.M))


def expected(seed):
    cases = [f"test_many[{case}]" for case in range(30)]
    return [seed], set(sample(cases, 10, seed, "tests/test_some.py::test_many"))


@pytest.mark.parametrize(("count", "every"), [(1, 5), (2, 5), (6, 5), (9, 4), (7, 1), (640, 9)])
def test_a_sample_has_its_share_and_every_case_is_in_some(count, every):
    samples = [sample(range(count), every, seed, "test") for seed in range(100)]
    assert {len(cases) for cases in samples} <= {max(1, count // every), -(-count // every)}
    assert set().union(*samples) == set(range(count))


def test_each_test_is_sampled_on_its_own():
    assert {sample(range(4), 4, "seed", f"test_{n}")[0] for n in range(40)} == {0, 1, 2, 3}


def test_the_seed_is_the_commit_or_else_follows_the_sources(project, monkeypatch):
    without_git = seed_of(project)
    commits = [(commit(project), seed_of(project)) for _ in range(2)]
    assert all(head == seed for head, seed in commits) and commits[0] != commits[1]
    (project / "copy").mkdir()
    assert seed_of(project / "copy") != seed_of(project)

    monkeypatch.setenv("PATH", "")
    assert seed_of(project) == without_git
    (project / "tests/test_some.py").write_text(SUITE + "\n")
    assert seed_of(project) != without_git


@pytest.mark.slow
def test_xdists_workers_run_the_sample_of_the_printed_commit(project):
    seed = commit(project)
    assert run_pytest(project, "-p", "xdist.plugin", "-n", "2") == expected(seed)


def test_the_seed_can_be_given(project):
    assert expected("a")[1] != expected("b")[1]
    assert run_pytest(project, DISTGEMM_TEST_SEED="a") == expected("a")
    assert run_pytest(project, "--seed=b", DISTGEMM_TEST_SEED="a") == expected("b")


def test_cases_that_are_asked_for_always_run(project):
    names = {"test_many[3]", "test_many[4]", "test_slow"}
    assert run_pytest(project, *(f"tests/test_some.py::{name}" for name in names))[1] == names
    assert len(run_pytest(project, "--thorough")[1]) == 31


def test_the_slow_tests_take_turns(project):
    tests = (f"@pytest.mark.slow\ndef test_{number}(): pass\n" for number in range(8))
    (project / "tests/test_some.py").write_text("import pytest\n" + "".join(tests))
    names = [f"test_{number}" for number in range(8)]
    assert run_pytest(project, "--seed=a")[1] == set(sample(names, 6, "a", "slow"))
    assert run_pytest(project, "--thorough")[1] == set(names)
