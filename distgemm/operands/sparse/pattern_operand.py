"""The pattern of a sparse matrix as an operand, of which each worker reads only its rows."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from distgemm.core.chunks import Chunks
from distgemm.core.dtypes import DType, HostArray
from distgemm.core.regions import IndexTable, Region
from distgemm.operands.common.base import ArrayOperand, ExportContext, Operand, Source, Span
from distgemm.operands.sparse.pattern import KeptSteps, Pattern
from distgemm.transport.base import OperandRef
from distgemm.transport.handle import OperandHandle
from distgemm.transport.replicas import ReplicaStore
from distgemm.transport.task_io import TaskIO

_RELAY_CHUNK_ELEMENTS = 1 << 19


class Owner(NamedTuple):
    """The Resident that a pattern belongs to. Workers keep its steps until that is freed."""

    array: str  # its name
    is_transposed: bool
    columns: range | None = None  # of blocks, if the pattern has only those


class _Format(NamedTuple):
    """What a worker must know of a pattern, apart from its arrays."""

    dtypes: tuple[DType, ...]  # of a pattern's arrays
    has_fill_in: bool  # as in `Pattern`
    owner: Owner | None


class PatternOperand(Operand):
    """The index arrays of a `Pattern`, each of which is exported as an array of its own."""

    def __init__(
        self, pattern: Pattern, modified_ns: int | None = None, owner: Owner | None = None
    ) -> None:
        """`modified_ns` is that of the file that its arrays map, if they do."""
        self.pattern = pattern
        arrays = (pattern.starts, pattern.columns, pattern.places)
        self._arrays = [mapped(array, modified_ns) for array in arrays if array is not None]
        self._format = _Format(
            tuple(array.spec.dtype for array in self._arrays), pattern.has_fill_in, owner
        )
        self.spec = self._arrays[1].spec
        self._spans = [span for array in self._arrays for span in array.spans]
        self._relay_chunks = [
            Chunks.regular(array.spec.shape, (_RELAY_CHUNK_ELEMENTS,)) for array in self._arrays
        ]

    def between(self, start: int, stop: int) -> "PatternOperand":
        """Return the operand of only the blocks in this range of block columns."""
        owner = self._format.owner and self._format.owner._replace(columns=range(start, stop))
        return PatternOperand(self.pattern.between(start, stop), owner=owner)

    @property
    def spans(self) -> Sequence[Span]:
        return self._spans

    def open(self, writable: bool = False) -> OperandHandle:
        return _PatternHandle((array.open() for array in self._arrays), self._format)

    def stamp(self) -> str | None:
        pattern = self.pattern
        return f"{pattern.digest} {pattern.places_digest}{' with fill-in' * pattern.has_fill_in}"

    def source(self) -> Source | None:
        return Source(lambda: self)

    def portable_ref(self) -> OperandRef:
        return PatternRef(tuple(array.portable_ref() for array in self._arrays), self._format)

    @contextlib.contextmanager
    def export(self, export_context: ExportContext, writable: bool = False) -> Iterator[OperandRef]:
        with contextlib.ExitStack() as exports:
            refs = tuple(
                exports.enter_context(array.export(replace(export_context, relay_chunks=chunks)))
                for array, chunks in zip(self._arrays, self._relay_chunks, strict=True)
            )
            yield PatternRef(refs, self._format)

    def load(self) -> Pattern:
        return self.pattern


def mapped(array: HostArray, modified_ns: int | None) -> ArrayOperand:
    """Return an operand for one array of a sparse matrix.

    If the array maps a saved matrix, that file must keep the modification time `modified_ns`.
    """
    operand = ArrayOperand("a", array)
    if operand.file is not None:
        operand.file = replace(operand.file, modified_ns=modified_ns)
    return operand


@dataclass(frozen=True)
class PatternRef:
    """The refs of a pattern's arrays."""

    refs: tuple[OperandRef, ...]  # its starts, its columns, and its places if it has them
    format: _Format
    transposed: bool = False
    replay_name = ""  # workers have kept the steps that they made of it

    @property
    def form(self) -> Hashable | None:
        return self.format if self.format.owner else None

    def open(self, task_io: TaskIO) -> OperandHandle:
        """Outside a worker, as for a lazy result, `task_io` is None."""
        arrays = (ref.open(task_io) for ref in self.refs)
        return _PatternHandle(
            arrays, self.format, task_io.chunk_store.replicas if task_io else None
        )


class _PatternHandle(OperandHandle):
    """An open pattern, with the methods by which the kernel reads a `Pattern`.

    The kernel works index tables out from those, and they are this operand's panels. `read` copies
    the `IndexTable` that is given as the region.
    """

    def __init__(
        self, arrays: Iterable[OperandHandle], format: _Format, store: ReplicaStore | None = None
    ) -> None:
        with contextlib.ExitStack() as opened:
            self._arrays = [opened.enter_context(contextlib.closing(array)) for array in arrays]
            (self._dtypes, self.has_fill_in, self._owner), self._store = format, store
            self._opened = opened.pop_all()

    def kept_steps(self, limits: Hashable) -> KeptSteps | None:
        if self._owner is None or self._store is None:
            return None
        array, cut = self._owner.array, (self._owner, limits)
        return KeptSteps(array, cut, self._store.steps_of(array, cut))

    def starts_of(self, rows: range) -> HostArray:
        return self._values(0, range(rows.start, rows.stop + 1))

    def columns_of(self, blocks: range) -> HostArray:
        return self._values(1, blocks)

    def places_of(self, blocks: range) -> HostArray:
        return self._values(2, blocks) if self._arrays[2:] else np.arange(blocks.start, blocks.stop)

    def read(self, region: Region, target: HostArray) -> None:
        assert isinstance(region[0], IndexTable)
        target[...] = region[0].values

    def close(self) -> None:
        self._opened.close()

    def _values(self, number: int, span: range) -> HostArray:
        values = np.empty(len(span), self._dtypes[number])
        self._arrays[number].read((span,), values)
        return values
