"""Receipts, which tell whether a finished job can be skipped.

A receipt is a hidden file or object beside each output, with the job's options and the fingerprints
of its inputs and results. It needs no fsync: one that is lost, damaged or out of date matches
nothing, and the job runs again. A `check` argument is called during slow reads, and raises to
cancel them.
"""

import contextlib
import json
import os
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

from distgemm.api.request import Request
from distgemm.batch.entry import Entry, one_or_list
from distgemm.core.errors import DistgemmError, InvalidInput
from distgemm.core.units import printable
from distgemm.journal import upgrade
from distgemm.operands.common import fingerprints
from distgemm.operands.files import replacing
from distgemm.operands.files.objects import Prefix, hidden_beside, is_url
from distgemm.operands.files.store_errors import check_url
from distgemm.operands.places import canonical_path
from distgemm.operands.registry import resolve, resolve_file
from distgemm.operands.shards.matching import map_shards
from distgemm.operands.sparse.stamps import sparse_stamp
from distgemm.ops.registry import OPERATIONS
from distgemm.planning.composite import Composite

FORMAT, VERSION = "distgemm-receipt", 2
_MOST_BYTES = 1 << 24
_NO_LINK = os.O_NOFOLLOW | os.O_NONBLOCK


def describe(
    entry: Entry, temporary: Mapping[str, str], check: Callable[[], None] = lambda: None
) -> dict[str, Any] | None:
    """Return the part of a receipt that describes a job and the present state of its inputs.

    It is None for a job that can have no receipt, because an input has no fingerprint.
    `temporary` has the fingerprints of the temporary results, by the keys of `Entry.paths`.
    """
    operands, paths = dict(entry.operands), entry.paths

    def fingerprint(key: str) -> str:
        is_sparse = key == OPERATIONS[entry.op].sparse
        return temporary[key] if key in temporary else _fingerprint(paths[key], is_sparse, check)

    for name, value in entry.operands.items():
        if name in entry.shards:
            each = map_shards(fingerprint, list(entry.shard_paths(name)), is_url(value.pattern))
            operands[name] = fingerprints.digest(each) if all(each) else ""
        elif name in paths:
            operands[name] = fingerprint(name)
        else:
            continue
        if not operands[name]:
            return None
    options = {key: str(value) for key, value in entry.options.items()}
    return {"op": entry.op, "operands": operands, "options": options}


def temporary_fingerprint(job: dict[str, Any] | None, result: int) -> str:
    """Return the fingerprint of a temporary result, given its number and its job's `describe`."""
    return "" if job is None else fingerprints.digest(json.dumps(job, sort_keys=True), result)


def is_foreign(out: str) -> bool:
    """Return whether something is at this path or URL for which no job has left a receipt."""
    if not is_url(out):
        return os.path.lexists(out) and not os.path.lexists(_path(out))
    try:
        return bool(Prefix.of(out).children()) and not _read_bytes(out)
    except OSError as error:
        raise InvalidInput(f"{out} cannot be read: {error}") from None


def read(entry: Entry) -> dict[str, Any]:
    """Return a job's receipt, or an empty one if it is missing or damaged."""
    try:
        receipt = json.loads(_read_bytes(entry.outs[0]))
    except (OSError, ValueError, RecursionError):
        return {}
    return receipt if isinstance(receipt, dict) else {}


def _read_bytes(out: str) -> bytes:
    if is_url(out):
        folder, name = _object(out)
        return folder.read(name) or b""
    with open(os.open(_path(out), os.O_RDONLY | _NO_LINK), "rb") as file:
        return file.read(_MOST_BYTES)


def is_current(entry: Entry, receipt: dict[str, Any], temporary: Mapping[str, str]) -> bool:
    """Return whether the job, its inputs and its output are still as `receipt` records them."""
    return bool(receipt) and receipt == _receipt(entry, describe(entry, temporary), lambda: None)


def upgraded(
    entry: Entry, receipt: dict[str, Any], request: Request, written: Collection[str]
) -> dict[str, Any]:
    """Return a receipt of version 1 in today's version, or an empty one if the job must run again.

    It warns if the reason is that 0.5.0's result cannot be trusted. `written` names the operands
    that other jobs of the file have made, which no memmap can have changed unnoticed.
    """
    if isinstance(request.op, Composite):  # then the receipt is another job's
        return {}
    # The receipt does not say which back end computed the result, so assume the worse.
    reason = upgrade.why_wrong(request.op, request.inputs(), on_gpus=True)
    receipt = receipt | {"version": VERSION}
    if reason is None and not is_current(entry, receipt, {}):
        return {}
    reason = reason or upgrade.why_incomplete(canonical_path(entry.outs[0]))
    for key in entry.paths.keys() - set(written):
        is_sparse = key == OPERATIONS[entry.op].sparse
        files = [entry.paths[key]] if is_sparse else resolve(key, entry.paths[key]).files()
        reason = reason or upgrade.why_stale(key, files, canonical_path(entry.outs[0]))
    if reason is not None:
        warnings.warn(printable(f"{entry.title} runs afresh, because {reason}"), stacklevel=1)
    return {} if reason else receipt


def issue(entry: Entry, job: dict[str, Any] | None, check: Callable[[], None]) -> None:
    """Write the receipt of a finished job. `job` is what `describe` gave before it began."""
    if (receipt := _receipt(entry, job, check)) is not None:
        write(entry, receipt)


def write(entry: Entry, receipt: dict[str, Any]) -> None:
    for out in entry.outs:
        if is_url(out):
            folder, name = _object(out)
            folder.write(name, json.dumps(receipt).encode())
            continue
        with contextlib.suppress(FileNotFoundError):
            os.unlink(_path(out))  # so that no link is followed
        with open(_path(out), "x") as file:
            json.dump(receipt, file)


def _receipt(entry: Entry, job: dict[str, Any] | None, check: Callable[[], None]) -> Any:
    if job is None or not all(outs := [_fingerprint(out, False, check) for out in entry.outs]):
        return None
    return {"format": FORMAT, "version": VERSION, **job, "out": one_or_list(outs)}


def _path(out: str) -> str:
    return replacing.hidden_beside(canonical_path(out), "done")


def _object(out: str) -> tuple[Prefix, str]:
    """Return the folder and name of the receipt of a job that writes a URL."""
    check_url("out", out)
    folder, _, name = hidden_beside(out, "done").rpartition("/")
    return Prefix.of(folder), name


def sparse_fingerprint(path: str) -> str:
    """Return the fingerprint of a sparse matrix's file."""
    return _fingerprint(path, True, lambda: None)


def _fingerprint(path: str, sparse: bool, check: Callable[[], None]) -> str:
    """Return the fingerprint of the operand or output at `path`, or "" if it has none."""
    try:
        if not sparse:
            operand = resolve_file("it", path)
            fingerprint = operand.fingerprint(check)
            return fingerprint and fingerprints.digest(fingerprint, str(operand.spec))
        return sparse_stamp(path)
    except (DistgemmError, OSError):
        check()
        return ""
