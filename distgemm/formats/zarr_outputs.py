"""New Zarr arrays for a result, in a directory or under a URL."""

import contextlib
import json
import math
import os
import statistics
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from distgemm import dtypes
from distgemm.chunks import Chunks, grown
from distgemm.dtypes import Spec
from distgemm.errors import InvalidInput, JobFailed
from distgemm.formats.zarr_arrays import METADATA, ZarrOperand, library, opened, span_of
from distgemm.geometry import Shape, ceil_div
from distgemm.locations import Location, Road
from distgemm.storage import replacing
from distgemm.storage.operands import Operand
from distgemm.storage.outputs import Output, Replacing, copy, stand_in
from distgemm.storage.replacing import Draft
from distgemm.units import KiB, MiB

_CHUNK_BYTES = (64 * KiB, 8 * MiB)
_FINEST_DIVISION = 16  # of a tile's edge, for the sake of chunks that line up with uneven tiles


class ZarrDirectory(Replacing):
    def __init__(self, out: Any, given: str, spec: Spec, zarr_format: int | None) -> None:
        self.result, self._spec = out, spec
        library(f"out: {given}")
        self.path = replacing.check_writable("out", given.rstrip("/") or given)
        self._groups = _groups_above(self.path)
        self._format = _format_of(given, zarr_format, self._groups, self._replaceable())
        self.format = f"zarr{self._format}"
        replacing.check_space(self.path, f"out, {spec},", spec.nbytes)

    def fits(self, draft: Draft) -> bool:
        try:
            found = opened("out", draft.path).spec
        except InvalidInput:
            return False
        return found == self._spec and not os.path.islink(draft.path)

    @contextlib.contextmanager
    def target(self, tiling: Chunks) -> Iterator[Operand]:
        with contextlib.ExitStack() as cleanup:
            with _failing(self.path):
                partial = cleanup.enter_context(replacing.partial_directory(self.path, self.draft))
                if self.draft is not None and self.draft.begun:
                    array = _reopened(partial)
                else:
                    array = _create(partial, self._spec, tiling, self._format)
            yield ZarrOperand("out", array, written=True).tiled(tiling)
            with _failing(self.path):
                self._replaceable()  # something else may have come to be there
                replacing.put_directory_in_place(partial, self.path)
        _consolidate(self._groups)

    def _replaceable(self) -> int | None:
        """The format of the array that is there now, if any."""
        kind, found = _node(self.path)
        if kind == "array" or not os.path.lexists(self.path):
            return found
        if os.path.isdir(self.path) and not os.listdir(self.path):
            return None
        what = (
            "a Zarr group; add the name of an array to it" if kind else "no Zarr array; remove it"
        )
        raise InvalidInput(f"out: {self.path} is {what}, or choose another path")


class ZarrUrl(Output):
    """It is written in place."""

    location = Location(Road.FILE)

    def __init__(
        self, url: str, spec: Spec, zarr_format: int | None, inputs: Sequence[Operand]
    ) -> None:
        self.result, self._spec = url, spec
        if "::" in url.partition("://")[0]:
            raise InvalidInput(f"out: {url} is a chain of URLs; give the last one alone")
        zarr, earlier = library(f"out: {url}"), None
        try:
            earlier = zarr.open(store=url, mode="r")
        except FileNotFoundError:
            pass
        except Exception as error:
            raise InvalidInput(
                f"out: {url} cannot be opened ({type(error).__name__}: {error}); check the URL"
            ) from None
        if isinstance(earlier, zarr.Group):
            raise InvalidInput(f"out: {url} is a Zarr group; add the name of an array to it")
        self._replaces = earlier is not None
        self._groups = _groups_above(url.rstrip("/"))
        before = None if earlier is None else earlier.metadata.zarr_format
        self._format = _format_of(url, zarr_format, self._groups, before)
        self._is_input = self._replaces and any(x.meets([span_of(earlier)]) for x in inputs)

    @contextlib.contextmanager
    def target(self, tiling: Chunks) -> Iterator[Operand]:
        if not self._is_input:
            yield self._created(tiling)
            return
        with stand_in(self._spec, None, self.location) as temporary:
            yield temporary
            copy(temporary, self._created(tiling))

    def _created(self, tiling: Chunks) -> Operand:
        with _failing(self.result):  # to overwrite is to delete all that lies under the URL
            array = _create(self.result, self._spec, tiling, self._format, self._replaces)
        _consolidate(self._groups)
        return ZarrOperand("out", array, written=True).tiled(tiling)


@contextlib.contextmanager
def _failing(path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise JobFailed(f"out: {path} cannot be written: {type(error).__name__}: {error}") from None


def _groups_above(path: str) -> list[tuple[str, int]]:
    """The groups that will contain it, nearest first, each with its format."""
    zarr, groups, unbroken = library(path), [], True
    while (path := path.rpartition("/")[0]) and not path.endswith(("/", ":")):
        kind, form = (None, None) if "://" in path else _node(path)
        if "://" in path:
            with contextlib.suppress(Exception):  # a bucket's root need not be readable
                found = zarr.open(store=path, mode="r")
                kind, form = type(found).__name__.lower(), found.metadata.zarr_format
        if kind == "array":
            raise InvalidInput(f"out lies inside a Zarr array, {path}; choose another path")
        unbroken = unbroken and kind == "group"
        if unbroken and form:
            groups.append((path, form))
    return groups


def _format_of(
    path: str, asked: int | None, groups: Sequence[tuple[str, int]], earlier: int | None
) -> int:
    if groups and asked not in (None, groups[0][1]):
        raise InvalidInput(
            f"zarr_format is {asked}, but {path} lies in a group of format {groups[0][1]}, "
            "which would not list it; leave it out"
        )
    return asked or (groups[0][1] if groups else earlier) or 3


def _consolidate(groups: Sequence[tuple[str, int]]) -> None:
    """A group that keeps a copy of its members' metadata would read the new array by the old."""
    for path, form in groups:
        zarr = library(path)
        with _failing(path), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that format 3 has not settled this yet
            if zarr.open_group(path, mode="r", zarr_format=form).metadata.consolidated_metadata:
                zarr.consolidate_metadata(path, zarr_format=form)


def _node(directory: str) -> tuple[str | None, int | None]:
    """Whether it is an "array" or a "group", and in which format."""
    for kind, name in (("array", METADATA[2]), ("group", ".zgroup")):
        if os.path.isfile(os.path.join(directory, name)):
            return kind, 2
    try:
        with open(os.path.join(directory, METADATA[3]), "rb") as file:
            return str(json.load(file)["node_type"]), 3
    except (OSError, ValueError, LookupError, TypeError):
        return None, None


def _create(store: str, spec: Spec, tiling: Chunks, form: int, overwrite: bool = False) -> Any:
    """Zarr has no bfloat16, so that is stored as in a .npy file."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*does not have a Zarr V3 specification")
        return library(store).create_array(
            store,
            shape=spec.shape,
            dtype=np.dtype("V2") if spec.dtype == dtypes.BFLOAT16 else spec.dtype,
            chunks=chunk_shape(spec, tiling),
            zarr_format=form,
            overwrite=overwrite,
            config={"write_empty_chunks": True},  # to look for them costs a pass over the data
        )


def _reopened(directory: str) -> Any:
    for path in replacing.files_in(directory):
        if path.endswith(".partial"):  # Zarr was writing it when the job was killed
            os.unlink(path)
    return library(directory).open_array(directory, mode="r+")


def chunk_shape(spec: Spec, tiling: Chunks) -> Shape:
    """Chunks of a handy size that divide the tiles where they can, so that workers store them."""
    edges, free = [], []
    for starts, lengths in zip(tiling.starts, tiling.lengths, strict=True):
        usual, common = int(statistics.median_high(lengths or [1])), math.gcd(*starts)
        free.append(common * _FINEST_DIVISION < usual)
        edges.append(
            (ceil_div(usual, _FINEST_DIVISION) if common else usual) if free[-1] else common
        )
    least, most = (size // spec.dtype.itemsize for size in _CHUNK_BYTES)
    while math.prod(edges) > most:
        outer = [axis for axis, edge in enumerate(edges[:-2]) if edge > 1]
        axis = outer[0] if outer else max(range(len(edges)), key=edges.__getitem__)
        divisor = next((n for n in range(2, 8) if not edges[axis] % n), 2)
        edges[axis] = ceil_div(edges[axis], 2 if free[axis] else divisor)
    return tuple(max(1, n) for n in map(min, grown(tuple(edges), spec.shape, least), spec.shape))
