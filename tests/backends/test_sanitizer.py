"""Our kernels under compute-sanitizer.

cuBLAS is checked too: racecheck crashes in an int8 kernel of it that a filter leaves out.
"""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.support import ROOT

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]
PROBLEMS = {
    "copies_and_sparse": 60,
    "portable_convolutions": 24,
    "half_convolutions": 24,
    "ragged_products": 4,
    "emulated_products": 3,
}


def sanitize(tool, part):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9"]
    command += ["--report-api-errors", "no", sys.executable, "-m", "tests.backends.sanitized", part]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_it_finds_nothing(tool):
    with ThreadPoolExecutor(len(PROBLEMS)) as pool:
        outcomes = list(pool.map(partial(sanitize, tool), PROBLEMS))
    for done, count in zip(outcomes, PROBLEMS.values(), strict=True):
        assert done.returncode == 0, done.stdout + done.stderr
        assert f"\n{count} right" in done.stdout


def test_it_finds_a_planted_fault():
    done = sanitize("memcheck", "short_buffer")
    assert done.returncode != 0
    assert "Invalid __global__ read" in done.stdout
