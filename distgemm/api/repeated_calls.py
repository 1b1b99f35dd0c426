"""Recognising a call on Residents as one that was replayed or recorded before.

Checking a call and finding its plan take as long as a short job's kernels. So the replay that such
a call led to last time is sent first, and the call is checked while it runs. That is only a guess:
the job counts on the replay only if it arrives at the very same request.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from distgemm.api.request import PLAIN_TYPES, are_plain
from distgemm.api.resident import Resident, name_and_form_of
from distgemm.runtime.client.pool.recorded_rounds import RecordedRound, ReplayRequest

_MOST_CALLS = 256


class Call(NamedTuple):
    """A call whose arguments are Residents and plain values."""

    key: Hashable  # is the same for a call on other Residents that are stored alike
    names: list[str]  # of its Residents' chunks, each once


def describe(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Call | None:
    """Describe a call of the operation `name`, or return None if it has any other argument."""
    key: list[Hashable] = [name, *keywords]
    names: dict[str, int] = {}
    for value in (*arguments, *keywords.values()):
        if type(value) is Resident:
            if (stored := name_and_form_of(value)) is None:
                return None
            key.append((names.setdefault(stored[0], len(names)), stored[1]))
        elif type(value) in PLAIN_TYPES or are_plain([value]):
            key.append(value)
        else:
            return None
    return Call(tuple(key), list(names))


class _Expected(NamedTuple):
    """A `ReplayRequest` in terms of a call's Residents and its job's id."""

    recorded: RecordedRound
    sources: Sequence[int | str]  # a place in `Call.names`, or else the name itself
    around_job: tuple[str, str]  # what the sink's name has before and after the job's id


class RepeatedCalls:
    """An engine's latest calls that began with a recorded round. Any thread may use it."""

    def __init__(self) -> None:
        self._expected: dict[Hashable, _Expected] = {}

    def expected(self, call: Call, job: str) -> ReplayRequest | None:
        """Return what the first round of a call's job is likely to ask for."""
        if (expected := self._expected.get(call.key)) is None:
            return None
        sources = [x if isinstance(x, str) else call.names[x] for x in expected.sources]
        return ReplayRequest(expected.recorded, sources, job.join(expected.around_job))

    def learn(self, call: Call, job: str, request: ReplayRequest | None) -> None:
        """Remember the request that would replay the first round of a call's job, if any would."""
        if request is None or not all(x == "" or x in call.names for x in request.sources):
            self._expected.pop(call.key, None)
            return
        if len(self._expected) >= _MOST_CALLS:
            self._expected.clear()
        assert isinstance(request.sink, str)
        before, _, after = request.sink.partition(job)
        sources = [call.names.index(str(x)) if x else "" for x in request.sources]
        self._expected[call.key] = _Expected(request.recorded, sources, (before, after))
