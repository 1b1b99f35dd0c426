"""The text of the kernels in this folder."""

import re
from importlib import resources

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


def text(file: str) -> str:
    """With its includes in place, because CuPy's cache of compiled code would not see them."""
    return _INCLUDE.sub(lambda match: text(match[1]), _own_text(file))


def needs_hopper(file: str) -> bool:
    return "hopper.cuh" in _INCLUDE.findall(_own_text(file))


def _own_text(file: str) -> str:
    return resources.files(__package__).joinpath(file).read_text()
