"""What a job does: export its operands, run its rounds, and put its result in place."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from distgemm.core.chunks import Chunks
from distgemm.core.dtypes import DType
from distgemm.core.errors import ChunksLost, InvalidInput
from distgemm.core.events import (
    ChunksRecomputed,
    ProgressSaved,
    RecomputingAdvanced,
    TaskAdvanced,
    TaskDone,
    TasksShrunk,
)
from distgemm.core.locations import Location, MemoryKind
from distgemm.journal.journal import Journal, open_journal, storage_for
from distgemm.operands.common.base import ExportContext, Operand
from distgemm.operands.common.fingerprints import Repr
from distgemm.operands.common.outputs import Output
from distgemm.planning.plan import Plan, once_per_plan
from distgemm.runtime.client import replication
from distgemm.runtime.client.computation import Computation
from distgemm.runtime.client.resident.budget import mappable_bytes
from distgemm.runtime.client.resident.chunk_refs import ChunkRefs
from distgemm.runtime.client.resident.lineage import Lineage
from distgemm.runtime.client.round_runner import RoundRunner, Sink, new_job_id, ref_of
from distgemm.runtime.client.rounds import Round, chunk_batch
from distgemm.runtime.messages import Copy
from distgemm.transport.base import OperandRef
from distgemm.transport.worker_chunks import WorkerChunksRef

_POLL_SECONDS = 0.1


@once_per_plan
def _describe(plan: Plan) -> Repr:
    return Repr(plan.op.describe())


@dataclass(frozen=True)
class KeptOutput:
    """Takes the place of an `Output`, for a result that stays on the workers."""

    wrap: Callable[[ChunkRefs], Any]  # makes the job's result of the chunks
    lost: tuple[ChunkRefs, set[int]] | None = None  # to compute only these chunks of this array
    lineage: Callable[[], Lineage] | None = None  # in the place of the job's own
    location = Location(MemoryKind.RESIDENT)


class Execution:
    """The things that a job can do: `compute`, `copy`, `recompute` and `replicate`."""

    def __init__(self, rounds: RoundRunner) -> None:
        self._rounds, self._pool = rounds, rounds.pool

    @property
    def rounds(self) -> RoundRunner:
        return self._rounds

    def compute(
        self,
        inputs: Sequence[Operand],
        output: Output | KeptOutput,
        plan: Plan,
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        """Carry out a plan, and return its result.

        A job that writes a path or URL keeps a journal, if it is given the `options` to record.
        """
        storage = None
        if isinstance(output, Output):
            self._rounds.replays.wait()  # of earlier stages
            storage = storage_for(output)
        if storage is not None and options is not None and plan.tasks:
            rounds = self._rounds
            on_kept = partial(rounds.emit, ProgressSaved(rounds.job))
            with open_journal(storage, plan, inputs, options, rounds.check, on_kept) as journal:
                return self._compute(inputs, output, journal.plan if journal else plan, journal)
        return self._compute(inputs, output, plan, None)

    def copy(
        self, inputs: Sequence[Operand], output: Output | KeptOutput, name: str, chunks: Chunks
    ) -> Any:
        """Copy the one input to `output` through the workers, as `put` and `get` do.

        Each chunk is a task. Tasks go where their chunks are, or else evenly to all workers.
        """
        (source,), rounds = inputs, self._rounds
        dtype = source.spec.dtype

        def run(refs: Mapping[Operand, OperandRef], sink: Sink) -> None:
            message = Copy(rounds.new_id(), (refs[source],), ref_of(sink), chunks, dtype)
            is_resident = source.location.memory_kind is MemoryKind.RESIDENT
            shares = chunks.count if is_resident else len(self._pool.present())
            rounds.run(Round(name, [chunk_batch(message, chunks, shares)]), [sink])
            self._pool.claims.hasten()  # so that Dask can save a copy whose source has gone

        redo = partial(Execution.copy, name=name, chunks=chunks)
        lineage = partial(Lineage.of, None, redo, inputs, rounds.check)
        return self._produce({source: None}, output, chunks, dtype, run, lineage)

    def recompute(self, subject: str, chunk_refs: ChunkRefs) -> WorkerChunksRef:
        """Have again the lost chunks of a resident array, and return where all of them are.

        They are taken from replicas, or else computed again. `subject` names the array in an error.
        """
        while not chunk_refs.recomputing.acquire(timeout=_POLL_SECONDS):
            self._rounds.check()
        try:
            for _ in range(len(self._pool.present()) + 1):  # more workers may be lost meanwhile
                if not (missing := chunk_refs.missing(self._pool.present(), self._pool.holders)):
                    break
                if missing := replication.restore(self._nested_rounds(), chunk_refs, missing):
                    self._redo(subject, chunk_refs, missing)
            replication.drop_replicas_when_freed(self._rounds, chunk_refs)
            return chunk_refs.ref
        finally:
            chunk_refs.recomputing.release()

    def replicate(self, chunk_refs: ChunkRefs) -> None:
        """Give every worker a copy of a resident array."""
        self.recompute("a", chunk_refs)
        replication.replicate(self._rounds, chunk_refs)

    def track(self, locate: Callable[[], WorkerChunksRef]) -> WorkerChunksRef:
        """Locate a resident operand now, and again whenever a task finds chunks missing."""
        self._rounds.locators.append(locate)
        return locate()

    def _compute(
        self,
        inputs: Sequence[Operand],
        output: Output | KeptOutput,
        plan: Plan,
        journal: Journal | None,
    ) -> Any:
        def lineage() -> Lineage:
            redo = partial(Execution.compute, plan=plan)
            return Lineage.of(_describe(plan), redo, inputs, self._rounds.check)

        computation = Computation(self._rounds, self._export_context(), plan, inputs, journal)
        exports, dtype = computation.exports(), plan.op.output.dtype
        return self._produce(exports, output, plan.tiling, dtype, computation.run, lineage)

    def _produce(
        self,
        exports: Mapping[Operand, Chunks | None],
        output: Output | KeptOutput,
        tiling: Chunks,
        dtype: DType,
        run: Callable[[Mapping[Operand, OperandRef], Sink], None],
        lineage: Callable[[], Lineage],
    ) -> Any:
        """Export the inputs, open the output, `run` the rounds, and return the result.

        The output is touched only once the inputs are ready. It is put in place only after their
        exports have ended, which checks that they have not changed.
        """
        rounds, export_context = self._rounds, self._export_context()
        with (
            rounds.releasing_chunks(),
            contextlib.ExitStack() as writing,
            contextlib.ExitStack() as reading,
        ):
            refs = {
                operand: reading.enter_context(
                    operand.export(
                        replace(export_context, relay_chunks=chunks) if chunks else export_context
                    )
                )
                for operand, chunks in exports.items()
            }
            if isinstance(output, KeptOutput):
                pending = rounds.new_chunks("resident", tiling, dtype)
                chunk_refs, pending.wanted = output.lost or (None, None)
                run(refs, pending)
                chunk_refs = pending.hand_over(chunk_refs or (output.lineage or lineage)())
                reading.close()
                return output.wrap(self._pool.budget.add(chunk_refs))
            run(refs, writing.enter_context(output.open(export_context, tiling)))
        return output.result

    def _export_context(self) -> ExportContext:
        pool, rounds = self._pool, self._rounds
        return ExportContext(
            pool.ipc_server,
            pool.client,
            rounds.check,
            self,
            lambda: rounds.has_stray_writers,
            lambda: mappable_bytes(pool.members()),
        )

    def _nested_rounds(self) -> RoundRunner:
        """Return the runner of a job within this one, whose chunks outlast a failure of this."""
        rounds = self._rounds

        def forward(event: object) -> None:  # its tasks are not this job's
            if isinstance(event, ChunksRecomputed | TasksShrunk):
                rounds.emit(replace(event, job=rounds.job))
            elif isinstance(event, TaskAdvanced | TaskDone | RecomputingAdvanced):
                rounds.emit(RecomputingAdvanced(rounds.job, event.worker))

        return RoundRunner(self._pool, new_job_id(), forward, rounds.cancellation)

    def _redo(self, subject: str, chunk_refs: ChunkRefs, missing: set[int]) -> None:
        """Run again the job that made a resident array, for the `missing` chunks alone."""
        rounds, lineage = self._rounds, chunk_refs.lineage
        with contextlib.ExitStack() as reserved:
            try:
                operands = lineage.operands(rounds.check)
                for operand in operands:
                    reserved.enter_context(operand.reserved())
            except (ChunksLost, InvalidInput) as error:
                raise ChunksLost(
                    f"{subject} was lost with a worker, and cannot be rebuilt: {error}; put it or "
                    "compute it again"
                ) from None
            assert lineage.redo is not None
            output = KeptOutput(self._pool.budget.add, (chunk_refs, missing))
            lineage.redo(Execution(self._nested_rounds()), operands, output)
        rounds.emit(ChunksRecomputed(rounds.job, len(missing)))
