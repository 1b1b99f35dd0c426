"""Where a result goes. Making an output only checks it; opening it may create things."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from distgemm import dtypes
from distgemm.dtypes import HostArray, Spec
from distgemm.errors import InvalidInput, JobFailed
from distgemm.geometry import index, layout, overlaps_itself, shape_of, split
from distgemm.storage import allocation, memory, npy, replacing
from distgemm.storage.base import Store
from distgemm.storage.files import FileStore
from distgemm.storage.lender import Lender
from distgemm.storage.operands import ArrayOperand, Operand, as_path
from distgemm.units import MiB

# These name other formats, so .npy data under them would mislead whoever opens the file.
_OTHER_FORMATS = re.compile(r"\.(zarr/*|npz|(h5|hdf5|safetensors)(:.*)?)\Z", re.IGNORECASE)
_COPY_BYTES = 16 * MiB


class Output(Protocol):
    @property
    def needs_client(self) -> bool: ...

    @property
    def staged(self) -> bool: ...

    @property
    def result(self) -> Any:
        """What the call returns, once the output has been filled."""

    def open(self, lender: Lender) -> contextlib.AbstractContextManager[Store]:
        """Let workers write. The result is put in place if the block ends without an error."""

    def save(self, values: HostArray) -> None:
        """Put in place a result that was computed in this process."""


def resolve_output(out: Any, spec: Spec, inputs: Sequence[Operand]) -> Output:
    if out is None:
        return NewArray(spec)
    if isinstance(out, str | os.PathLike):
        return NpyFile(out, spec)
    return GivenArray(out, spec, inputs)


class NewArray:
    needs_client = True
    staged = True

    def __init__(self, spec: Spec) -> None:
        allocation.check_fits("the result", spec)
        self._spec = spec

    @property
    def result(self) -> Any:
        return self._array if self._array.ndim else self._array[()]

    def open(self, lender: Lender) -> contextlib.AbstractContextManager[Store]:
        self._array = np.empty(self._spec.shape, self._spec.dtype)
        return memory.offer(self._array, lender, writable=True)

    def save(self, values: HostArray) -> None:
        self._array = values


class GivenArray:
    def __init__(self, out: Any, spec: Spec, inputs: Sequence[Operand]) -> None:
        self.result, self._spec = out, spec
        target = self._target = ArrayOperand("out", out)
        array = target.array
        if target.spec.shape != spec.shape:
            raise InvalidInput(
                f"out has shape {array.shape}, but the result has shape {spec.shape}; "
                "give an array of that shape"
            )
        if target.spec.dtype != spec.dtype:
            raise InvalidInput(
                f"out is {array.dtype}, but the result is {spec.dtype}; give an array of that "
                f"type, or ask for out_dtype='{target.spec.dtype}'"
            )
        if not array.flags.writeable:
            raise InvalidInput("out is read-only; give a writable array, or a memmap in mode 'r+'")
        if overlaps_itself(array.shape, array.strides, array.itemsize):
            raise InvalidInput(
                f"out has strides {array.strides}, by which its elements may overlap; "
                "give an array with a place of its own for each element"
            )
        # A task may run twice, so it must never write to what it reads.
        self._via_copy = any(operand.overlaps(target) for operand in inputs)
        if self._via_copy and target.file is None:
            allocation.check_fits("a copy of out, which overlaps an input", spec)
        self.needs_client = target.needs_client
        self.staged = target.staged or self._via_copy

    @contextlib.contextmanager
    def open(self, lender: Lender) -> Iterator[Store]:
        target = self._target
        if not self._via_copy:
            with target.offer(lender, writable=True) as store:
                yield store
        elif target.file is None:
            copy = np.empty(self._spec.shape, self._spec.dtype)
            with memory.offer(copy, lender, writable=True) as store:
                yield store
            self.save(copy)
        else:
            directory = os.path.dirname(target.file.path)
            if not os.access(directory, os.W_OK):
                directory = tempfile.gettempdir()
            _check_space(directory, self._spec)
            with _partial_file(os.path.join(directory, "distgemm"), self._spec) as partial:
                yield partial
                self._copy_from(npy.describe("out", partial.path))

    def save(self, values: HostArray) -> None:
        dtypes.copy_elements(self._target.array, values)

    def _copy_from(self, file: FileStore) -> None:
        with contextlib.closing(file.open()) as access:
            for box in split(file.shape, _COPY_BYTES // file.dtype.itemsize):
                if 0 not in shape_of(box):
                    access.read(box, self._target.array[index(box)])


class NpyFile:
    needs_client = False
    staged = True

    def __init__(self, out: Any, spec: Spec) -> None:
        self.result, self._spec = out, spec
        given = as_path("out", out)
        if _OTHER_FORMATS.search(given):
            raise InvalidInput(f"out: {given} names a format that distgemm cannot write; use .npy")
        self._path = replacing.check_file("out", given)
        _check_space(os.path.dirname(self._path), spec)

    def open(self, lender: Lender) -> contextlib.AbstractContextManager[Store]:
        return _partial_file(self._path, self._spec, keep=True)

    def save(self, values: HostArray) -> None:
        with (
            _partial_file(self._path, self._spec, keep=True) as partial,
            contextlib.closing(partial.open()) as access,
        ):
            if values.size:
                access.write(tuple(map(range, values.shape)), values)


def _check_space(directory: str, spec: Spec) -> None:
    replacing.check_space(directory, f"out, {spec},", spec.nbytes)


@contextlib.contextmanager
def _partial_file(path: str, spec: Spec, keep: bool = False) -> Iterator[FileStore]:
    """A .npy file of full size beside `path`, which it replaces in the end if `keep`."""
    header = npy.header(spec)
    with contextlib.ExitStack() as cleanup:
        try:
            partial = cleanup.enter_context(replacing.partial_file(path))
            with open(partial, "r+b") as file:  # closed before workers on other hosts write
                file.write(header)
                file.truncate(len(header) + spec.nbytes)
                status = os.fstat(file.fileno())
        except OSError as error:
            raise JobFailed(
                f"out: a file beside {path} cannot be created: {error.strerror}"
            ) from None
        place = (
            len(header),
            layout(spec.shape, spec.dtype.itemsize),
            status.st_ino,
            status.st_size,
        )
        yield FileStore(partial, spec.shape, spec.dtype, *place, writable=True)
        try:
            if keep:
                replacing.put_in_place(partial, path)
        except OSError as error:
            raise JobFailed(f"out: {path} cannot be written: {error.strerror}") from None
