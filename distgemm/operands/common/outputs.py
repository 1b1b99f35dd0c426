"""Where a result goes: the `Output` interface, and the outputs that belong to no format."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from distgemm.core.chunks import Chunks
from distgemm.core.dtypes import HostArray, Spec
from distgemm.core.errors import InvalidInput
from distgemm.core.geometry import Box, overlaps_itself
from distgemm.core.locations import Location, MemoryKind
from distgemm.operands.common import allocation, updating
from distgemm.operands.common.base import ArrayOperand, ExportContext, Operand, Span
from distgemm.operands.common.copying import copy
from distgemm.operands.common.result_pool import POOL
from distgemm.operands.files.replacing import Draft, writers_of
from distgemm.operands.files.writers import Folder
from distgemm.transport.base import OperandRef


class Output(ABC):
    """The destination of a result. Constructing one only checks it; `target` may create files."""

    location = Location()
    has_drafts = False  # whether it makes hidden files, which a stopped job must clean up
    updates_input = False  # whether it ends by overwriting an input that is in a file
    written_spans: Sequence[Span] = ()  # what the job overwrites while it reads its inputs
    has_stray_writers = False  # whether a worker that was given up may yet write to the target
    result: Any  # what the call returns, once the output has been filled
    # If it ends by replacing what is at a path or URL: the list of the jobs that are writing there.
    writers: Folder | None = None
    # Such an output calls this when it is whole and durable, just before it replaces anything. It
    # passes the function that removes the earlier array.
    before_replacing: Callable[[Callable[[], None]], None] = staticmethod(lambda remove: None)

    @abstractmethod
    def target(self, tiling: Chunks) -> contextlib.AbstractContextManager[Operand]:
        """Yield the operand to write the result to, in the boxes of `tiling`.

        It is put in place if the block ends without error.
        """

    @contextlib.contextmanager
    def open(self, export_context: ExportContext, tiling: Chunks) -> Iterator[OperandRef]:
        """Do as `target`, but yield a reference through which the workers write."""
        with self.target(tiling) as target, target.export(export_context, writable=True) as ref:
            yield ref
            self.has_stray_writers = export_context.has_stray_writers()

    def save(self, values: HostArray) -> None:
        """Put in place a result that was computed in this process."""
        with self.target(Chunks.regular(values.shape, values.shape)) as target:
            fill_whole(target, values)


def fill_whole(target: Operand, values: HostArray) -> None:
    """Write all of an output's target in this process."""
    copy(ArrayOperand("out", values), target)


class NewArrayOutput(Output):
    """A new NumPy array, or a NumPy scalar for a result without axes."""

    def __init__(self, spec: Spec) -> None:
        allocation.check_fits("the result", spec)
        self._spec = spec

    @contextlib.contextmanager
    def target(self, tiling: Chunks) -> Iterator[Operand]:
        array = np.empty(self._spec.shape, self._spec.dtype)
        yield ArrayOperand("out", array)
        POOL.watch(array)
        self.save(array)

    @contextlib.contextmanager
    def open(self, export_context: ExportContext, tiling: Chunks) -> Iterator[OperandRef]:
        """Have the workers write it directly, if the pool has memory for it."""
        spec = self._spec
        if (segment := POOL.take(spec.nbytes, export_context.mappable_bytes)) is None:
            with super().open(export_context, tiling) as ref:
                yield ref
            return
        array = segment.array(spec.shape, spec.dtype)
        with ArrayOperand("out", array).export(export_context, writable=True) as ref:
            yield ref
        is_safe = not export_context.has_stray_writers()
        self.save(POOL.result_in(segment, spec) if is_safe else array.copy())

    def save(self, values: HostArray) -> None:
        self.result = values if values.ndim else values[()]


class InPlaceOutput(Output):
    """An array of any kind that the caller has given as `out`.

    If it overlaps an input, the job writes a temporary copy, which is copied into it at the end.
    """

    def __init__(self, out: Any, target: Operand, spec: Spec, inputs: Sequence[Operand]) -> None:
        self.result, self.operand = out, target
        if target.spec.shape != spec.shape:
            raise InvalidInput(
                f"out has shape {target.spec.shape}, but the result has shape {spec.shape}; "
                "give an array of that shape"
            )
        if target.spec.dtype != spec.dtype:
            raise InvalidInput(
                f"out is {target.spec.dtype}, but the result is {spec.dtype}; give an array of "
                f"that type, or ask for out_dtype='{target.spec.dtype}'"
            )
        self._through_copy = any(operand.meets(target.spans) for operand in inputs)
        self.location, self.written_spans = target.location, target.spans
        if self._through_copy and target.gpu is not None:
            self.written_spans = ()
        elif self._through_copy:
            on_disk = (
                target.place
                or target.location.memory_kind is MemoryKind.FILE
                or not allocation.fits(spec)
            )
            self.location = Location(MemoryKind.FILE if on_disk else MemoryKind.STAGED)
            self.written_spans = ()
            self.has_drafts = self.updates_input = bool(on_disk)

    def target(self, tiling: Chunks) -> contextlib.AbstractContextManager[Operand]:
        self.operand.begin_writing()
        if self._through_copy:
            return updating.through_copy(self.operand, self.location)
        return contextlib.nullcontext(self.operand)

    def save(self, values: HostArray) -> None:
        self.operand.begin_writing()
        if not self._through_copy:
            fill_whole(self.operand, values)
        elif self.operand.place is None:
            updating.overwrite(ArrayOperand("out", values), self.operand)
        else:
            super().save(values)


def numpy_target(out: HostArray) -> Operand:
    """Return the operand through which a NumPy array is written in place."""
    target = ArrayOperand("out", out)
    if not target.array.flags.writeable:
        raise InvalidInput("out is read-only; give a writable array, or a memmap in mode 'r+'")
    check_writable(out.shape, out.strides, out.itemsize)
    return target


def check_writable(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> None:
    """Refuse an `out` whose elements may share memory with each other."""
    if overlaps_itself(tuple(shape), tuple(strides), itemsize):
        raise InvalidInput(
            f"out has strides {tuple(strides)}, by which its elements may overlap; "
            "give an array with a place of its own for each element"
        )


class ReplacingOutput(Output):
    """An output that is written under a hidden name, and renamed to `path` when it is whole."""

    location, has_drafts = Location(MemoryKind.FILE), True
    format: str  # as journals record it, such as "npy" or "zarr3"
    draft: Draft | None = None  # set by a journal, which then keeps the hidden file across runs

    def __init__(self, path: str) -> None:
        self.path, self.writers = path, writers_of(path)

    @abstractmethod
    def can_resume(self, draft: Draft, written: Iterable[Box]) -> bool:
        """Whether an earlier run's draft can be finished, and still has the `written` tiles."""
