"""Which distgemm this is: its version, and where it is installed."""

import functools
import glob
import hashlib
from pathlib import Path

VERSION = "0.6.0"
PACKAGE_DIRECTORY = Path(__file__).absolute().parents[1]

# The folders whose code runs on a cluster's workers or its scheduler.
_SHARED_FOLDERS = (
    *("api", "backends", "core", "monitor", "operands"),
    *("ops", "planning", "runtime", "transport"),
)
_SOURCE_ENDINGS = (".py", ".cu", ".cuh")


@functools.cache
def exact_version() -> str:
    """Return the version with a digest of the code that a client shares with its cluster.

    It reads as "0.6.0+3fa81c07". Checkouts between two releases have the same VERSION although
    their messages differ, so this is what a client compares. The first call reads the files.
    """
    digest = hashlib.sha256()
    for folder in _SHARED_FOLDERS:
        for name in sorted(glob.glob(f"{folder}/**", root_dir=PACKAGE_DIRECTORY, recursive=True)):
            if name.endswith(_SOURCE_ENDINGS):
                digest.update((PACKAGE_DIRECTORY / name).read_bytes())
    return f"{VERSION}+{digest.hexdigest()[:8]}"
