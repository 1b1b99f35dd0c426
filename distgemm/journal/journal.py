"""A job's journal, from finding an earlier one to its removal.

Its records are a header, the job with its plan, and then lists of tiles. The header has the token
in the names of the job's drafts: the hidden files that hold the result so far. The job is recorded
only with its first tiles, so a short one pays for neither fingerprints nor syncs.
"""

import contextlib
import logging
import re
import secrets
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from distgemm.core.errors import ClusterLost, DistgemmError, InputChanged, InvalidInput, JobFailed
from distgemm.core.geometry import Shape
from distgemm.core.units import format_count, printable, shown
from distgemm.journal import plans, upgrade
from distgemm.journal.file import JournalFile, JournalUnavailable
from distgemm.journal.progress import TileProgress
from distgemm.journal.several_storages import SeveralStorages
from distgemm.journal.storage import LocalStorage, Parts, Storage
from distgemm.journal.url_storage import UrlStorage
from distgemm.operands.common import fingerprints
from distgemm.operands.common.base import Operand
from distgemm.operands.common.outputs import Output, ReplacingOutput
from distgemm.operands.files import replacing
from distgemm.operands.several_outputs import SeveralOutputs
from distgemm.operands.sparse.pattern_operand import PatternOperand
from distgemm.operands.zarr.urls import ZarrUrlOutput
from distgemm.planning.plan import Plan

_log = logging.getLogger("distgemm")

FORMAT, VERSION = "distgemm-journal", 2
_WORTH_KEEPING_SECONDS = 60.0  # after so long, even a cancelled or failed job keeps its progress


class _Stopped(Exception):
    """The job has ended, and its inputs' fingerprints are no longer wanted."""


def storage_for(output: Output) -> Storage | None:
    """Return where a job with this output keeps its journal, or None if it cannot be resumed."""
    if isinstance(output, SeveralOutputs):
        storages = list(filter(None, map(storage_for, output.outputs)))
        return SeveralStorages(storages) if len(storages) == len(output.outputs) else None
    if isinstance(output, ReplacingOutput):
        return LocalStorage(output)
    return UrlStorage(output) if isinstance(output, ZarrUrlOutput) else None


@contextlib.contextmanager
def open_journal(
    storage: Storage,
    plan: Plan,
    inputs: Sequence[Operand],
    options: Mapping[str, Any],
    check: Callable[[], None],
    on_kept: Callable[[], None],
) -> Iterator["Journal | None"]:
    """Yield the journal of a job, resumed if possible, or None if the job cannot have one.

    `options` are the call's options that are not part of the operation. `check` raises if the job
    is cancelled. In the end the journal is removed, unless a failed job's progress is kept, and
    then `on_kept` is called.
    """
    try:
        file = storage.open_file()
    except JournalUnavailable as reason:
        _warn(f"{storage.place} is written without a journal, because {reason}")
        yield None
        return
    try:
        journal = Journal(file, storage, plan, inputs, options)
        usable = journal.begin(check)
    except BaseException:
        file.close(remove=file.is_empty)
        raise
    try:
        yield journal if usable else None
    except BaseException as error:
        if journal.close(error):
            on_kept()
            if isinstance(error, JobFailed):
                error.args = (f"{error}; its progress is saved, so run it again to go on",)
        raise
    journal.close(None)


class Journal:
    """The durable record of a job that writes a path or a URL.

    After `begin`, `plan` is the plan to follow, which is the earlier run's if the job is resumed,
    and `progress` has the tiles that are complete already.
    """

    def __init__(
        self,
        file: JournalFile,
        storage: Storage,
        plan: Plan,
        inputs: Sequence[Operand],
        options: Mapping[str, Any],
    ) -> None:
        self.plan, self.progress = plan, TileProgress(plan)
        self._file, self._storage, self._inputs = file, storage, inputs
        self._job = {
            "operation": plan.op.describe(),
            "options": {**options, "backend": plan.hardware.backend, "format": storage.format},
        }
        self._token, self._version, self._fingerprints = "", VERSION, list[str]()
        self._resumed = False
        self._recorded = False  # whether the file has the job's record, and so can be resumed
        self._broken = False  # whether saving has been given up
        self._failure: JobFailed | None = None
        self._began = time.monotonic()

    def parts(self) -> contextlib.AbstractContextManager[Parts]:
        """Return a context with the drafts that hold the parts of a split sum."""
        return self._storage.parts(self._token, self.plan, self._resumed)

    def begin(self, check: Callable[[], None]) -> bool:
        """Resume the recorded job, or else start afresh. Return whether either worked."""
        records, is_empty = self._file.records(), self._file.is_empty
        self._read_header(next(records, None))
        if not is_empty and not self._token:
            _warn(f"{self._storage.place} is started afresh, because its journal is damaged")
        elif self._token and (job := next(records, None)) is not None:
            if (reason := self._resume(job, records, check)) is None:
                return True
            _warn(f"{self._storage.place} is started afresh, because {reason}")
        return self._start_afresh()

    def _read_header(self, header: Any) -> None:
        """Take the token and the version from the first record, if that is valid."""
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            return
        if header.get("version") not in (1, VERSION):
            raise InvalidInput(
                f"out: {self._file.path} is a journal of format {shown(header.get('version'))}, "
                f"and this distgemm reads up to {VERSION}; upgrade it, or delete that file"
            )
        if re.fullmatch("[0-9a-f]{12}", str(header.get("draft"))):
            self._token, self._version = header["draft"], header["version"]

    def _start_afresh(self) -> bool:
        """Write a new header. Return False if that fails, or if the disk has no space for parts."""
        self._storage.remove_drafts(self._token)
        self._token = secrets.token_hex(6)
        try:
            self._file.clear()
            self._file.append({"format": FORMAT, "version": VERSION, "draft": self._token})
        except OSError as error:
            _warn(f"{self._storage.place} is written without a journal: {error.strerror or error}")
            return False
        return self._storage.start(self._token, self.plan)

    @contextlib.contextmanager
    def saving(self, chunk_shape: Shape | None) -> Iterator[None]:
        """Save the tiles that `progress` is told of, on another thread, until the block ends.

        `chunk_shape` is that of the output, if it is stored in chunks.
        """
        self.progress.chunk_shape, ended = chunk_shape, threading.Event()

        def check() -> None:
            if ended.is_set():
                raise _Stopped

        def save() -> None:
            with contextlib.suppress(_Stopped):
                while not ended.wait(self._storage.save_seconds):
                    self._save(check)

        thread = threading.Thread(target=save, name="distgemm-journal", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
        if self._failure is not None:
            raise self._failure

    def close(self, error: BaseException | None) -> bool:
        """End the job, which failed with `error` if any. Return whether its progress is kept."""
        interrupted = isinstance(error, SystemExit | ClusterLost)
        long = self._resumed or time.monotonic() - self._began > _WORTH_KEEPING_SECONDS
        keeps = error is not None and not isinstance(error, InputChanged) and (interrupted or long)
        try:
            if keeps:
                self._save(lambda: None)
            elif error is None and self._recorded:  # or a crash could lose both result and journal
                self._storage.sync_names()
        finally:
            keeps = (keeps and self._recorded) or not self._file.is_held
            is_removed = False
            try:
                if not keeps:
                    self._storage.remove_drafts(self._token)
                    is_removed = True
            finally:  # after a signal the file stays, so that the next job removes the rest
                self._file.close(remove=is_removed)
        return keeps

    def _resume(self, job: Any, records: Iterator[Any], check: Callable[[], None]) -> str | None:
        """Adopt the earlier run's plan, tiles and drafts. Return why not, if that fails."""
        fresh = self.plan
        pattern = next((x.pattern for x in self._inputs if isinstance(x, PatternOperand)), None)
        try:
            if job["operation"] != self._job["operation"]:
                return "the operation, its shapes or its options have changed"
            if changed := [k for k, v in self._job["options"].items() if job["options"][k] != v]:
                return f"its {changed[0]} has changed"
            plan, earlier = plans.from_record(job["plan"], fresh, pattern), list(job["inputs"])
            progress = TileProgress(plan)
            for record in records:
                for part, numbers in record["tiles"]:
                    progress.complete[part].update(map(int, numbers))
        except (ValueError, LookupError, TypeError, ArithmeticError, AssertionError):
            return "its journal is damaged"
        if (reason := self._why_outdated(earlier, check)) is not None:
            return reason
        if not plan.schedule.suit(fresh.hardware.capabilities):
            return "these workers cannot follow its plan"
        if not self._storage.resume(self._token, plan, progress):
            return "its partial result is gone or damaged"
        self.plan, self.progress = plan, progress
        self._resumed = self._recorded = True
        done = format_count(progress.complete_count, "tile")
        _log.info("%s is resumed after %s", printable(self._storage.place), done)
        return None

    def _why_outdated(self, earlier: list[Any], check: Callable[[], None]) -> str | None:
        """Return why the tiles of a run with the `earlier` fingerprints are of no use, or None."""
        op, inputs, is_old = self.plan.op, self._inputs, self._version == 1
        on_gpus = self.plan.hardware.backend == "cuda"
        if is_old and (reason := upgrade.why_wrong(op, inputs, on_gpus)):
            return reason
        self._fingerprints = current = fingerprints.of_all(inputs, check)
        for port, operand, now, before in zip(op.inputs, inputs, current, earlier, strict=False):
            if is_old and (old_form := upgrade.as_in_version_1(operand)) is not operand:
                now = old_form.fingerprint(check)
            if not now or now != before:
                return f"the operand {port.name} has changed"
        if is_old and (draft := self._storage.local_draft(self._token)) is not None:
            for port, operand in zip(op.inputs, inputs, strict=True):
                if reason := upgrade.why_stale(port.name, operand.files(), draft):
                    return reason
        return None

    def _save(self, check: Callable[[], None]) -> None:
        """Record the newly completed tiles.

        They are listed before the data is synced and recorded after it, so that the journal never
        names a tile that a crash could lose.
        """
        if self._broken or not self._file.is_held:
            return
        if not self._fingerprints:
            try:
                self._fingerprints = fingerprints.of_all(self._inputs, check)
            except (DistgemmError, OSError):  # the job itself meets this, and reports it
                self._fingerprints = [""]
        self._broken = not all(self._fingerprints)
        if self._broken or not (tiles := self.progress.take_completed()):
            return
        self._broken = True  # until all has gone well
        try:
            self._storage.sync_draft(self._token, self.plan)
        except OSError as error:  # which no later sync would report again
            problem = replacing.explain_write_error(error)
            self._failure = JobFailed(f"out: {self._storage.place} cannot be written: {problem}")
            return
        try:
            if not self._recorded:
                self._storage.sync_names()
                record = {"inputs": self._fingerprints, "plan": plans.to_record(self.plan)}
                self._file.append(self._job | record)
            self._file.append({"tiles": tiles})
            self._file.sync()
        except OSError as error:
            problem = error.strerror or str(error)
            _log.warning("%s cannot be written: %s", printable(self._file.path), problem)
            return
        self._recorded, self._broken = True, False


def _warn(message: str) -> None:
    warnings.warn(printable(message), stacklevel=2)
