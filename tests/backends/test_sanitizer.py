"""Our kernels under compute-sanitizer.

cuBLAS is checked too: racecheck crashes in an int8 kernel of it that a filter leaves out. The races
that racecheck reports within cuBLAS's own `nvjet` kernels are passed over, and nothing else is.
"""

import re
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
    "sparse_rows": 27,
    "portable_convolutions": 24,
    "half_convolutions": 24,
    "transposed_convolutions": 12,
    "sliding_convolutions": 12,
    "depthwise_convolutions": 16,
    "wide_blocks": 6,
    "ragged_products": 4,
    "emulated_products": 3,
    "infinities": 10,
    "epilogues": 56,
    "searches": 12,
    "groups": 12,
    "float8_products": 8,
}


def sanitize(tool, part):
    command = ["compute-sanitizer", "--tool", tool, "--print-limit", "0"]
    command += ["--report-api-errors", "no", sys.executable, "-m", "tests.backends.sanitized", part]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def findings(done):
    said = re.findall(r"^=========+ *(\S.*)", done.stdout, re.MULTILINE)
    assert "SUMMARY" in said[-1], done.stdout + done.stderr
    harmless = (
        r"COMPUTE-SANITIZER|\w+ SUMMARY.*|(.*Race reported between|and) \w+ access at nvjet_.*"
    )
    return [line for line in said if not re.fullmatch(harmless, line)]


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_it_finds_nothing(tool):
    with ThreadPoolExecutor(len(PROBLEMS)) as pool:
        outcomes = list(pool.map(partial(sanitize, tool), PROBLEMS))
    assert [findings(done) for done in outcomes] == [[]] * len(PROBLEMS)
    for done, count in zip(outcomes, PROBLEMS.values(), strict=True):
        assert f"\n{count} right" in done.stdout, done.stdout + done.stderr


def test_it_finds_a_planted_fault():
    assert "Invalid __global__ read" in findings(sanitize("memcheck", "short_buffer"))[0]
