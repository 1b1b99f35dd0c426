"""A journal's file: lines of JSON, each after a checksum that continues the one before it.

The lines count up to the first that is cut short or damaged. One job at a time holds the file.
"""

import contextlib
import errno
import fcntl
import json
import os
import stat
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import IO, Any, Self

from distgemm.core import signals
from distgemm.core.units import MiB
from distgemm.operands.files import replacing, writers
from distgemm.operands.files.writers import Folder, Writer

_LONGEST_LINE_BYTES = 256 * MiB
_CHECKSUM_BYTES = 9  # eight digits and a space
BUSY = "another job is writing it"


class JournalUnavailable(Exception):
    """This job cannot use the journal's file. The message says why."""


def sole_writer(folder: Folder, held: contextlib.ExitStack) -> Writer | None:
    """List this job as the journal's writer until `held` closes. Return None if another job is."""
    writer = held.enter_context(writers.registered(folder, "journal"))
    return None if writers.rivals(folder, writer) else writer


class JournalFile(ABC):
    """An open journal, whose records are read once and then appended to."""

    def __init__(self, path: str, held: contextlib.ExitStack) -> None:
        """`path` is for messages. Closing `held` lets another job have the journal."""
        self.path, self._held = path, held
        self._end = self._checksum = 0  # after the last valid line

    @property
    @abstractmethod
    def is_held(self) -> bool:
        """Whether this job still owns it. Another may have presumed it dead, and taken over."""

    @property
    @abstractmethod
    def is_empty(self) -> bool: ...

    def records(self) -> Iterator[Any]:
        """Yield the valid records. The next `append` writes after the last one yielded."""
        with self._reading() as file:
            while (line := file.readline(_LONGEST_LINE_BYTES)).endswith(b"\n"):
                checksum = zlib.crc32(text := line[_CHECKSUM_BYTES:], self._checksum)
                if line[:_CHECKSUM_BYTES] != b"%08x " % checksum:
                    return
                try:
                    record = json.loads(text)
                except (ValueError, RecursionError):
                    return
                self._end, self._checksum = self._end + len(line), checksum
                yield record

    def clear(self) -> None:
        self._truncate()
        self._end = self._checksum = 0

    def append(self, record: Any) -> None:
        text = json.dumps(record, separators=(",", ":")).encode() + b"\n"
        checksum = zlib.crc32(text, self._checksum)
        self._write(line := b"%08x %s" % (checksum, text), self._end)
        self._end, self._checksum = self._end + len(line), checksum

    @abstractmethod
    def sync(self) -> None:
        """Make the records durable."""

    def close(self, remove: bool) -> None:
        """Let another job have it. `remove` deletes it too."""
        with signals.uninterrupted(), self._held:
            self._release(remove)

    @abstractmethod
    def _reading(self) -> IO[bytes]: ...

    @abstractmethod
    def _truncate(self) -> None: ...

    @abstractmethod
    def _write(self, line: bytes, offset: int) -> None: ...

    @abstractmethod
    def _release(self, remove: bool) -> None: ...


class LocalJournalFile(JournalFile):
    """A journal in a locked file."""

    def __init__(
        self, path: str, descriptor: int, folder: Folder, writer: Writer, held: contextlib.ExitStack
    ) -> None:
        super().__init__(path, held)
        self._descriptor, self._folder, self._writer = descriptor, folder, writer

    @classmethod
    def open(cls, output: str) -> Self:
        """Open the journal beside `output`, or create it. Raises `JournalUnavailable`.

        Some file systems have no locks, or only those of one host. So the job also lists itself
        among the output's writers, and gives way to any other that has done so.
        """
        path, folder = replacing.hidden_beside(output, "journal"), replacing.writers_of(output)
        with contextlib.ExitStack() as held:
            try:
                if (writer := sole_writer(folder, held)) is None:
                    raise JournalUnavailable(BUSY)
            except OSError as error:
                raise JournalUnavailable(f"{path} cannot be opened: {error.strerror}") from None
            return cls(path, _open_locked(path), folder, writer, held.pop_all())

    @property
    def is_held(self) -> bool:
        try:
            return self._writer.is_listed(self._folder)
        except OSError:
            return False

    @property
    def is_empty(self) -> bool:
        return not os.fstat(self._descriptor).st_size

    def sync(self) -> None:
        os.fdatasync(self._descriptor)

    def _reading(self) -> IO[bytes]:
        return open(self._descriptor, "rb", closefd=False)

    def _truncate(self) -> None:
        os.ftruncate(self._descriptor, 0)

    def _write(self, line: bytes, offset: int) -> None:
        written = 0
        while written < len(line):
            written += os.pwrite(self._descriptor, line[written:], offset + written)

    def _release(self, remove: bool) -> None:
        """Unlock and close it. It is not removed if another file has its name now."""
        with contextlib.suppress(OSError):
            if remove and os.path.samestat(os.fstat(self._descriptor), os.lstat(self.path)):
                os.unlink(self.path)
        with contextlib.suppress(OSError):  # a forked child would hold on to the lock
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        with contextlib.suppress(OSError):
            os.close(self._descriptor)


def _open_locked(path: str) -> int:
    """Return a descriptor of the file, locked where the file system has locks."""
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    while True:
        with contextlib.ExitStack() as opened:
            try:
                opened.callback(os.close, descriptor := os.open(path, flags, 0o666))
            except OSError as error:
                raise JournalUnavailable(f"{path} cannot be opened: {error.strerror}") from None
            status = os.fstat(descriptor)
            if not _can_be_trusted(path, status):
                raise JournalUnavailable(f"{path} may have been put there by another user")
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EAGAIN, errno.EACCES):
                    raise JournalUnavailable(BUSY) from None
            with contextlib.suppress(FileNotFoundError):  # if its last holder removed it, try again
                if os.path.samestat(status, os.lstat(path)):
                    opened.pop_all()
                    return descriptor


def _can_be_trusted(path: str, status: os.stat_result) -> bool:
    """Whether it is a regular file with no other name, of a user who could replace the result.

    That is anyone who can create it, except in a folder with the sticky bit, such as /tmp. There
    it must be this user's. A file server may map users to others, so a private file that could be
    opened counts as such.
    """
    is_private = not status.st_mode & 0o077 and os.geteuid() != 0  # root can open any file
    is_owner = status.st_uid == os.geteuid() or is_private
    is_sticky = os.stat(os.path.dirname(path)).st_mode & stat.S_ISVTX
    return stat.S_ISREG(status.st_mode) and status.st_nlink <= 1 and (is_owner or not is_sticky)
