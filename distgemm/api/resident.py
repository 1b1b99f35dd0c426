"""Arrays and sparse matrices that stay on the workers."""

import contextlib
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from distgemm.api.arrays import ViewableArray
from distgemm.core import notebook
from distgemm.core.chunks import Chunks, grow_edges, shrink_edges
from distgemm.core.dtypes import HostArray, Spec
from distgemm.core.errors import DistgemmError, DoesNotFit, InvalidInput
from distgemm.core.geometry import ceil_div, round_up, shape_of
from distgemm.core.regions import Region, bounding_box, copy_region, from_corner
from distgemm.core.units import GiB, MiB, format_bytes, format_count, format_shape
from distgemm.core.views import View
from distgemm.operands.common.base import ExportContext, Operand, Source, Span
from distgemm.operands.common.viewing import location_of_view, stamp_of_view
from distgemm.operands.sparse.pattern import SparseSpec
from distgemm.operands.sparse.pattern_operand import Owner, PatternOperand
from distgemm.operands.sparse.stored import StoredMatrix, is_sparse_matrix
from distgemm.planning.plan import MOST_TASKS
from distgemm.runtime.client.resident.chunk_refs import ChunkRefs
from distgemm.runtime.client.resident.lineage import MOST_DEPTH, Lineage
from distgemm.transport.base import OperandRef
from distgemm.transport.handle import OperandHandle
from distgemm.transport.views import ViewRef

# A GPU multiplies a large chunk where it lies. On a host, Dask spills and moves small ones best.
CHUNK_BYTES = {"cuda": GiB, "cpu": 64 * MiB}
_LEAST_SPREAD_BYTES = MiB  # for each worker
_LISTED_WORKERS = 8


class Resident(ViewableArray):
    """An array or a sparse matrix that stays on the workers, spread over them in chunks.

    `Engine.put` and the option `keep=True` return one, and every operation of that engine takes
    it as an operand. Its memory is freed by `free`, at the end of a `with` block, when it is
    dropped together with its views, or when the engine closes.

    `a @ b` is a Resident too. `T`, `mT`, `transpose` and subscripts of integers, slices with step
    1, `...` and None give views, which copy nothing. So does `reshape` wherever NumPy's would, and
    else it makes a copy on the workers. `numpy.asarray` fetches the values.

    Example:
        >>> with engine.put(2 * np.eye(2)) as a:
        ...     squared = a @ a.T
        >>> squared
        <Resident: 2x2 float64, 32 B>
        >>> np.asarray(squared[1])
        array([0., 4.])
    """

    __array_priority__ = 200  # so that a product with an opened file is a Resident too

    def __init__(
        self,
        session: Any,
        base: "ChunkRefs | Resident",
        sparse: StoredMatrix | None = None,
        view: View | None = None,
    ) -> None:
        # If the chunks are the blocks of a sparse matrix, `sparse` is that without its values. A
        # view has the Resident that it was made of as its base, until it is freed. Its `view` is of
        # the chunks, however many Residents lie between.
        self._session, self._sparse, self._view = session, sparse, view
        self._base: ChunkRefs | Resident | None = base
        self._patterns: dict[bool, PatternOperand] = {}  # by whether it is transposed
        if isinstance(base, Resident):
            assert view is not None
            self._spec = Spec(view.shape, base.dtype)
            self._stored_shape = view.shape
        else:
            self._stored_shape, base.has_kept_steps = base.ref.chunks.shape, sparse is not None
            self._spec = base.spec if sparse is None else SparseSpec(sparse)

    @property
    def nbytes(self) -> int:
        """The size of its values on all the workers together. A view shares that memory."""
        return math.prod(self._stored_shape) * self.dtype.itemsize

    def get(self, out: Any = None) -> Any:
        """Fetch the values as a NumPy array, or as a `BlockEll` if they are sparse.

        Args:
            out: An array, tensor or path to fill and return, as for an operation. A sparse
                matrix takes none.

        Example:
            >>> resident = engine.put([1, 2, 3])
            >>> resident.get()
            array([1, 2, 3])
            >>> resident.get("values.npy")
            'values.npy'
        """
        if self._sparse is None:
            return self._session.get(operand_of("this Resident", self), out)
        if out is not None:
            raise InvalidInput(
                "a sparse Resident takes no out; save the BlockEll that get() returns"
            )
        from distgemm.operands.sparse.block_ell import block_ell_of  # SciPy is slow to load

        blocks = self._session.get(operand_of("this Resident", self), None)
        return block_ell_of(self._sparse.with_values(blocks))

    def to_dask(self) -> Any:
        """Return it as a Dask array whose chunks are its own, where they lie. Nothing is computed.

        The chunks are CuPy's on GPUs, and else NumPy's. `Engine.put` computes such an array on the
        workers, and keeps each chunk where it is. So does `engine.client.compute`, whereas Dask's
        default threads fetch the chunks. The array keeps this Resident alive, but not past `free`.

        Example:
            >>> resident = engine.put(np.array([1.0, 3.0]))
            >>> lazy = resident.to_dask()
            >>> engine.put(lazy / lazy.sum()).get()
            array([0.25, 0.75])
        """
        if self._sparse is not None:
            raise InvalidInput(
                "a sparse Resident has no Dask array; put get().to_dense(), or a product of it"
            )
        from distgemm.api.lazy.from_resident import dask_array_of  # dask.array is slow to load

        return dask_array_of(self._session, partial(operand_of, "the source of to_dask()", self))

    def free(self) -> None:
        """Free it and its views, once the jobs that were submitted with them have ended.

        Freeing a view leaves its base as it is, unless only the view was keeping that alive.

        Example:
            >>> resident = engine.put(np.ones(3))
            >>> resident.free()
            >>> resident
            <Resident: 3 float64, freed>
        """
        if isinstance(self._base, ChunkRefs):
            self._base.free()
        else:
            self._base = None

    def __enter__(self) -> "Resident":
        return self

    def __exit__(self, *_: object) -> None:
        self.free()

    def __reduce__(self) -> Any:
        raise InvalidInput("a Resident cannot be copied or pickled; do that to what get() returns")

    def __repr__(self) -> str:
        state = "freed" if self._chunk_refs() is None else format_bytes(self.nbytes)
        kind = " sparse" if self._sparse else " view" if self._view else ""
        return f"<Resident: {format_shape(self.shape)} {self.dtype}{kind}, {state}>"

    def _repr_html_(self) -> str:
        rows = {"shape": format_shape(self.shape), "type": str(self.dtype), "size": "freed"}
        held = Counter[str]()
        if (chunk_refs := self._chunk_refs()) is not None:
            held, chunks = chunk_refs.bytes_by_worker, chunk_refs.ref.chunks
            of_base = f" of a base of {format_shape(chunks.shape)}" if self._view else ""
            rows["size"] = (
                f"{format_bytes(self.nbytes)}{of_base}, in {format_count(chunks.count, 'chunk')} "
                f"on {format_count(len(held), 'worker')}"
            )
        listed = sorted(held.items())[:_LISTED_WORKERS]
        bars = {name: (size / max(1, held.total()), format_bytes(size)) for name, size in listed}
        return notebook.card("Sparse Resident" if self._sparse else "Resident", rows, bars)

    def _chunk_refs(self) -> ChunkRefs | None:
        """Return its chunks, or None if it or a Resident that it is a view of has been freed."""
        base = self._base
        while isinstance(base, Resident):
            base = base._base
        return None if base is None or base.freed else base

    def _operand(self, name: str) -> "ResidentOperand":
        if self._sparse is not None:
            raise InvalidInput(
                f"{name} is a sparse Resident, which can only be the first operand of spmm"
            )
        return operand_of(name, self)

    def _viewed(self, view: View) -> "Resident":
        if self._sparse is not None:
            raise InvalidInput(
                "a sparse Resident has no views; give spmm trans_a=True for its transpose"
            )
        operand = operand_of("this Resident", self)
        of_chunks = view if self._view is None else self._view.then(view)
        if of_chunks is None:
            return Resident(self._session, self._session.keep("reshape", operand), view=view)
        return Resident(self._session, self, view=of_chunks)

    def _place(self) -> Hashable:
        return self._chunk_refs(), self._view or View.whole(self.shape)

    def _values(self) -> HostArray:
        if self._sparse is not None:
            raise InvalidInput("a sparse Resident is not an array; call get().to_dense() on it")
        return np.asarray(self.get())

    def _matmul(self, a: Any, b: Any) -> Any:
        is_sparse = isinstance(a, Resident) and a._sparse is not None
        return self._session.keep_product(
            "spmm" if is_sparse or is_sparse_matrix(a) else "matmul", a, b
        )


def operand_of(name: str, resident: Resident) -> "ResidentOperand":
    """Return a Resident's chunks as the operand `name`. A freed one is refused."""
    session, chunk_refs, view = resident._session, resident._chunk_refs(), resident._view
    if chunk_refs is None:
        raise _freed_error(name, session)
    return ResidentOperand(
        name, session, chunk_refs, () if view is None or view.is_whole else (view,)
    )


def name_and_form_of(resident: Resident) -> tuple[str, Hashable] | None:
    """Return the name of a Resident's chunks and how they are stored and seen, unless it is freed.

    A sparse one is like no other, since its pattern decides the steps.
    """
    if (chunk_refs := resident._chunk_refs()) is None:
        return None
    ref = chunk_refs.ref
    return ref.name, (ref.form, resident._view, ref.name if resident._sparse else None)


def sparse_of(resident: Resident) -> StoredMatrix | None:
    """Return a sparse Resident's matrix without its values, or None for a dense one."""
    return resident._sparse


def pattern_operand_of(resident: Resident, transposed: bool) -> PatternOperand:
    """Return the pattern of a sparse Resident, or of its transpose, as an operand."""
    if transposed not in resident._patterns:
        assert resident._sparse is not None and isinstance(resident._base, ChunkRefs)
        pattern = resident._sparse.pattern_of(transposed)
        owner = Owner(resident._base.ref.name, transposed)
        resident._patterns[transposed] = PatternOperand(pattern, owner=owner)
    return resident._patterns[transposed]


class _FetchingHandle(OperandHandle):
    """Reads a Resident in the client's process, by a `get` for each region."""

    def __init__(self, operand: "ResidentOperand") -> None:
        self._operand = operand

    def read(self, region: Region, target: HostArray) -> None:
        operand, box = self._operand, bounding_box(region)
        part = operand.own_view(View.whole(operand.spec.shape).part(box))
        copy_region(target, operand.session.get(part, None), from_corner(region, box))


class ResidentOperand(Operand):
    """A Resident as a job's input. Of a sparse one it is the array of blocks.

    Each of its `views` is of the one before. Workers read through a single one on their devices,
    and through several by way of the host.
    """

    def __init__(
        self, name: str, session: Any, chunk_refs: ChunkRefs, views: tuple[View, ...] = ()
    ) -> None:
        self.name, self.session, self.chunk_refs, self.views = name, session, chunk_refs, views
        self.location = reduce(location_of_view, views, chunk_refs.location)
        self.spec = Spec(views[-1].shape, chunk_refs.ref.dtype) if views else chunk_refs.spec
        self.transposed = self._seen(chunk_refs.ref).transposed
        self._check_not_freed()

    @property
    def chunks(self) -> Chunks:
        """The chunks in which to fetch it. Those of a view are about as large as its base's."""
        stored, shape, grain = self.chunk_refs.ref.chunks, self.spec.shape, self.location.grain
        if not self.views:
            return stored
        if grain is None or 0 in shape:
            return Chunks.regular(shape, shape)
        elements = math.prod(shape_of(stored.box(0)))
        edges = tuple(map(min, grow_edges(grain, shape, elements // 2), shape))
        return Chunks.regular(shape, shrink_edges(edges, 2 * elements))

    def own_view(self, view: View) -> "ResidentOperand":
        both = self.views[-1].then(view) if self.views else None
        views = (*self.views, view) if both is None else (*self.views[:-1], both)
        views = views[:-1] if views[-1].is_whole else views
        return ResidentOperand(self.name, self.session, self.chunk_refs, views)

    def open(self, writable: bool = False) -> OperandHandle:
        if self.session.closed:
            raise InvalidInput(f"{self.name} is a Resident of a closed engine; put it on another")
        return _FetchingHandle(self)

    @property
    def spans(self) -> Sequence[Span]:
        """The memory and files of its sources, which are read again if it loses a chunk."""
        return list(self.chunk_refs.lineage.spans)

    def files(self) -> list[str]:
        paths = []
        for source, _ in self.chunk_refs.lineage.sources:
            with contextlib.suppress(DistgemmError, OSError):
                paths += operand.files() if (operand := source.recall()) else []
        return paths

    def stamp(self) -> str | None:
        fingerprint = self.chunk_refs.weak.lineage.fingerprint
        return fingerprint and reduce(stamp_of_view, self.views, fingerprint)

    def source(self) -> Source | None:
        """Return a way to have it again once it is freed. Too long a lineage is dropped."""
        session, weak, views = self.session, self.chunk_refs.weak, self.views
        if weak.lineage.depth >= MOST_DEPTH:
            weak = replace(weak, lineage=Lineage(fingerprint=weak.lineage.fingerprint))
        name = "a Resident that it came from"
        return Source(
            lambda: ResidentOperand(name, session, weak.resolve(), views), weak.lineage.depth
        )

    def portable_ref(self) -> OperandRef:
        self._check_not_freed()
        self.session.recompute(self)
        return self._seen(self.chunk_refs.ref)

    @contextlib.contextmanager
    def reserved(self) -> Iterator[None]:
        with self.chunk_refs.reserved():
            self._check_not_freed()
            yield

    @contextlib.contextmanager
    def export(self, export_context: ExportContext, writable: bool = False) -> Iterator[OperandRef]:
        tracker = export_context.tracker
        yield self._seen(tracker.track(partial(tracker.recompute, self.subject, self.chunk_refs)))

    @property
    def subject(self) -> str:
        """The start of an error message about it, which a verb such as "has" continues."""
        return _subject(self.name)

    def _seen(self, ref: OperandRef) -> OperandRef:
        """Return the ref of its chunks as its views show them."""
        return reduce(ViewRef, self.views, ref)

    def _check_not_freed(self) -> None:
        if self.chunk_refs.freed:
            raise _freed_error(self.name, self.session)


def _subject(name: str) -> str:
    return name if " " in name else f"{name} is a Resident that"


def _freed_error(name: str, session: Any) -> InvalidInput:
    how = "was freed when its engine closed" if session.closed else "has been freed"
    return InvalidInput(f"{_subject(name)} {how}; put it or compute it again")


def resident_chunks(spec: Spec, backend: str, workers: int, least: int) -> Chunks:
    """Return the chunks in which `put` keeps an array, at least `least` if its shape allows.

    They are equal slabs along the outermost axes, the same number for each worker that gets any.
    """
    workers = max(1, min(workers, spec.nbytes // _LEAST_SPREAD_BYTES))
    count = round_up(max(least, ceil_div(spec.nbytes, CHUNK_BYTES[backend]), 1), workers)
    if count > 2 * MOST_TASKS:
        raise DoesNotFit(f"a, {spec}, is too large to keep; give it to the operation as it is")
    starts = []
    for length in spec.shape:
        along = min(length, count)
        # Tiles can follow chunks that are all of one length but the last.
        regular = range(0, length, ceil_div(length, along)) if along else ()
        even = (length * number // along for number in range(along))
        starts.append(tuple(regular if len(regular) == along else even))
        count = ceil_div(count, max(1, length))
    return Chunks(spec.shape, tuple(starts))
