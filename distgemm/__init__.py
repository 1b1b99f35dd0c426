"""Strided-batched GEMM, convolutions and block-sparse products across GPUs, on Dask and cuBLAS."""

import importlib
from typing import TYPE_CHECKING, Any

from distgemm.errors import (
    BackendUnavailable,
    DistgemmError,
    DoesNotFit,
    InvalidInput,
    JobCancelled,
    JobFailed,
)
from distgemm.version import VERSION

if TYPE_CHECKING:
    from distgemm import blas
    from distgemm import onnx as onnx
    from distgemm.batch.runner import run_jobs
    from distgemm.batch.summary import Summary
    from distgemm.dtypes import Spec
    from distgemm.engine import Engine, Plan
    from distgemm.functions import (
        conv,
        conv_integer,
        conv_transpose,
        gemm,
        matmul,
        matmul_integer,
        spmm,
    )
    from distgemm.report import Report
    from distgemm.resident import Resident
    from distgemm.runtime.job import Job
    from distgemm.sparse.block_ell import BlockEll

__version__ = VERSION
__all__ = [
    "BackendUnavailable",
    "BlockEll",
    "DistgemmError",
    "DoesNotFit",
    "Engine",
    "InvalidInput",
    "Job",
    "JobCancelled",
    "JobFailed",
    "Plan",
    "Report",
    "Resident",
    "Spec",
    "Summary",
    "blas",
    "conv",
    "conv_integer",
    "conv_transpose",
    "gemm",
    "matmul",
    "matmul_integer",
    "run_jobs",
    "spmm",
]

# Imported on first use, because Dask takes half a second and `distgemm --help` should not.
_MODULES = {
    "BlockEll": "sparse.block_ell",
    "Engine": "engine",
    "Job": "runtime.job",
    "Plan": "engine",
    "Report": "report",
    "Resident": "resident",
    "Spec": "dtypes",
    "Summary": "batch.summary",
    "conv": "functions",
    "conv_integer": "functions",
    "conv_transpose": "functions",
    "gemm": "functions",
    "matmul": "functions",
    "matmul_integer": "functions",
    "run_jobs": "batch.runner",
    "spmm": "functions",
}


def __getattr__(name: str) -> Any:
    if name in ("blas", "onnx"):
        return importlib.import_module(f"distgemm.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'distgemm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"distgemm.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
