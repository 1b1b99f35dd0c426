"""The jobs and the matrix whose stored forms each release leaves in a folder of its version.

Their numbers are small and whole, so every correct result has the same bits.
"""

import json
import zlib

import numpy as np

import distgemm as dg

MARK = -12345  # which no product of these operands has
TASKS = 12


def ramp(*shape, dtype="f4"):
    return (np.arange(np.prod(shape)).reshape(shape) ** 2 % 7 - 3).astype(dtype)


def sparse_matrix(block_rows=20, block_columns=18, block_size=16):
    mask = np.kron(ramp(block_rows, block_columns) > -2, np.ones((block_size,) * 2, "f4"))
    return dg.BlockEll.from_dense((ramp(*mask.shape) * mask)[:-1, :-2], block_size)


def _images(dtype="f4"):
    return ramp(6, 8, 40, 40, dtype=dtype), ramp(12, 8, 3, 3, dtype=dtype)


# By name: the operation, its operands and its options.
CALLS = {
    "matmul": lambda: ("matmul", (ramp(310, 37, dtype="f2"), ramp(37, 401, dtype="f2")), {}),
    "gemm": lambda: (
        "gemm",
        (ramp(2, 200, 300), ramp(250, 300), ramp(250)),
        {"alpha": 3, "beta": 2, "trans_b": True},
    ),
    "matmul_integer": lambda: (
        "matmul_integer",
        (ramp(300, 90, dtype="i1"), ramp(90, 200, dtype="i1"), np.array(2, "i1")),
        {},
    ),
    "conv": lambda: ("conv", (*_images(), ramp(12)), {"pads": 1, "strides": (1, 2)}),
    "conv_transpose": lambda: (
        "conv_transpose",
        (ramp(6, 8, 20, 20), ramp(8, 12, 3, 3)),
        {"strides": 2},
    ),
    "conv_integer": lambda: ("conv_integer", (*_images("i1"), np.array(1, "i1")), {"pads": 1}),
    "spmm": lambda: ("spmm", (sparse_matrix(), ramp(286, 300)), {}),
    "layer": lambda: (
        "matmul",
        (ramp(310, 37), ramp(37, 401)),
        {"bias": ramp(401), "activation": "relu"},
    ),
    "einsum": lambda: ("einsum", ("bik,jk->jbi", ramp(3, 120, 40), ramp(250, 40)), {}),
    "grouped_matmul": lambda: (
        "grouped_matmul",
        (ramp(600, 40), ramp(3, 40, 200), (90, 90, 600)),
        {},
    ),
    "symmetric": lambda: ("gemm", (ramp(40, 400),) * 2, {"trans_a": True}),
    "split_k": lambda: ("matmul", (ramp(3, 90_000), ramp(90_000, 2)), {}),
}


def resume(engine, directory, name, journal_text):
    """Returns the tiles resumed, and a checksum of the result.

    The draft is filled with a mark, so the checksum shows exactly which tiles were left alone.
    """
    op, operands, options = CALLS[name]()
    head, job, *_ = (json.loads(line[9:]) for line in journal_text.splitlines())
    expected = getattr(dg, op)(*operands, **options)
    (journal := directory / ".c.npy.journal").write_text(journal_text)
    journal.chmod(0o600)
    kind, shape = "partial", expected.shape
    if name == "split_k":
        kind, shape = "parts", (len(job["plan"]["parts"]), *shape)
    with open(directory / f".c.npy.{head['draft']}.{kind}", "wb") as file:
        np.save(file, np.full(shape, MARK, expected.dtype))
    got = np.load(getattr(engine, op)(*operands, **options, tasks=TASKS, out=directory / "c.npy"))
    assert name == "split_k" or np.all((got == expected) | (got == expected.dtype.type(MARK)))
    return [engine.last_report.tiles_resumed, zlib.crc32(got + 0)]


def write_job_inputs(directory):
    """Those of `JOB_FILE`. In memory, where files are known by their values and not their times."""
    np.save(directory / "a.npy", ramp(14, 14))
    np.save(directory / "x.npy", ramp(2, 3, 6, 6))
    np.save(directory / "w.npy", ramp(4, 3, 3, 3))
    sparse_matrix(4, 4, 4).save(directory / "s.bell")


JOB_FILE = """\
version: 1
jobs:
  - {op: gemm, inputs: [a.npy, a.npy], alpha: 2, trans_b: true, out: gemm.npy}
  - {op: conv, inputs: [x.npy, w.npy], pads: 1, strides: [1, 2], out: conv.npy}
  - {op: spmm, inputs: [s.bell, gemm.npy], out: spmm.npy}
"""
