"""The journal and drafts of a job that writes a URL.

They lie in the store, beside the output, so that the job can go on from any host. An object is
durable once its write has returned, so nothing needs a sync.
"""

import contextlib
import io
from collections.abc import Iterator
from typing import IO

from distgemm.core.dtypes import Spec
from distgemm.core.urls import without_secrets
from distgemm.journal.file import BUSY, JournalFile, JournalUnavailable, sole_writer
from distgemm.journal.progress import TileProgress
from distgemm.journal.storage import Parts, Storage
from distgemm.operands.files.replacing import Draft
from distgemm.operands.files.writers import Writer
from distgemm.operands.zarr.drafts import failing
from distgemm.operands.zarr.url_drafts import UrlDraft, UrlDrafts
from distgemm.operands.zarr.urls import ZarrUrlOutput
from distgemm.planning.plan import Plan

_JOURNAL = "journal"
_PARTS_FORMAT = 3  # of Zarr


class UrlStorage(Storage):
    """Objects under `.NAME.drafts`. Each part of a split sum is a Zarr array there."""

    save_seconds = 1.0  # Google's store takes one write a second to an object

    def __init__(self, output: ZarrUrlOutput) -> None:
        self._output, self._drafts = output, output.drafts
        self.place, self.format = without_secrets(output.result), f"zarr{output.zarr_format}"

    def open_file(self) -> JournalFile:
        with contextlib.ExitStack() as held, self._output.first_writes():
            self._drafts.recover()
            if (writer := sole_writer(self._drafts.writers, held)) is not None:
                stored = self._drafts.root.read(_JOURNAL) or b""
                return _JournalObject(self._drafts, stored, writer, held.pop_all())
        raise JournalUnavailable(BUSY)

    def start(self, token: str, plan: Plan) -> bool:
        self._output.draft = Draft(f"{token}.partial", False)
        return True

    def resume(self, token: str, plan: Plan, progress: TileProgress) -> bool:
        name = f"{token}.partial"
        with failing(self.place):
            if plan.split is None:
                drafts = [self._output.draft_called(name, plan.tiling)]
            else:
                drafts = self._part_drafts(token, plan)
                self._drafts.discard([name])
            is_intact = all(x.holds(progress.complete_boxes(n)) for n, x in enumerate(drafts))
        if is_intact:
            self._output.draft = Draft(name, plan.split is None)
        return is_intact

    @contextlib.contextmanager
    def parts(self, token: str, plan: Plan, begun: bool) -> Iterator[Parts]:
        with failing(self.place):
            drafts = self._part_drafts(token, plan)
            for draft in () if begun else drafts:
                draft.begin()
            to_read = [draft.reader() for draft in drafts]
        yield Parts([x.writer(y.tiling) for x, y in zip(drafts, plan.parts, strict=True)], to_read)
        with failing(self.place):
            for draft in drafts:
                draft.check_filled()

    def remove_drafts(self, token: str) -> None:
        """Remove those of any token: a job that is killed before its first save names none."""
        with contextlib.suppress(OSError):
            self._drafts.discard(self._drafts.journaled_names())

    def _part_drafts(self, token: str, plan: Plan) -> list[UrlDraft]:
        """Return the array of each part. All have one shape of chunks, as `TileProgress` needs."""
        spec, tiling = Spec(plan.op.output.shape, plan.op.wide_type), plan.parts[0].tiling
        urls = (self._drafts.url_of(f"{token}.parts/{n}") for n in range(len(plan.parts)))
        return [UrlDraft(url, spec, tiling, _PARTS_FORMAT) for url in urls]


class _JournalObject(JournalFile):
    """A journal in an object. That cannot be appended to, so each `sync` writes all of it."""

    def __init__(
        self, drafts: UrlDrafts, stored: bytes, writer: Writer, held: contextlib.ExitStack
    ) -> None:
        super().__init__(without_secrets(drafts.url_of(_JOURNAL)), held)
        self._drafts, self._writer, self._data = drafts, writer, bytearray(stored)

    @property
    def is_held(self) -> bool:
        try:
            return self._drafts.writers.prefix.read(self._writer.name) is not None
        except OSError:
            return False

    @property
    def is_empty(self) -> bool:
        return not self._data

    def sync(self) -> None:
        self._drafts.root.write(_JOURNAL, bytes(self._data))

    def _reading(self) -> IO[bytes]:
        return io.BytesIO(self._data)

    def _truncate(self) -> None:
        if self._data:
            self._drafts.root.remove([_JOURNAL])
        self._data.clear()

    def _write(self, line: bytes, offset: int) -> None:
        self._data[offset:] = line

    def _release(self, remove: bool) -> None:
        with contextlib.suppress(OSError):
            self._drafts.root.remove([_JOURNAL] * remove)
