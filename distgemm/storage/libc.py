"""Hints to the kernel that Python does not offer. Either may be refused without harm."""

import ctypes
import mmap

_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]
_MADV_POPULATE_WRITE = 23
_SYNC_FILE_RANGE_WRITE = 2


def populate(address: int, size: int) -> None:
    """Take the page faults of a range now, without the GIL and without changing its bytes."""
    slack = address % mmap.PAGESIZE
    _libc.madvise(address - slack, size + slack, _MADV_POPULATE_WRITE)


def start_writeback(descriptor: int) -> None:
    """Send a file's dirty pages on their way, so that a later fsync has little to wait for."""
    _libc.sync_file_range(descriptor, 0, 0, _SYNC_FILE_RANGE_WRITE)
