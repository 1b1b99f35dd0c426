"""Convolutions through a GPU: from host to host, their kernels alone, and one huge image."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import psutil

from distgemm import dtypes
from distgemm.bench import floor, peers, resident
from distgemm.bench.checking import assign, random_array
from distgemm.bench.layers import ConvReference, Layer
from distgemm.bench.recorder import Bench, Recorder
from distgemm.dtypes import HostArray
from distgemm.engine import Engine
from distgemm.units import format_bytes

LAYERS = (
    Layer(256, 256, 56, 256, 3),  # the one with targets
    Layer(2048, 64, 56, 64, 3),
    Layer(4096, 256, 14, 256, 3),
    Layer(4096, 512, 7, 2048, 1),
    Layer(256, 3, 224, 64, 7, stride=2),
    Layer(1024, 256, 28, 256, 3, group=256),
    Layer(256, 256, 28, 128, 4, stride=2, transposed=True),
)
_HUGE, _HUGE_LIMIT = Layer(1, 16, 16384, 16, 3), "2GiB"
_PYTORCH_TARGET, _FLOOR_TARGET = 3.0, 0.35
_DTYPE = dtypes.FLOAT16


def run(engine: Engine, bench: Bench, link: floor.Link) -> None:
    _layers(engine, bench, link)
    _huge_image(engine, bench)


def _layers(engine: Engine, bench: Bench, link: floor.Link) -> None:
    layers = [layer.shrunk() if bench.quick else layer for layer in LAYERS]
    source = engine.empty(max(math.prod(layer.x_shape) for layer in layers), _DTYPE)
    room = engine.empty(max(math.prod(layer.out_shape) for layer in layers), _DTYPE)
    assign(source, random_array(source.shape, _DTYPE, seed=1))
    for layer in (replace(each, channels_last=last) for each in layers for last in (False, True)):
        x, out = (
            flat[: math.prod(shape)].reshape(shape)
            for flat, shape in ((source, layer.x_shape), (room, layer.out_shape))
        )
        w = random_array(layer.w_shape, _DTYPE, seed=2)
        record = bench.recorder(layer.label(_DTYPE), partial(ConvReference, layer, x, w))
        ours = record.job("distgemm, engine.empty", engine, layer.op, (x, w), out, **layer.options)
        record.add("distgemm, kernels of that job", ours.details["kernel_samples"], None)
        alone = resident.kernels(engine, layer.op, (x, w), **layer.options)
        kernels = record.best("distgemm, resident", alone)
        peers.free_cupy_memory()
        moving = record.add("link alone", [link.seconds(x.nbytes + w.nbytes, out.nbytes)], None)
        with bench.optional("PyTorch"):
            from distgemm.bench import torch_peers

            bench.results.machine["pytorch"] = torch_peers.versions()
            cudnn = record.best("cuDNN, resident", torch_peers.resident_conv(layer, x, w))
            record.compare(kernels, cudnn)
            target = _FLOOR_TARGET if layer == layers[0] else None
            record.compare_seconds(ours, "floor", max(cudnn.seconds, moving.seconds), target)
        if layer == layers[0]:
            _plain(engine, bench, record, layer, np.array(x), w)


def _plain(
    engine: Engine, bench: Bench, record: Recorder, layer: Layer, x: HostArray, w: HostArray
) -> None:
    ours = record.job("distgemm, plain", engine, layer.op, (x, w), **layer.options)
    with bench.optional("PyTorch"):
        from distgemm.bench import torch_peers

        peer = record.time("PyTorch", partial(torch_peers.conv_from_host, layer, x, w))
        record.compare(ours, peer, _PYTORCH_TARGET)


def _huge_image(engine: Engine, bench: Bench) -> None:
    layer = _HUGE.shrunk() if bench.quick else _HUGE
    work = f"{layer.label(_DTYPE)}, limit {_HUGE_LIMIT}"
    needed = 3 * math.prod(layer.x_shape) * _DTYPE.itemsize  # with the check's own arrays
    if needed > psutil.virtual_memory().available:
        bench.skip(f"{work} (needs {format_bytes(needed)} of free memory)")
        return
    x, w = random_array(layer.x_shape, _DTYPE, seed=1), random_array(layer.w_shape, _DTYPE, seed=2)
    record = bench.recorder(work, partial(ConvReference, layer, x, w))
    out = np.empty(layer.out_shape, _DTYPE)
    workers = len(engine.client.nthreads())
    with Engine(engine.client, engine.backend, workers, memory_limit=_HUGE_LIMIT) as limited:
        record.job("distgemm, plain with out", limited, layer.op, (x, w), out, **layer.options)
