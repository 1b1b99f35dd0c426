"""New arrays in the client's memory."""

import os

import numpy as np
import psutil

from distgemm.dtypes import HostArray, Spec
from distgemm.errors import DoesNotFit, InvalidInput
from distgemm.storage.segments import Segment
from distgemm.units import MiB, format_bytes

# A smaller array is copied faster than it is mapped, and is not worth a file descriptor.
_SMALLEST_SHARED_BYTES = MiB


def check_fits(name: str, spec: Spec, advice: str = "give a path as out") -> None:
    if spec.nbytes <= _unused_bytes():
        return
    available = psutil.virtual_memory().available + psutil.swap_memory().free
    if spec.nbytes > available:
        raise DoesNotFit(
            f"{name}, {spec}, needs {format_bytes(spec.nbytes)} of this host's memory, but "
            f"{format_bytes(available)} is available; {advice}"
        )


def _unused_bytes() -> int:
    """Quick to find, but leaves out the memory that the kernel could reclaim."""
    return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def shared_array(spec: Spec) -> HostArray:
    """An array that the workers of this host can map."""
    check_fits("the array", spec)
    try:
        if spec.nbytes < _SMALLEST_SHARED_BYTES:
            return np.empty(spec.shape, spec.dtype)
        return Segment.create(spec.nbytes).array(spec.shape, spec.dtype)
    except ValueError as error:
        raise InvalidInput(f"NumPy cannot make an array of shape {spec.shape}: {error}") from None
    except OSError as error:
        raise DoesNotFit(
            f"shared memory for {spec} cannot be made: {error.strerror}; use fewer shared arrays, "
            "or raise the limit on open files"
        ) from None
