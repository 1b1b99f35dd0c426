"""A call's arguments, checked and sorted into an operation, its operands and its options."""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import Any, cast

import numpy as np

from distgemm.api import aliases
from distgemm.api.arrays import ViewableArray, operand_of_array
from distgemm.api.options import RUN_OPTIONS
from distgemm.api.resident import (
    Resident,
    ResidentOperand,
    operand_of,
    pattern_operand_of,
    sparse_of,
)
from distgemm.core import limits
from distgemm.core.dtypes import BOOL, HostArray, Spec
from distgemm.core.errors import InvalidInput
from distgemm.core.events import OperandInfo
from distgemm.core.locations import Location, Locations
from distgemm.core.units import MiB, nearest, parse_count, shown
from distgemm.core.urls import without_secrets
from distgemm.operands.common import snapshots
from distgemm.operands.common.allocation import check_lists
from distgemm.operands.common.base import Operand
from distgemm.operands.common.outputs import Output
from distgemm.operands.common.unsupported import SparseInput
from distgemm.operands.dask_arrays import DaskOperand
from distgemm.operands.registry import resolve, resolve_output
from distgemm.operands.several_outputs import SeveralOutputs, one_for_each
from distgemm.operands.sparse.pattern import Pattern, SparseSpec
from distgemm.operands.sparse.stored import StoredMatrix, is_sparse_matrix, stored_of
from distgemm.ops.common.operation import Operation
from distgemm.ops.registry import operation
from distgemm.planning.composite import Composite
from distgemm.planning.op import Op, Port
from distgemm.planning.plan import MOST_TASKS

PLAIN_TYPES = frozenset([type(None), bool, int, float, complex, str])
_MOST_READ_BYTES = 64 * MiB  # of an operand whose values decide the `Op`, which refuses any larger


@dataclass(frozen=True)
class Request:
    """A checked call: the `Op` to compute, its operands, and its other arguments."""

    op: Op | Composite
    specs: Mapping[str, Spec]  # of every operand that was given
    operands: Mapping[str, Operand]  # those that came with data, and not as a Spec
    keywords: Mapping[str, Any]  # all arguments but the operands
    tasks: int  # the least number
    paths: Mapping[str, str] = field(default_factory=dict)  # of operands and results, if paths
    unread: tuple[str, ...] = ()  # the operands whose values decide the `Op`, but came as a Spec
    is_special: bool = False  # whether other operands of the same specs may need another `Op`

    @property
    def name(self) -> str | None:
        name: str | None = self.keywords.get("name")  # a job file's default is `out`, perhaps a URL
        return name and without_secrets(name)

    @property
    def progress(self) -> bool | None:
        return self.keywords.get("progress")

    @property
    def keeps(self) -> bool:
        return bool(self.keywords.get("keep"))

    @property
    def verifies(self) -> bool:
        return bool(self.keywords.get("verify"))

    @property
    def is_lazy(self) -> bool:
        """Whether the result is a Dask array."""
        placed = self.keeps or self.keywords.get("out") is not None
        return not placed and any(isinstance(x, DaskOperand) for x in self.operands.values())

    @property
    def intermediate_bytes(self) -> int:
        """The most that the results of the earlier stages take on the workers at one time."""
        return self.op.intermediate_bytes if isinstance(self.op, Composite) else 0

    @cached_property
    def results(self) -> dict[str, Spec]:
        """The shape and type of each result. A single one is called "out"."""
        several = {result.name: result.spec for result in self.op.results}
        return several or {"out": Spec(self.op.output.shape, self.op.output.dtype)}

    @cached_property
    def residents(self) -> list[ResidentOperand]:
        return residents_in(self.operands.values())

    @property
    def pattern(self) -> Pattern | None:
        """The sparse operand's pattern, transposed if the operation transposes it."""
        sparse = self.sparse_spec
        return None if sparse is None else sparse.pattern(self.op.transposes_sparse)

    @property
    def sparse_spec(self) -> SparseSpec | None:
        return next((spec for spec in self.specs.values() if isinstance(spec, SparseSpec)), None)

    def locations(self, result: Location) -> Locations:
        """Return where the operands are, together with the given place of the result."""
        inputs = ((name, operand.location) for name, operand in self.operands.items())
        return Locations((*inputs, (self.op.output.name, result)), independent_tiles=self.is_lazy)

    def operand_infos(self, locations: Locations) -> list[OperandInfo]:
        """Return what the dashboard shows of each operand, and then of each result."""
        described = [(key, spec, locations[key]) for key, spec in self.specs.items()]
        described += [(key, spec, locations["out"]) for key, spec in self.results.items()]
        return [operand_info(key, x, place, self.paths.get(key)) for key, x, place in described]

    def inputs(self) -> list[Operand]:
        """Return the operands that the `Op` reads, in its order. A Spec among them is refused."""
        for name in (*(port.name for port in self.op.inputs), *self.unread):
            if name not in self.operands:
                raise InvalidInput(
                    f"{name} is a Spec, which holds no data; give an array or a path"
                )
        return [self.operands[port.name] for port in self.op.inputs]

    def snapshots(self, output: Output | None, deferred: bool = False) -> list[Operand]:
        """Return the `inputs`, copied or guarded so that a job sees the values that they have now.

        A `deferred` job runs after its call has returned.
        """
        named = zip((port.name for port in self.op.inputs), self.inputs(), strict=True)
        if self.is_lazy:
            return [snapshots.for_lazy_result(name, operand) for name, operand in named]
        written = () if output is None else output.written_spans
        return [snapshots.for_job(name, operand, deferred, written) for name, operand in named]

    def output(self) -> Output:
        """Check `out` and return where the result goes. Without it, the operands' kind decides."""
        out, zarr_format = self.keywords.get("out"), self.keywords.get("zarr_format")
        read = [self.operands[p.name] for p in self.op.inputs if p.name in self.operands]
        operands = list(self.operands.values()) if out is None else read
        if self.op.results:
            return SeveralOutputs(out, self.op.results, operands, zarr_format)
        return resolve_output(out, self.results["out"], operands, zarr_format)


def make_request(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Request:
    """Check a call of the operation `name`, or raise InvalidInput.

    Of dense operands it reads shapes and types only, but for an operation's `read_operands`.
    """
    entry, arguments, keywords = _entry_for(operation(name), arguments, keywords)
    given, options = _bind(entry, arguments, keywords)
    specs: dict[str, Spec] = {}
    operands: dict[str, Operand] = {}
    matrix = None
    for key, value in given.items():
        if key == entry.sparse:
            matrix = _sparse_matrix(key, value, options.get("block_size"))
            specs[key] = SparseSpec(matrix)
        elif isinstance(value, Spec):
            limits.check_shape(key, value.shape, limits.PLANNED)
            specs[key] = value
        else:
            check_lists(key, value)
            value = entry.fit_literal(key, value, specs, options.get("out_dtype"))
            operands[key] = resolve_operand(key, value)
            specs[key] = operands[key].spec

    _check_options(options)
    unread = tuple(key for key in entry.read_operands if key not in operands)
    values = {key: _values_of(operands.pop(key)) for key in entry.read_operands if key in operands}
    general = _build_op(entry, {**specs, **values}, options)
    op = _for_aliases(entry, general, given, operands)
    if entry.sparse is not None and matrix is not None:
        operands |= _sparse_operands(entry.sparse, given[entry.sparse], matrix, op)
    tasks = options.get("tasks")
    least_tasks = 1 if tasks is None else parse_count("tasks", tasks, most=MOST_TASKS)
    paths = {
        key: os.fsdecode(value)
        for key, value in (*given.items(), *outs_by_name(entry, options.get("out")).items())
        if isinstance(value, str | os.PathLike)
    }
    is_special = bool(entry.read_operands) or op is not general
    return Request(op, specs, operands, options, least_tasks, paths, unread, is_special)


def outs_by_name(entry: Operation, out: Any) -> dict[str, Any]:
    """Return the option `out` under the name of each result that it is for."""
    if not entry.results:
        return {"out": out}
    return dict(zip(entry.results, one_for_each(out, entry.results), strict=True))


def residents_in(operands: Iterable[Operand]) -> list[ResidentOperand]:
    """Return the Residents among these operands, and in the graphs of Dask arrays among them."""
    read = (y for x in operands for y in (x.residents if isinstance(x, DaskOperand) else [x]))
    return [operand for operand in read if isinstance(operand, ResidentOperand)]


def resolve_operand(name: str, value: Any) -> Operand:
    """Return the argument `name` as a dense operand. It may be a Resident or an opened file."""
    if isinstance(value, Operand):  # one that an earlier call has resolved
        return value
    if isinstance(value, ViewableArray):
        return operand_of_array(name, value)
    return resolve(name, value)


def resolve_if_dense(name: str, value: Any) -> Operand | None:
    """Return the argument `name` as a dense operand, or None if it is a sparse matrix or file."""
    if is_sparse_matrix(value):
        return None
    try:
        return resolve_operand(name, value)
    except SparseInput:
        return None


def operand_info(
    name: str, spec: Spec | Port, location: Location, path: str | None = None
) -> OperandInfo:
    """Return what the dashboard shows of an operand or a result."""
    dtype, memory_kind = _dtype_name(spec.dtype), "file" if path else location.memory_kind.value
    return OperandInfo(name=name, shape=spec.shape, dtype=dtype, memory_kind=memory_kind, path=path)


_dtype_name = cache(str)  # NumPy takes microseconds over it


def _entry_for(
    entry: Operation, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[Operation, Sequence[Any], Mapping[str, Any]]:
    """Return the entry for this many operands, and the call with any leading option by keyword."""
    if entry.split_arguments and entry.leading_option and entry.leading_option not in keywords:
        leading, arguments = entry.split_arguments(arguments)
        keywords = {**keywords, entry.leading_option: leading}
    if entry.is_variadic:
        named = entry.with_operands(len(arguments) + len(keywords)).operands.keys() & keywords
        entry = entry.with_operands(len(arguments) + len(named))
    return entry, arguments, keywords


def _bind(
    entry: Operation, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Sort a call's arguments into the operands that are given, in order, and all the others."""
    name, names = entry.name, entry.operands
    valid = (*names, *entry.keywords, *RUN_OPTIONS, "tasks")
    for key in keywords:
        if key not in valid:
            raise InvalidInput(f"{name} has no argument {shown(key)}; {nearest(key, valid)}")
    by_position = (*entry.positional_operands, *entry.positional_options)
    positional = dict(zip(by_position, arguments, strict=False))
    if len(arguments) > len(by_position) or positional.keys() & keywords.keys():
        raise InvalidInput(
            f"{name} takes {', '.join(by_position)} by position, each once; "
            "give every other argument by keyword"
        )
    keywords, given = {**keywords, **positional}, {}
    for key in names:
        if (value := keywords.get(key)) is not None:
            given[key] = value
        elif names[key]:
            raise InvalidInput(f"{name} needs the operand {key}; give an array or a path")
    return given, {key: value for key, value in keywords.items() if key not in names}


def _build_op(
    entry: Operation, specs: Mapping[str, Spec | HostArray], options: Mapping[str, Any]
) -> Op | Composite:
    """Have the operation check its shapes and parameters, and return its `Op`."""
    parameters = {key: options[key] for key in entry.keywords if key in options}
    made: list[Op | Composite] = []
    if not entry.read_operands and are_plain(parameters.values()):
        made = _ops_made_for(
            entry.build, *specs, *map(_fields_of, specs.values()), repr(parameters)
        )
    if not made:
        made.append(entry.build(**specs, **parameters))
    op = made[0]
    limits.check_shape("the result", op.output.shape, limits.PLANNED)
    if options.get("verify") and entry.checker is None:
        raise InvalidInput(f"{entry.name} has no check for its tiles; leave verify out")
    if options.get("verify") and op.output.dtype == BOOL:
        raise InvalidInput(
            "verify checks sums, which a bool result does not keep; leave it out, or give "
            "out_dtype int32 to count the true terms"
        )
    return op


@lru_cache(maxsize=64)
def _ops_made_for(*call: Hashable) -> list[Op | Composite]:
    """Return the list that has a call's `Op`, or is still empty. Loops repeat their calls."""
    return []


def _fields_of(spec: Any) -> Hashable:
    """Return what makes two specs equal, without the matrix that a sparse one keeps alive."""
    return tuple(map(vars(spec).get, spec.__dataclass_fields__))


def are_plain(values: Iterable[object]) -> bool:
    """Whether the `repr` of these values says all there is to know of them."""
    return all(type(x) in PLAIN_TYPES or (type(x) is tuple and are_plain(x)) for x in values)


def _for_aliases(
    entry: Operation, op: Any, given: Mapping[str, Any], operands: Mapping[str, Operand]
) -> Op | Composite:
    """Return the operation's own `Op` for two factors that are one matrix, or else `op`."""
    a, b = (port.name for port in op.inputs[:2]) if entry.of_one_matrix else ("", "")
    if entry.of_one_matrix and a in operands and b in operands:
        for is_alike in aliases.orientations(given[a], operands[a], given[b], operands[b]):
            if (special := entry.of_one_matrix(op, is_alike)) is not op:
                return cast(Op, special)
    return cast(Op | Composite, op)


def _values_of(operand: Operand) -> HostArray | Spec:
    """Return the values of a small operand, or else its Spec."""
    if operand.spec.nbytes > _MOST_READ_BYTES:
        return operand.spec
    return np.asarray(operand.load())


def _sparse_matrix(name: str, value: Any, block_size: Any) -> StoredMatrix:
    """Return the sparse argument `name`, converted if need be. A Resident's has no values."""
    if isinstance(value, Resident) and (matrix := sparse_of(value)) is not None:
        if block_size not in (None, matrix.block_size):
            spec = SparseSpec(matrix)
            raise InvalidInput(f"block_size does not match {name}, {spec}; leave it out")
        return matrix
    from distgemm.operands.sparse.operands import as_block_ell  # SciPy is slow to load

    return stored_of(as_block_ell(name, value, block_size))


def _sparse_operands(
    name: str, value: Any, matrix: StoredMatrix, op: Op | Composite
) -> dict[str, Operand]:
    """Return the two inputs that a sparse argument becomes: its values and its pattern."""
    if isinstance(value, Resident):
        blocks = operand_of(name, value)
        return {name: blocks, "pattern": pattern_operand_of(value, op.transposes_sparse)}
    from distgemm.operands.sparse.operands import spmm_operands

    return spmm_operands(matrix, op.transposes_sparse)


def _check_options(options: Mapping[str, Any]) -> None:
    """Check the `RUN_OPTIONS`, but for `out`, which `Request.output` checks."""
    if not isinstance(options.get("name"), str | None):
        raise InvalidInput(f"name is {shown(options['name'])}; give a string")
    for key in ("progress", "keep", "verify"):
        if not isinstance(options.get(key), int | np.bool_ | None):
            raise InvalidInput(f"{key} is {shown(options[key])}; give True, False or None")
    if options.get("keep") and options.get("out") is not None:
        raise InvalidInput(
            "keep and out are both given; give one, or call get(out) on the Resident"
        )
    if options.get("zarr_format") is not None:
        parse_count("zarr_format", options["zarr_format"], least=2, most=3)
