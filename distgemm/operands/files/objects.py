"""Access to the objects under a URL, through fsspec. Object stores cannot rename."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from distgemm.core.urls import without_secrets
from distgemm.operands.files.store_errors import request

T = TypeVar("T")

_URL = re.compile(r"([a-z][a-z0-9+.-]*::)*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_USER = re.compile(r"(?<=://)[^/]*@")
# With these protocols, a URL means the same on every host, unless it names the local host.
NETWORK_PROTOCOLS = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "adl", "oci", "http", "https"}
_THIS_HOST = re.compile(r"localhost|(//|@)(127\.|0\.0\.0\.0)|\[::1?\]", re.IGNORECASE)
TAG_FIELDS = ("generation", "ETag", "etag")  # what the stores call an object's version
_REQUESTS_AT_ONCE = 32


def is_url(path: str) -> bool:
    """Whether it is a URL, or a chain of URLs as fsspec writes it."""
    return bool(_URL.match(path))


def without_user(url: str) -> str:
    """Return a URL without its user and password. The query stays: it may choose the object."""
    return _USER.sub("", url)


def hidden_beside(url: str, ending: str) -> str:
    """Return the URL `.NAME.ending` beside another. For a bucket, that is `.ending` within it."""
    parent, _, name = (url := url.rstrip("/")).rpartition("/")
    return f"{url}/.{ending}" if parent.endswith(":/") else f"{parent}/.{name}.{ending}"


def protocols_of(fs: Any) -> set[str]:
    """Return the protocols of an fsspec file system."""
    protocol = getattr(fs, "protocol", ())
    return {protocol} if isinstance(protocol, str) else set(protocol)


def is_on_network(fs: Any) -> bool:
    """Whether a file system is a server's, with no cache or archive in between."""
    is_wrapper = hasattr(fs, "fs") or hasattr(fs, "sync_fs")
    return bool(protocols_of(fs) & NETWORK_PROTOCOLS) and not is_wrapper


def is_on_this_host(fs: Any, path: str) -> bool:
    """Whether the server that has a path is on the loopback interface, which is each host's own."""
    endpoints = [os.environ[name] for name in os.environ if "ENDPOINT" in name]
    return bool(_THIS_HOST.search(f"{path} {fs.storage_options} {endpoints}"))


def reliable_tag(fs: Any, info: Mapping[str, Any]) -> str | None:
    """Return an object's generation or ETag from its `info`, if that changes with its bytes.

    A weak ETag need not, and neither need the tag of an object that is read from a cache.
    """
    tag = next((str(info[name]) for name in TAG_FIELDS if info.get(name)), None)
    return tag if tag and not tag.startswith("W/") and is_on_network(fs) else None


@dataclass(frozen=True)
class Prefix:
    """A directory or URL whose files are addressed by relative keys, such as `c/0/1`.

    Its methods repeat a request that fails in a way that may pass, and raise OSError in the end.
    """

    fs: Any  # an fsspec file system
    path: str

    @classmethod
    def of(cls, place: str) -> "Prefix":
        """Return the prefix for a local path or a URL."""
        import fsspec

        if not is_url(place):  # a path, whatever characters it has
            return cls(fsspec.filesystem("file"), place)
        fs, path = request(partial(fsspec.url_to_fs, place))
        return cls(fs, path.rstrip("/"))

    def __truediv__(self, key: str) -> "Prefix":
        return Prefix(self.fs, f"{self.path}/{key}")

    @property
    def url(self) -> str:
        return without_secrets(self.fs.unstrip_protocol(self.path))

    def keys(self) -> list[str]:
        """Return the keys of all files under it, at any depth."""
        paths = self._request(self.fs.find, self.path)
        start = len(prefix := f"{self.path}/")
        return [path[start:] for path in paths if path.startswith(prefix)]

    def children(self) -> list[str]:
        """Return the names directly under it, or none if it does not exist."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            listed = self._request(partial(self.fs.ls, detail=False), self.path)
            paths = (path.rstrip("/") for path in listed)
            return [path.rpartition("/")[2] for path in paths if path != self.path]
        return []

    def read(self, key: str) -> bytes | None:
        """Return a file's contents, or None if it does not exist."""
        missing = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
        with contextlib.suppress(*missing):
            return bytes(self._request(self.fs.cat_file, f"{self.path}/{key}"))
        return None

    def write(self, key: str, data: bytes) -> None:
        self._request(self.fs.pipe_file, f"{self.path}/{key}", data)

    def modified_at(self, key: str) -> float:
        return float(self._request(self.fs.modified, f"{self.path}/{key}").timestamp())

    def remove(self, keys: Iterable[str]) -> None:
        """Remove these files, ignoring any that do not exist."""

        def remove(key: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                self._request(self.fs.rm_file, f"{self.path}/{key}")

        self._for_each(remove, keys)

    def copy(self, keys: Iterable[str], target: "Prefix") -> None:
        """Copy these files to the same keys under `target`, on the server if it can do that."""

        def copy(key: str) -> None:
            paths = (f"{self.path}/{key}", f"{target.path}/{key}")
            try:
                self.fs.cp_file(*paths)
            except NotImplementedError:
                self.fs.pipe_file(paths[1], self.fs.cat_file(paths[0]))

        self._for_each(partial(self._request, copy), keys)

    def _for_each(self, do: Callable[[str], None], keys: Iterable[str]) -> None:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "distgemm-objects") as pool:
            list(pool.map(do, keys))

    def _request(self, method: Callable[..., T], *arguments: Any) -> T:
        """Call a method of the file system, after dropping the listings that it has cached."""

        def call() -> T:
            self.fs.invalidate_cache()
            return method(*arguments)

        return request(call)


@dataclass(frozen=True)
class ObjectFolder:
    """A `writers.Folder` in an object store."""

    prefix: Prefix

    def names(self) -> list[str]:
        return self.prefix.children()

    def create(self, name: str) -> None:
        self.prefix.write(name, b"")

    def touch(self, name: str) -> None:
        if self.prefix.read(name) is None:  # a removed file must not be created again
            raise FileNotFoundError(name)
        self.create(name)

    def touched_at(self, name: str) -> float:
        return self.prefix.modified_at(name)

    def remove(self, name: str) -> None:
        self.prefix.remove([name])
