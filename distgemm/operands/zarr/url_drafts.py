"""The drafts of a Zarr result at a URL, and the switch that puts one in place.

A new array is filled under `.NAME.drafts` beside the URL, and gets its metadata only when it is
whole. Object stores cannot rename, so the *switch* deletes the earlier metadata, copies the chunks,
and writes the new metadata last. No reader ever opens a mixture, and whoever finds a whole draft
and no array completes the switch.

A draft called `TOKEN` lasts as long as its job is among the `writers`. Those called `TOKEN.partial`
and `TOKEN.parts` belong to a journal, which keeps them across runs and removes them.
"""

import contextlib
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from distgemm.core import signals
from distgemm.core.chunks import Chunks
from distgemm.core.dtypes import Spec
from distgemm.core.errors import InvalidInput, JobFailed
from distgemm.core.geometry import Box
from distgemm.operands.common.base import Operand
from distgemm.operands.files import objects, writers
from distgemm.operands.files.objects import ObjectFolder, Prefix
from distgemm.operands.zarr import drafts, groups, stores
from distgemm.operands.zarr.arrays import ZarrOperand, with_store
from distgemm.operands.zarr.drafts import ZarrDraft
from distgemm.operands.zarr.nodes import Node, parse_object
from distgemm.operands.zarr.stores import ANY_CHUNK, DOCUMENTS, METADATA

_DRAFT_NAME = re.compile(r"[0-9a-f]{12}(\.partial|\.parts)?")
_PENDING = ".pending"  # in a draft from its start: the metadata by which its chunks are encoded
_OBSOLETE = ".obsolete"  # in a whole draft: the earlier array's chunks that it does not overwrite
_RETRY_SECONDS = (0.5, 2.0)


class UrlDraft:
    """An array under a URL that a job fills. Constructing one makes no request."""

    def __init__(self, url: str, spec: Spec, tiling: Chunks, zarr_format: int) -> None:
        """Choose its chunks to suit the tiles of `tiling`."""
        self.prefix = Prefix.of(url)
        documents: dict[str, Any] = {}  # keeps the metadata in memory
        array = drafts.create(documents, spec, tiling, zarr_format)
        self._array = with_store(array, stores.store_at(url), config=drafts.CONFIG)
        self._metadata = documents[METADATA[zarr_format]].to_bytes()
        self.node = Node("array", zarr_format, parse_object(self._metadata))
        self._marker = _PendingMarker(self.prefix)

    def begin(self) -> None:
        """Mark it as being filled."""
        self.prefix.write(_PENDING, self._metadata)

    def writer(self, tiling: Chunks) -> Operand:
        """Return the operand through which it is written in the tiles of `tiling`."""
        return ZarrDraft(self._array, tiling, self._marker)

    def reader(self) -> Operand:
        """Store its metadata, and return the operand through which it is read."""
        self.prefix.write(METADATA[self.node.zarr_format], self._metadata)
        return ZarrOperand("a part of the sum", self._array)

    def holds(self, boxes: Iterable[Box]) -> bool:
        """Whether an earlier run has begun this very array, and stored the chunks of the boxes."""
        if self.prefix.read(_PENDING) != self._metadata:
            return False
        return drafts.has_chunks_of(self._array, self.prefix.keys(), boxes)

    def check_filled(self) -> None:
        """Raise JobFailed unless it is still there, with all its chunks."""
        self._marker.check_visible()
        stored = filter(self.node.has_chunk, self.prefix.keys())
        drafts.check_filled(self.prefix.url, self._array, stored)


@dataclass(frozen=True)
class _PendingMarker:
    """The `drafts.Marker` of a draft under a URL."""

    draft: Prefix

    def check_visible(self) -> None:
        if self.draft.read(_PENDING) is None:
            raise JobFailed(f"{self.draft.url} has been removed, or its job has ended")

    def check_present(self) -> None:
        try:
            self.check_visible()
        except JobFailed:
            if Node.at(self.draft) is None:  # a whole one may yet be needed for a switch
                self.draft.remove(self.draft.keys())
            raise


class UrlDrafts:
    """The drafts of all jobs that write one URL, and the switch that puts one in place."""

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        self._root_url = objects.hidden_beside(self._url, "drafts")
        self._final, self.root = Prefix.of(self._url), Prefix.of(self._root_url)
        self.writers = ObjectFolder(self.root / "writers")
        self.groups = groups.groups_above(self._url)

    def url_of(self, name: str) -> str:
        """Return the URL of the draft with this name."""
        return f"{self._root_url}/{name}"

    def earlier(self) -> Node | None:
        """Return the array that is at the URL now, if any. Refuse a group or a file there."""
        node = Node.at(self._final)
        if node is not None and node.kind != "array":
            raise InvalidInput(f"out: {self._url} is a Zarr group; add the name of an array to it")
        if node is None and self._final.fs.isfile(self._final.path):
            raise InvalidInput(f"out: {self._url} is no Zarr array; remove it, or choose another")
        return node

    def interrupted(self) -> Prefix | None:
        """Return the whole draft of a switch that has begun and not ended, if there is one."""
        if Node.at(self._final) is not None:
            return None
        candidates = (self.root / name for name in self._names())
        return next((draft for draft in candidates if Node.at(draft) is not None), None)

    def recover(self) -> None:
        """Complete the switch of a job that was killed, and remove what dead jobs have left."""
        if self._names():
            with writers.exclusive(self.writers, "switch"):
                self._recover()

    @contextlib.contextmanager
    def new_name(self) -> Iterator[str]:
        """Yield the name for a new draft, which is discarded after the block."""
        name = None
        try:
            with writers.registered(self.writers, "draft") as writer:
                yield (name := writer.token)
        finally:
            with contextlib.suppress(OSError):  # or else the next job removes it
                self.discard([name] if name else [])

    def journaled_names(self) -> list[str]:
        """Return the names of the drafts that belong to a journal."""
        return list(filter(_is_journaled, self._names()))

    def discard(self, names: Iterable[str]) -> None:
        """Remove these drafts, but for one that is the only whole array."""
        for name in names:
            if (draft := self.root / name) != self.interrupted():
                _discard(draft)

    def put_in_place(
        self, filled: UrlDraft, before_replacing: Callable[[Callable[[], None]], None]
    ) -> None:
        """Check that the draft has all its chunks, add its metadata, and switch.

        `before_replacing` is that of an `Output`.
        """
        draft = filled.prefix
        with writers.exclusive(self.writers, "switch"):
            self._recover()
            filled.check_filled()
            earlier, present = self.earlier(), self._final.keys()
            earlier_chunks = set(filter(earlier.has_chunk, present)) if earlier else set()
            written = set(filter(filled.node.has_chunk, draft.keys()))
            if earlier is not None and (others := written.intersection(present) - earlier_chunks):
                raise InvalidInput(f"{min(others)} has the name of one of its chunks; move it away")
            documents = groups.final_documents(self._url, filled.node, earlier, self.groups)
            before_replacing(lambda: self._final.remove(METADATA.values()))
            with signals.uninterrupted():
                draft.write(_OBSOLETE, json.dumps(sorted(earlier_chunks - written)).encode())
                for name, data in documents.items():
                    draft.write(name, data)
                self._switch(draft)

    def _names(self) -> list[str]:
        return list(filter(_DRAFT_NAME.fullmatch, self.root.children()))

    def _recover(self) -> None:
        """Do the work of `recover`. The caller holds the role "switch"."""
        if (whole := self.interrupted()) is not None:
            with signals.uninterrupted():
                self._switch(whole)
        # A job registers before it writes its draft, so the drafts are listed before the writers.
        names = set(self._names())
        for writer in writers.list_writers(self.writers):
            if writer.is_alive(self.writers, watch=False):
                names.discard(writer.token)
            else:
                self.writers.remove(writer.name)
        for name in names:
            if not _is_journaled(name):
                _discard(self.root / name)
            elif Node.at(self.root / name) is not None:
                # Its job was killed outside its switch, so it must not count as interrupted later.
                (self.root / name).remove(DOCUMENTS)

    def _switch(self, draft: Prefix) -> None:
        """Replace the array by a whole draft. Every step can be repeated after an error."""
        for seconds in (*_RETRY_SECONDS, None):
            try:
                with groups.unlisted(self._url, self.groups):
                    self._copy(draft)
                break
            except OSError as error:
                if seconds is None:
                    advice = f"; the result is whole at {draft.url}, and a rerun puts it in place"
                    raise OSError(f"{error}{advice * self._may_lack_array()}") from None
                time.sleep(seconds)
        _discard(draft)

    def _may_lack_array(self) -> bool:
        try:
            return Node.at(self._final) is None
        except OSError:
            return True

    def _copy(self, draft: Prefix) -> None:
        """Delete the earlier metadata and obsolete chunks, and copy the draft, metadata last."""
        keys = set(draft.keys()) - {_OBSOLETE, _PENDING}
        obsolete = json.loads(draft.read(_OBSOLETE) or b"[]")
        self._final.remove(METADATA.values())
        self._final.remove([".zattrs", *filter(ANY_CHUNK.fullmatch, obsolete)])
        draft.copy(keys.difference(METADATA.values()), self._final)
        draft.copy(keys.intersection(METADATA.values()), self._final)


def _is_journaled(name: str) -> bool:
    return "." in name


def _discard(draft: Prefix) -> None:
    """Remove a draft, metadata first, so that what is left never counts as whole."""
    keys = set(draft.keys())
    for group in (keys.intersection(DOCUMENTS), keys & {_PENDING}, keys - {*DOCUMENTS, _PENDING}):
        draft.remove(group)
