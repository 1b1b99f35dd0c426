"""The threads that share the client's copies."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from distgemm.transport.arrays import ArrayHandle
from distgemm.transport.copy_threads import CopyThreads
from distgemm.transport.ipc_client import IpcClient
from distgemm.transport.ipc_server import Export, IpcServer
from distgemm.transport.segments import Segment
from tests.support import output_of, python, wait_until


def test_the_pieces_of_one_copy_are_not_mixed_with_those_of_another():
    threads, order = CopyThreads(1), []
    copies = [[partial(order.append, number)] * 2000 for number in range(8)]
    with ThreadPoolExecutor(8) as callers:
        list(callers.map(threads.run, copies))
    threads.close()
    assert len(order) == 16000
    assert np.count_nonzero(np.diff(order)) == 7


def test_an_error_is_raised_only_once_no_piece_is_left_to_write():
    threads, ended = CopyThreads(2), []

    def slow():
        time.sleep(0.2)
        ended.append(True)

    with pytest.raises(ZeroDivisionError):
        threads.run([lambda: 1 / 0, slow, slow])
    assert len(ended) == 2
    threads.close()
    with pytest.raises(RuntimeError, match="closed"):
        threads.run([slow])


def test_a_server_starts_them_for_a_large_copy_and_ends_them_when_it_closes(rng, monkeypatch):
    pytest.importorskip("llvmlite")
    monkeypatch.setattr("distgemm.transport.ipc_server.core_count", lambda: 4)
    before, ipc_server = set(threading.enumerate()), IpcServer()
    ipc_client = IpcClient(ipc_server.address, lambda memory: None)

    def started():
        return [x for x in set(threading.enumerate()) - before if x.name == "distgemm-piece"]

    array = rng.integers(256, size=16 << 20, dtype="u1")
    staged = Segment.create(array.nbytes).as_bytes()
    with ipc_server.serving(Export(ArrayHandle(array), array.dtype, False)) as export_id:
        ipc_client.read(export_id, (range(3 << 20),), staged[: 3 << 20])
        assert not started()
        ipc_client.read(export_id, (range(len(array)),), staged)
        assert started()
    assert np.array_equal(staged, array)
    ipc_client.close()
    ipc_server.close()
    wait_until(lambda: not started())


def test_they_serve_after_the_main_thread_has_ended(tmp_path):
    code = """
import atexit
from distgemm.transport.copy_threads import CopyThreads

threads = CopyThreads(2)
threads.run([int])
atexit.register(threads.run, [lambda: print("ran")])
"""
    assert output_of(python(code, tmp_path)) == ("ran\n", "")
