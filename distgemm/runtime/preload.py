"""What Dask runs at the start of each worker that distgemm starts."""

import logging
from typing import Any

from distgemm.runtime.latency import send_at_once
from distgemm.runtime.tls import protect_connections


def dask_setup(worker: Any) -> None:
    protect_connections()
    send_at_once(worker.batched_stream)

    def is_open(_: logging.LogRecord) -> bool:
        """A worker that is closing reports the connections that close under it as errors."""
        return not worker.status.name.startswith("clos")

    for name in ("distributed.worker", "distributed.nanny"):
        logging.getLogger(name).addFilter(is_open)
