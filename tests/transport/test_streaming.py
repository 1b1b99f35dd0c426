"""The copy that writes past the cache."""

import sys

import numpy as np
import pytest

from distgemm.transport import streaming
from distgemm.transport.copy_threads import CopyThreads


@pytest.fixture(params=[None, 1000, 300_001, 4 << 20], ids="pieces of {}".format)
def piece_bytes(request):
    """Have copies divided among threads in pieces of this size, or not at all."""
    threads = CopyThreads(4)
    threads.piece_bytes = request.param
    token = streaming.copy_threads.set(request.param and threads)
    yield
    streaming.copy_threads.reset(token)
    threads.close()


@pytest.mark.parametrize(
    ("view", "streams"),
    [
        (np.s_[...], True),
        (np.s_[:, ::-1, 3:-2], True),
        (np.s_[::-1, 1:, 31:1055], True),
        (np.s_[:, :, :200], False),
        (np.s_[..., ::-1], False),
    ],
    ids=repr,
)
def test_it_writes_its_target_and_nothing_else(rng, view, streams, piece_bytes):
    pytest.importorskip("llvmlite")
    source = rng.integers(2**16, size=(3, 2000, 1101), dtype="u2")[view]
    target, expected = np.zeros((2, 3, 2000, 1101), "u2")
    expected[view] = source = source if streams else source.copy()
    assert streaming._stream(target[view], source) == streams
    target[...] = 0
    streaming.copy(target[view], source)
    assert np.array_equal(target, expected)


def test_numpy_serves_for_conversions_and_without_llvmlite(rng, monkeypatch):
    source, target = rng.random(2**20), np.zeros(2**20)
    streaming.copy(target, source.astype(">f8"))
    assert np.array_equal(target, source)
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    monkeypatch.setattr(streaming, "_compiled", streaming._compiled.__wrapped__)
    assert not streaming._stream(target, -source)
    streaming.copy(target, -source)
    assert np.array_equal(target, -source)
