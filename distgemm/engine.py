"""The engine: a connection to workers, and the operations that run on them."""

import contextlib
import math
import numbers
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from distributed import Client

from distgemm.dtypes import HostArray, Spec
from distgemm.errors import InvalidInput
from distgemm.events import Listener, Report
from distgemm.monitor.progress import ProgressBar, is_terminal
from distgemm.operations import Operations
from distgemm.ops.pattern import SparseSpec
from distgemm.ops.spmm import Spmm
from distgemm.planning import plan as planning
from distgemm.planning.sparse_search import make_sparse_plan
from distgemm.request import RUN_OPTIONS, Request, make_request
from distgemm.runtime.connection import connect
from distgemm.runtime.crew import Wishes
from distgemm.runtime.job import Job
from distgemm.runtime.lifetime import Lifetime
from distgemm.runtime.transfers import LEAST_HOST_BYTES
from distgemm.storage.allocation import shared_array
from distgemm.storage.outputs import Output
from distgemm.units import format_bytes, parse_bytes, parse_count

BACKENDS = ("auto", "cuda", "cpu")
_LONG_JOB_SECONDS = 1.0


class Engine(Operations):
    """Computes on the workers of a Dask cluster.

    Args:
        cluster: None starts an embedded cluster with one worker per visible GPU, or else CPU
            workers. Otherwise an address, a scheduler file, a Dask cluster or a `Client`.
        backend: "auto", "cuda" or "cpu".
        workers: How many workers to start, or to wait for and use on an existing cluster.
        memory_limit: Working memory of one worker, in bytes or as in "4GiB".
        host_memory_limit: Staging memory of one worker.
        wait_seconds: How long to wait for workers, at the start and when all have been lost.
    """

    def __init__(
        self,
        cluster: Any = None,
        backend: str = "auto",
        workers: int | None = None,
        memory_limit: int | str | None = None,
        host_memory_limit: int | str | None = None,
        *,
        wait_seconds: float = 120,
    ) -> None:
        wishes = _wishes(backend, workers, memory_limit, host_memory_limit, wait_seconds)
        self.last_report: Report | None = None
        with contextlib.ExitStack() as cleanup:
            self._crew = connect(cluster, wishes, cleanup)
            self._lifetime = Lifetime(self, cleanup.pop_all())

    @property
    def client(self) -> Client:
        return self._crew.client

    @property
    def backend(self) -> str:
        """The back end in use: "cuda" or "cpu"."""
        return self._crew.backend

    def submit(self, op: str, /, *operands: Any, **options: Any) -> Job:
        """Start an operation and return at once. Bad input is raised here."""
        job = self._job(make_request(op, operands, options))
        threading.Thread(target=self._see_through, args=(job,), name="distgemm-job").start()
        return job

    def plan(self, op: str, /, *operands: Any, **options: Any) -> "Plan":
        """Plan an operation without moving data. A `Spec` can stand in for a dense operand."""
        request = make_request(op, operands, options)
        output = None if options.get("out") is None else request.output()
        defaults = (dict(request.specs), dict(request.keywords))
        if isinstance(request.op, Spmm):
            defaults[1]["block_size"] = request.op.block_size
        return Plan(**vars(self._plan(request, output)), _engine=self, _defaults=defaults)

    def empty(self, shape: int | Iterable[int], dtype: Any = np.float64) -> HostArray:
        """A NumPy array that the workers of this host reach without a copy."""
        return shared_array(Spec(shape, dtype))

    def close(self) -> None:
        """Cancel running jobs and stop what the engine started. Results stay valid."""
        self._lifetime.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Engine: {self.backend}{', closed' if self._lifetime.ended else ''}>"

    def _plan(self, request: Request, output: Output | None) -> planning.Plan:
        self._lifetime.check()
        direct = request.has_data and output is not None and not output.staged
        staged = not direct or any(operand.staged for operand in request.inputs()[:2])
        op, hardware, a = request.op, self._crew.hardware(), request.specs.get("a")
        if isinstance(op, Spmm) and isinstance(a, SparseSpec):
            return make_sparse_plan(op, a.pattern(op.transposed), hardware, request.tasks, staged)
        return planning.make_plan(op, hardware, request.tasks, staged)

    def _job(self, request: Request, plan: planning.Plan | None = None) -> Job:
        self._lifetime.check()
        inputs, output = request.inputs(), request.output()
        plan = plan or self._plan(request, output)
        listeners: list[Listener] = []
        if request.progress or (request.progress is None and is_terminal()):
            expected_long = request.progress or plan.predicted_seconds > _LONG_JOB_SECONDS
            listeners.append(ProgressBar(0 if expected_long else _LONG_JOB_SECONDS))
        return Job(self._crew, plan, inputs, output, request.name, listeners)

    def _remember(self, report: Report) -> None:
        self.last_report = report

    def _see_through(self, job: Job) -> None:
        job._run(self._lifetime.covering(job), self._remember)

    def _run(self, request: Request, plan: planning.Plan | None = None) -> Any:
        job = self._job(request, plan)
        self._see_through(job)
        return job.result()


@dataclass(frozen=True, repr=False)
class Plan(planning.Plan):
    """What `Engine.plan` returns. Call it with the operands, as often as you like."""

    _engine: Engine = field(compare=False)
    _defaults: tuple[dict[str, Spec], dict[str, Any]] = field(compare=False)

    def __call__(self, *operands: Any, **options: Any) -> Any:
        """Takes the operands, and of the options `out`, `name` and `progress`."""
        specs, keywords = self._defaults
        if fixed := [key for key in options if key not in (*RUN_OPTIONS, *specs)]:
            raise InvalidInput(f"{fixed[0]} cannot be given to a finished plan; make a new plan")
        request = make_request(self.op.name, operands, {**keywords, **options})
        if request.specs != specs:
            name = next(k for k in (*specs, *request.specs) if specs.get(k) != request.specs.get(k))
            raise InvalidInput(
                f"{name} is {request.specs.get(name, 'absent')}, but the plan was made for "
                f"{specs.get(name, 'none')}; give such an operand, or make a new plan"
            )
        return self._engine._run(request, self)

    def __repr__(self) -> str:
        return str(self)


def _wishes(
    backend: Any, workers: Any, memory_limit: Any, host_memory_limit: Any, wait_seconds: Any
) -> Wishes:
    if backend not in BACKENDS:
        raise InvalidInput(f"backend is {backend!r}; choose one of {', '.join(BACKENDS)}")
    if not isinstance(wait_seconds, numbers.Real) or not 0 < float(wait_seconds) < math.inf:
        raise InvalidInput(f"wait_seconds is {wait_seconds!r}; give a positive number")
    host_bytes = None
    if host_memory_limit is not None:
        host_bytes = parse_bytes("host_memory_limit", host_memory_limit)
        if host_bytes < LEAST_HOST_BYTES:
            raise InvalidInput(
                f"host_memory_limit is {format_bytes(host_bytes)}; staging needs at least "
                f"{format_bytes(LEAST_HOST_BYTES)}"
            )
    return Wishes(
        backend=backend,
        workers=None if workers is None else parse_count("workers", workers),
        memory_bytes=None if memory_limit is None else parse_bytes("memory_limit", memory_limit),
        host_memory_bytes=host_bytes,
        wait_seconds=float(wait_seconds),
    )
