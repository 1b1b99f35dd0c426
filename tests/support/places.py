"""Operands and results in every place and layout, under any cuts."""

import itertools
import os

import dask.array
import h5py
import numpy as np
import zarr

import distgemm as dg
from distgemm.api.engine import session_of
from distgemm.core.dtypes import as_stored
from distgemm.monitor.report import ReportBuilder
from distgemm.transport.arrays import to_cupy
from distgemm.transport.device_chunk import is_cupy
from distgemm.transport.segments import Segment
from tests.support import (
    BACKEND,
    BOUNDS,
    bfloat16,
    random_schedule,
    run_in_parts,
    run_with_schedule,
    saved,
    wide,
)
from tests.support.views import as_view

ROUNDING = {np.dtype("f2"): 2**-11, bfloat16: 2**-8}


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def strided(rng, values, allocate):
    """`values` in memory from `allocate`, with axes permuted, stepped, reversed and offset."""
    if rng.random() < 0.3:
        view = allocate(values.shape, values.dtype)
    else:
        order = rng.permutation(values.ndim)
        steps = [int(pick(rng, [1, 1, 1, 2, -1])) for _ in order]
        margin = int(rng.integers(3))
        shape = tuple(
            values.shape[axis] * abs(s) + margin for axis, s in zip(order, steps, strict=True)
        )
        whole = allocate(shape, values.dtype)[(*(slice(margin, None) for _ in order), ...)]
        view = whole[(*(slice(None, None, s) for s in steps), ...)].transpose(np.argsort(order))
    view[...] = values
    return view


class Places:
    """Puts values in each of the places where an operand can live."""

    def __init__(self, rng, directory, engine=None):
        self.rng, self.engine = rng, engine
        self.paths = (directory / f"{number}.npy" for number in itertools.count())

    def array(self, values):
        if values.dtype != bfloat16 and self.rng.random() < 0.15:
            values = values.astype(values.dtype.newbyteorder())
        allocate = pick(self.rng, [np.empty, self.shared, self.mapped]) if values.size else np.empty
        return strided(self.rng, values, allocate)

    def chunk_shape(self, shape):
        return tuple(int(self.rng.integers(max(1, -(-n // 3)), n + 3)) for n in shape)

    def matrix(self, matrix):
        """A `BlockEll` as it is, on the workers, without its padding, or in a file."""
        if self.engine and self.rng.random() < 0.25:
            return self.resident(matrix)
        if self.rng.random() < 0.5:
            return matrix
        matrix.save(path := next(self.paths).with_suffix(".bell"))
        return pick(self.rng, [path, dg.BlockEll.load(path), dg.BlockEll.load(path, mmap=True)])

    def operand(self, values):
        if isinstance(values, dg.BlockEll):
            return self.matrix(values)
        if self.rng.random() < 0.35:
            kinds = [self.resident, self.resident, self.view, self.dask, self.zarr, self.hdf5]
            kinds += [self.shards, self.opened]
            return pick(self.rng, kinds + [self.cupy] * (BACKEND == "cuda"))(values)
        if self.rng.random() < 0.7:
            return self.array(values)
        if values.dtype != bfloat16 and self.rng.random() < 0.3:
            values = values.astype(values.dtype.newbyteorder())
        return saved(next(self.paths), values.copy(pick(self.rng, "CF")))

    def resident(self, values):
        return self.engine.put(values, tasks=int(self.rng.integers(1, 5)))

    def view(self, values):
        return as_view(self.rng, values, self.resident)

    def shards(self, values):
        """A pattern of up to four .npy files, some of which may be empty."""
        if not values.ndim:
            return saved(next(self.paths), values)
        stem = next(self.paths).with_suffix("")
        cuts = sorted(self.rng.integers(0, len(values) + 1, self.rng.integers(4)))
        for number, shard in enumerate(np.split(values, cuts)):
            saved(f"{stem}-{number}.npy", shard.copy(pick(self.rng, "CF")))
        return f"{stem}-*.npy"

    def opened(self, values):
        store = pick(self.rng, [self.shards, self.hdf5, lambda x: saved(next(self.paths), x)])
        return as_view(self.rng, values, lambda base: dg.open(store(base)))

    def dask(self, values):
        array = dask.array.from_array(values, self.chunk_shape(values.shape), name=False)
        on_gpu = BACKEND == "cuda" and self.rng.random() < 0.5
        return array.map_blocks(to_cupy, meta=to_cupy(array._meta)) if on_gpu else array

    def cupy(self, values):
        return to_cupy(values.copy(pick(self.rng, "CF")))

    def zarr(self, values, as_path=None):
        values = values.view("V2") if values.dtype == bfloat16 else values
        form = 2 if values.dtype.kind == "V" else int(pick(self.rng, [2, 3]))
        path = next(self.paths).with_suffix(".zarr") if self.rng.random() < 0.8 else None
        chunks = self.chunk_shape(values.shape)
        shards = tuple(2 * n for n in chunks) if form == 3 and self.rng.random() < 0.3 else None
        array = zarr.create_array(
            path or {},
            shape=values.shape,
            dtype=values.dtype,
            chunks=chunks,
            shards=shards or None,
            zarr_format=form,
        )
        if values.size:
            array[...] = values
        return path if path and as_path is None and self.rng.random() < 0.5 else array

    def hdf5(self, values):
        values = values.view("V2") if values.dtype == bfloat16 else values
        chunks = tuple(map(min, self.chunk_shape(values.shape), values.shape))
        chunked = values.size and values.ndim and self.rng.random() < 0.6
        with h5py.File(path := next(self.paths).with_suffix(".h5"), "w") as file:
            file.create_dataset("g/x", data=values, chunks=chunks if chunked else None)
        return f"{path}:g/x"

    @staticmethod
    def shared(shape, dtype):
        return Segment.create(int(np.prod(shape)) * dtype.itemsize).array(shape, dtype)

    def mapped(self, shape, dtype):
        return np.memmap(next(self.paths), dtype, "w+", 24, shape or (1,)).reshape(shape)

    def result(self, shape, dtype):
        """The options that say where it goes."""
        poison = np.full(shape, 77, dtype)
        choices = [
            *[dict, lambda: {"out": next(self.paths)}, lambda: {"out": self.array(poison)}] * 2,
            lambda: {"keep": True},
            lambda: {"keep": True},
            lambda: {"out": next(self.paths).with_suffix(".zarr")},
            lambda: {"out": self.zarr(poison, as_path=False)},
        ]
        return pick(self.rng, choices)()


def values_of(result, rng=None, engine=None):
    """Of any kind of result. A Dask array is computed here, or perhaps by the engine's workers."""
    if isinstance(result, tuple):
        return tuple(values_of(each, rng, engine) for each in result)
    if isinstance(result, dg.Resident):
        result = result.get()
    elif isinstance(result, dask.array.Array):
        there = engine is not None and rng.random() < 0.5
        result = result.compute(scheduler=engine.client if there else "threads")
    elif isinstance(result, os.PathLike | str):
        result = zarr.open(result, mode="r") if ".zarr" in str(result) else np.load(result)
    got = np.asarray(result.get() if is_cupy(result) else result[...])
    return got.view(as_stored(got.dtype))


def run(rng, engine, directory, op, operands, exact, dtype, **options):
    places = Places(rng, directory, engine)
    placed = [None if x is None else places.operand(x) for x in operands]
    options |= places.result(exact.shape, dtype)
    options["verify"] = bool(rng.random() < 0.5) and dtype.kind != "b"
    result = run_in_any_way(rng, engine, op, placed, options)
    assert "out" not in options or result is options["out"]
    got = values_of(result, rng, engine)
    for before, after in zip(operands, placed, strict=True):
        if isinstance(before, np.ndarray) and isinstance(after, np.ndarray | dg.Resident):
            assert np.array_equal(before, values_of(after)), "an input was changed"
    assert got.shape == exact.shape
    assert got.dtype == dtype or got.dtype.newbyteorder() == dtype
    return got


def run_in_any_way(rng, engine, op, placed, options):
    """As a function, by the planner's cuts, in parts, or by a random schedule."""
    way, session_of(engine).last_tally = rng.random(), ReportBuilder()
    if way < 0.15 and not options.get("keep"):
        result = getattr(dg, op)(*placed, **options)
    elif way < 0.3:
        result = getattr(engine, op)(*placed, tasks=int(rng.integers(1, 9)), **options)
    else:
        options.update(tasks=int(rng.integers(1, 6)))
        if way < 0.42:
            result = run_in_parts(engine, op, placed, options, int(rng.integers(2, 5)))
        else:
            schedule, share = random_schedule(rng), pick(rng, [1, 1, 1, 0.5, 0.2])
            result = run_with_schedule(engine, op, placed, options, schedule, share)
    # A check that was itself wrong would be overruled by the host, but not without this.
    assert engine.last_report is None or not engine.last_report.tiles_recomputed
    return result


def assert_each_close(got, exact, size):
    """The error of a sum of terms of this total `size` in float32 or wider, and one rounding."""
    dtype = got.dtype.newbyteorder("=")
    if dtype.kind in "iu":
        np.testing.assert_array_equal(got, exact.astype(dtype))
        return
    summing = 1e-14 if BOUNDS[dtype] == 1e-12 else 2e-6
    allowed = summing * size + ROUNDING.get(dtype, 0) * abs(exact) + 2**-25 * (dtype == np.float16)
    assert np.all(abs(wide(got) - exact) <= allowed)
