"""Whether a path names, for a worker, the very file that it names for the client.

Equal names, sizes, times and inode numbers prove nothing between two hosts' own disks. So the file
must be on the same device of the same running kernel, or else on a file system that hosts share.
"""

import ctypes
import functools
import os
import socket
from dataclasses import dataclass
from typing import Self

from distgemm.errors import JobFailed

_libc = ctypes.CDLL(None)
_TMPFS, _RAMFS = 0x01021994, 0x858458F6
# What statfs reports for file systems that belong to one host.
_UNSHARED = {
    0xEF53,  # ext2, ext3, ext4
    0x58465342,  # XFS
    0x9123683E,  # Btrfs
    0x2FC12FC1,  # ZFS
    0xF2F52010,  # F2FS
    _TMPFS,
    _RAMFS,
    0x794C7630,  # overlay
    0x73717368,  # SquashFS
    0x4D44,  # FAT
    0x2011BAB0,  # exFAT
}


@dataclass(frozen=True)
class Origin:
    path: str
    boot: str
    device: int
    inode: int
    times: tuple[int, int] | None  # None for a file that the job writes

    @classmethod
    def of(cls, path: str, written: bool = False) -> Self | None:
        """None if the path has gone."""
        try:
            status = os.stat(path)
        except OSError:
            return None
        return cls(path, _boot(), status.st_dev, status.st_ino, None if written else _times(status))

    def check(self, descriptor: int | None = None) -> None:
        """Of an open file, or of whatever the path names now."""
        if descriptor is None:
            with open(self.path, "rb") as file:  # which makes a network file system look again
                return self.check(file.fileno())
        status = os.fstat(descriptor)
        here = (_boot(), status.st_dev) == (self.boot, self.device)
        alike = status.st_ino == self.inode and self.times in (None, _times(status))
        if not alike or not (here or _kind(descriptor) not in _UNSHARED):
            raise JobFailed(f"{self.path} on {socket.gethostname()} is not the client's file")
        return None

    def check_unchanged(self) -> None:
        try:
            self.check()
        except (OSError, JobFailed):
            raise JobFailed(
                f"{self.path} is not the file that the job began with; leave it unchanged until "
                "the job ends"
            ) from None


def stamp_of(path: str) -> str | None:
    """Changes with the file's contents. None where it might not: in memory, through a mapping."""
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        known = (status.st_ino, status.st_size, *_times(status))
        return None if _kind(file.fileno()) in (_TMPFS, _RAMFS) else " ".join(map(str, known))


def _times(status: os.stat_result) -> tuple[int, int]:
    return status.st_mtime_ns, status.st_ctime_ns


def _kind(descriptor: int) -> int:
    answer = (ctypes.c_ulong * 32)()  # a `struct statfs`, which begins with the kind
    return int(answer[0] & 0xFFFFFFFF) if not _libc.fstatfs(descriptor, answer) else 0xEF53


@functools.cache
def _boot() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read()
    except OSError:
        return socket.gethostname()
