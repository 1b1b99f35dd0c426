"""The state behind an `Engine`, and the way from a checked call to a finished job."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from distgemm.api import gradients, repeated_calls
from distgemm.api.request import Request, make_request, operand_info, residents_in
from distgemm.api.resident import CHUNK_BYTES, Resident, ResidentOperand, resident_chunks
from distgemm.api.unpacked import unpack_resident
from distgemm.backends.cuda.memory.client_gpu import client_gpu
from distgemm.core import dask_internals, limits, signals
from distgemm.core.chunks import Chunks
from distgemm.core.dtypes import Spec
from distgemm.core.errors import DoesNotFit, InvalidInput
from distgemm.core.events import Listener
from distgemm.core.locations import Location
from distgemm.core.units import GiB, MiB
from distgemm.monitor import record
from distgemm.monitor.progress import ProgressBar, is_terminal
from distgemm.monitor.report import Report, ReportBuilder
from distgemm.operands.common import snapshots
from distgemm.operands.common.allocation import check_fits
from distgemm.operands.common.base import Operand
from distgemm.operands.common.outputs import Output
from distgemm.operands.common.result_pool import POOL
from distgemm.operands.dask_arrays import DaskOperand
from distgemm.operands.gradients import joined, needs_gradient
from distgemm.operands.registry import resolve_output
from distgemm.operands.sparse.stored import StoredMatrix
from distgemm.operands.sparse.strip_bounds import chunks_of_strips
from distgemm.ops.planner import plan_within
from distgemm.planning import plan as planning
from distgemm.planning import tile_layouts
from distgemm.planning.composite_plan import CompositePlan
from distgemm.runtime.client.connect import connect
from distgemm.runtime.client.event_publisher import EventPublisher
from distgemm.runtime.client.execution import Execution, KeptOutput
from distgemm.runtime.client.job import JobRun, Work
from distgemm.runtime.client.lifetime import Lifetime
from distgemm.runtime.client.pool.config import EngineConfig
from distgemm.runtime.client.replays import Replays
from distgemm.runtime.client.round_runner import new_job_id
from distgemm.runtime.client.stages import compute_stages

_LONG_JOB_SECONDS = 1.0  # from which a terminal gets a progress bar
# A lazy result is planned for so much working memory, and a worker for each so much of its inputs.
_LAZY_MEMORY_BYTES, _LAZY_INPUT_BYTES = {"cuda": GiB, "cpu": 256 * MiB}, 512 * MiB
# Residents shrink a plan's memory by at most this factor. Beyond it, it is better that Dask spills.
_MOST_SHRINKAGE = 8


class Session:
    """A connection to workers, and the jobs that run on it. `Engine` is its public face.

    Residents, lazy results, job files and commands are given this object, and not the engine. The
    cluster stays up until it is closed, or until the last of them has dropped it.
    """

    def __init__(self, cluster: Any, config: EngineConfig, protocol: str | None) -> None:
        self.last_tally = ReportBuilder()  # of the latest operation
        self._repeated_calls = repeated_calls.RepeatedCalls()
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(POOL.release)
            self.pool = connect(cluster, config, protocol, cleanup)
            self.publisher = EventPublisher(self.pool) if config.monitored else None
            if self.publisher is not None:
                cleanup.callback(self.publisher.close)
            self.lifetime = Lifetime(self, cleanup.pop_all())

    @property
    def backend(self) -> str:
        return self.pool.backend

    @property
    def last_report(self) -> Report | None:
        return self.last_tally.report

    @property
    def closed(self) -> bool:
        return self.lifetime.ended

    @property
    def id(self) -> str:
        """The name under which the workers keep this engine's context."""
        return self.pool.engine

    @property
    def listeners(self) -> list[Listener]:
        return [] if self.publisher is None else [self.publisher]

    def dashboard_html(self, **extras: Any) -> str:
        """Return the recent jobs as a page that needs no server."""
        if self.publisher is None:
            raise InvalidInput("this engine has recorded nothing; start one with monitor=True")
        return self.publisher.read_board(partial(record.html_report, **extras))

    def plan(self, request: Request, result: Location) -> planning.Plan:
        """Plan a call for the present workers, in the memory that Residents leave them."""
        self.check(request.residents)
        hardware, locations = self.pool.hardware(), request.locations(result)
        if not self.pool.are_all_near:
            locations = locations.with_tensors_staged()

        def planned(**changes: int) -> planning.Plan:
            changed = replace(hardware, **changes) if changes else hardware  # type: ignore[arg-type]
            return plan_within(
                request.op, request.pattern, changed, request.tasks, locations, request.verifies
            )

        if request.is_lazy:  # a tile's operands are all in memory at once
            input_bytes = sum(port.nbytes for port in request.op.inputs)
            workers = max(hardware.workers, input_bytes // _LAZY_INPUT_BYTES)
            with contextlib.suppress(DoesNotFit):
                memory_bytes = min(hardware.memory_bytes, _LAZY_MEMORY_BYTES[self.backend])
                return planned(workers=workers, memory_bytes=memory_bytes)
        plan = planned()
        if plan.workspace_bytes <= hardware.memory_bytes // _MOST_SHRINKAGE:
            return plan
        kept_bytes = request.intermediate_bytes + request.keeps * request.op.output.nbytes
        free_bytes = max(
            min(self._free_bytes(), default=0) - kept_bytes // plan.workers,
            hardware.memory_bytes // _MOST_SHRINKAGE,
        )
        if plan.workspace_bytes > free_bytes:
            with contextlib.suppress(DoesNotFit):
                return planned(memory_bytes=1 << free_bytes.bit_length() - 1)
        return plan

    def check(self, operands: Iterable[Operand] = ()) -> None:
        """Raise if the engine is closed, or if an operand is a Resident of another engine."""
        self.lifetime.check()
        for operand in residents_in(operands):
            if operand.session is not self:
                raise InvalidInput(
                    f"{operand.name} is a Resident of another engine; call that engine, or put "
                    "what its get() returns on this one"
                )

    def new_job(
        self,
        request: Request,
        plan: planning.Plan | None = None,
        listeners: Sequence[Listener] = (),
        deferred: bool = False,
        job_id: str | None = None,
    ) -> JobRun:
        """Return the job for a call, ready for `run_to_end`. Without a `plan` it makes one.

        A `deferred` job runs after the call has returned, so its inputs are copied or hashed. The
        job of a lazy result only returns the Dask array.
        """
        self.check(request.residents)
        request.inputs()  # which refuses a Spec
        op, plan = request.op, plan and plan.verified(request.verifies)
        if request.is_lazy:
            from distgemm.api.lazy.graph import lazy_result  # dask.array is slow to load

            plan = plan or self.plan(request, Location())
            lazy = lazy_result(self, plan, request.snapshots(None))
            result = gradients.record(request, self.run)(lazy)
            return JobRun(self.pool, Work(op.name, 0, (), lambda _: result, plan), request.name, ())
        output: Output | KeptOutput = (
            self.kept_output(op.output.nbytes) if request.keeps else request.output()
        )
        limits.check_shape("the result", op.output.shape)
        if request.intermediate_bytes:
            advice = "free other Residents, or compute parts of the result in separate calls"
            self._check_room("the intermediate results", request.intermediate_bytes, advice)
        plan = plan or self.plan(request, output.location)
        placed = None if isinstance(output, KeptOutput) else output
        inputs = request.snapshots(placed, deferred)
        if deferred and placed is not None and placed.updates_input:
            signals.defer_fatal_signals()
        options = {"tasks": request.tasks, "verify": request.verifies}
        compute: Any = compute_stages if isinstance(plan, CompositePlan) else Execution.compute
        recorded = gradients.record(request, self.run)

        def do(execution: Execution) -> Any:
            arguments = {"plan": plan, "inputs": inputs, "output": output, "options": options}
            rounds = execution.rounds
            result = rounds.replays.allowed(
                partial(compute, execution, **arguments), rounds.cancellation.check
            )
            if request.keeps and op.results:
                result = unpack_resident(op.results, self._keep_in_chunks, result)
            return recorded(result)

        operands, has_drafts = (
            request.operand_infos(plan.locations),
            bool(placed and placed.has_drafts),
        )
        work = Work(op.name, plan.tasks, inputs, do, plan, operands=operands, has_drafts=has_drafts)
        listeners = [*listeners, *_progress_bars(request, plan), *self.listeners]
        job = self._cancellable(JobRun(self.pool, work, request.name, listeners, job_id))
        if worker := self._worker_beside(inputs):
            job.begin_on(worker)
        return job

    def _cancellable(self, job: JobRun) -> JobRun:
        """Let `distgemm cancel` stop a job, and return that."""
        if self.publisher is not None:
            self.publisher.allow_cancelling(job.id, job.rounds.cancellation)
        return job

    def _worker_beside(self, operands: Iterable[Operand]) -> str | None:
        """Return a worker on the GPU of the first operand that is a tensor there, if it has one."""
        gpu = next((operand.gpu for operand in operands if operand.gpu is not None), None)
        members = self.pool.membership.members()
        if gpu is None or self.backend != "cuda" or len(members) == 1:
            return None
        identity = client_gpu(gpu).identity
        return next((w for w, x in members.items() if x.device.identity == identity), None)

    def kept_output(self, nbytes: int, sparse: StoredMatrix | None = None) -> KeptOutput:
        """Return the output that makes a Resident of this size, or raise DoesNotFit."""
        advice = "free other Residents, or give a path as out"
        self._check_room("what is to be kept", nbytes, advice)
        return KeptOutput(partial(Resident, self, sparse=sparse))

    def _check_room(self, subject: str, nbytes: int, advice: str) -> None:
        """Raise DoesNotFit if the workers are known to have no room to keep so many more bytes."""
        if self.pool.dedicated:  # an embedded cluster spills to this host's memory, and no further
            is_unified = any(x.device.is_unified for x in self.pool.members().values())
            has_own_memory = self.backend == "cuda" and not is_unified
            host_bytes = max(0, nbytes - sum(self._free_bytes())) if has_own_memory else nbytes
            check_fits(subject, Spec(host_bytes, np.uint8), advice)

    def _free_bytes(self) -> Iterable[int]:
        """Return the memory that Residents leave free on each worker."""
        return self.pool.budget.free_bytes(self.pool.members()).values()

    def _set_last_tally(self, tally: ReportBuilder) -> None:
        self.last_tally = tally

    def run_to_end(self, job: JobRun, reported: bool = True) -> None:
        """Run a job on this thread. It keeps its outcome, and if `reported` sets `last_report`."""
        with signals.exiting_on(signals.STOPPING if job.has_drafts else ()):
            job.run(
                self.lifetime.covering(job), self._set_last_tally if reported else lambda _: None
            )

    def run(self, request: Request, plan: planning.Plan | None = None) -> Any:
        """Run a call on this thread, and return its result."""
        job = self.new_job(request, plan)
        self.run_to_end(job, reported=not request.is_lazy)
        return job.result()

    def call(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Check and run a call of the operation `name`. A repeated one begins before its checks."""
        call = repeated_calls.describe(name, arguments, keywords) if keywords.get("keep") else None
        if call is None:
            return self.run(make_request(name, arguments, keywords))
        self.lifetime.check()
        with contextlib.closing(Replays(self.pool, new_job_id())) as replays:
            if expected := self._repeated_calls.expected(call, replays.job):
                replays.send_ahead(expected)
            job = self.new_job(make_request(name, arguments, keywords), job_id=replays.job)
            job.rounds.replays = replays
            self.run_to_end(job)
        if replays.first_request != expected:
            self._repeated_calls.learn(call, replays.job, replays.first_request)
        return job.result()

    def _run_internal(self, work: Work) -> Any:
        """Run a job that is no operation of the caller's, and so leaves `last_report` alone."""
        job = self._cancellable(JobRun(self.pool, work, None, self.listeners if work.tasks else ()))
        self.run_to_end(job, reported=False)
        return job.result()

    def copy(self, name: str, source: Operand, chunks: Chunks, output: Output | KeptOutput) -> Any:
        """Copy an operand to an output, chunk by chunk, in a job called `name`: a put or a get."""
        inputs = [snapshots.for_job("a", source, deferred=False)]
        do = partial(Execution.copy, name=name, inputs=inputs, chunks=chunks, output=output)
        ends = {"a": source.location, "out": output.location}
        operands = [operand_info(key, source.spec, place) for key, place in ends.items()]
        layout = [tile_layouts.of_chunks(chunks)]
        work = Work(name, chunks.count, inputs, do, operands=operands, tile_layouts=layout)
        return self._run_internal(
            replace(work, has_drafts=isinstance(output, Output) and output.has_drafts)
        )

    def keep(
        self, name: str, source: Operand, least_chunks: int = 1, sparse: StoredMatrix | None = None
    ) -> Resident:
        """Copy an operand to a new Resident, spread over the workers, in a job called `name`."""
        self.check([source])
        output = self.kept_output(source.spec.nbytes, sparse)
        workers = self.pool.hardware().workers
        chunks = resident_chunks(source.spec, self.backend, workers, least_chunks)
        if sparse is not None and sparse.pattern.blocks:
            chunks = chunks_of_strips(sparse.pattern, chunks)
        if isinstance(source, DaskOperand):
            from distgemm.api.lazy.to_resident import HandedOver  # dask.array is slow to load

            most_bytes = 2 * CHUNK_BYTES[self.backend] - 1
            source = HandedOver(source.name, source.array, self.pool)
            chunks = source.kept_chunks(least_chunks, most_bytes, workers) or chunks
        resident: Resident = self.copy(name, source, chunks, output)
        return resident

    def _keep_in_chunks(self, name: str, source: Operand, chunks: Chunks) -> Resident:
        resident: Resident = self.copy(name, source, chunks, self.kept_output(source.spec.nbytes))
        return resident

    def keep_product(self, name: str, a: Any, b: Any) -> Any:
        """Return the Resident that the operation `name` makes of two factors, as `a @ b` does."""
        return self.call(name, (a, b), {"keep": True})

    def get(self, source: ResidentOperand, out: Any) -> Any:
        """Copy a Resident to `out`, or to a new array."""
        self.check()
        result = self.copy("get", source, source.chunks, resolve_output(out, source.spec, [source]))
        return joined(result) if needs_gradient(out) else result

    def recompute(self, operand: ResidentOperand) -> None:
        """Make the lost chunks of a Resident again, if it has lost any."""
        do = partial(Execution.recompute, subject=operand.subject, chunk_refs=operand.chunk_refs)
        with dask_internals.outside_graph_lock(self.pool.client):  # as when a graph is pickled
            self._run_internal(Work("recompute", 0, [operand], do))

    def replicate(self, operand: ResidentOperand) -> None:
        """Give every worker a copy of a Resident."""
        do = partial(Execution.replicate, chunk_refs=operand.chunk_refs)
        self._run_internal(Work("replicate", 0, [operand], do))

    def outlast_graph(self, operands: Sequence[Operand]) -> None:
        """Keep the Residents among these operands until the graph that is being sent has run.

        The graph holds only the keys of their chunks, which does not keep those alive.
        """
        residents = [operand for operand in operands if isinstance(operand, ResidentOperand)]
        if residents and not self.closed:
            self.pool.link.keep_while_pending([operand.chunk_refs for operand in residents])

    def run_tile(
        self, plan: planning.Plan, inputs: Sequence[Operand], output: Output, turn: int
    ) -> None:
        """Compute one tile of a lazy result. Different `turn`s go to different workers."""
        self.check()
        do = partial(Execution.compute, plan=plan, inputs=inputs, output=output)
        ports = (*plan.op.inputs, plan.op.output)
        operands = [operand_info(port.name, port, plan.locations[port.name]) for port in ports]
        self._run_internal(Work(plan.op.name, 1, inputs, do, plan, turn, operands))


def _progress_bars(request: Request, plan: planning.Plan) -> list[Listener]:
    """Return a call's progress bar, if it gets one. Unasked, it appears only for a long job."""
    if request.progress or (request.progress is None and is_terminal()):
        at_once = request.progress or plan.predicted_seconds > _LONG_JOB_SECONDS
        return [ProgressBar(0 if at_once else _LONG_JOB_SECONDS)]
    return []
