"""Datasets of HDF5 files."""

import os
from dataclasses import dataclass
from typing import Any

from distgemm import dtypes
from distgemm.chunks import Chunks, shrunk
from distgemm.dtypes import Spec
from distgemm.errors import InvalidInput, JobFailed
from distgemm.formats.cells import CellReader, cell_edges
from distgemm.formats.extras import no_such_name, require
from distgemm.geometry import Shape, index, layout
from distgemm.locations import Location, Road
from distgemm.storage.base import Access, Store
from distgemm.storage.files import FileStore
from distgemm.storage.operands import FileOperand, Operand
from distgemm.storage.origins import Origin

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_UNCHUNKED_ELEMENTS = 1 << 19


def opened(name: str, path: str, wanted: str) -> Operand:
    source = f"{name}: {path}"
    h5py = require("h5py", "hdf5", source)
    try:
        with _open(path) as file:
            dataset = file.get(wanted) if wanted else None
            if isinstance(dataset, h5py.Dataset):
                return _operand(name, dataset, _Hdf5Store(os.path.realpath(path), wanted))
            names: list[str] = []
            file.visititems(
                lambda key, x: names.append(key) if isinstance(x, h5py.Dataset) else None
            )
    except InvalidInput:
        raise
    except (OSError, RuntimeError, ValueError, KeyError, TypeError) as error:
        raise InvalidInput(f"{source} cannot be read as HDF5 ({error}); check the file") from None
    raise no_such_name(source, wanted, "dataset", names, f"{path}:NAME")


def given(name: str, dataset: Any) -> Operand:
    """An open `h5py.Dataset`."""
    if not dataset:
        raise InvalidInput(f"{name} is a dataset of a closed HDF5 file; keep the file open")
    if dataset.file.mode != "r":
        dataset.file.flush()
    return _operand(name, dataset, None)


def _operand(name: str, dataset: Any, reopened: "_Hdf5Store | None") -> Operand:
    """Workers read a plain dataset as the bytes that it is, which needs no h5py and no lock."""
    import h5py

    if dataset.shape is None:
        raise InvalidInput(f"{name}: the dataset {dataset.name} is null, and has no shape")
    spec = Spec(dataset.shape, dtypes.supported(f"{name} ({dataset.name})", dataset.dtype))
    path = _path_of(dataset.file)
    offset = dataset.id.get_offset() if dataset.id.get_storage_size() == spec.nbytes else None
    if path and offset and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype):
        status, strides = os.stat(path), layout(spec.shape, spec.dtype.itemsize)
        stored = dtypes.as_stored(dataset.dtype)
        # An open file may be written to in other places.
        known = (status.st_ino, status.st_size, status.st_mtime_ns)
        if dataset.file.mode == "r" and offset + spec.nbytes <= status.st_size:
            return FileOperand(FileStore(path, spec.shape, stored, offset, strides, *known))
    for part in dataset.virtual_sources() if dataset.is_virtual else ():
        _check_source(name, dataset, part)
    # The other files of a virtual or external dataset may differ from host to host.
    alone = path and dataset.name and not dataset.is_virtual and not dataset.external
    direct = _Hdf5Store(path, dataset.name) if path and alone and dataset.file.mode == "r" else None
    chunk = dataset.chunks or shrunk(tuple(max(1, n) for n in spec.shape), _UNCHUNKED_ELEMENTS)
    return _Hdf5Operand(spec, chunk, reopened or dataset, direct)


def _path_of(file: Any) -> str | None:
    """If it still names the open file."""
    if file.driver != "sec2":
        return None
    path = os.path.realpath(file.filename)
    try:
        return path if os.path.samestat(os.stat(path), os.fstat(file.id.get_vfd_handle())) else None
    except OSError:
        return None


def _check_source(name: str, dataset: Any, part: Any) -> None:
    """HDF5 would silently read a source that is missing as the fill value."""
    beside = os.path.join(os.path.dirname(dataset.file.filename), part.file_name)
    elsewhere = part.file_name == "." or "%" in part.file_name or "HDF5_VDS_PREFIX" in os.environ
    if not (elsewhere or os.path.exists(beside) or os.path.exists(part.file_name)):
        raise InvalidInput(f"{name}: {part.file_name}, a source of {dataset.name}, is missing")


def _open(path: str) -> Any:
    import h5py

    try:
        return h5py.File(path, "r", locking=False)  # many parallel file systems have no locks
    except OSError:  # this process may have it open with them
        return h5py.File(path, "r")


class _Hdf5Operand(Operand):
    def __init__(self, spec: Spec, chunk: Shape, own: Any, direct: "_Hdf5Store | None") -> None:
        """`own` is the open dataset, or how this process opens it."""
        self.spec, self._own, self._direct = spec, own, direct
        self.location = Location(Road.FILE, chunk)
        self._origin = Origin.of(direct.path) if direct else None

    def open(self, writable: bool = False) -> Access:
        if isinstance(self._own, _Hdf5Store):
            return _Hdf5Store(self._own.path, self._own.name, self._origin_of(self._own)).open()
        return _reader(self._own)

    def direct(self, writable: bool = False) -> Store | None:
        if self._direct is None or self._origin is None:
            return None
        return _Hdf5Store(self._direct.path, self._direct.name, self._origin)

    def _origin_of(self, store: "_Hdf5Store") -> Origin | None:
        return self._origin if self._origin and self._origin.path == store.path else None


@dataclass(frozen=True)
class _Hdf5Store:
    path: str
    name: str
    origin: Origin | None = None
    transposed: bool = False

    def open(self, site: object = None) -> Access:
        self.check()
        file = _open(self.path)
        try:
            return _reader(file[self.name], self)
        except BaseException:
            file.close()
            raise

    def check(self) -> None:
        try:
            if self.origin is not None:
                self.origin.check()
        except (OSError, JobFailed):
            raise JobFailed(
                f"{self.path} is not the file that the job began with; leave it unchanged until "
                "the job ends"
            ) from None


class _Reader(CellReader):
    store: _Hdf5Store | None = None
    dataset: Any = None

    def close(self) -> None:
        super().close()
        if self.store is not None:
            self.dataset.file.close()
            self.store.check()


def _reader(dataset: Any, store: _Hdf5Store | None = None) -> Access:
    spec = Spec(dataset.shape, dataset.dtype)
    edges = cell_edges(spec, dataset.chunks or shrunk(spec.shape, _UNCHUNKED_ELEMENTS))
    source = f"{dataset.file.filename}:{dataset.name}"
    reader = _Reader(source, Chunks.regular(spec.shape, edges), lambda box: dataset[index(box)])
    reader.grain, reader.store, reader.dataset = edges, store, dataset
    return reader
