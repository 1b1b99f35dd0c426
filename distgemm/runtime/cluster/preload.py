"""What Dask runs at the start of each worker that distgemm starts."""

import gc
import logging
from typing import Any

from distgemm.core import dask_internals
from distgemm.core.errors import JobCancelled
from distgemm.core.version import exact_version
from distgemm.runtime.tls import protect_connections


def dask_setup(worker: Any) -> None:
    protect_connections()
    exact_version()  # now, because an upgrade may replace the files under a running worker
    dask_internals.unbatch_worker(worker)

    def matters(record: logging.LogRecord) -> bool:
        """Drop Dask's errors about cancelled tasks, and about connections of a closing worker."""
        cancelled = f'Exception: "{JobCancelled.__name__}(' in record.getMessage()
        return not cancelled and not dask_internals.is_closing(worker)

    for name in ("distributed.worker", "distributed.nanny"):
        logging.getLogger(name).addFilter(matters)
    # A full collection stops every thread, and would spend most of its time on imported modules.
    gc.freeze()
