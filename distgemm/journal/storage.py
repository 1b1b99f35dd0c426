"""Where a journal and its job's drafts are kept, and the form that this has for a local path."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from distgemm.core.dtypes import Spec
from distgemm.journal.file import JournalFile, LocalJournalFile
from distgemm.journal.progress import TileProgress
from distgemm.operands.common.base import FileOperand, Operand
from distgemm.operands.common.outputs import ReplacingOutput
from distgemm.operands.files import npy_drafts, replacing
from distgemm.operands.files.replacing import Draft
from distgemm.planning.plan import Plan


class Parts(NamedTuple):
    """The arrays that hold the parts of a split sum: one operand for each part, in each list."""

    to_write: Sequence[Operand]
    to_read: Sequence[Operand]


class Storage(ABC):
    """The hidden files of a job beside its output: the journal, and the drafts.

    The drafts hold the result so far and the parts of a split sum. A `token` is in their names.
    """

    place: str  # the output's path or URL, as messages show it
    format: str  # of the output, as journals record it
    save_seconds: float  # between two saves of the progress

    @abstractmethod
    def open_file(self) -> JournalFile:
        """Open the journal, or create it. Raises `JournalUnavailable` if the job can have none."""

    @abstractmethod
    def start(self, token: str, plan: Plan) -> bool:
        """Have the output use new drafts. Return False if there is no space for the parts."""

    @abstractmethod
    def resume(self, token: str, plan: Plan, progress: TileProgress) -> bool:
        """Have the output use an earlier run's drafts. Return False if they lack its progress."""

    @abstractmethod
    def parts(
        self, token: str, plan: Plan, begun: bool
    ) -> contextlib.AbstractContextManager[Parts]:
        """Yield the drafts of a split sum's parts, which an earlier run may have `begun`."""

    @abstractmethod
    def remove_drafts(self, token: str) -> None:
        """Remove the drafts, ignoring errors. The token is empty if the journal names none."""

    def local_draft(self, token: str) -> str | None:
        """Return the path of the draft that the job created at its start, if that is local."""
        return None

    def sync_draft(self, token: str, plan: Plan) -> None:
        """Make the tiles that have been written durable."""
        return

    def sync_names(self) -> None:
        """Make it durable that the hidden files, or the output, have been created."""
        return


class LocalStorage(Storage):
    """Hidden files in the directory of an output."""

    save_seconds = 0.4

    def __init__(self, output: ReplacingOutput) -> None:
        self._output, self.place, self.format = output, output.path, output.format

    def open_file(self) -> JournalFile:
        return LocalJournalFile.open(self.place)

    def start(self, token: str, plan: Plan) -> bool:
        self._output.draft = Draft(self._path(token, "partial"), False)
        if plan.split is None:
            return True
        needed_bytes = 2 * _parts_spec(plan).nbytes + plan.op.output.nbytes
        return replacing.has_space(os.path.dirname(self.place), needed_bytes)

    def resume(self, token: str, plan: Plan, progress: TileProgress) -> bool:
        draft = Draft(self._path(token, "partial"), plan.split is None)
        if draft.begun:
            is_intact = self._output.can_resume(draft, progress.complete_boxes(0))
        else:
            parts = Draft(self._path(token, "parts"), True)
            is_intact = npy_drafts.can_resume(parts, _parts_spec(plan))
            replacing.remove(draft.path)
        if is_intact:
            self._output.draft = draft
        return is_intact

    @contextlib.contextmanager
    def parts(self, token: str, plan: Plan, begun: bool) -> Iterator[Parts]:
        draft = Draft(self._path(token, "parts"), begun)
        with npy_drafts.create_beside(self.place, _parts_spec(plan), draft) as file:
            layers = list(map(FileOperand, npy_drafts.unstack(file)))
            yield Parts(layers, layers)

    def remove_drafts(self, token: str) -> None:
        for kind in ("partial", "parts") if token else ():
            replacing.discard(self._path(token, kind), self.place)

    def local_draft(self, token: str) -> str | None:
        paths = (self._path(token, kind) for kind in ("parts", "partial"))
        return next(filter(os.path.exists, paths), None)

    def sync_draft(self, token: str, plan: Plan) -> None:
        replacing.sync(self._path(token, "parts" if plan.split else "partial"))

    def sync_names(self) -> None:
        replacing.sync_names(os.path.dirname(self.place))

    def _path(self, token: str, kind: str) -> str:
        """Return the path of the draft of the result ("partial") or of the "parts"."""
        return replacing.hidden_beside(self.place, f"{token}.{kind}")


def _parts_spec(plan: Plan) -> Spec:
    """Return the shape and type of the file that has all parts of a split sum."""
    return Spec((len(plan.parts), *plan.op.output.shape), plan.op.wide_type)
