"""Whether a journal or a receipt of version 1 can be trusted.

Version 2 has the same keys. But distgemm 0.5.0, which wrote version 1, could compute wrong numbers,
and recognised a file by timestamps that a write need not change. A job that may be affected by
either runs afresh.
"""

import contextlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from distgemm.backends.capabilities import GPU_CAPABILITIES
from distgemm.core import dtypes
from distgemm.core.geometry import shape_of, split
from distgemm.core.locations import MemoryKind
from distgemm.operands.common.base import Operand
from distgemm.operands.common.wrapping import Wrapper
from distgemm.operands.files import file_systems
from distgemm.operands.files.objects import is_url
from distgemm.operands.sparse.pattern_operand import PatternOperand
from distgemm.operands.zarr.outputs import lacks_chunks
from distgemm.planning.op import Op
from distgemm.transport.handle import OperandHandle

# Linux writes a dirty page back within 35 s, and then a write through a mapping moves the times.
_DIRTY_SECONDS = 60
_LONGEST_UNSPLIT_SUM = 32  # see `Defects.spares`
_SCANNED_ELEMENTS = 1 << 22
_RELEASE = "distgemm 0.5.0"


def as_in_version_1(operand: Operand) -> Operand:
    """Return the operand in a form that has the fingerprint which version 1 recorded for it."""
    if isinstance(operand, PatternOperand):
        return PatternOperand(replace(operand.pattern, has_fill_in=False))
    return _KnownByValues(operand) if is_url(operand.place or "") else operand


class _KnownByValues(Wrapper):
    """An array at a URL, which version 1 recognised by a hash of its values."""

    def stamp(self) -> None:
        return None

    def open(self, writable: bool = False) -> OperandHandle:
        return self.inner.open()


def why_wrong(op: Op, inputs: Sequence[Operand], on_gpus: bool) -> str | None:
    """Return why the result that 0.5.0 computed from these inputs may be wrong, or None."""
    for port, operand in zip(op.inputs, inputs, strict=True):
        if operand.is_decoded:
            return f"{_RELEASE} did not decode the operand {port.name} by its attributes"
    has_long_sums = on_gpus and op.depth > _LONGEST_UNSPLIT_SUM
    if has_long_sums and op.method(GPU_CAPABILITIES).factor in dtypes.HALVES:
        return f"on GPUs, {_RELEASE} could lose the end of a sum of 16-bit products"
    has_fill_in = any(isinstance(x, PatternOperand) and x.pattern.has_fill_in for x in inputs)
    if has_fill_in and not _is_finite(inputs[1]):
        return f"{_RELEASE} multiplied NaN or Inf by zeros that the sparse matrix does not store"
    return None


def why_incomplete(output: str) -> str | None:
    """Return why the result that 0.5.0 has put in place at this path is not whole, or None."""
    if lacks_chunks(output):
        return f"{_RELEASE} left its result without some chunks, which read as zeros"
    return None


def why_stale(name: str, files: Iterable[str], output: str) -> str | None:
    """Return why 0.5.0 may have missed a change to the operand `name`, or None.

    `files` hold that operand. `output` is the file or directory that the job created at its start.
    """
    began = file_systems.birth_seconds(os.fsencode(output)) or 0
    if any(_may_have_been_dirty(path, began) for path in files):
        return (
            f"the operand {name} was written just before the job began, and {_RELEASE} could not "
            "notice a further change through a memmap"
        )
    return None


def _may_have_been_dirty(path: str, began: int) -> bool:
    """Whether the file may have had dirty pages at the time `began`.

    That matters only on a local disk: a file server updates the timestamps itself, and a file in
    memory was recognised by its values.
    """
    with open(path, "rb") as file:
        kind, status = file_systems.kind_of(file.fileno()), os.fstat(file.fileno())
    is_local_disk = kind in file_systems.UNSHARED - file_systems.IN_MEMORY
    return is_local_disk and status.st_ctime > began - _DIRTY_SECONDS


def _is_finite(operand: Operand) -> bool:
    """Whether it is known to have no NaN or Inf. A resident one cannot be read here to tell."""
    if dtypes.is_integer(operand.spec.dtype) or not operand.spec.nbytes:
        return True
    if operand.location.memory_kind is MemoryKind.RESIDENT:
        return False
    with contextlib.closing(operand.open()) as handle:
        for box in split(operand.spec.shape, _SCANNED_ELEMENTS):
            handle.read(box, values := np.empty(shape_of(box), operand.spec.dtype))
            if not np.isfinite(values).all():
                return False
    return True
