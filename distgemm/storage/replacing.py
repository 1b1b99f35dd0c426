"""Files and directories that appear only when they are whole."""

import contextlib
import ctypes
import errno
import glob
import os
import re
import secrets
import shutil
import stat
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from distgemm.errors import DoesNotFit, InvalidInput, JobFailed
from distgemm.units import format_bytes

_libc = ctypes.CDLL(None, use_errno=True)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_LONGEST_STEM, _REMOVALS = 48, 3


class Draft(NamedTuple):
    """A partial file or directory that a journal names, and removes."""

    path: str
    begun: bool  # whether an earlier run has made it


def check_file(name: str, given: str) -> str:
    """As `check_writable`, for a path that must not be a directory or a device."""
    if given.endswith("/") or (os.path.exists(given) and not os.path.isfile(given)):
        raise InvalidInput(f"{name}: {given} is not a regular file; give the name of one")
    return check_writable(name, given)


def check_writable(name: str, given: str) -> str:
    """The real path of a file that is to be made or replaced."""
    path = os.path.realpath(given)
    directory = os.path.dirname(path)
    if not os.path.isdir(directory):
        raise InvalidInput(f"{name}: the directory of {given} does not exist; create it first")
    if not os.access(directory, os.W_OK) or (os.path.exists(path) and not os.access(path, os.W_OK)):
        raise InvalidInput(f"{name}: there is no permission to write {given}; choose another path")
    if len(os.fsencode(os.path.basename(path))) > os.pathconf(directory, "PC_NAME_MAX"):
        raise InvalidInput(f"{name}: the name of {given} is too long; choose a shorter one")
    return path


def has_space(directory: str, size: int) -> bool:
    usage = shutil.disk_usage(directory)
    return not usage.total or size <= usage.free  # some file systems report no size at all


def check_space(path: str, name: str, size: int) -> None:
    """For a new file beside `path`. What a stopped job has written there will be used or freed."""
    directory = os.path.dirname(path)
    if has_space(directory, size):
        return
    drafts = glob.glob(glob.escape(hidden_beside(path, "")) + "*.part*")
    files = (file for draft in drafts for file in (draft, *files_in(draft)))
    with contextlib.suppress(OSError):
        if has_space(directory, size - sum(512 * os.lstat(file).st_blocks for file in files)):
            return
    free = format_bytes(shutil.disk_usage(directory).free)
    raise DoesNotFit(
        f"{name} needs {format_bytes(size)} in {directory}, but {free} is free; make room or "
        "choose another path"
    )


def advised(error: OSError) -> str:
    """Why something cannot be written."""
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return f"{error.strerror or error}{'; make room or choose another path' * full}"


def files_in(directory: str) -> Iterator[str]:
    for parent, _, names in os.walk(directory):
        yield from (os.path.join(parent, name) for name in names)


@contextlib.contextmanager
def partial_file(path: str, draft: Draft | None = None) -> Iterator[str]:
    """Names a new hidden file beside `path`, which is removed unless it is put in place."""
    with _named(path, draft) as (partial, begun):
        if not begun:
            with open(partial, "xb") as file, contextlib.suppress(FileNotFoundError):
                mode = stat.S_IMODE(os.stat(path).st_mode)  # as private as what it replaces
                os.fchmod(file.fileno(), mode | 0o600)
        yield partial


def put_in_place(partial: str, path: str) -> None:
    sync(partial)  # or a crash could leave holes under the final name
    os.replace(partial, path)


def write_text(name: str, given: str, text: str) -> None:
    path = check_file(name, given)
    try:
        with partial_file(path) as partial:
            with open(partial, "w", encoding="utf-8") as file:
                file.write(text)
            put_in_place(partial, path)
    except OSError as error:
        raise JobFailed(f"{name}: {given} cannot be written: {error.strerror}") from None


@contextlib.contextmanager
def partial_directory(path: str, draft: Draft | None = None) -> Iterator[str]:
    """As `partial_file`. What it has replaced is removed in its stead."""
    with _named(path, draft) as (partial, begun):
        if not begun:
            os.mkdir(partial)
            with contextlib.suppress(FileNotFoundError):
                os.chmod(partial, stat.S_IMODE(os.stat(path).st_mode) | 0o700)
        yield partial


def put_directory_in_place(partial: str, path: str) -> None:
    sync(partial)
    if not os.path.exists(path):
        os.rename(partial, path)
        return
    pair = (_AT_FDCWD, os.fsencode(partial), _AT_FDCWD, os.fsencode(path))
    if hasattr(_libc, "renameat2") and not _libc.renameat2(*pair, _RENAME_EXCHANGE):
        return
    os.rename(path, aside := _random_beside(path))  # network file systems cannot exchange
    try:
        os.rename(partial, path)
    except BaseException:
        os.rename(aside, path)
        raise
    remove(aside)


def sync(path: str) -> None:
    """Make a file durable, or all that is in a directory."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            os.fsync(descriptor)
        elif _libc.syncfs(descriptor):  # far quicker than a call for each file
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    finally:
        os.close(descriptor)


def sync_names(directory: str) -> None:
    with contextlib.suppress(OSError):  # not every file system or permission allows it
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(path: str) -> None:
    """A file or a directory, if it is there."""
    try:
        os.unlink(path)
    except OSError:
        for _ in range(_REMOVALS):  # a killed job's tasks may still be adding to it
            if os.path.isdir(path):
                shutil.rmtree(path, ignore_errors=True)


def remove_if_partial(path: str) -> None:
    if re.fullmatch(r"\..*\.[0-9a-f]{12}\.partial", os.path.basename(path), re.DOTALL):
        remove(path)


def hidden_beside(path: str, ending: str) -> str:
    directory, name = os.path.split(path)
    if len(name) > _LONGEST_STEM:
        name = f"{name[:_LONGEST_STEM]}{zlib.crc32(os.fsencode(name)):08x}"
    return os.path.join(directory, f".{name}.{ending}")


def _random_beside(path: str) -> str:
    return hidden_beside(path, f"{secrets.token_hex(6)}.partial")


@contextlib.contextmanager
def _named(path: str, draft: Draft | None) -> Iterator[Draft]:
    own = draft or Draft(_random_beside(path), False)
    try:
        yield own
    finally:
        if draft is None:
            remove(own.path)
