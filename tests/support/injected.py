"""Faults to inject into a worker. Tests send these functions there with `Client.run`."""

import asyncio
import contextlib
import os
import threading
import time

import numpy as np
from distributed import Worker

from distgemm.backends.registry import open_backend
from distgemm.ops.common.kernel import KernelContext
from distgemm.ops.registry import make_kernel
from distgemm.runtime.worker import replay, workspace
from distgemm.runtime.worker.pipeline import Pipeline
from distgemm.runtime.worker.transfers import Channel
from distgemm.transport.neighbours import probe
from distgemm.transport.neighbours.link import Link
from tests.support import BACKEND

_state = {"struck": 0, "hoard": [], "undo": []}


def after_last_steps(fault, times, *arguments):
    """Call `fault(tile, *arguments)` on the next `times` tiles, each after its last step."""
    _state["struck"] = 0

    def faulty_kernel(op, context):
        kernel = make_kernel(op, context)
        step = kernel.step

        def faulty_step(work, out, panels):
            step(work, out, panels)
            if work.last and _state["struck"] < times:
                _state["struck"] += 1
                context.backend.synchronize()
                fault(out, *arguments)
                context.backend.synchronize()

        kernel.step = faulty_step
        return kernel

    workspace.make_kernel = faulty_kernel
    forget_recordings()


def forget_recordings():
    """Have the next jobs make their kernels anew, with or without a fault."""
    for worker in Worker._instances:
        for context in list(worker.extensions.get("distgemm", {}).values()):
            memory = context.pipeline.memory
            for block in filter(None, [memory.block, *(x.block for x in memory._spares.copy())]):
                block.recordings.clear()


def in_replays(fault, *arguments):
    """Call `fault(None, *arguments)` in the next replay, once its kernels have been queued."""
    finish = replay.Replay.finish

    def faulty_finish(*own):
        replay.Replay.finish = finish
        _state["struck"] += 1
        fault(None, *arguments)
        return finish(*own)

    _state["undo"].append((replay.Replay, "finish", finish))
    replay.Replay.finish = faulty_finish


def cancel_late():
    """Have a request to cancel wait until the worker's tasks have ended, as after a freeze."""
    cancel = Pipeline.cancel

    def late_cancel(pipeline, job):
        while job in [task.job for task in pipeline._tasks.copy()]:
            time.sleep(0.05)
        cancel(pipeline, job)

    _state["undo"].append((Pipeline, "cancel", cancel))
    Pipeline.cancel = late_cancel


def signal_self(tile, number):
    os.kill(os.getpid(), number)
    time.sleep(1)  # another thread may get it


def add_to_totals(times, amount):
    """Add `amount` to the first sum of the next `times` verified tiles, before the activation."""
    _state["struck"], finish = 0, KernelContext.finish

    def faulty_finish(context, epilogue, out, total, *addends, **named):
        if context.record and _state["struck"] < times:
            _state["struck"] += 1
            context.backend.synchronize()
            add(total[(slice(1),) * total.ndim], amount)
            context.backend.synchronize()
        finish(context, epilogue, out, total, *addends, **named)

    _state["undo"].append((KernelContext, "finish", finish))
    KernelContext.finish = faulty_finish


def restore():
    """Undo the faults that last. Returns how many tiles got one from `after_last_steps`."""
    while _state["undo"]:
        setattr(*_state["undo"].pop())
    workspace.make_kernel = make_kernel
    forget_recordings()
    _state["hoard"].clear()
    struck, _state["struck"] = _state["struck"], 0
    return struck


def _element(tile, seed):
    """Return a view of one random element, or of its real part."""
    place = np.random.default_rng(seed).integers(tile.shape)
    element = tile[tuple(slice(at, at + 1) for at in map(int, place))]
    return element.real if tile.dtype.kind == "c" else element


def flip(tile, bit, seed=None):
    """Flip one bit. A negative `bit` counts from the sign. With a seed, it is always the same."""
    element = _element(tile, seed)
    word = element.view(f"u{element.itemsize}")
    word ^= word.dtype.type(1 << bit % (8 * element.itemsize))


def throw_later(tile, spared, error):
    """Raise `error`, except for the first `spared` tiles."""
    if _state["struck"] > spared:
        time.sleep(0.05)  # so that the tiles before it are stored
        raise error


def add(tile, amount):
    """Add `amount` to one element: another each time, or the error could pass for rounding."""
    element = _element(tile, _state["struck"])
    word = element.view(f"u{element.itemsize}")
    value = np.array(word.item(), word.dtype).view(element.dtype)
    word[...] = np.array(float(value) + amount).astype(value.dtype).view(word.dtype).item()


def pause(tile, seconds):
    time.sleep(seconds)


def compute(tile, seconds):
    """Use so much of the thread's CPU time, mostly without the GIL, as a long BLAS call does."""
    end, a = time.thread_time() + seconds, np.ones((200, 200))
    while time.thread_time() < end:
        a @ a


def pause_while(tile, flag):
    """Pause briefly if the file `flag` exists. A job keeps its faults even after `restore`."""
    if os.path.exists(flag):
        time.sleep(0.3)


def throw(tile, error):
    raise type(error)(*error.args)


def run_short_then_hang(tile, flag):
    """Run out of memory at the first tile. At later ones, wait while the file `flag` exists."""
    if _state["struck"] == 1:
        raise MemoryError("no room")
    while os.path.exists(flag):
        time.sleep(0.05)


def compile_trap():
    """Have `trap` ready beforehand, since compiling it within a task can make that overdue."""
    import cupy

    if "trap" not in _state:
        _state["trap"] = cupy.RawKernel('extern "C" __global__ void fail() { __trap(); }', "fail")
        _state["trap"].compile()


def trap(tile):
    """Break the CUDA context, so that every later CUDA call of the process fails."""
    compile_trap()
    _state["trap"]((1,), (1,), ())


def hoard_gpu(spare_bytes):
    """Take all but `spare_bytes` of the GPU's memory, as another program on it might."""
    import cupy

    _state["hoard"].append(cupy.cuda.Memory(cupy.cuda.Device().mem_info[0] - spare_bytes))


def release_working_memory(dask_worker):
    for context in list(dask_worker.extensions["distgemm"].values()):
        context.pipeline.release_if_idle(0)
        context.pipeline.stages.backend.allocator.release_unused()  # as it would a moment later


def spin(tile, seconds):
    """Keep the GPU busy with a kernel that ends by itself, so that it is never left hanging."""
    import cupy

    code = """
        extern "C" __global__ void spin(unsigned long long nanoseconds) {
            unsigned long long start, now;
            asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
            do {
                __nanosleep(1000000);
                asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
            } while (now - start < nanoseconds);
        }
    """
    cupy.RawKernel(code, "spin")((1,), (1,), (np.uint64(seconds * 10**9),))


async def await_gpu():
    """Wait for the GPU in a thread, or the worker would be given up for not answering."""
    import cupy

    await asyncio.to_thread(cupy.cuda.runtime.deviceSynchronize)


def _hang(flag):
    while os.path.exists(flag):
        time.sleep(0.01)


def hang_reads(flag):
    """Block reads while the file `flag` exists, as on a file system whose server has gone."""

    def hanging(*arguments, read=os.preadv):
        _hang(flag)
        os.preadv = read
        return read(*arguments)

    os.preadv = hanging


def hang_writes(flag):
    """Block writes while the file `flag` exists, and Zarr's renaming of chunks into place too."""
    _state["writes"], _state["originals"] = [], {"pwrite": os.pwrite, "replace": os.replace}

    def hanging(write):
        def call(*arguments):
            _state["writes"].append(ended := threading.Event())
            try:
                _hang(flag)
                return write(*arguments)
            finally:
                ended.set()

        return call

    for name, write in _state["originals"].items():
        setattr(os, name, hanging(write))


def await_writes():
    """Undo `hang_writes`, wait for the writes that it blocked, and return their number."""
    for name, write in _state["originals"].items():
        setattr(os, name, write)
    return sum(ended.wait(30) for ended in _state["writes"])


def part_from_neighbours(engine, dask_worker):
    """Act as if an engine's other workers were on other hosts."""
    dask_worker.extensions["distgemm"][engine].neighbours.close()


def garble_probes():
    """Act as if copies from a neighbour's device arrived with other bytes."""
    _state["undo"].append((probe, "pattern", probe.pattern))
    probe.pattern = lambda seed, size, pattern=probe.pattern: pattern(seed + os.getpid(), size)


def hang_before_a_direct_copy(flag):
    """Hold up the next copy from a neighbour's memory while the file `flag` exists.

    The first worker to get there makes the file `flag` + ".reached", with its process id.
    """

    def hang():
        with contextlib.suppress(FileExistsError):
            os.symlink(str(os.getpid()), f"{flag}.reached")
            _hang(flag)

    def copy_fetched(*arguments, copy=Channel._copy_fetched):
        hang()
        return copy(*arguments)

    def view(link, place, size_bytes, view=Link.view):
        memory = view(link, place, size_bytes)
        if size_bytes:
            hang()
        return memory

    _state["undo"] += [(Channel, "_copy_fetched", Channel._copy_fetched), (Link, "view", Link.view)]
    Channel._copy_fetched, Link.view = copy_fetched, view


def delay_reads(seconds):
    """Make each slice of an upload take so much longer, as a large one would."""

    def copy_slice(channel, *arguments, copy=Channel._copy_slice):
        time.sleep(seconds * channel._upload)
        return copy(channel, *arguments)

    _state["undo"].append((Channel, "_copy_slice", Channel._copy_slice))
    Channel._copy_slice = copy_slice


def limit_device_memory(room_bytes):
    """Let the allocator have only so much more memory, and then fail as on a full device."""
    allocator = open_backend(BACKEND).allocator
    allocator.release_unused()
    source, most_bytes = type(allocator._source), allocator.allocated_bytes + room_bytes

    def create(memory, size_bytes, create=source.create):
        if allocator.allocated_bytes + size_bytes > most_bytes:
            raise MemoryError("the device is full")
        return create(memory, size_bytes)

    _state["undo"].append((source, "create", source.create))
    source.create = create
