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
_POPULATE_BYTES = 16 * MiB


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
    starts = iter(range(0, array.nbytes, _POPULATE_BYTES))

    def populate() -> None:
        for start in starts:
            libc.populate(array.ctypes.data + start, min(_POPULATE_BYTES, array.nbytes - start))

    for _ in range(min(_POPULATE_THREADS, array.nbytes // (2 * _POPULATE_BYTES))):
        threading.Thread(target=populate, name="distgemm-populate", daemon=True).start()
    return array
