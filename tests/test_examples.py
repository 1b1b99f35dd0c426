"""The programs in examples/, at small sizes. Each checks its own result."""

import runpy
import sys
from pathlib import Path

import pytest

import distgemm as dg
from tests.support import BACKEND, ROOT

FOLDER = Path(ROOT, "examples")
# The arguments of each, and something that it prints.
EXAMPLES = {
    "cnn.py": ("--images=70", "Scored 70 images"),
    "deduplication.py": ("--vectors=1000", "Kept 800 of 1000"),
    "eigenvalues.py": ("--size=700", "The largest eigenvalues"),
    "least_squares.py": ("--rows=2000", "skipped"),
    "network.py": ("--rows=30", "Scored 360 images"),
    "pagerank.py": ("--pages=1000", "the top pages"),
    "pca.py": ("--rows=25000", "The largest variances"),
    "sparse_solvers.py": ("--nodes=2000", "Solved for 2000 nodes"),
    "randomized_svd.py": ("--rows=5000", "The largest singular values"),
}


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.glob("*.py")))
def test_example(engine, monkeypatch, capsys, name):
    argument, printed = EXAMPLES[name]

    def connect(self, cluster=None, backend=BACKEND, *, start=dg.Engine.__init__, **settings):
        start(self, engine.client, BACKEND, **settings)

    # Their engines use the suite's workers, because starting new ones takes seconds.
    monkeypatch.setattr(dg.Engine, "__init__", connect)
    monkeypatch.setattr(sys, "argv", [name, argument])
    runpy.run_path(str(FOLDER / name), run_name="__main__")
    assert printed in capsys.readouterr().out
