"""An embedded cluster's temporary TLS credentials, without which nobody can connect to it.

They lie in the cluster's own directory, which only its user can enter. That user's other
programs find them there by the cluster's address.
"""

import contextlib
import glob
import os
import tempfile

import dask
from distributed.security import Security

_PREFIX, _KEY, _CERTIFICATE, _ADDRESS = "distgemm-", "key.pem", "certificate.pem", "address"


def new_directory() -> str:
    return os.path.abspath(tempfile.mkdtemp(prefix=_PREFIX, dir=_parent()))


def create(directory: str) -> Security:
    made = Security.temporary()
    _write(os.path.join(directory, _KEY), made.tls_client_key)
    _write(os.path.join(directory, _CERTIFICATE), made.tls_client_cert)
    return stored_in(directory)


def publish(directory: str, address: str) -> None:
    _write(os.path.join(directory, _ADDRESS), f"{os.getpid()} {address}")


def stored_in(directory: str) -> Security:
    """In memory, because the cleaners of temporary files do not wait for a long job."""
    key, certificate = (_read(os.path.join(directory, name)) for name in (_KEY, _CERTIFICATE))
    roles = ("client", "scheduler", "worker")
    files = {f"tls_{role}_key": key for role in roles}
    files |= {f"tls_{role}_cert": certificate for role in roles}
    return Security(require_encryption=True, tls_ca_file=certificate, **files)


def find(address: str) -> Security | None:
    """Of this user's embedded cluster at an address, with or without its protocol."""
    wanted = "tls://" + address.rpartition("://")[2]
    paths = glob.glob(os.path.join(glob.escape(_parent()), f"{_PREFIX}*", _ADDRESS))
    found = []
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            directory, status = os.path.dirname(path), os.lstat(os.path.dirname(path))
            if status.st_uid == os.geteuid() and not status.st_mode & 0o077:
                process, _, own = _read(path).partition(" ")
                if own == wanted and os.path.exists(f"/proc/{process}"):
                    found.append((status.st_mtime, stored_in(directory)))
    return max(found, key=lambda pair: pair[0])[1] if found else None


def _parent() -> str:
    return str(dask.config.get("temporary-directory") or tempfile.gettempdir())


def _read(path: str) -> str:
    with open(path) as file:
        return file.read()


def _write(path: str, text: str) -> None:
    with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
