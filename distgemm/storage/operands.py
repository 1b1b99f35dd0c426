"""Operands as the client holds them."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from distgemm import dtypes
from distgemm.dtypes import HostArray, Spec
from distgemm.errors import InvalidInput
from distgemm.geometry import span_bytes
from distgemm.storage import memmaps, memory, npy
from distgemm.storage.base import Store
from distgemm.storage.lender import Lender
from distgemm.storage.segments import Segment, owner_of


class Operand(Protocol):
    @property
    def spec(self) -> Spec: ...

    @property
    def needs_client(self) -> bool:
        """Whether only workers on the client's host can reach it."""

    @property
    def staged(self) -> bool:
        """Whether it passes through a staging buffer on its way to a device."""

    def offer(self, lender: Lender) -> contextlib.AbstractContextManager[Store]:
        """Let workers read it until the block ends."""

    def load(self) -> Any:
        """All of it, in this process."""

    def overlaps(self, other: "ArrayOperand") -> bool:
        """Whether writing to `other` might change this operand."""


def resolve(name: str, value: Any) -> Operand:
    """Check the operand `name` without reading its elements."""
    if isinstance(value, str | os.PathLike):
        return NpyOperand(name, as_path(name, value))
    if isinstance(value, list | tuple | int | float | complex | np.generic):
        try:
            value = np.asarray(value)
        except ValueError as error:
            raise InvalidInput(f"{name} is not a regular array: {error}") from None
    return ArrayOperand(name, value)


def as_path(name: str, value: "str | os.PathLike[Any]") -> str:
    if not isinstance(value, str | bytes | os.PathLike):
        raise InvalidInput(f"{name} is a {type(value).__name__}; give a path")
    path = os.fsdecode(value)
    if not path or "\0" in path:
        raise InvalidInput(f"{name} is {path!r}, which is not a path; give the name of a file")
    return path


class ArrayOperand:
    """A NumPy array. If it maps a file, workers use the file."""

    def __init__(self, name: str, value: Any) -> None:
        if not isinstance(value, np.ndarray):
            kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
            hint = ". A sparse matrix is only the first operand of spmm" * (".sparse." in kind)
            raise InvalidInput(
                f"{name} is a {kind}; give a NumPy array, a memmap or the path of a .npy file{hint}"
            )
        if isinstance(value, np.ma.MaskedArray):
            raise InvalidInput(f"{name} is a masked array; choose its hidden values with .filled()")
        self.spec = Spec(value.shape, dtypes.supported(name, value.dtype))
        self.array = np.asarray(value).view(dtypes.as_stored(value.dtype))
        self._mapping = memmaps.find_mapping(self.array)
        self.file = memmaps.as_file(self.array, self._mapping) if self._mapping else None
        self.needs_client = self.file is None and self.array.size > 0
        self.staged = not isinstance(owner_of(self.array), Segment)

    @contextlib.contextmanager
    def offer(self, lender: Lender, writable: bool = False) -> Iterator[Store]:
        owner = self._mapping.owner if self._mapping else None
        if self.file is None or owner is None:
            with memory.offer(self.array, lender, writable) as store:
                yield store
            return
        owner.flush()  # workers on other hosts see only what has left this one
        yield replace(self.file, writable=writable)
        if writable:  # a network file system drops stale pages when the file is opened
            self.file.open().close()

    def load(self) -> HostArray:
        return self.array

    def overlaps(self, other: "ArrayOperand") -> bool:
        mapping = self._mapping
        same_file = mapping is not None and other.covers(mapping.inode, self._file_bytes(mapping))
        return same_file or np.may_share_memory(self.array, other.array)

    def covers(self, inode: int, span: range) -> bool:
        """Whether this array maps any of these bytes of a file."""
        if self._mapping is None or self._mapping.inode != inode:
            return False
        own = self._file_bytes(self._mapping)
        return own.start < span.stop and span.start < own.stop

    def _file_bytes(self, mapping: memmaps.FileMapping) -> range:
        low, high = np.lib.array_utils.byte_bounds(self.array)
        shift = mapping.offset - self.array.ctypes.data
        return range(low + shift, high + shift)


class NpyOperand:
    needs_client = False
    staged = True

    def __init__(self, name: str, path: str) -> None:
        self._store = npy.describe(name, path)
        self.spec = Spec(self._store.shape, self._store.dtype)

    def offer(self, lender: Lender) -> contextlib.AbstractContextManager[Store]:
        return contextlib.nullcontext(self._store)

    def load(self) -> HostArray:
        array = np.empty(self.spec.shape, self.spec.dtype)
        if array.size:
            with contextlib.closing(self._store.open()) as access:
                access.read(tuple(map(range, array.shape)), array)
        return array

    def overlaps(self, other: ArrayOperand) -> bool:
        store = self._store
        size = span_bytes(store.shape, store.strides, store.dtype.itemsize)
        return other.covers(store.inode, range(store.offset, store.offset + size))
