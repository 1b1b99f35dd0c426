"""Copies between the workers of one host."""

import gc
import os
import subprocess
import sys
from dataclasses import replace

import dask.array
import numpy as np
import pytest

import distgemm as dg
from distgemm.api.engine import session_of
from distgemm.planning import slots
from distgemm.planning.schedule import Grid
from distgemm.transport.neighbours.link import socket_of
from tests.support import (
    BACKEND,
    WORKERS,
    assert_close,
    assert_product,
    injected,
    random,
    run_in_parts,
    run_with_schedule,
    saved,
)
from tests.support.memory import await_no_device_memory
from tests.support.places import values_of
from tests.support.workloads import LIMIT, OPS, chain, injecting, workload

pytestmark = pytest.mark.skipif(WORKERS < 2, reason="needs two workers")


def ways(report):
    return {name for names in report.transports.values() for name in names}


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("op", OPS)
def test_resident_chunks_come_straight_from_a_neighbours_memory(limited, op):
    engine, work = limited(memory_limit=LIMIT), workload(op, tasks=6)
    right = np.asarray(work.operands[1])
    resident = work.resident(engine)
    assert_close(resident.run(engine, keep=True).get(), work.exact)
    report = engine.last_report
    assert report.peer_bytes == 0 and "direct" in ways(report)
    assert report.direct_bytes >= right.nbytes / 4
    assert report.upload_bytes < right.nbytes * (op == "spmm") + 1  # the pattern


def test_so_do_the_parts_of_split_k_and_the_chunks_of_dask_arrays(engine, rng):
    a, b = random(rng, (300, 500)), random(rng, (500, 200))
    assert_product(run_in_parts(engine, "matmul", [a, b], {}, WORKERS), a, b)
    report = engine.last_report
    assert (report.peer_bytes, report.transports["parts"]) == (0, ["direct", "local"])
    assert report.upload_bytes == a.nbytes + b.nbytes
    lazy = engine.client.persist(dask.array.from_array(b.astype(">f4"), (130, 70)) + 0)
    assert_product(engine.matmul(a, lazy, out=np.empty((300, 200), "f4"), tasks=4), a, b)
    report = engine.last_report
    assert report.peer_bytes == 0 and ways(report) & {"direct", "host_memory"}


@pytest.mark.parametrize("op", OPS)
def test_a_pair_whose_probe_is_garbled_goes_through_host_memory(engine, op):
    work = workload(op, tasks=6)
    with injecting(engine, injected.garble_probes), dg.Engine(engine.client, BACKEND) as apart:
        paths = session_of(apart).pool.setup.paths.values()
        assert {path for found in paths for path in found.values()} == {
            (0, "a copy between two devices arrived with other bytes")
        }
        for placed in (work, work.resident(apart)):
            assert_close(placed.run(apart), work.exact)
            report = apart.last_report
            assert (report.direct_bytes, report.peer_bytes) == (0, 0)
        assert "host_memory" in ways(report)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("op", OPS)
def test_workers_of_different_hosts_get_the_same_bits_over_dask(limited, op):
    near, far, work = limited(), limited(), workload(op, tasks=6)
    far.client.run(injected.part_from_neighbours, session_of(far).id)
    assert work.resident(far).bits(far) == work.resident(near).bits(near)
    assert far.last_report.peer_bytes and not far.last_report.direct_bytes


@pytest.mark.parametrize("place", ["array", "shared", "file"])
def test_a_panel_enters_the_host_once(engine, rng, tmp_path, place):
    a, b = random(rng, (1024, 1024)), random(rng, (1024, 1024))
    operands = [a, b]
    for number, values in enumerate((a, b)):
        if place == "file":
            operands[number] = saved(tmp_path / f"{number}.npy", values)
        elif place == "shared":
            operands[number] = engine.empty(values.shape, values.dtype)
            operands[number][...] = values
    plan = engine.plan("matmul", *operands, tasks=2 * WORKERS)
    assert_product(plan(*operands), a, b)
    report = engine.last_report
    assert report.upload_bytes == a.nbytes + b.nbytes
    assert report.direct_bytes == report.traffic_bytes - 3 * a.nbytes > 0
    assert report.peer_bytes == 0 and "direct" in ways(report)


def test_workers_that_want_the_same_panels_take_turns_to_upload(engine, rng):
    def uploads(dask_worker):
        contexts = dask_worker.extensions["distgemm"].values()
        return sum(context.pipeline.stages.uploads.slices_copied for context in contexts)

    def two_rows(op, hardware):
        return replace(slots.streaming(Grid(op, (1, 64), 64), hardware), panel_slots=(32, 32))

    a, b = random(rng, (2, 32 * 64)), random(rng, (32 * 64, 64))
    with dg.Engine(engine.client, BACKEND, workers=2, host_memory_limit="4MiB") as pair:
        before = pair.client.run(uploads)
        with injecting(pair, injected.delay_reads, 0.01):
            assert_product(run_with_schedule(pair, "matmul", [a, b], {"tasks": 2}, two_rows), a, b)
        counts = sorted(n - before[worker] for worker, n in pair.client.run(uploads).items())
    # Each has 32 panels of `a` to itself, and they share 32 of `b`.
    assert sum(counts) == 96 and counts[-2] >= 32 + 6


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("op", ["gemm", "conv", "spmm", "einsum"])
def test_nothing_is_left_on_the_devices_even_without_the_garbage_collector(mortal, op):
    work = chain() if op == "einsum" else workload(op, tasks=6)
    layer = {} if op == "einsum" else {"activation": "relu"}
    mortal.client.run(gc.disable)
    try:
        work.run(mortal, verify=True, **layer)
        resident = work.resident(mortal)
        assert_close(values_of(resident.run(mortal, keep=True)), work.exact)
        del resident
        await_no_device_memory(mortal.client)
    finally:
        mortal.client.run(gc.enable)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs the right to become another user")
def test_a_process_of_another_user_gets_no_answer(engine):
    code = """if 1:
        import msgpack, os, socket, sys
        os.setuid(int(sys.argv[2]))
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        connection.connect("\\0" + sys.argv[1])
        try:
            connection.send(msgpack.packb([0, "table"]))
            print(len(socket.recv_fds(connection, 1000, 1)[1]))
        except ConnectionError:
            print(0)
    """
    address = socket_of(session_of(engine).id, next(iter(session_of(engine).pool.members())))
    for user, descriptors in (("0", "1"), ("65534", "0")):
        answer = subprocess.check_output([sys.executable, "-c", code, address[1:], user], text=True)
        assert answer.strip() == descriptors
