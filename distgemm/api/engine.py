"""The engine: a connection to workers, and the operations that run on them."""

import math
import numbers
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, Unpack

import numpy as np
from distributed import Client

from distgemm.api.job import Job
from distgemm.api.operations import Operations
from distgemm.api.options import RUN_OPTIONS, RunOptions
from distgemm.api.request import make_request, resolve_if_dense
from distgemm.api.resident import Resident, operand_of, sparse_of
from distgemm.api.session import Session
from distgemm.core.dtypes import HostArray, Spec
from distgemm.core.errors import InvalidInput
from distgemm.core.locations import Location
from distgemm.core.units import format_bytes, parse_bytes, parse_count, shown
from distgemm.monitor.report import Report
from distgemm.operands.common.allocation import shared_array
from distgemm.operands.common.base import Operand, as_path
from distgemm.operands.files.replacing import write_text
from distgemm.ops.registry import operation
from distgemm.planning import plan as planning
from distgemm.planning.composite_plan import CompositePlan
from distgemm.runtime.client.execution import KeptOutput
from distgemm.runtime.client.pool.config import EngineConfig
from distgemm.runtime.messages import LEAST_HOST_BYTES

BACKENDS = ("auto", "cuda", "cpu")


class Engine(Operations):
    """A connection to the workers of a Dask cluster, on which it runs the operations.

    The operations are its methods: see `help(dg.matmul)`. It may be used from several threads.
    Close it, or use it in a `with` block.

    Args:
        cluster: None starts an embedded cluster with one worker per visible GPU, or else CPU
            workers. Otherwise an address, a scheduler file, a Dask cluster or a `Client`, which
            stays running.
        backend: "auto", "cuda" or "cpu". "auto" warns if a GPU is present but unusable.
        workers: How many workers to start, or to wait for and use on an existing cluster.
        memory_limit: Working memory of one worker, in bytes or as in "4GiB". On CUDA it is GPU
            memory. By default the workers share 75% of a GPU, or 25% of the host. Residents come
            on top.
        host_memory_limit: Staging memory of one worker, at least 256 KiB.
        wait_seconds: How long to wait for workers, at the start and when all have been lost.
        protocol: Dask's protocol in an embedded cluster: "tcp", which is under TLS, or "ucx".
        silence_seconds: How long a worker may be silent before it is given up.
        monitor: Whether jobs are timed stage by stage, and shown on the dashboard.

    Example:
        >>> with dg.Engine(workers=1, memory_limit="256MiB") as engine:
        ...     engine.matmul(np.ones((2, 3)), np.ones(3))
        array([3., 3.])
        >>> engine.last_report.flops
        12
    """

    _is_shared = False  # whether its embedded cluster also serves the program's other processes

    def __init__(
        self,
        cluster: Any = None,
        backend: str = "auto",
        workers: int | None = None,
        memory_limit: int | str | None = None,
        host_memory_limit: int | str | None = None,
        *,
        wait_seconds: float = 120,
        protocol: str | None = None,
        silence_seconds: float = 25,
        monitor: bool = True,
    ) -> None:
        config = _parse_config(
            backend,
            workers,
            memory_limit,
            host_memory_limit,
            wait_seconds,
            silence_seconds,
            monitor,
        )
        self._session = Session(cluster, replace(config, is_shared=self._is_shared), protocol)

    @property
    def last_report(self) -> Report | None:
        """The report of the job that finished last, or None before the first."""
        return self._session.last_report

    @property
    def client(self) -> Client:
        """The `distributed.Client` of the engine's cluster."""
        return self._session.pool.client

    @property
    def backend(self) -> str:
        """The back end in use: "cuda" or "cpu"."""
        return self._session.backend

    @property
    def dashboard_url(self) -> str | None:
        """The address of the distgemm page. None without `monitor`, or if the scheduler refuses."""
        return None if self._session.publisher is None else self._session.publisher.url

    def save_dashboard(self, path: "str | os.PathLike[str]") -> None:
        """Write this engine's recent jobs as one HTML page. The engine may have been closed.

        Args:
            path: The file to write or replace.

        Example:
            >>> engine.save_dashboard("jobs.html")
        """
        write_text("path", as_path("path", path), self._session.dashboard_html())

    def submit(self, op: str, /, *operands: Any, **options: Any) -> Job:
        """Start an operation, and return its `Job` without waiting. Bad input is raised here.

        Arrays of up to 8 MiB are copied. Larger ones are hashed, and must not change until the job
        has ended, or it fails.

        Args:
            op: The operation's name, such as "matmul".
            *operands: Its operands.
            **options: Its other arguments and its options, as in `help(dg.gemm)`.

        Example:
            >>> job = engine.submit("gemm", np.eye(2), np.ones(2), alpha=3)
            >>> job.result()
            array([3., 3.])
        """
        request = make_request(op, operands, options)
        job = self._session.new_job(request, deferred=True)
        arguments = (job, not request.is_lazy)
        threading.Thread(
            target=self._session.run_to_end, args=arguments, name="distgemm-job"
        ).start()
        return Job(job)

    def plan(self, op: str, /, *operands: Any, **options: Any) -> "Plan":
        """Plan an operation without moving data, and return a `Plan` to print or to call.

        Args:
            op: The operation's name, such as "matmul".
            *operands: Its operands. A `Spec` can stand in for a dense one, and counts as an array
                in memory.
            **options: Its other arguments and its options, as in `help(dg.gemm)`. Tiles suit where
                the result goes, so give the `out` or `keep` that you will use.

        Example:
            >>> a = dg.Spec((4096, 4096), "float32")
            >>> engine.plan("gemm", a, a, trans_b=True, tasks=8).tasks >= 8
            True
        """
        request = make_request(op, operands, options)
        result = KeptOutput.location if request.keeps else Location()
        if options.get("out") is not None:
            result = request.output().location
        keywords = dict(request.keywords)
        if request.sparse_spec is not None:
            keywords["block_size"] = request.sparse_spec.block_size
        plan = self._session.plan(request, result)
        kind = _CompositePlan if isinstance(plan, CompositePlan) else Plan
        return kind(
            **{x.name: getattr(plan, x.name) for x in fields(plan)},
            _session=self._session,
            _specs=request.specs,
            _keywords=keywords,
            _is_special=request.is_special,
        )

    def put(
        self, a: Any, *, tasks: int = 1, block_size: int | None = None, replicate: bool = False
    ) -> Resident:
        """Spread an operand over the workers, and return the `Resident` that keeps it there.

        Args:
            a: Any operand: an array, a path, a tensor, another `Resident` or a sparse matrix.
            tasks: Cut it into at least this many chunks, where its shape allows.
            block_size: For a sparse matrix that is converted, as in `spmm`.
            replicate: Give every worker a copy of all of it now, and not when a job first needs it.

        Example:
            >>> weights = engine.put(2 * np.eye(2))
            >>> [engine.matmul(x, weights).tolist() for x in np.eye(2)]
            [[2.0, 0.0], [0.0, 2.0]]
        """
        least_chunks, sparse = parse_count("tasks", tasks, most=planning.MOST_TASKS), None
        if not isinstance(replicate, int | np.bool_):
            raise InvalidInput(f"replicate is {shown(replicate)}; give True or False")
        source: Operand
        if isinstance(a, Resident):
            source, sparse = operand_of("a", a), sparse_of(a)
            if block_size not in (None, sparse and sparse.block_size):
                raise InvalidInput(f"block_size does not match a, {a!r}; leave it out")
        elif block_size is None and (dense := resolve_if_dense("a", a)) is not None:
            source = dense
        else:
            from distgemm.operands.sparse.operands import split_for_put  # SciPy is slow to load

            source, sparse = split_for_put(a, block_size)
        resident = self._session.keep("put", source, least_chunks, sparse)
        if replicate:
            try:
                self._session.replicate(operand_of("a", resident))
            except BaseException:
                resident.free()
                raise
        return resident

    def empty(self, shape: int | Iterable[int], dtype: Any = np.float64) -> HostArray:
        """Return a new NumPy array that the workers of this host reach without a copy.

        Use such arrays as inputs and as `out`, and reuse them: a GPU's worker page-locks each on
        first use. They stay valid after the engine closes.

        Args:
            shape: The length of each axis.
            dtype: The type of the elements, which are not initialised.

        Example:
            >>> c = engine.empty((2, 2), "float32")
            >>> a = np.eye(2, dtype="float32")
            >>> engine.matmul(a, a, out=c) is c
            True
        """
        return shared_array(Spec(shape, dtype))

    def close(self) -> None:
        """Cancel running jobs, free the Residents, and stop what the engine started.

        Other results stay valid, and a cluster that it was given stays running.

        Example:
            >>> second = dg.Engine(engine.client, engine.backend)
            >>> second.close()
            >>> engine.client.status
            'running'
        """
        self._session.lifetime.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Engine: {self.backend}{', closed' if self._session.closed else ''}>"

    def _call(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        return self._session.call(name, arguments, keywords)


def session_of(engine: Engine) -> Session:
    """Return the internal object behind an engine, for distgemm's own commands."""
    return engine._session


@dataclass(frozen=True, repr=False)
class Plan(planning.Plan):
    """How an operation is cut into tiles and tasks, and what running it should cost.

    `Engine.plan` returns one. Print it, or call it with operands as often as you like.

    Attributes:
        tasks: The number of Dask tasks.
        workers: The number of workers that it uses.
        hosts: The number of hosts that they are on.
        balance: The busiest worker's planned work over the mean.
        workspace_bytes: The peak working memory of one worker.
        traffic_bytes: The bytes into and out of all workers.
        traffic_lower_bound_bytes: What no even split over these workers can go below.
        upload_bytes: What all workers copy from their hosts to their devices.
        direct_bytes: What they read straight from the device memory of another process.
        peer_bytes: What crosses from a worker of one host to a worker of another.
        predicted_seconds: Its time, from rates that were measured when the engine started.
        bottleneck: "compute", "upload", "download" or "overhead".

    Example:
        >>> plan = engine.plan("matmul", dg.Spec((2, 3), "float64"), dg.Spec(3, "float64"))
        >>> plan.tasks
        1
        >>> plan(np.ones((2, 3)), np.ones(3))
        array([3., 3.])
    """

    _session: Session = field(compare=False)
    _specs: Mapping[str, Spec] = field(compare=False)  # of the operands that it was made for
    _keywords: Mapping[str, Any] = field(compare=False)  # the other arguments of that call
    _is_special: bool = field(compare=False)  # whether it counts on more of them than their specs

    def __call__(self, *operands: Any, **options: Unpack[RunOptions]) -> Any:
        """Run the plan, and return what the operation would.

        Args:
            *operands: With the shapes and types that the plan was made for. A sparse matrix must
                have the same blocks in the same order, with any values. Other offsets of
                `grouped_matmul` are planned anew, as are two
                matrices in the place of `x.T` and `x`.
            **options: Any of `out`, `keep`, `zarr_format`, `name`, `progress` and `verify`. All
                other arguments are as they were given to `Engine.plan`.

        Example:
            >>> a = np.eye(2)
            >>> engine.plan("gemm", a, a, alpha=2)(a, 5 * a, out="c.npy")
            'c.npy'
            >>> np.load("c.npy").diagonal()
            array([10., 10.])
        """
        specs, keywords = self._specs, self._keywords
        if fixed := [key for key in options if key not in (*RUN_OPTIONS, *specs)]:
            raise InvalidInput(f"{fixed[0]} cannot be given to a finished plan; make a new plan")
        entry = operation(self.op.name).with_operands(len(operands))
        by_position = entry.positional_options[
            : max(0, len(operands) - len(entry.positional_operands))
        ]
        if options.get("keep") or options.get("out") is not None or "out" in by_position:
            keywords = {
                k: v for k, v in keywords.items() if k not in ("out", "keep", "zarr_format")
            }
        request = make_request(self.op.name, operands, {**keywords, **options})
        if request.specs != specs:
            name = next(k for k in (*specs, *request.specs) if specs.get(k) != request.specs.get(k))
            raise InvalidInput(
                f"{name} is {request.specs.get(name, 'absent')}, but the plan was made for "
                f"{specs.get(name, 'none')}; give such an operand, or make a new plan"
            )
        is_other = self._is_special and request.op != self.op
        return self._session.run(request, None if is_other else self)

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True, repr=False)
class _CompositePlan(Plan, CompositePlan):
    """The `Plan` of an operation that is made of several products."""


def _parse_config(
    backend: Any,
    workers: Any,
    memory_limit: Any,
    host_memory_limit: Any,
    wait_seconds: Any,
    silence_seconds: Any,
    monitor: Any,
) -> EngineConfig:
    """Check the arguments of `Engine`, and return them in bytes and seconds."""
    if backend not in BACKENDS:
        raise InvalidInput(f"backend is {shown(backend)}; choose one of {', '.join(BACKENDS)}")
    if not isinstance(wait_seconds, numbers.Real) or not 0 < float(wait_seconds) < math.inf:
        raise InvalidInput(f"wait_seconds is {shown(wait_seconds)}; give a positive number")
    if not isinstance(silence_seconds, numbers.Real) or not 1 <= float(silence_seconds) <= 86400:
        raise InvalidInput(
            f"silence_seconds is {shown(silence_seconds)}; give a number from 1 to 86400"
        )
    if not isinstance(monitor, bool | np.bool_):
        raise InvalidInput(f"monitor is {shown(monitor)}; give True or False")
    host_bytes = None
    if host_memory_limit is not None:
        host_bytes = parse_bytes("host_memory_limit", host_memory_limit)
        if host_bytes < LEAST_HOST_BYTES:
            raise InvalidInput(
                f"host_memory_limit is {format_bytes(host_bytes)}; staging needs at least "
                f"{format_bytes(LEAST_HOST_BYTES)}"
            )
    return EngineConfig(
        backend=backend,
        workers=None if workers is None else parse_count("workers", workers),
        memory_bytes=None if memory_limit is None else parse_bytes("memory_limit", memory_limit),
        host_memory_bytes=host_bytes,
        wait_seconds=float(wait_seconds),
        silence_seconds=float(silence_seconds),
        monitored=bool(monitor),
    )
