"""Adding the monitor to a scheduler, with its read-only routes on Dask's dashboard server.

What changes the board comes over Dask's own connections, which need the cluster's credentials.
"""

import ipaddress
import logging
import re
from typing import Any

from distributed import SchedulerPlugin
from tornado import web

from distgemm.core import dask_internals
from distgemm.core.version import exact_version
from distgemm.monitor import page
from distgemm.monitor.extension import Monitor

_log = logging.getLogger("distgemm")

NAME = "distgemm"


class _WindUp(SchedulerPlugin):
    """Has a scheduler that closes wait for its monitor."""

    name = f"{NAME}-wind-up"

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    async def before_close(self) -> None:
        await self._monitor.wind_up(waits_for_clients=True)


def install(dask_scheduler: Any, client_version: str | None = None) -> tuple[str, int, str]:
    """Add the monitor and its routes to a scheduler, unless it has them already.

    Return the HTTP server's address, its port and the page's path. A client of another version is
    refused, because its events may have other fields.
    """
    if client_version not in (None, version := exact_version()):
        raise RuntimeError(f"it has distgemm {version}, and the client has {client_version}")
    prefix = dask_internals.http_prefix(dask_scheduler)

    def create(scheduler: Any) -> Monitor:
        monitor, root = Monitor(scheduler), re.escape(prefix)
        arguments = {"monitor": monitor}
        routes: list[Any] = [
            (rf"{root}/{NAME}", _Page, arguments),
            (rf"{root}/{NAME}/", web.RedirectHandler, {"url": f"../{NAME}", "permanent": False}),
            (rf"{root}/{NAME}/jobs\.json", _Jobs, arguments),
            (rf"{root}/{NAME}/job\.json", _Job, arguments),
            (rf"{root}/metrics", *_metrics_route(scheduler, monitor)),
        ]
        dask_internals.add_routes(scheduler, routes)
        dask_internals.add_handlers(
            scheduler,
            distgemm_events=monitor.receive,
            distgemm_jobs=monitor.jobs,
            distgemm_cancel=monitor.cancel,
        )
        scheduler.add_plugin(_WindUp(monitor))
        return monitor

    dask_internals.extension(dask_scheduler, NAME, create)
    dask_internals.add_to_navigation(dask_scheduler, NAME)
    return *dask_internals.http_address(dask_scheduler), f"{prefix}/{NAME}"


def monitor_of(scheduler: Any) -> Monitor:
    """Return the monitor that `install` has added."""
    monitor: Monitor = dask_internals.extension(scheduler, NAME, Monitor)
    return monitor


def page_url(client: Any, address: str, port: int, path: str) -> str:
    """Return the page's address for a client, from what `install` has returned.

    Dask's setting `distributed.dashboard.link` applies, for proxies.
    """
    bound = ipaddress.ip_address(address)
    if bound.is_unspecified:
        link = str(client.dashboard_link)
    else:
        host = f"[{address}]" if bound.version == 6 else address
        link = dask_internals.dashboard_link(host, port)
    base = link.removesuffix("status").rstrip("/")
    return base.removesuffix(path.rpartition("/")[0]) + path


def _metrics_route(scheduler: Any, monitor: Monitor) -> tuple[type, dict[str, Any]]:
    """Return the handler of /metrics, and its arguments.

    It writes Dask's series and then ours, so that a fault in ours leaves Dask's whole.
    """
    dask_handler, arguments = dask_internals.metrics_handler(scheduler)
    base: Any = dask_handler or web.RequestHandler

    class Metrics(base):  # type: ignore[misc]
        def get(self) -> None:
            if dask_handler:
                super().get()
                self.write("\n")
            self.set_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            try:
                from distgemm.monitor import metrics

                self.write(metrics.exposition(monitor.board, monitor.refresh()))
            except Exception:
                _log.exception("distgemm's metrics are left out")

    return Metrics, arguments


class _Handler(web.RequestHandler):
    def initialize(self, monitor: Monitor) -> None:
        self.monitor = monitor

    def set_default_headers(self) -> None:
        self.set_header("Content-Type", "application/json")
        self.set_header("Cache-Control", "no-store")
        self.set_header("X-Content-Type-Options", "nosniff")


class _Page(_Handler):
    def get(self) -> None:
        self.set_header("Content-Type", "text/html; charset=utf-8")
        self.write(page.render())


class _Jobs(_Handler):
    def get(self) -> None:
        self.write(self.monitor.overview(self.get_argument("since", "")))


class _Job(_Handler):
    def get(self) -> None:
        """Write a job's details. An unknown job gives null, as a page may ask for an old one."""
        job_id, worker = self.get_argument("id", ""), self.get_argument("worker", None)
        self.write(self.monitor.detail(job_id, worker))
