"""The operations as plain functions, over a default engine that starts on first need."""

import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

from distgemm.api import gradients
from distgemm.api.engine import Engine, session_of
from distgemm.api.operations import Operations
from distgemm.api.request import Request, make_request
from distgemm.core import signals
from distgemm.core.errors import InvalidInput
from distgemm.core.units import shown
from distgemm.operands.common.outputs import Output
from distgemm.ops import in_process
from distgemm.ops.planner import plan_for

_Callable = TypeVar("_Callable", bound=Callable[..., Any])

_lock = threading.Lock()
_engine: Engine | None = None


class _DefaultEngine(Engine):
    """An engine on the cluster that a program shares with its children of `multiprocessing`."""

    _is_shared = True


class _Functions(Operations):
    """Runs a call on its Residents' engine, in this process if it is small, or on the default."""

    def _call(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        return self._run(make_request(name, arguments, keywords))

    def _run(self, request: Request) -> Any:
        request.inputs()  # which refuses a Spec
        if request.residents:
            return request.residents[0].session.run(request)
        # A bad `out` is refused before any worker starts.
        output = None if request.keeps or request.is_lazy else request.output()
        wants_workers = request.keeps or request.verifies or request.tasks > 1
        if wants_workers or not in_process.is_small(request.op):
            return session_of(_default_engine()).run(request)
        return _run_in_process(request, output)


def _run_in_process(request: Request, output: Output | None) -> Any:
    """Compute a small call on this thread. Without an `output`, return its lazy result."""
    inputs, recorded = request.snapshots(output), gradients.record(request, _default._run)
    if output is None:
        from distgemm.api.lazy.graph import lazy_result  # dask.array is slow to load

        return lazy_result(None, plan_for(request.op, request.pattern, in_process.HARDWARE), inputs)
    values = in_process.compute_whole(request.op, inputs)
    with signals.exiting_on(signals.STOPPING if output.has_drafts else ()):
        output.save(values)
    return recorded(output.result)


def _as_function(method: _Callable) -> _Callable:
    """Return a bound method as a function, which `help` and pickle find in `distgemm`."""

    @functools.wraps(method)
    def function(*operands: Any, **keywords: Any) -> Any:
        return method(*operands, **keywords)

    function.__module__, function.__qualname__ = "distgemm", method.__name__
    return cast(_Callable, function)


_default = _Functions()
matmul = _as_function(_default.matmul)
gemm = _as_function(_default.gemm)
matmul_integer = _as_function(_default.matmul_integer)
conv = _as_function(_default.conv)
conv_transpose = _as_function(_default.conv_transpose)
conv_integer = _as_function(_default.conv_integer)
spmm = _as_function(_default.spmm)
einsum = _as_function(_default.einsum)
grouped_matmul = _as_function(_default.grouped_matmul)
topk = _as_function(_default.topk)


def operations_of(engine: object) -> Operations:
    """Check an `engine` argument and return its operations. None stands for these functions."""
    if not isinstance(engine, Engine | None):
        raise InvalidInput(f"engine is {shown(engine)}; give an Engine or None")
    return engine or _default


def _default_engine() -> Engine:
    global _engine
    with _lock:
        # Its cluster may have been killed since the last call.
        if _engine is None or _engine.client.status != "running":
            _engine = _DefaultEngine()
        return _engine


def _forget_engine() -> None:
    """Make a forked child connect an engine of its own, since the parent's threads are gone."""
    global _engine, _lock
    _engine, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_engine)
