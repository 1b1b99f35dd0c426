"""Every use that distgemm makes of private or undocumented parts of Dask and Tornado.

Any release may change these, so pyproject.toml bounds Dask's version at both ends, and
tests/core/test_dask_internals.py checks each assumption at both. Coroutines, and whatever touches a
worker's data, must run on the event loop of the client or worker that they are given.
"""

import asyncio
import contextlib
import sys
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from dask.highlevelgraph import MaterializedLayer
from dask.task_spec import DataNode, Task
from distributed import Client, Future, Scheduler
from distributed.comm.addressing import get_address_host
from distributed.protocol.serialize import families
from distributed.scheduler import DEFAULT_EXTENSIONS
from distributed.utils import format_dashboard_link, get_ip
from distributed.worker_state_machine import FreeKeysEvent
from tornado import web
from tornado.iostream import IOStream, SSLIOStream

# Calls that a client or a worker (a "node") makes


def start_client(address: Any, **options: Any) -> Client:
    """Return `Client(address, **options)`, and leave nothing behind if no scheduler answers.

    Dask would keep a thread and three file descriptors for each such attempt.
    """
    client: Any = Client.__new__(Client)
    try:
        client.__init__(address, **options)
    except OSError:
        if hasattr(client, "_loop_runner"):
            client._loop_runner.stop()
        raise
    return client  # type: ignore[no-any-return]


def event_loop(node: Any) -> asyncio.AbstractEventLoop:
    """Return the loop on which a client or worker does all its work."""
    return node.loop.asyncio_loop  # type: ignore[no-any-return]


def call_soon(node: Any, function: Callable[..., object], *arguments: Any) -> bool:
    """Call a function on the node's loop, from any thread. Return False if the node is closed."""
    try:
        node.loop.add_callback(function, *arguments)
    except (AttributeError, RuntimeError):
        return False
    return True


def call_worker(node: Any, worker: str, handler: str, /, **arguments: Any) -> Awaitable[Any]:
    """Call a worker's handler over a direct connection."""
    return getattr(node.rpc(worker), handler)(**arguments)  # type: ignore[no-any-return]


async def call_worker_via_scheduler(node: Any, worker: str, handler: str, /, **kwargs: Any) -> Any:
    """Call a worker's handler through the scheduler, for a worker that cannot be reached."""
    return await node.scheduler.proxy(msg={"op": handler, **kwargs}, worker=worker)


async def call_scheduler(node: Any, handler: str, /, **arguments: Any) -> Any:
    """Call a handler that `add_handlers` has given the scheduler."""
    return await getattr(node.scheduler, handler)(**arguments)


async def who_has(node: Any, keys: list[Any]) -> dict[Any, Sequence[str]]:
    """Return the workers that hold each key. Unlike `Client.who_has`, this needs no futures."""
    return await node.scheduler.who_has(keys=keys)  # type: ignore[no-any-return]


async def listed_workers(node: Any) -> dict[str, dict[str, Any]]:
    """Return each worker's entry of `Client.scheduler_info`, which gives old ones on the loop."""
    return dict((await node.scheduler.identity(n_workers=-1))["workers"])


async def assigned_keys(node: Any, worker: str) -> list[Any]:
    """Return the keys of the unfinished tasks that the scheduler has given a worker."""
    return list((await node.scheduler.processing(workers=[worker]))[worker])


async def has_client_left(node: Any, client_id: str) -> bool:
    """Return whether the scheduler's latest event about a client is its removal."""
    events = await node.scheduler.events(topic=client_id)
    return bool(events) and events[-1][1].get("action") == "remove-client"


async def fetch_result(node: Any, key: Any) -> dict[Any, Any]:
    """Return `{key: value}`, fetched in a request of its own, or `{}` if no worker supplies it."""
    reply = await node.scheduler.gather(keys=[key])
    return reply["data"] if reply["status"] == "OK" else {}


def scheduler_address(client: Any) -> str:
    """Return the address of a client's scheduler, or "" if the client is closed."""
    return str(getattr(client.scheduler, "address", ""))


def local_ip_towards(address: str) -> str:
    """Return the IP address by which this host reaches a Dask address."""
    return str(get_ip(get_address_host(address)))


@contextlib.contextmanager
def outside_graph_lock(client: Any) -> Iterator[None]:
    """Let go of the lock under which a client pickles a graph, if this thread holds it.

    The client's loop takes that lock too, so whatever is pickled could not wait for the cluster.
    The graph's futures exist by then, so none of its keys is released meanwhile.
    """
    held = 0
    with contextlib.suppress(RuntimeError):
        while True:
            client._refcount_lock.release()
            held += 1
    try:
        yield
    finally:
        for _ in range(held):
            client._refcount_lock.acquire()


# Futures of data that no task has returned


def new_future(client: Any, key: Any) -> Future[Any]:
    """Return a future that owns a key, as those of `Client.scatter` do. See `announce_data`."""
    return Future(key, client)


async def announce_data(client: Any, worker: str, sizes: Mapping[Any, int]) -> None:
    """Tell the scheduler that a worker holds keys, of so many bytes each, for a client.

    Their futures become finished, or lost if the worker or the scheduler has gone.
    """
    try:
        who_has = {key: [worker] for key in sizes}
        await client.scheduler.update_data(who_has=who_has, nbytes=sizes, client=client.id)
    except (KeyError, OSError):
        for key in sizes:
            client._handle_lost_data(key)


def pending_keys(client: Any, among: Collection[Any] | None = None) -> list[Any]:
    """Return the keys of the client's futures that are not done, or those of them `among` some."""
    futures = client.futures
    keys = list(futures if among is None else among)
    return [key for key in keys if key in futures and futures[key].status == "pending"]


# Batching. Dask holds a message back for up to 10 ms, which is most of a short job's time. An
# engine sends few messages, so it turns that off on the connections that it owns.


def unbatch_client(client: Any) -> None:
    client.scheduler_comm.interval = 0


def unbatch_worker(worker: Any) -> None:
    worker.batched_stream.interval = 0


def unbatch_scheduler(scheduler: Any, peer: str) -> None:
    """Send at once to one peer: a worker's address, or a client's id. An unknown one is ignored."""
    for streams in (scheduler.stream_comms, scheduler.client_comms):
        if peer in streams:
            streams[peer].interval = 0


# Extending a worker or the scheduler (a "server")


def extension(server: Any, name: str, create: Callable[[Any], Any]) -> Any:
    """Return the server's extension of a name, which `create(server)` makes the first time.

    A worker that closes calls the `close` method of each of its extensions.
    """
    if name not in server.extensions:
        server.extensions[name] = create(server)
    return server.extensions[name]


def add_handlers(server: Any, **handlers: Callable[..., Any]) -> None:
    """Let other processes call these functions by name. They run on the server's loop."""
    server.handlers.update(handlers)


def add_metric(worker: Any, name: str, read: Callable[[], Any]) -> None:
    """Have each of the worker's heartbeats carry `read()`. See `worker_metrics`."""
    # A new table, because a heartbeat may be going through the old one.
    worker.metrics = {**worker.metrics, name: lambda _: read()}


# A worker's state and data


def memory_limit_bytes(worker: Any) -> int | None:
    """Return the limit near which Dask pauses or kills the worker, if it has one."""
    return worker.memory_manager.memory_limit  # type: ignore[no-any-return]


def thread_count(worker: Any) -> int:
    return int(worker.state.nthreads)


def has_nanny(worker: Any) -> bool:
    """Return whether a nanny will replace the worker if its process exits."""
    return bool(worker.nanny)


def worker_pid(nanny: Any) -> int | None:
    """Return the process id of a nanny's worker, if it has one now."""
    return nanny.pid  # type: ignore[no-any-return]


def set_environment(nanny: Any, variables: Mapping[str, str]) -> None:
    """Change the environment of each worker that a nanny starts from now on."""
    nanny.env.update(variables)


def is_closing(worker: Any) -> bool:
    """Return whether a worker or nanny is closing or closed."""
    return bool(worker.status.name.startswith("clos"))


def is_task_wanted(worker: Any, key: Any) -> bool:
    """Return whether anyone still waits for a running task. Dask lets a cancelled one run on."""
    return getattr(worker.state.tasks.get(key), "state", None) not in (None, "cancelled")


def known_keys(worker: Any) -> Collection[Any]:
    """Return a live view of the keys of the worker's tasks and data."""
    return worker.state.tasks  # type: ignore[no-any-return]


def get_data(worker: Any, key: Any) -> Any:
    """Return a value, or None. It is brought back if spilled, and becomes the last to spill."""
    return worker.data.get(key)


def call_when_awake(loop: asyncio.AbstractEventLoop, function: Callable[[], None]) -> None:
    """Do as `call_soon_threadsafe` without waking the loop, which would then want the GIL.

    The function runs before anything that arrives later. Only asyncio's own loop allows this.
    """
    if isinstance(loop, asyncio.BaseEventLoop) and not loop.get_debug():
        loop.call_soon(function)  # which there only appends to a deque
    else:
        loop.call_soon_threadsafe(function)


def put_data(worker: Any, key: Any, value: Any) -> None:
    """Store a value on the worker, without telling the scheduler. See `announce_data`."""
    worker.update_data({key: value})


def free_data(worker: Any, keys: list[Any]) -> None:
    """Remove values from the worker, whether or not the scheduler knows of them."""
    worker.handle_stimulus(FreeKeysEvent(keys=keys, stimulus_id="distgemm-free"))


def spill_from_device(worker: Any) -> bool:
    """Have dask-cuda move its least recently used value to the host. False if there is none."""
    on_device = getattr(getattr(worker.data, "device_buffer", None), "fast", None)
    if on_device:
        on_device.evict()
        return True
    return False


# The scheduler's state


def worker_metrics(scheduler: Any, name: str) -> Iterator[tuple[str, str, Any]]:
    """Yield each worker's address, its name, and its latest metric of a name or None."""
    for address, worker in scheduler.workers.items():
        yield address, str(worker.name), worker.metrics.get(name)


def scheduler_of(key: Any) -> Any:
    """Return the scheduler in this process that knows a key, or None. One unpickles each graph."""
    return next((x for x in list(Scheduler._instances) if key in x.tasks), None)


class TaskInput(NamedTuple):
    """A dependency of a task on the scheduler."""

    task: Any  # which can be referred to weakly
    key: Any
    nbytes: int
    holders: set[str]
    readers: int  # the tasks that depend on it


def tasks_made_ready(scheduler: Any, key: Any) -> list[Any]:
    """Return those of a task and its dependents that have their inputs, but no worker yet."""
    task = scheduler.tasks[key]
    tasks = task.dependents if task.state == "memory" else [task]
    return [x for x in tasks if x.state == "waiting" and not x.waiting_on]


def inputs_of(task: Any) -> list[TaskInput]:
    return [
        TaskInput(x, x.key, x.get_nbytes(), {w.address for w in x.who_has or ()}, len(x.dependents))
        for x in task.dependencies
    ]


def prefer_workers(task: Any, workers: set[str]) -> None:
    """Have a task run on one of these workers while they last, unless it has restrictions."""
    if not (task.worker_restrictions or task.host_restrictions or task.resource_restrictions):
        task.worker_restrictions, task.loose_restrictions = workers, True


def worker_names(scheduler: Any) -> Collection[Any]:
    return scheduler.aliases  # type: ignore[no-any-return]


def client_ids(scheduler: Any) -> Collection[str]:
    return scheduler.clients  # type: ignore[no-any-return]


def lean_scheduler_extensions() -> dict[str, Any]:
    """Return Dask's extensions without work stealing, and without spans, which grow for ever."""
    kept = {name: kind for name, kind in DEFAULT_EXTENSIONS.items() if name != "stealing"}
    return kept | {"spans": _NoSpans}


class _NoSpans:
    """A stand-in that drops the span data which workers go on sending with their heartbeats."""

    def __init__(self, scheduler: Any) -> None:
        pass

    def __bool__(self) -> bool:
        return False

    def heartbeat(self, *_: Any) -> None:
        pass


# The scheduler's HTTP server


def http_address(scheduler: Any) -> tuple[str, int]:
    return scheduler.http_server.address, scheduler.http_server.port


def dashboard_link(host: str, port: int) -> str:
    """Return the URL of Dask's status page, as the setting `distributed.dashboard.link` has it."""
    return str(format_dashboard_link(host, port))


def http_prefix(scheduler: Any) -> str:
    """Return what `--dashboard-prefix` has put before Dask's routes."""
    for ending in ("/metrics$", "/health$", "/statics/(.*)$", "/json/identity.json$"):
        for pattern in _http_rules(scheduler):
            if pattern.endswith(ending):
                return pattern.removesuffix(ending)
    return ""


def metrics_handler(scheduler: Any) -> tuple[type | None, dict[str, Any]]:
    """Return the class that serves Dask's /metrics, if there is one, and its arguments."""
    for pattern, rule in _http_rules(scheduler).items():
        if pattern.endswith("/metrics$"):
            return rule.target, rule.target_kwargs
    return None, {}


def _http_rules(scheduler: Any) -> dict[str, Any]:
    rules = scheduler.http_application.wildcard_router.rules
    return {rule.matcher.regex.pattern: rule for rule in rules}


def add_routes(scheduler: Any, routes: list[Any]) -> None:
    """Serve Tornado routes, which take precedence over Dask's."""
    scheduler.http_application.add_handlers(".*$", routes)


def add_to_navigation(scheduler: Any, page: str) -> None:
    """Link to a page from the navigation bar of Dask's dashboard, if Bokeh is serving that."""
    dashboard = sys.modules.get("distributed.dashboard.scheduler")
    if dashboard is not None and scheduler.http_application.applications:
        pages = dashboard.template_variables(scheduler)["pages"]  # the list that its pages use
        if page not in pages:
            pages.insert(1, page)


def serve_dashboard_lazily(scheduler: Any, page: str) -> None:
    """Load Dask's dashboard when it is first asked for, as Bokeh adds a second to every start.

    The dashboard links to `page`. Without Bokeh, it redirects there.
    """
    scheduler.http_application.add_application(_LazyDashboard(scheduler, page))


class _LazyDashboard(web.Application):
    def __init__(self, scheduler: Any, page: str) -> None:
        super().__init__([("/(?:status)?", web.RedirectHandler, {"url": page, "permanent": False})])
        self._scheduler, self._page = scheduler, page

    def find_handler(self, request: Any, **keywords: Any) -> Any:
        scheduler, application = self._scheduler, self._scheduler.http_application
        try:
            from distributed.dashboard.scheduler import connect
        except ImportError:
            return super().find_handler(request, **keywords)
        application.applications.remove(self)
        connect(application, scheduler.http_server, scheduler, prefix="/")
        add_to_navigation(scheduler, self._page)
        return application.find_handler(request, **keywords)


# Tornado's streams, which carry all of Dask's TLS connections


def wrap_tls_io(decorate: Callable[[Any], Any]) -> None:
    """Decorate the two methods `(stream, buffer)` that read and write every TLS socket."""
    for name in ("read_from_fd", "write_to_fd"):
        setattr(SSLIOStream, name, decorate(getattr(SSLIOStream, name)))


def wrap_tls_start(decorate: Callable[[Any], Any]) -> None:
    """Decorate the method `(stream, ...)` that begins the handshake of an outgoing connection."""
    IOStream.start_tls = decorate(IOStream.start_tls)  # type: ignore[method-assign]


# Serializers


def wrap_serializers(describe: Callable[[Any], Any], restore: Callable[[Any, Any], Any]) -> None:
    """Send `describe(value)` with each value that Dask moves or spills other than by pickling it.

    Unless that is None, the receiver gets `restore(value, description)` in the place of the value.
    """

    def dumps(original: Callable[..., Any], value: Any, **context: Any) -> Any:
        header, frames = original(value, **context)
        description = describe(value)
        return header if description is None else header | {"distgemm": description}, frames

    def loads(original: Callable[..., Any], header: Any, frames: Any) -> Any:
        value = original(header, frames)
        return restore(value, header["distgemm"]) if "distgemm" in header else value

    for name in ("dask", "cuda"):
        own_dumps, own_loads, takes_context = families[name]
        families[name] = partial(dumps, own_dumps), partial(loads, own_loads), takes_context


# Dask arrays


def chunk_prototype(array: Any) -> Any:
    """Return an empty array of the class that the chunks of a Dask array have."""
    return array._meta


def graph_constants(array: Any) -> Iterator[Any]:
    """Yield a graph's values and its tasks' arguments, such as what `from_array` was given."""
    for layer in array.dask.layers.values():
        materialized = isinstance(layer, MaterializedLayer)
        for value in layer.values() if materialized else getattr(layer, "indices", ()):
            inner = value.args if isinstance(value, Task) else value
            for item in (value, *inner) if isinstance(inner, tuple) else (value,):
                yield item.value if isinstance(item, DataNode) else item


def array_class_on(client: Any) -> Any:
    """Return a subclass of `dask.array.Array` that computes on a client, whatever the default."""
    from dask.array import Array

    return type("Array", (Array,), {"__dask_scheduler__": staticmethod(client.get)})
