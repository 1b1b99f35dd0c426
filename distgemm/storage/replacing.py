"""Files and directories that appear only when they are whole."""

import contextlib
import ctypes
import os
import secrets
import shutil
import stat
from collections.abc import Iterator

from distgemm.errors import DoesNotFit, InvalidInput
from distgemm.units import format_bytes

_libc = ctypes.CDLL(None, use_errno=True)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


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


def check_space(directory: str, name: str, size: int) -> None:
    usage = shutil.disk_usage(directory)
    if usage.total and size > usage.free:  # some file systems report no size at all
        raise DoesNotFit(
            f"{name} needs {format_bytes(size)} in {directory}, but "
            f"{format_bytes(usage.free)} is free; make room or choose another path"
        )


@contextlib.contextmanager
def partial_file(path: str) -> Iterator[str]:
    """Names a new hidden file beside `path`, which is removed unless it is put in place."""
    partial = _hidden_beside(path)
    try:
        with open(partial, "xb") as file, contextlib.suppress(FileNotFoundError):
            mode = stat.S_IMODE(os.stat(path).st_mode)  # as private as what it replaces
            os.fchmod(file.fileno(), mode | 0o600)
        yield partial
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)


def put_in_place(partial: str, path: str) -> None:
    with open(partial, "rb") as file:
        os.fsync(file.fileno())  # or a crash could leave holes under the final name
    os.replace(partial, path)


@contextlib.contextmanager
def partial_directory(path: str) -> Iterator[str]:
    """As `partial_file`. What it has replaced is removed in its stead."""
    partial = _hidden_beside(path)
    try:
        os.mkdir(partial)
        with contextlib.suppress(FileNotFoundError):
            os.chmod(partial, stat.S_IMODE(os.stat(path).st_mode) | 0o700)
        yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def put_directory_in_place(partial: str, path: str) -> None:
    descriptor = os.open(partial, os.O_RDONLY)
    try:
        if _libc.syncfs(descriptor):  # far quicker than a call for each file
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    finally:
        os.close(descriptor)
    if not os.path.exists(path):
        os.rename(partial, path)
        return
    pair = (_AT_FDCWD, os.fsencode(partial), _AT_FDCWD, os.fsencode(path))
    if not _libc.renameat2(*pair, _RENAME_EXCHANGE):
        return
    os.rename(path, aside := _hidden_beside(path))  # network file systems cannot exchange
    try:
        os.rename(partial, path)
    except BaseException:
        os.rename(aside, path)
        raise
    os.rename(aside, partial)


def _hidden_beside(path: str) -> str:
    directory, name = os.path.split(path)
    return os.path.join(directory, f".{name[:48]}.{secrets.token_hex(6)}.partial")
