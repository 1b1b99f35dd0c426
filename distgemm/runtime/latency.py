"""Dask holds messages back for up to 10 ms to batch them, which is most of a short job's time.

An engine sends few messages, so it turns that off on the connections that it owns.
"""

from typing import Any


def send_at_once(stream: Any) -> None:
    stream.interval = 0


def dask_setup(worker: Any) -> None:
    """Dask calls this in each embedded worker, which preloads this module."""
    send_at_once(worker.batched_stream)
