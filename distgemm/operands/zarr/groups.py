"""The metadata that a new Zarr array inherits, and that it changes in the groups around it."""

import contextlib
import itertools
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from distgemm.core.errors import InvalidInput
from distgemm.core.geometry import Shape
from distgemm.operands.common import cf
from distgemm.operands.files import replacing, writers
from distgemm.operands.files.objects import ObjectFolder, Prefix, is_url
from distgemm.operands.zarr.arrays import require_zarr
from distgemm.operands.zarr.nodes import Node, parse_object
from distgemm.operands.zarr.stores import METADATA, store_at

# Attributes that hold only for the stored numbers of the earlier array.
_STALE_ATTRIBUTES = re.compile(
    "|".join(
        [*cf.ENCODING_ATTRIBUTES, "dtype", "valid_(min|max|range)", "actual_range", "_Encoding"]
    )
    + "|least_significant_digit|_Quantize.*|(?i:_nczarr.*)"
)
_CONSOLIDATED = {2: ".zmetadata", 3: METADATA[3]}  # by format: where a group lists its members


class Group(NamedTuple):
    """A Zarr group that contains the output."""

    place: str  # a directory or a URL
    zarr_format: int


def groups_above(place: str) -> list[Group]:
    """Return the groups that will contain `place`, nearest first. Refuse one inside an array."""
    groups, all_groups_so_far = [], True
    while (place := place.rpartition("/")[0]) and not place.endswith("/"):
        node = None
        with contextlib.suppress(OSError):  # a bucket's root need not be readable
            node = Node.at(Prefix.of(place))
        if node is not None and node.kind == "array":
            raise InvalidInput(f"out lies inside a Zarr array, {place}; choose another path")
        all_groups_so_far = all_groups_so_far and node is not None and node.kind == "group"
        if all_groups_so_far and node is not None:
            groups.append(Group(place, node.zarr_format))
    return groups


def format_of(place: str, asked: int | None, groups: Sequence[Group], earlier: Node | None) -> int:
    """Return a new array's format: that asked for, its group's, the earlier array's, or 3."""
    if groups and asked not in (None, groups[0].zarr_format):
        raise InvalidInput(
            f"zarr_format is {asked}, but {place} lies in a group of format "
            f"{groups[0].zarr_format}, which would not list it; leave it out"
        )
    return asked or (groups[0].zarr_format if groups else earlier.zarr_format if earlier else 3)


def final_documents(
    place: str, new: Node, earlier: Node | None, groups: Sequence[Group]
) -> dict[str, bytes]:
    """Return the metadata files of `new`, with what it inherits from the array it replaces."""
    attributes = {} if earlier is None else earlier.attributes
    dropped = ("units", "calendar") if cf.holds_times(attributes) else ()
    kept = {
        name: value
        for name, value in attributes.items()
        if not (name in dropped or _STALE_ATTRIBUTES.fullmatch(name))
    }
    shape = tuple(new.metadata["shape"])
    documents = new.documents(kept, _dimension_names(place, shape, earlier, groups))
    # xarray wants a list of dimension names even for an array without axes.
    if groups and new.zarr_format == 2 and not shape:
        documents[".zattrs"] = json.dumps(kept | {"_ARRAY_DIMENSIONS": []}).encode()
        documents[METADATA[2]] = json.dumps(new.metadata | {"fill_value": None}).encode()
    return documents


def _dimension_names(
    place: str, shape: Shape, earlier: Node | None, groups: Sequence[Group]
) -> list[str | None]:
    """Return the new array's dimension names: the earlier array's, where they still fit.

    In a group, xarray needs a name for each dimension, and one length for each name.
    """
    inherited = [] if earlier is None else earlier.dimensions
    names = [name for name, _ in inherited] if len(inherited) == len(shape) else []
    if not groups or (names and all(names) and tuple(n for _, n in inherited) == shape):
        return names
    lengths, array_name = dict(_other_dimensions(place, groups)), place.rpartition("/")[2]
    chosen: list[str | None] = []
    for axis, (name, length) in enumerate(itertools.zip_longest(names, shape)):
        generated = (f"{array_name}_dim_{axis}{'_' * count}" for count in itertools.count())
        choices = itertools.chain([name] if name else [], generated)
        chosen.append(next(x for x in choices if lengths.setdefault(x, length) == length))
    return chosen


def _other_dimensions(place: str, groups: Sequence[Group]) -> Iterator[tuple[str | None, int]]:
    """Yield the name and length of each dimension of the other arrays in the groups."""
    for group in groups:
        prefix = Prefix.of(group.place)
        for name in prefix.children():
            if f"{group.place}/{name}" != place and not name.startswith("."):
                node = Node.at(prefix / name)
                yield from () if node is None else node.dimensions


@contextlib.contextmanager
def unlisted(place: str, groups: Sequence[Group]) -> Iterator[None]:
    """Take the array out of its groups' consolidated metadata while the block replaces it.

    Otherwise a reader would decode the new chunks by the old shape and scale. Afterwards the
    metadata is consolidated again.
    """
    consolidated = [group for group in groups if _read_consolidated(group) is not None]
    if not consolidated:
        yield
        return
    with writers.exclusive(_writers_of(consolidated[-1].place), "metadata"):
        try:
            for group in consolidated:
                _unlist(group, place.removeprefix(f"{group.place}/"))
            yield
        finally:
            for group in consolidated:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # about hidden files, and format 3's status
                    Prefix.of(group.place).fs.invalidate_cache()
                    require_zarr(group.place).consolidate_metadata(
                        store_at(group.place), zarr_format=group.zarr_format
                    )


def _read_consolidated(group: Group) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """Return the document with a group's consolidated metadata and its members, if it has one."""
    document = parse_object(Prefix.of(group.place).read(_CONSOLIDATED[group.zarr_format]))
    holder = document if group.zarr_format == 2 else document.get("consolidated_metadata")
    members = holder.get("metadata") if isinstance(holder, dict) else None
    return (document, members) if isinstance(members, dict) else None


def _unlist(group: Group, member: str) -> None:
    """Remove a member from a group's consolidated metadata."""
    document, members = _read_consolidated(group) or ({}, {})
    keys = [key for key in members if f"{key}/".startswith(f"{member}/")]
    for key in keys:
        del members[key]
    name, data = _CONSOLIDATED[group.zarr_format], json.dumps(document, indent=2).encode()
    if keys and is_url(group.place):
        Prefix.of(group.place).write(name, data)
    elif keys:
        replacing.write_bytes(f"{group.place}/{name}", data)


def _writers_of(place: str) -> writers.Folder:
    """Return the folder through which jobs take turns to change a group's metadata."""
    name = ".distgemm.writers"
    if is_url(place):
        return ObjectFolder(Prefix.of(place) / name)
    return writers.LocalFolder(f"{place}/{name}")
