"""Whether an output is still what a job would make of today's inputs.

A hidden file beside the output holds the fingerprints of the job, its inputs and its result. It
needs no sync: one that is lost, damaged or out of date matches nothing, and the job runs again.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable
from typing import Any

from distgemm.batch.job_file import Entry
from distgemm.errors import DistgemmError
from distgemm.formats.table import is_url, place_of, resolve
from distgemm.ops.table import OPERATIONS
from distgemm.storage import fingerprints, replacing
from distgemm.storage.origins import stamp_of

FORMAT, VERSION = "distgemm-receipt", 1
_LONGEST_BYTES = 1 << 24
_NO_LINK = os.O_NOFOLLOW | os.O_NONBLOCK


def describe(entry: Entry, check: Callable[[], None] = lambda: None) -> dict[str, Any] | None:
    """The job and its inputs as they are now. None if they could not be recognised again."""
    if any(map(is_url, (entry.out, *entry.paths.values()))):
        return None
    operands = dict(entry.operands)
    for key, path in entry.paths.items():
        operands[key] = _fingerprint(path, key == OPERATIONS[entry.op].sparse, check)
        if not operands[key]:
            return None
    options = {key: str(value) for key, value in entry.options.items()}
    return {"op": entry.op, "operands": operands, "options": options}


def is_current(entry: Entry) -> bool:
    try:
        with open(os.open(_path(entry), os.O_RDONLY | _NO_LINK), "rb") as file:
            found = json.loads(file.read(_LONGEST_BYTES) or b"")
    except (OSError, ValueError, RecursionError):
        return False
    return found is not None and found == _receipt(entry, describe(entry), lambda: None)


def issue(entry: Entry, job: dict[str, Any] | None, check: Callable[[], None]) -> None:
    """`job` is what `describe` gave before the job began."""
    if (receipt := _receipt(entry, job, check)) is None:
        return
    with contextlib.suppress(FileNotFoundError):
        os.unlink(_path(entry))  # so that no link is followed
    with open(_path(entry), "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        json.dump(receipt, file)


def _receipt(entry: Entry, job: dict[str, Any] | None, check: Callable[[], None]) -> Any:
    if job is None or not (out := _fingerprint(entry.out, False, check)):
        return None
    return {"format": FORMAT, "version": VERSION, **job, "out": out}


def _path(entry: Entry) -> str:
    return replacing.hidden_beside(place_of(entry.out), "done")


def _fingerprint(path: str, sparse: bool, check: Callable[[], None]) -> str:
    """Empty if there is none."""
    try:
        if not sparse:
            operand = resolve("it", path)
            found = fingerprints.of(operand, check)
            return found and fingerprints.digest(found, str(operand.spec))
        if not os.path.isfile(path):
            return ""
        with open(path, "rb") as file:
            return stamp_of(path) or hashlib.file_digest(file, "sha256").hexdigest()
    except (DistgemmError, OSError):
        check()
        return ""
