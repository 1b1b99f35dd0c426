"""The saved form, Matrix Market and SciPy's .npz."""

import base64
import contextlib
import gzip
import io
import os
import re
import resource
import zlib

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import distgemm as dg
from distgemm import BlockEll
from distgemm.api.engine import session_of
from distgemm.operands.sparse.operands import as_block_ell
from tests.support import assert_close, random, saved, wide

# Written by format version 1. Every later release must read it.
VERSION_1 = (
    "eNrrdHF3cvXx4WJkYGAwtf6wu1qpKL+8WMlKwVhHQSk5P6c0Nw/EMwHyknLyk7PjizOrUoECRkCBlJLKAhBbKS0nP7"
    "HE0EwJpgimvzgnv6QYqri4AMIuKSpNrVUYBYMEMEABI5RmZiANMCLpJQfA9DKRaT813M9AgR+YKNTP4MLgyuDG4M7g"
    "0eAB5ns1eJGiPShGrXle1y2d9t7T2iB26tszEVPtg/S5lCb9BwAlu2Pr"
)


def read(path):
    return as_block_ell("a", path, None).to_dense()


@pytest.fixture
def matrix(rng):
    indices = np.where(rng.random((40, 5)) < 0.8, rng.integers(0, 30, (40, 5)), -1)
    return BlockEll(indices, random(rng, (40, 5, 8, 8)), (317, 240))


@pytest.mark.parametrize("mmap", [False, True])
def test_format_version_1_opens(tmp_path, mmap):
    (tmp_path / "m").write_bytes(zlib.decompress(base64.b64decode(VERSION_1)))
    loaded = BlockEll.load(tmp_path / "m", mmap=mmap)
    assert (loaded.dtype, loaded.col_indices.tolist()) == ("f2", [[-1, 1], [1, 0]])
    expected = [[0, 0, 4, 5], [0, 0, 6, 7], [12, 13, 8, 9]]
    assert loaded.to_dense().tolist() == expected
    assert dg.spmm(loaded, np.eye(3), trans_a=True).T.tolist() == expected


@pytest.mark.parametrize("flag", ["N", "T"])
def test_workers_need_nothing_of_the_client_but_the_paths(
    engine, matrix, rng, tmp_path, flag, monkeypatch
):
    matrix.save(tmp_path / "m")
    dense = wide(matrix.to_dense()).T if flag == "T" else wide(matrix.to_dense())
    b = random(rng, (dense.shape[1], 9))
    operands = [tmp_path / "m", saved(tmp_path / "b.npy", b)]
    monkeypatch.setattr(session_of(engine).pool.ipc_server, "_copy", None)
    engine.spmm(*operands, trans_a=flag, out=tmp_path / "c.npy", tasks=5)
    assert_close(np.load(tmp_path / "c.npy"), dense @ b, "f4")


def test_a_mapped_matrix_outlives_its_file_but_not_a_change_to_it(engine, matrix, tmp_path):
    path, b = tmp_path / "m", np.ones((240, 2), "f4")
    matrix.save(path)
    mapped = BlockEll.load(path, mmap=True)
    mapped.save(path)
    assert_close(engine.spmm(mapped, b), wide(matrix.to_dense()) @ b)
    mapped = BlockEll.load(path, mmap=True)
    os.utime(path, ns=(0, 0))
    with pytest.raises(dg.JobFailed, match="is not the file that the job began with"):
        engine.spmm(mapped, b)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("mmap", [False, True])
def test_no_flipped_byte_or_truncation_goes_unnoticed(matrix, tmp_path, mmap):
    path = tmp_path / "m"
    matrix.save(path)
    whole = path.read_bytes()
    for at in (*range(0, 4500, 7), *range(4500, len(whole), 331), len(whole) - 1):
        path.write_bytes(whole[:at])
        with pytest.raises(dg.InvalidInput):
            BlockEll.load(path, mmap=mmap)
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        try:
            loaded = BlockEll.load(path, mmap=mmap)
        except dg.InvalidInput:
            continue
        loaded.save(tmp_path / "again")  # the byte lay between two sections
        assert (tmp_path / "again").read_bytes() == whole


def test_damage_is_named_by_its_block_row(matrix, tmp_path):
    path = tmp_path / "m"
    matrix.save(path)
    whole, slot = path.read_bytes(), int(np.argmax(matrix.col_indices[25] >= 0))
    value = whole.index(matrix.values[25, slot].tobytes())
    column = whole.index(matrix.col_indices[matrix.col_indices >= 0].tobytes())
    column += 4 * np.count_nonzero(matrix.col_indices[:7] >= 0)
    for data, message in (
        (whole[: value + 9], "truncated in block row 25"),
        (whole[:value] + b"\0\0" + whole[value + 2 :], "the values of block row 25 do not match"),
        (whole[:column] + b"\x63" + whole[column + 1 :], "block row 7 has the index 99"),
        (whole[:8] + b"\x02" + whole[9:], "format version 2, but this distgemm reads up to 1"),
        (whole.replace(b"317", b"316", 1), "damaged or truncated header"),
    ):
        path.write_bytes(data)
        with pytest.raises(dg.InvalidInput, match=message):
            dg.spmm(path, np.ones(240))


def test_a_failed_save_keeps_the_old_file(matrix, tmp_path):
    (tmp_path / "m.bell").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(dg.JobFailed, match="cannot be written"):
            matrix.save(tmp_path / "m.bell")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("m.bell", "old")]


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize(
    ("field", "symmetry"),
    [
        *(
            (f, s)
            for f in ("real", "integer", "complex")
            for s in ("general", "symmetric", "skew-symmetric")
        ),
        ("complex", "hermitian"),
    ],
)
def test_what_scipy_writes(tmp_path, rng, field, symmetry, listed):
    dense = rng.integers(-9, 9, (7, 7)) * (rng.random((7, 7)) < 0.4)
    dense = {"integer": dense, "real": dense / 7, "complex": dense + 0.1j * dense[::-1]}[field]
    dense = dense + {
        "symmetric": dense.T,
        "skew-symmetric": -dense.T,
        "hermitian": dense.T.conj(),
    }.get(symmetry, 0)
    text = io.BytesIO()
    scipy.io.mmwrite(text, scipy.sparse.coo_array(dense) if listed else dense, symmetry=symmetry)
    assert f"{field} {symmetry}" in text.getvalue().decode()
    for data in (text.getvalue(), gzip.compress(text.getvalue().replace(b"\n", b"\r\n"))):
        (tmp_path / "m").write_bytes(data)
        np.testing.assert_array_equal(read(tmp_path / "m"), dense, strict=True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("pattern symmetric\n2 2 2\n2 1\n2 2", [[0, 1], [1, 1]]),
        (
            "real general\n% é\n\n 1  2 3 % n\n1\t1 +1.5D+02\n\n% c\n1 2 .5\n1 2 1. % x\n",
            [[150, 1.5]],
        ),
        ("REAL General\r1 1 1\r1 1 -inf\r", [[-np.inf]]),
        ("real symmetric\n3 3 2\n1 2 5\n3 1 7\n", [[0, 5, 7], [5, 0, 0], [7, 0, 0]]),
        ("integer general\n1 1 1\n1 1 9007199254740993\n", [[2**53 + 1]]),
        ("real general\n1 2 0\n", [[0, 0]]),
        ("integer general\n1 2 2\n1 1 3.0\n1 2 9007199254740993.0\n", [[3, 2**53 + 1]]),
        ("real general\n1.0 2.0 1.0\n1.000e+00 2.000e+00 \N{MINUS SIGN}2.5\n\x1a", [[0, -2.5]]),
        ('real general,,\r\n"% a, b",,\r\n1,2,1\r\n1,2,2.5\r\n,,\r\n', [[0, 2.5]]),
        ('real general;;\n1;2;1;\n"1";"2";"2.5";\n', [[0, 2.5]]),
        ("real general,\n% a, b\n1 2 1,\n1 2 2.5,\n", [[0, 2.5]]),
    ],
)
def test_what_people_write(tmp_path, text, expected):
    (tmp_path / "m").write_bytes(f"\ufeff%%MatrixMarket matrix coordinate {text}".encode())
    assert read(tmp_path / "m").tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("real general\n2 2 1\n1 1 1,5\n", "line 3: '1 1 1,5' should be 2 integers and 1 number"),
        ("real general\n2 2 1\n1 1 1 2\n", "line 3: '1 1 1 2'"),
        ("integer general\n2 2 1\n1 1 1.5\n", "line 3: '1 1 1.5' should be 3 integers"),
        (
            "real general\n2;2;1\n1;1;1,5\n",
            "apart by semicolons; write numbers with a decimal point",
        ),
        ("real general\n2,2,1\n1,1,1,5\n", "line 3: '1,1,1,5' should be"),
        ("real general\n2,2,1\n1,,1,5\n", "line 3: '1,,1,5' should be"),
        ("integer general\n2 2 1\n1 1 1e19\n", "line 3: '1 1 1e19' should be 3 integers"),
        ("integer general\n2 2 1\n1 1 nan\n", "line 3: '1 1 nan' should be 3 integers"),
        ("complex general\n2 2 1\n1 1 1\n", "should be 2 integers and 2 numbers"),
        ("real general\n2 2 2\n1 1 1\n\n% c\n3 1 1\n", "line 6: its entry lies outside"),
        ("real general\n2 2 1\n0 1 1\n", "line 3: its entry lies outside"),
        ("real general\n2 2 3\n1 1 1\n", "line 3: the file ends there, after 1 of its 3 entries"),
        (f"real general\n2 2 {10**17}\n1 1 1\n", "line 2: it claims"),
        ("real general\n2 2 1\n1 1 1\n2 2 1\n", "line 4: the header gives only 1"),
        (
            "real general\n2 -2 1\n",
            "line 2: it should have the numbers of rows, columns and entries",
        ),
        ("real general\n", "line 2: the file ends before its header does"),
        ("real upper\n", "line 1: 'upper' is not one of general"),
        ("real\n", "line 1: it is not like"),
        ("real symmetric\n2 3 0\n", "line 2: a symmetric matrix is square"),
        ("real symmetric\n2 2 2\n2 1 1\n1 2 1\n", "line 4: its mirror image is listed too"),
        ("real skew-symmetric\n2 2 1\n1 1 1\n", "line 3: a skew-symmetric matrix cannot"),
        ("complex hermitian\n2 2 1\n1 1 1 1\n", "line 3: a hermitian matrix cannot"),
        pytest.param(
            "real general\n1 1 50001\n" + "1 1 1\n" * 50_000 + "1 1 x", "line 50003", id="late"
        ),
    ],
)
def test_damaged_matrix_market(tmp_path, text, message):
    (tmp_path / "m").write_text(f"%%MatrixMarket matrix coordinate {text}")
    with pytest.raises(dg.InvalidInput, match=re.escape(message)):
        read(tmp_path / "m")


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia"])
def test_npz(tmp_path, form):
    matrix = scipy.sparse.random_array((12, 8), density=0.3, format=form, rng=0)
    scipy.sparse.save_npz(tmp_path / "m.npz", matrix)
    np.testing.assert_array_equal(read(tmp_path / "m.npz"), matrix.toarray())


@pytest.mark.parametrize("compressed", [False, True])
def test_no_flipped_bit_of_an_npz_goes_unnoticed(tmp_path, compressed):
    path, matrix = tmp_path / "m.npz", scipy.sparse.random_array((300, 300), density=0.05, rng=0)
    scipy.sparse.save_npz(path, matrix.tocsr(), compressed)
    whole = path.read_bytes()
    for at in range(start := whole.index(b"data.npy"), start + 200):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        with contextlib.suppress(dg.InvalidInput):
            assert np.array_equal(read(path), matrix.toarray())


def test_other_damaged_files(tmp_path):
    path, matrix = tmp_path / "m.npz", scipy.sparse.eye_array(50, format="csr")
    scipy.sparse.save_npz(path, matrix)
    whole, packed = (
        path.read_bytes(),
        gzip.compress(b"%%MatrixMarket matrix array real general\n1 1\n1"),
    )
    matrix.indices[30] = 77
    scipy.sparse.save_npz(path, matrix)
    np.savez(tmp_path / "plain.npz", x=1)
    for data, message in (
        (path.read_bytes(), "row 30 has the index 77"),
        (whole[:-40], "is damaged"),
        ((tmp_path / "plain.npz").read_bytes(), "not from scipy.sparse.save_npz"),
        (packed[:-6], "damaged or truncated"),
        (b"", "line 1: the file ends"),
        (bytes(range(256)), "line 1: it is not like"),
    ):
        path.write_bytes(data)
        with pytest.raises(dg.InvalidInput, match=message):
            read(path)
    for missing, message in ((tmp_path, "not a regular file"), (tmp_path / "no", "cannot be read")):
        with pytest.raises(dg.InvalidInput, match=message):
            read(missing)
