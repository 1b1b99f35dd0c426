"""Journals as version 1 wrote them. They must go on resuming, so never write these again."""

import json
import os
import zlib
from pathlib import Path

import numpy as np
import pytest

import distgemm as dg
from tests.support import BACKEND

pytestmark = pytest.mark.skipif(BACKEND != "cpu", reason="they are journals of CPU workers")

SAMPLES = Path(__file__).with_name("journals")
MARK = 0.5  # which no product of these operands has


def ramp(*shape):
    return (np.arange(np.prod(shape)).reshape(shape) ** 2 % 7 - 3).astype("f4")


def call(name):
    blocks = np.kron(ramp(20, 18) > -2, np.ones((16, 16), "f4"))
    return {
        "gemm": ("gemm", (ramp(2, 200, 300), ramp(300, 250).T.copy().T, ramp(250)), {"beta": 2}),
        "conv": ("conv", (ramp(6, 8, 40, 40), ramp(12, 8, 3, 3)), {"pads": 1, "strides": (1, 2)}),
        "spmm": ("spmm", (dg.BlockEll.from_dense(ramp(320, 288) * blocks, 16), ramp(288, 300)), {}),
        "parts": ("matmul", (ramp(3, 90_000), ramp(90_000, 2)), {}),
    }[name]


def resumed(engine, directory, name, op, operands, options):
    """What the journal records as done is filled with a mark, which must show in the result."""
    text = (SAMPLES / f"v1-{name}.txt").read_text()
    head, job, *_ = (json.loads(line[9:]) for line in text.splitlines())
    expected = getattr(dg, op)(*operands, **options)
    (journal := directory / ".c.npy.journal").write_text(text)
    journal.chmod(0o600)
    kind, shape = "partial", expected.shape
    if name == "parts":
        kind, shape = "parts", (len(job["plan"]["parts"]), *shape)
    with open(directory / f".c.npy.{head['draft']}.{kind}", "wb") as file:
        np.save(file, np.full(shape, MARK, expected.dtype))
    got = np.load(getattr(engine, op)(*operands, **options, tasks=12, out=directory / "c.npy"))
    assert name == "parts" or np.all((got == expected) | (got == MARK))
    assert os.listdir(directory) == ["c.npy"]
    return got


@pytest.mark.parametrize(
    ("name", "tiles", "checksum"),
    [
        ("gemm", 7, 1141132009),
        ("conv", 5, 3541588519),
        ("spmm", 9, 3190937298),
        ("parts", 3, 1438158323),
    ],
)
def test_version_1_resumes_with_exactly_its_tiles(engine, tmp_path, name, tiles, checksum):
    got = resumed(engine, tmp_path, name, *call(name))
    assert (engine.last_report.tiles_resumed, zlib.crc32(got + 0)) == (tiles, checksum)


def test_a_plan_that_wider_padding_takes_over_its_limit_resumes_within_it(limited, tmp_path):
    """It filled 3 MiB with rows padded to 16 bytes, and these rows are padded to 128."""
    engine = limited(memory_limit="3MiB")
    operands = ramp(710, 537).astype("f2"), ramp(537, 1201).astype("f2")
    got = resumed(engine, tmp_path, "float16", "matmul", operands, {})
    report = engine.last_report
    marked = (8 * 128 + 70) * 304  # one of the tiles is in the last row, which is short
    assert (report.tiles_resumed, np.sum(got == MARK)) == (9, marked)
    assert report.peak_bytes <= 3 * 2**20
    assert report.tasks_shrunk and not report.retries
