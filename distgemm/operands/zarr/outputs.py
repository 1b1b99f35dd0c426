"""A new Zarr array in a local directory, as the output of a job."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from distgemm.core import signals
from distgemm.core.chunks import Chunks
from distgemm.core.dtypes import Spec
from distgemm.core.errors import InvalidInput
from distgemm.core.geometry import Box
from distgemm.operands.common import updating
from distgemm.operands.common.base import Operand
from distgemm.operands.common.outputs import ReplacingOutput
from distgemm.operands.files import access, replacing, signatures
from distgemm.operands.files.objects import Prefix
from distgemm.operands.files.origins import Origin
from distgemm.operands.files.replacing import Draft
from distgemm.operands.zarr import drafts, groups, paths, stores
from distgemm.operands.zarr.arrays import require_zarr, with_store
from distgemm.operands.zarr.drafts import ZarrDraft, failing
from distgemm.operands.zarr.nodes import Node
from distgemm.operands.zarr.stores import ANY_CHUNK, DOCUMENTS, METADATA, store_at

_BEING_WRITTEN = ".partial"  # Zarr's ending for a chunk that it has not yet renamed


class ZarrDirectoryOutput(ReplacingOutput):
    """A new Zarr array that is written in a hidden directory, and then replaces `path`."""

    def __init__(self, out: Any, given: str, spec: Spec, zarr_format: int | None) -> None:
        self.result, self._spec = out, spec
        require_zarr(f"out: {given}")
        super().__init__(replacing.check_writable("out", given.rstrip("/") or given))
        self._groups = groups.groups_above(self.path)
        updating.check_finished("out", self.path)
        if (earlier := self._earlier()) is None:
            signatures.check_name("out", given.rstrip("/"), signatures.ZARR)
        self._format = groups.format_of(given, zarr_format, self._groups, earlier)
        self.format = f"zarr{self._format}"
        replacing.check_space(self.path, f"out, {spec},", spec.nbytes)

    def can_resume(self, draft: Draft, written: Iterable[Box]) -> bool:
        new = os.path.join(draft.path, replacing.NEW)
        try:
            if os.path.islink(draft.path) or os.path.islink(new):
                return False
            _upgrade_draft(draft.path)
            if paths.open_array("out", new).spec != self._spec:
                return False
            return drafts.has_chunks_of(_open(new, "r"), Prefix.of(new).keys(), written)
        except (InvalidInput, OSError):
            return False

    @contextlib.contextmanager
    def target(self, tiling: Chunks) -> Iterator[Operand]:
        with contextlib.ExitStack() as cleanup:
            # After a signal, Zarr's thread would go on, and bring the removed draft back.
            with signals.uninterrupted(), failing(self.path):
                new = cleanup.enter_context(replacing.partial_directory(self.path, self.draft))
                if self.draft is not None and self.draft.begun:
                    array = _open(new, "r+")
                    array = with_store(array, array.store, config=drafts.CONFIG)
                else:
                    array = drafts.create(store_at(new), self._spec, tiling, self._format)
                origin = Origin.of(os.path.join(new, METADATA[self._format]))
                assert origin is not None
            yield ZarrDraft(array, tiling, _MetadataMarker(origin))
            with failing(self.path):
                self._put_in_place(new, array)

    def _put_in_place(self, new: str, array: Any) -> None:
        """Add the inherited metadata and files to the filled draft, and move it to `path`."""
        for key in (keys := Prefix.of(new).keys()):
            if key.endswith(_BEING_WRITTEN):  # by a worker that was killed or given up
                replacing.remove(os.path.join(new, key))
        earlier, node = self._earlier(), Node.at(Prefix.of(new))  # the path may have changed
        assert node is not None
        drafts.check_filled(new, array, filter(node.has_chunk, keys))
        documents = groups.final_documents(self.path, node, earlier, self._groups)
        for name, data in documents.items():
            replacing.write_bytes(os.path.join(new, name), data)
        if earlier is not None:
            metadata = os.path.join(self.path, METADATA[earlier.zarr_format])
            access.copy_access_to_tree(os.stat(self.path), os.stat(metadata), new)
            _copy_other_files(self.path, earlier, new, node)
        replacing.sync(new)
        self.before_replacing(partial(replacing.remove_directory_for, new, self.path))
        with signals.uninterrupted(), groups.unlisted(self.path, self._groups):
            replacing.put_directory_in_place(new, self.path)

    def _earlier(self) -> Node | None:
        """Return the array that is at `path` now, if any. Refuse anything else there."""
        node = Node.at(Prefix.of(self.path))
        if (node is not None and node.kind == "array") or not os.path.lexists(self.path):
            return node
        if os.path.isdir(self.path) and not os.listdir(self.path):
            return None
        problem = (
            "a Zarr group; add the name of an array to it" if node else "no Zarr array; remove it"
        )
        raise InvalidInput(f"out: {self.path} is {problem}, or choose another path")


@dataclass(frozen=True)
class _MetadataMarker:
    """The `drafts.Marker` of a draft in a directory, which is its metadata file."""

    origin: Origin

    def check_visible(self) -> None:
        self.origin.check()

    def check_present(self) -> None:
        """Raise if the draft has gone, after removing what a late write has recreated.

        Zarr creates missing directories when it writes a chunk.
        """
        if not os.path.exists(self.origin.path):
            new = os.path.dirname(self.origin.path)
            replacing.remove(new)
            with contextlib.suppress(OSError):
                os.rmdir(os.path.dirname(new))
            self.origin.check_unchanged()


def lacks_chunks(path: str) -> bool:
    """Whether there is a Zarr array at this local path, and not all its chunks are stored."""
    if not os.path.isdir(path) or (node := Node.at(Prefix.of(path))) is None:
        return False
    array = _open(path, "r")
    return sum(map(node.has_chunk, Prefix.of(path).keys())) < stores.chunk_count(array)


def _open(directory: str, mode: str) -> Any:
    """Return the `zarr.Array` in a directory."""
    return require_zarr(directory).open_array(store_at(directory), mode=mode)


def _upgrade_draft(partial: str) -> None:
    """Move the array one level down if it is the draft itself, as in a journal of version 1."""
    if Node.at(Prefix.of(partial)) is not None:
        os.makedirs(new := os.path.join(partial, replacing.NEW), exist_ok=True)
        names = set(os.listdir(partial)) - {replacing.NEW}
        for name in sorted(names, key=lambda name: name in METADATA.values()):
            os.rename(os.path.join(partial, name), os.path.join(new, name))


def _copy_other_files(old: str, earlier: Node, new: str, node: Node) -> None:
    """Copy into `new` whatever lies in the earlier array's directory and is no part of it."""
    for parent, directories, files in os.walk(old):
        for name in (*directories, *files):
            key = os.path.relpath(path := os.path.join(parent, name), old)
            if name in directories:
                belongs_to_array = bool(ANY_CHUNK.fullmatch(key))
            else:
                unfinished = name.endswith(_BEING_WRITTEN) and ANY_CHUNK.match(key)
                belongs_to_array = key in DOCUMENTS or earlier.has_chunk(key) or bool(unfinished)
            if belongs_to_array:
                continue
            if node.has_chunk(key):
                raise InvalidInput(f"{path} has the name of one of its chunks; move it away")
            os.makedirs(os.path.dirname(copy := os.path.join(new, key)), exist_ok=True)
            if name in directories and not os.path.islink(path):
                os.makedirs(copy, exist_ok=True)
                shutil.copymode(path, copy)
            else:
                replacing.remove(copy)  # from a run that was stopped here
                shutil.copy2(path, copy, follow_symlinks=False)
