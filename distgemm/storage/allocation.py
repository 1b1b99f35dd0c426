"""New arrays in the client's memory."""

import threading

import numpy as np
import psutil

from distgemm.dtypes import HostArray, Spec
from distgemm.errors import DoesNotFit
from distgemm.storage import libc
from distgemm.storage.segments import Segment
from distgemm.units import MiB, format_bytes

# A smaller array is copied faster than it is mapped, and is not worth a file descriptor.
_SMALLEST_SHARED_BYTES = MiB
_ALWAYS_FITS_BYTES = 64 * MiB
_POPULATE_THREADS = 4
_POPULATE_BYTES = 4 * MiB  # at a time, since nothing can be mapped meanwhile
_SMALLEST_POPULATED_BYTES = 32 * MiB


def check_fits(name: str, spec: Spec) -> None:
    if spec.nbytes <= _ALWAYS_FITS_BYTES:
        return
    available = psutil.virtual_memory().available + psutil.swap_memory().free
    if spec.nbytes > available:
        raise DoesNotFit(
            f"{name}, {spec}, needs {format_bytes(spec.nbytes)} of this host's memory, but "
            f"{format_bytes(available)} is available; use a .npy file instead"
        )


def shared_array(spec: Spec) -> HostArray:
    """An array that the workers of this host can map."""
    check_fits("the array", spec)
    if spec.nbytes < _SMALLEST_SHARED_BYTES:
        return np.empty(spec.shape, spec.dtype)
    return Segment.create(spec.nbytes).array(spec.shape, spec.dtype)


def result_array(spec: Spec) -> HostArray:
    """An ordinary array. Its page faults are taken in the background, before its tiles arrive."""
    array = np.empty(spec.shape, spec.dtype)
    if array.nbytes >= _SMALLEST_POPULATED_BYTES:
        threading.Thread(
            target=_populate, args=(array,), name="distgemm-populate", daemon=True
        ).start()
    return array


def _populate(array: HostArray) -> None:
    address, size = array.ctypes.data, array.nbytes
    starts, ready = iter(range(0, size, _POPULATE_BYTES)), threading.Event()

    def work() -> None:
        ready.wait()  # starting a thread maps its stack, which would have to wait for this work
        for start in starts:
            libc.populate(address + start, min(_POPULATE_BYTES, size - start))

    threads = [threading.Thread(target=work, daemon=True) for _ in range(_POPULATE_THREADS)]
    for thread in threads:
        thread.start()
    ready.set()
    for thread in threads:
        thread.join()  # `array` must outlive them
