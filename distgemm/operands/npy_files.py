"""NumPy's .npy files as operands and as outputs."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from distgemm.core.chunks import Chunks
from distgemm.core.dtypes import Spec
from distgemm.core.errors import InvalidInput, JobFailed
from distgemm.core.geometry import Box
from distgemm.operands.common import updating
from distgemm.operands.common.base import FileOperand, Operand
from distgemm.operands.common.outputs import ReplacingOutput
from distgemm.operands.files import npy, npy_drafts, replacing, signatures
from distgemm.operands.files.replacing import Draft


def matches(path: str, head: bytes) -> bool:
    return head.startswith(np.lib.format.MAGIC_PREFIX)


def open_path(name: str, path: str, member: str) -> Operand:
    """Return the array of a .npy file. It has no name, so `member` must be empty."""
    ref = npy.describe(name, path)
    if member:
        raise InvalidInput(
            f"{name}: {path} is a .npy file, which has no {member!r}; leave that out"
        )
    return FileOperand(ref)


class NpyOutput(ReplacingOutput):
    """A new .npy file in C order."""

    format = "npy"

    def __init__(self, out: Any, given: str, spec: Spec) -> None:
        self.result, self._spec = out, spec
        super().__init__(replacing.check_file("out", given))
        signatures.check_agrees("out", given, signatures.NPY)
        updating.check_finished("out", self.path)
        replacing.check_space(self.path, f"out, {spec},", spec.nbytes)

    def can_resume(self, draft: Draft, written: Iterable[Box]) -> bool:
        return npy_drafts.can_resume(draft, self._spec)

    @contextlib.contextmanager
    def target(self, tiling: Chunks) -> Iterator[Operand]:
        with npy_drafts.create_beside(self.path, self._spec, self.draft) as ref:
            yield FileOperand(ref)
            try:
                self._put_in_place(ref.path)
            except OSError as error:
                problem = replacing.explain_write_error(error)
                raise JobFailed(f"out: {self.path} cannot be written: {problem}") from None

    def _put_in_place(self, partial: str) -> None:
        signatures.check_agrees("out", self.path, signatures.NPY)  # the file may have changed since
        if not self.has_stray_writers:
            self._replace_by(partial)
            return
        # A worker that was given up may still have the file open, and its writes cannot be refused.
        # So a copy of the file becomes the result.
        with replacing.partial_file(self.path) as duplicate:
            shutil.copyfile(partial, duplicate)
            self._replace_by(duplicate)

    def _replace_by(self, partial: str) -> None:
        replacing.sync(partial)  # or a crash could leave holes under the final name
        self.before_replacing(self._remove_earlier)
        os.replace(partial, self.path)

    def _remove_earlier(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path)
        replacing.sync_names(os.path.dirname(self.path))
