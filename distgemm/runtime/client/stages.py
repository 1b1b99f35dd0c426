"""Running the stages of a composite operation as one job, with its intermediates on the workers."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from distgemm.core.events import (
    OUT,
    PARTS,
    TILES,
    Event,
    JobResumed,
    TaskAdvanced,
    TaskDone,
    TaskLost,
    TaskOvertaken,
    TaskSent,
)
from distgemm.operands.common import fingerprints
from distgemm.operands.common.base import ExportContext, Operand
from distgemm.operands.common.outputs import Output
from distgemm.planning import tile_layouts
from distgemm.planning.composite_plan import CompositePlan
from distgemm.runtime.client.execution import Execution, KeptOutput
from distgemm.runtime.client.resident.chunk_refs import ChunkRefs
from distgemm.runtime.client.resident.lineage import Lineage
from distgemm.transport.base import OperandRef
from distgemm.transport.handle import OperandHandle


def compute_stages(
    execution: Execution,
    inputs: Sequence[Operand],
    output: Output | KeptOutput,
    plan: CompositePlan,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """Do as `Execution.compute`, stage by stage. Only the last stage keeps a journal.

    A kept result remembers the whole operation and its inputs, and none of the intermediates.
    """
    if isinstance(output, KeptOutput):
        redo, check = partial(compute_stages, plan=plan), execution.rounds.check
        output = replace(
            output, lineage=lambda: Lineage.of(plan.op.describe(), redo, inputs, check)
        )
    return _Stages(plan, inputs).run(len(plan.stages) - 1, execution, output, options)


class _Stages:
    """The stages of one job. It holds the inputs, so that any intermediate can be made again."""

    def __init__(self, plan: CompositePlan, inputs: Sequence[Operand]) -> None:
        self._plan, self._inputs = plan, plan.op.by_name(inputs)
        self._first_tasks = [0, *itertools.accumulate(stage.tasks for stage in plan.stages)]

    def run(
        self,
        last: int,
        execution: Execution,
        output: Output | KeptOutput,
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        """Run the stage `last` into `output`, after all those that lead to it."""
        composite, kept = self._plan.op, dict[str, _Intermediate]()

        def compute(number: int, output: Output | KeptOutput, options: Any = None) -> Any:
            operands = composite.operands_of(number, {**self._inputs, **kept})
            rounds = execution.rounds.translating(partial(self._as_of_the_job, number))
            result = Execution(rounds).compute(operands, output, self._plan.stages[number], options)
            for earlier in composite.read_by(number):
                kept.pop(composite.stages[earlier].result).free()
            return result

        try:
            for number in composite.leading_to(last):
                kept[composite.stages[number].result] = compute(number, self._kept_output(number))
            return compute(last, output, options)
        finally:
            for intermediate in kept.values():
                intermediate.free()

    def _kept_output(self, number: int) -> KeptOutput:
        """Return the output that makes an intermediate, whose lost chunks run its stages again."""

        def redo(execution: Execution, _: Sequence[Operand], output: KeptOutput) -> None:
            self.run(number, execution, output)

        name, fingerprint = self._plan.op.stages[number].result, partial(self._fingerprint, number)
        return KeptOutput(partial(_Intermediate, name, fingerprint), lineage=lambda: Lineage(redo))

    def _fingerprint(self, number: int, check: Callable[[], None]) -> str:
        """Return the fingerprint of a stage's result, from those of the inputs that lead to it."""
        composite = self._plan.op
        ops = [composite.stages[n].op for n in (*composite.leading_to(number), number)]
        names = (port.name for op in ops for port in op.inputs)
        prints = fingerprints.of_all([self._inputs[x] for x in names if x in self._inputs], check)
        described = ([op.describe() for op in ops], composite.diagonals)
        return fingerprints.digest(described, prints) if all(prints) else ""

    def _as_of_the_job(self, number: int, event: Event) -> Event:
        """Translate an event of one stage, so that tasks count through all the stages."""
        first, plan = self._first_tasks[number], self._plan
        if isinstance(event, TaskDone):
            transports = self._by_array(number, event.usage.transports)
            event = replace(event, usage=replace(event.usage, transports=transports))
        if isinstance(event, TaskSent | TaskAdvanced | TaskDone | TaskLost | TaskOvertaken):
            return replace(event, task=first + event.task)
        if isinstance(event, JobResumed):
            earlier = (x for stage in plan.stages[:number] for x in tile_layouts.of_plan(stage))
            return replace(
                event,
                tasks=first + event.tasks,
                tile_layouts=[*earlier, *event.tile_layouts],
                done=[first + task for task in event.done],
            )
        return event

    def _by_array(
        self, number: int, transports: Mapping[str, Sequence[str]]
    ) -> dict[str, Sequence[str]]:
        """Return a stage's transports without its constants, and with an intermediate's name."""
        composite, by_array = self._plan.op, dict[str, Sequence[str]]()
        for name, ways in transports.items():
            if name in (OUT, PARTS, TILES) and number < len(composite.stages) - 1:
                name = composite.stages[number].result
            if name not in dict(composite.constants):
                by_array[name] = (*by_array.get(name, ()), *ways)
        return by_array


class _Intermediate(Operand):
    """The result of a stage, in chunks on the workers."""

    def __init__(
        self, name: str, fingerprint: Callable[[Callable[[], None]], str], chunk_refs: ChunkRefs
    ) -> None:
        self._name, self._fingerprint, self._chunk_refs = name, fingerprint, chunk_refs
        self.spec, self.location = chunk_refs.spec, chunk_refs.location

    def open(self, writable: bool = False) -> OperandHandle:
        raise AssertionError("it is only exported")

    def fingerprint(self, check: Callable[[], None]) -> str:
        return self._fingerprint(check)

    @contextlib.contextmanager
    def export(self, export_context: ExportContext, writable: bool = False) -> Iterator[OperandRef]:
        tracker, subject = export_context.tracker, f"the intermediate {self._name}"
        yield tracker.track(partial(tracker.recompute, subject, self._chunk_refs))

    def free(self) -> None:
        self._chunk_refs.free()
