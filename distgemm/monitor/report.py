"""What a finished job did, added up from its events."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from distgemm.core import notebook
from distgemm.core.events import (
    OUT,
    PARTS,
    STAGES,
    TILES,
    ChunksRecomputed,
    Event,
    JobEnded,
    JobResumed,
    JobStarted,
    TaskDone,
    TaskLost,
    TaskOvertaken,
    TasksShrunk,
    Usage,
)
from distgemm.core.units import format_bytes, format_count, format_rate, format_seconds, printable


@dataclass(frozen=True)
class Report:
    """What a finished job did. `Engine.last_report` and `Job.report` return one.

    Printing it gives one line. Its attributes are also the keys of `to_dict` and `to_json`.

    Attributes:
        op, name, backend, precision: What ran, under which label, and by which method.
        workers: How many workers did work.
        tasks, retries: Tasks in all, and how often one ran again after a fault.
        tasks_repeated: Overdue tasks that an idle worker ran as well.
        tasks_resumed, tiles_resumed: What an earlier run had done.
        tasks_shrunk: Tasks that ran in less memory than was planned.
        flops: Floating-point operations: 2MNK for each real matrix product.
        seconds: Wall time, without planning.
        kernel_seconds: Time in compute kernels, summed over workers.
        stage_seconds: By stage of the pipeline, how long it was busy, summed over workers.
        traffic_bytes: Bytes into and out of all workers.
        upload_bytes: What all workers copied from the host to their devices.
        direct_bytes: What they got straight from the device memory of another process, or on CPU
            workers from its shared memory.
        relayed_bytes, peer_bytes: What went over Dask's connections between the client and
            workers, and from worker to worker.
        transports: For each operand and for `out`, the ways by which its bytes moved: "local",
            "shared_memory", "file", "staging", "peer" or "relay".
        peak_bytes: The largest worker's working memory.
        verified, tiles_recomputed, mismatches: Whether tiles were checked, how many were computed
            again, and by a worker's address how many were wrong.
        worker_names: The names of those workers, as the dashboard and messages have them.
        pieces_rebuilt: Chunks of resident operands that were lost and computed again.
        tiles_native: Tiles that `precision="emulated"` had to compute in float32.
        overflowed: Whether a finite sum was rounded to float16's infinity.

    Example:
        >>> c = engine.matmul(np.ones((4, 3)), np.ones((3, 2)), out="c.npy")
        >>> report = engine.last_report
        >>> report.op, report.flops, report.retries
        ('matmul', 48, 0)
        >>> report.transports
        {'a': ['staging'], 'b': ['staging'], 'out': ['file']}
    """

    op: str
    name: str | None
    backend: str
    precision: str
    workers: int
    tasks: int
    tasks_resumed: int
    retries: int
    flops: int
    seconds: float
    kernel_seconds: float
    traffic_bytes: int
    peak_bytes: int
    relayed_bytes: int = 0
    peer_bytes: int = 0
    tiles_resumed: int = 0
    tasks_shrunk: int = 0
    pieces_rebuilt: int = 0
    verified: bool = False
    tiles_recomputed: int = 0
    mismatches: dict[str, int] = field(default_factory=dict, hash=False)  # by worker
    stage_seconds: dict[str, float] = field(default_factory=dict, hash=False)
    tiles_native: int = 0
    overflowed: bool = False
    tasks_repeated: int = 0
    transports: dict[str, list[str]] = field(default_factory=dict, hash=False)  # by operand
    upload_bytes: int = 0
    direct_bytes: int = 0
    worker_names: dict[str, str] = field(default_factory=dict, hash=False)  # by address

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as a dictionary.

        >>> c = engine.matmul(np.eye(2), np.eye(2))
        >>> engine.last_report.to_dict()["op"]
        'matmul'
        """
        return asdict(self)

    def to_json(self) -> str:
        """Return the attributes as JSON, which is what `--report` writes.

        >>> c = engine.matmul(np.eye(2), np.eye(2))
        >>> '"op": "matmul"' in engine.last_report.to_json()
        True
        """
        return json.dumps(self.to_dict(), indent=2)

    @property
    def rate(self) -> str:
        """The speed as text, such as "1.2 TFLOP/s". Resumed tasks do not count."""
        share = 1 - self.tasks_resumed / self.tasks if self.tasks else 1
        return format_rate(self.flops * share, self.seconds)

    @property
    def notes(self) -> list[str]:
        """A phrase for each thing that was out of the ordinary, such as retries."""
        notes = {
            f"{format_count(self.tiles_resumed, 'tile')} resumed": self.tiles_resumed,
            f"{self.retries} retried": self.retries,
            f"{format_count(self.tasks_repeated, 'overdue task')} repeated": self.tasks_repeated,
            f"{format_count(self.tasks_shrunk, 'task')} shrunk for lack of memory": (
                self.tasks_shrunk
            ),
            f"{format_count(self.pieces_rebuilt, 'resident chunk')} rebuilt": self.pieces_rebuilt,
            f"{format_count(self.tiles_native, 'tile')} computed natively": self.tiles_native,
            "overflowed float16": self.overflowed,
            "verified": self.verified,
        }
        for worker, count in self.mismatches.items():
            name = printable(self.worker_names.get(worker, worker))
            notes[f"{format_count(count, 'wrong tile')} from {name} recomputed"] = count
        return [note for note, applies in notes.items() if applies]

    def _transports_text(self) -> str:
        """Return a text such as "staging (a, b), file (out)"."""
        operands: dict[str, list[str]] = {}
        for operand, names in self.transports.items():
            for name in names:
                operands.setdefault(name, []).append(operand)
        return ", ".join(f"{name} ({', '.join(served)})" for name, served in operands.items())

    def __str__(self) -> str:
        via = f", via {self._transports_text()}" if self.transports else ""
        return (
            f"{printable(self.name or self.op)}: {format_seconds(self.seconds)}, "
            f"{self.rate}, {format_count(self.tasks, 'task')} on "
            f"{format_count(self.workers, self.backend + ' worker')}, "
            f"{format_bytes(self.traffic_bytes)} moved, peak {format_bytes(self.peak_bytes)}{via}"
        ) + "".join(f"; {note}" for note in self.notes)

    def _repr_html_(self) -> str:
        rows = {
            "time": f"{format_seconds(self.seconds)}, {self.rate}",
            "tasks": f"{self.tasks} on {format_count(self.workers, self.backend + ' worker')}",
            "precision": self.precision,
            "traffic": format_bytes(self.traffic_bytes),
            "peak memory": format_bytes(self.peak_bytes),
            **({"transports": self._transports_text()} if self.transports else {}),
            **({"notes": "; ".join(self.notes)} if self.notes else {}),
        }
        whole = self.seconds * self.workers or 1
        bars = {
            stage: (seconds / whole, format_seconds(seconds))
            for stage, seconds in self.stage_seconds.items()
        }
        return notebook.card(f"Report of {self.name or self.op}", rows, bars)


_NO_USAGE = Usage(0.0, 0, 0, 0, 0)


class ReportBuilder:
    """Listens to one job's events, and has its `report` once the job is done.

    `name_of` returns the name of the worker at an address.
    """

    def __init__(self, name_of: Callable[[str], str] = str) -> None:
        self._name_of = name_of
        self._seconds: float | None = None  # once the job is done
        self._workers: set[str] = set()
        self._total, self._stages = _NO_USAGE, Counter[str]()
        self._mismatches: Counter[str] = Counter()
        self._retries = self._rebuilt = self._shrunk = self._repeated = 0

    def __call__(self, event: Event) -> None:
        match event:
            case JobStarted():
                self._start, self._resumed = event, JobResumed(event.job, event.tasks, 0, 0)
            case JobResumed():
                self._resumed = event
            case TaskDone():
                self._workers.add(event.worker)
                self._retries += event.usage.retries
                self._mismatches[event.worker] += event.usage.mismatches
                self._total = event.usage if self._total is _NO_USAGE else self._total + event.usage
                if trace := event.usage.trace:
                    self._stages.update(dict(zip(STAGES, trace["busy_seconds"], strict=True)))
            case TaskLost():
                self._retries += 1
                self._mismatches[event.worker] += event.mismatch
            case TaskOvertaken():
                self._repeated += 1
            case TasksShrunk():
                self._shrunk += event.tasks
            case ChunksRecomputed():
                self._rebuilt += event.chunks
            case JobEnded(state="done"):
                self._seconds = event.seconds
                self._names = {w: self._name_of(w) for w, n in self._mismatches.items() if n}

    @property
    def overflowed(self) -> bool:
        return self._total.overflowed

    @property
    def is_done(self) -> bool:
        return self._seconds is not None

    @property
    def report(self) -> Report | None:
        """The report, or None until the job is done. It is built only if it is asked for."""
        return self._report if self.is_done else None

    @cached_property
    def _report(self) -> Report:
        assert self._seconds is not None
        return Report(
            op=self._start.op,
            name=self._start.name,
            backend=self._start.backend,
            precision=self._start.precision,
            workers=len(self._workers),
            tasks=self._resumed.tasks,
            tasks_resumed=self._resumed.tasks_done,
            retries=self._retries,
            flops=self._start.flops,
            seconds=self._seconds,
            kernel_seconds=self._total.kernel_seconds,
            traffic_bytes=self._total.traffic_bytes,
            peak_bytes=self._total.peak_bytes,
            relayed_bytes=self._total.relayed_bytes,
            peer_bytes=self._total.peer_bytes,
            tiles_resumed=self._resumed.tiles_done,
            tasks_shrunk=self._shrunk,
            pieces_rebuilt=self._rebuilt,
            verified=self._start.verified,
            tiles_recomputed=self._total.recomputed,
            mismatches=dict(+self._mismatches),
            stage_seconds=dict(self._stages),
            tiles_native=self._total.native,
            overflowed=self._total.overflowed,
            tasks_repeated=self._repeated,
            transports=self._transports(),
            upload_bytes=self._total.upload_bytes,
            direct_bytes=self._total.direct_bytes,
            worker_names=self._names,
        )

    def _transports(self) -> dict[str, list[str]]:
        """Return the transports by operand: the inputs, then any parts, then the result."""
        served = {operand: set(names) for operand, names in self._total.transports.items()}
        if TILES in served:
            served.setdefault(PARTS if PARTS in served else OUT, set()).update(served.pop(TILES))
        operands = sorted(served, key=lambda operand: (operand == OUT, operand == PARTS, operand))
        return {operand: sorted(served[operand]) for operand in operands}
