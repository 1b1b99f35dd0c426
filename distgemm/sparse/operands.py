"""The sparse operand of a call, and the arrays through which workers reach it."""

import os
from dataclasses import replace
from typing import Any

import scipy.sparse

from distgemm.dtypes import HostArray
from distgemm.errors import InvalidInput
from distgemm.sparse import conversions, files
from distgemm.sparse.block_ell import BlockEll
from distgemm.sparse.stored import block_edge
from distgemm.storage.operands import ArrayOperand, Operand, as_path
from distgemm.storage.patterns import PatternOperand


def as_block_ell(name: str, value: Any, block_size: Any) -> BlockEll:
    block = None if block_size is None else block_edge(block_size)
    if isinstance(value, str | os.PathLike):
        path = as_path(name, value)
        value = BlockEll._of(files.read(path, f"{name}: {path}", block))
    elif scipy.sparse.issparse(value):
        value = BlockEll._of(conversions.from_scipy(value, block, name))
    if not isinstance(value, BlockEll):
        raise InvalidInput(
            f"{name} is a {type(value).__name__}, but its pattern is needed, even for a plan; give "
            "a BlockEll, a SciPy sparse matrix or a path, or convert it with BlockEll.from_dense"
        )
    if block not in (None, value.block_size):
        raise InvalidInput(
            f"block_size is {block}, but {name} has blocks of {value.block_size}; leave it out, "
            "or convert with BlockEll.from_scipy(a.to_scipy(), block_size)"
        )
    return value


def operands_of(matrix: BlockEll, transposed: bool) -> dict[str, Operand]:
    stored, pattern = matrix._stored, matrix._pattern(transposed)

    def operand(array: HostArray) -> ArrayOperand:
        found = ArrayOperand("a", array)
        if found.file is not None:
            found.file = replace(found.file, modified_ns=stored.modified_ns)
        return found

    arrays = (pattern.starts, pattern.columns, pattern.places)
    indices = [operand(array) for array in arrays if array is not None]
    return {
        "a": operand(stored.multipliable(transposed)),
        "pattern": PatternOperand(pattern, indices),
    }
