"""The operations as plain functions, over a default engine that starts on first need."""

import os
import threading
from typing import Any

from distgemm.engine import Engine
from distgemm.request import Request, make_request
from distgemm.runtime import inline

_lock = threading.Lock()
_engine: Engine | None = None


def matmul(a: Any, b: Any, **options: Any) -> Any:
    """`a @ b`, as `numpy.matmul`."""
    return _run(make_request("matmul", (a, b), options))


def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: complex = 1,
    beta: complex = 1,
    trans_a: bool | str = False,
    trans_b: bool | str = False,
    **options: Any,
) -> Any:
    """`alpha * op(a) @ op(b) + beta * c`, where all three broadcast."""
    options.update(alpha=alpha, beta=beta, trans_a=trans_a, trans_b=trans_b)
    return _run(make_request("gemm", (a, b, c), options))


def matmul_integer(
    a: Any, b: Any, a_zero_point: Any = None, b_zero_point: Any = None, **options: Any
) -> Any:
    """`(a - a_zero_point) @ (b - b_zero_point)` of 8-bit operands, in int32."""
    return _run(make_request("matmul_integer", (a, b, a_zero_point, b_zero_point), options))


def _run(request: Request) -> Any:
    if request.tasks > 1 or not inline.is_small(request.op):
        request.inputs(), request.output()  # bad input is refused before any worker starts
        return _default_engine()._run(request)
    inputs, output = request.inputs(), request.output()
    output.save(inline.compute(request.op, [operand.load() for operand in inputs]))
    return output.result


def _default_engine() -> Engine:
    global _engine
    with _lock:
        # Its cluster may have been killed since the last call.
        if _engine is None or _engine.client.status != "running":
            _engine = Engine()
        return _engine


def _forget_engine() -> None:
    global _engine, _lock
    _engine, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_engine)
