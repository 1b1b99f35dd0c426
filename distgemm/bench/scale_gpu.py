"""Products that stay on a GPU, that do not fit its memory limit, and that go from file to file."""

import math
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import cupy
import numpy as np

from distgemm import dtypes
from distgemm.bench import floor, peers
from distgemm.bench.checking import BOUNDS, Reference, random_array, relative_error
from distgemm.bench.recorder import Bench
from distgemm.dtypes import DType, HostArray
from distgemm.engine import Engine
from distgemm.geometry import Shape, index, split
from distgemm.resident import Resident
from distgemm.storage.files import start_writeback
from distgemm.units import GiB, MiB, format_bytes


@dataclass(frozen=True)
class Row:
    dtype: DType
    shape: Shape
    target: float

    def shrunk(self, bench: Bench) -> Shape:
        return tuple(n // _QUICK_DIVISOR for n in self.shape) if bench.quick else self.shape


RESIDENT = (Row(dtypes.BFLOAT16, (32768,) * 2, 0.85), Row(dtypes.FLOAT16, (2048,) * 3, 0.75))
STREAMED, _STREAMED_LIMIT_BYTES = Row(dtypes.FLOAT32, (32768,) * 2, 0.8), 4 * GiB
FILES = (Row(dtypes.FLOAT32, (16384,) * 2, 1 / 1.3), Row(dtypes.FLOAT16, (64, 2048, 2048), 1 / 1.3))
_QUICK_DIVISOR = 16
_FREEING_SECONDS = 2.0  # until a worker has given back the memory of the results before
_GPU_CHUNK_ELEMENTS = 1 << 26
_IO_THREADS, _IO_BYTES = 8, 16 * MiB


def run(engine: Engine, bench: Bench, link: floor.Link, directory: str | None) -> None:
    for row in FILES:
        _files(engine, bench, row, link, directory)
    _streamed(engine, bench, STREAMED)
    for row in RESIDENT:
        peers.free_cupy_memory()
        with bench.optional(f"{_name(row.dtype, row.shape)}, resident"):
            _resident(engine, bench, row)
    peers.free_cupy_memory()


def _name(dtype: DType, shape: Shape) -> str:
    return f"{dtype} {''.join(f'{n} x ' for n in shape[:-2])}{shape[-1]}^3"


def _resident(engine: Engine, bench: Bench, row: Row) -> None:
    """The operands are made and checked on the GPU, because the host would take minutes."""
    shape = row.shrunk(bench)
    arrays = [_random_on_gpu(shape, row.dtype, seed) for seed in (1, 2)]
    record = bench.recorder(f"{_name(row.dtype, shape)}, resident", partial(_GpuReference, *arrays))
    peer = record.best("cuBLAS, resident", floor.product_on_gpu(*arrays))
    operands = []
    while arrays:
        peers.free_cupy_memory()
        operands.append(engine.put(arrays.pop(0)))
    peers.free_cupy_memory()
    ours = record.job("distgemm, resident", engine, "matmul", operands, keep=True)
    record.compare(ours, peer, row.target)
    record.compare_with_plan(ours)
    peers.free_cupy_memory()
    checked = record.job("distgemm, verify", engine, "matmul", operands, keep=True, verify=True)
    record.compare(checked, ours)


def _streamed(engine: Engine, bench: Bench, row: Row) -> None:
    shape = row.shrunk(bench)
    limit = _STREAMED_LIMIT_BYTES * math.prod(shape) // math.prod(row.shape)
    a, b = (random_array(shape, row.dtype, seed) for seed in (1, 2))
    work = f"{_name(row.dtype, shape)}, under {format_bytes(limit)}"
    record = bench.recorder(work, partial(Reference, a, b))
    peer = record.best("cuBLAS, resident", floor.resident_product(a, b))
    peers.free_cupy_memory()
    with Engine(engine.client, "cuda", memory_limit=limit) as limited:
        ours = record.job("distgemm, plain with out", limited, "matmul", (a, b), np.empty_like(a))
    record.compare(ours, peer, row.target)
    record.compare_with_plan(ours)


def _files(engine: Engine, bench: Bench, row: Row, link: floor.Link, parent: str | None) -> None:
    shape = row.shrunk(bench)
    a, b = (random_array(shape, row.dtype, seed) for seed in (1, 2))
    record = bench.recorder(f"{_name(row.dtype, shape)}, files", partial(Reference, a, b))
    on_gpu = record.best("cuBLAS, resident", floor.resident_product(a, b))
    lowest = max(on_gpu.seconds, link.seconds(a.nbytes + b.nbytes, a.nbytes))
    with tempfile.TemporaryDirectory(prefix="distgemm-", dir=parent) as directory:
        *paths, out = (os.path.join(directory, f"{name}.npy") for name in "abc")
        for path, operand in zip(paths, (a, b), strict=True):
            with open(path, "wb") as file:
                np.save(file, operand)
                os.fsync(file.fileno())  # or its writeback would fall into a timed run
        alone = partial(_read_and_write, paths, out, a, np.ones((_IO_THREADS, _IO_BYTES), np.uint8))
        moving = record.time("reading and writing alone", alone, out)
        ours = record.job("distgemm, files", engine, "matmul", paths, out)
    record.compare_seconds(
        ours, "floor, or the files alone", max(lowest, moving.seconds), row.target
    )


def _read_and_write(inputs: list[str], out: str, values: HostArray, buffers: HostArray) -> None:
    """As fast as plain calls can: several threads, reused buffers, and the disk kept busy."""
    data = values.reshape(-1).view(np.uint8)

    def read(descriptor: int, thread: int) -> None:
        size = os.fstat(descriptor).st_size
        for start in range(thread * _IO_BYTES, size, _IO_THREADS * _IO_BYTES):
            os.preadv(descriptor, [buffers[thread].data], start)

    def write(descriptor: int, start: int) -> None:
        done = os.pwrite(descriptor, data[start : start + _IO_BYTES].data, start)
        start_writeback(descriptor, start, done)

    with ThreadPoolExecutor(_IO_THREADS) as pool:
        for path in inputs:
            with open(path, "rb") as source:
                list(pool.map(partial(read, source.fileno()), range(_IO_THREADS)))
        with open(out, "xb") as target:
            target.truncate(data.size)
            list(pool.map(partial(write, target.fileno()), range(0, data.size, _IO_BYTES)))
            os.fsync(target.fileno())


def _random_on_gpu(shape: Shape, dtype: DType, seed: int) -> Any:
    array, generator = cupy.empty(shape, dtype), cupy.random.default_rng(seed)
    for box in split(shape, _GPU_CHUNK_ELEMENTS):
        part = array[index(box)]
        values = generator.standard_normal(part.shape, np.float32)
        if dtype == dtypes.BFLOAT16:  # rounded to the nearest
            part.view(np.uint16)[...] = (values.view(np.uint32) + 0x8000) >> 16
        else:
            part[...] = values
    return array


class _GpuReference:
    """As `Reference`, by CuPy."""

    def __init__(self, a: Any, b: Any) -> None:
        self.bound = BOUNDS[a.dtype]
        self._x = cupy.asarray(np.random.default_rng(0).standard_normal(b.shape[-1]))
        self._expected = _apply(a, _apply(b, self._x)).get()

    def error(self, result: Any) -> float:
        if isinstance(result, Resident):
            time.sleep(_FREEING_SECONDS)
            result = result.get(cupy.empty(result.shape, result.dtype))
        return relative_error(_apply(result, self._x).get(), self._expected)


def _apply(matrices: Any, vectors: Any) -> Any:
    spread = cupy.broadcast_to(vectors, (*matrices.shape[:-2], matrices.shape[-1]))
    product = cupy.empty(matrices.shape[:-1])
    for box in split(matrices.shape, _GPU_CHUNK_ELEMENTS):
        part = matrices[index(box)]
        if part.dtype == dtypes.BFLOAT16:
            part = (part.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        vector = spread[index(box[:-2])][..., None]
        product[index(box[:-1])] = (part.astype(np.float64) @ vector)[..., 0]
    return product
