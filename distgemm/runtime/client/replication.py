"""The client's orders about workers' replicas of resident chunks: to make, use and drop them."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from distgemm.core.errors import BackendUnavailable, ClusterLost, DoesNotFit
from distgemm.core.units import format_bytes
from distgemm.runtime import rpc
from distgemm.runtime.client.pool.freed_arrays import FreedArrays
from distgemm.runtime.client.pool.membership import Membership
from distgemm.runtime.client.resident.chunk_refs import ChunkRefs
from distgemm.runtime.client.round_runner import RoundRunner
from distgemm.runtime.messages import Copy, Profile
from distgemm.transport.worker_chunks import ReplicasRef, WorkerChunksRef

_COPY_SECONDS = 86400.0  # no limit: the heartbeat finds a worker that is silent or stuck


def replicate(rounds: RoundRunner, chunk_refs: ChunkRefs) -> None:
    """Give every worker a whole replica of each chunk that it does not hold, or raise DoesNotFit.

    A worker that fails in any other way is left to fetch the chunks when a job needs them.
    """
    ref, members = chunk_refs.ref, rounds.pool.present()
    first = _once_for_each_host(ref, members)
    rest = {
        worker: [n for n in range(ref.chunks.count) if ref.holder(n) != worker and n not in had]
        for worker, had in ((worker, set(first.get(worker, ()))) for worker in members)
    }
    for numbers in (first, rest):
        message = Copy(rounds.new_id(), (ref,), ReplicasRef(ref), ref.chunks, ref.dtype)
        workers = [worker for worker in numbers if numbers[worker]]
        try:
            answers = _ask(rounds, rpc.replicate, workers, _COPY_SECONDS, message, numbers)
        except BaseException:
            rounds.pool.supervisor.cancel(message.job, workers)
            raise
        if full := [w for w, answer in answers.items() if isinstance(answer, MemoryError)]:
            nbytes = math.prod(ref.chunks.shape) * ref.dtype.itemsize
            raise DoesNotFit(
                f"a has {format_bytes(nbytes)}, and the worker {full[0]} has no room for a copy "
                "of that; free other Residents, or leave replicate out"
            )
    chunk_refs.location = replace(chunk_refs.location, replicated=True)


def restore(rounds: RoundRunner, chunk_refs: ChunkRefs, missing: set[int]) -> set[int]:
    """Make lost chunks of the replicas that workers have, and return those that are still lost."""
    ref, pool, seconds = chunk_refs.ref, rounds.pool, rounds.pool.config.silence_seconds
    if not chunk_refs.may_have_replicas:
        return missing
    members = pool.present()
    offers = _ask(rounds, rpc.whole_replicas, list(members), seconds, ref.name, sorted(missing))
    holders: defaultdict[int, list[str]] = defaultdict(list)
    for worker, numbers in _lists_among(offers).items():
        for number in numbers:
            holders[number].append(worker)
    chosen: defaultdict[str, list[int]] = defaultdict(list)
    for number, workers in holders.items():
        chosen[min(workers, key=lambda worker: len(chosen.get(worker, ())))].append(number)
    with rounds.releasing_chunks():
        pending = rounds.new_chunks("resident", ref.chunks, ref.dtype)
        names = (ref.name, pending.sink.name)
        restored = _lists_among(
            _ask(rounds, rpc.restore_chunks, list(chosen), seconds, *names, chosen)
        )
        for worker, numbers in restored.items():
            pending.add(worker, members[worker].token, map(ref.chunks.box, numbers))
        pool.budget.add(pending.hand_over(chunk_refs))
    return missing.difference(*restored.values())


def drop_replicas_when_freed(rounds: RoundRunner, chunk_refs: ChunkRefs) -> None:
    """Note that workers are about to read a Resident, and so may keep replicas of it."""
    if not chunk_refs.may_have_replicas:
        freed, membership = rounds.pool.freed_arrays, rounds.pool.membership
        array = (chunk_refs.ref, chunk_refs.has_kept_steps)
        chunk_refs.when_freed(partial(_drop_replicas, freed, membership, *array))


def _drop_replicas(
    freed: FreedArrays, membership: Membership, ref: WorkerChunksRef, has_kept_steps: bool
) -> None:
    freed.add(ref.name, (w for w in membership.members() if has_kept_steps or ref.workers != (w,)))


def _once_for_each_host(
    ref: WorkerChunksRef, members: Mapping[str, Profile]
) -> dict[str, list[int]]:
    """Share out among the workers of each host the chunks that must cross the network to it."""
    by_host: defaultdict[str, list[str]] = defaultdict(list)
    for worker, profile in members.items():
        by_host[profile.host].append(worker)
    numbers: dict[str, list[int]] = {}
    for workers in by_host.values():
        far = [n for n in range(ref.chunks.count) if ref.holder(n) not in workers]
        numbers |= {worker: far[turn :: len(workers)] for turn, worker in enumerate(workers)}
    return numbers


def _ask(
    rounds: RoundRunner,
    function: Callable[..., Any],
    workers: Sequence[str],
    seconds: float,
    *arguments: Any,
) -> dict[str, Any]:
    """Return the workers' answers or errors, unless the job is cancelled or the cluster lost."""
    pool = rounds.pool

    def is_wanted(worker: str) -> bool:
        return pool.membership.is_member(worker) and not rounds.cancellation.requested

    try:
        answers = pool.link.run(
            function, workers, seconds, pool.engine, *arguments, wanted=is_wanted
        )
    except BackendUnavailable as error:
        raise ClusterLost(str(error)) from None
    rounds.check()
    return answers


def _lists_among(answers: Mapping[str, Any]) -> dict[str, list[int]]:
    return {worker: answer for worker, answer in answers.items() if isinstance(answer, list)}
