"""Pickling of the values that many jobs send to the workers again and again."""

import pickle
from collections.abc import Callable
from dataclasses import fields
from functools import cached_property, lru_cache
from typing import Any

from distgemm.core.units import KiB

_MOST_SMALL_BYTES = 64 * KiB


class PickledOnce:
    """A base for a frozen dataclass, which is then pickled only once.

    A process that unpickles it again gets the object that it has already, with its cached
    properties.
    """

    def __reduce__(self) -> tuple[Callable[[type, bytes], Any], tuple[type, bytes]]:
        is_small = len(self._pickled) <= _MOST_SMALL_BYTES
        return _restored_small if is_small else _restored_large, (type(self), self._pickled)

    @cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps([getattr(self, x.name) for x in fields(self)])  # type: ignore[arg-type]


@lru_cache(maxsize=128)
def _restored_small(kind: type, pickled: bytes) -> Any:
    return kind(*pickle.loads(pickled))


@lru_cache(maxsize=8)
def _restored_large(kind: type, pickled: bytes) -> Any:
    return kind(*pickle.loads(pickled))
