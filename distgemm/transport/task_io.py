"""What a task needs to open its operands on a worker."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from distgemm.transport.chunk_store import ChunkStore
from distgemm.transport.ipc_client import IpcClient
from distgemm.transport.mailbox import Mailbox
from distgemm.transport.neighbours.group import Neighbours


@dataclass(frozen=True)
class TaskIO:
    """A worker's connections as one task uses them, and that task's record of its transfers.

    Each operand is opened with a copy that has its name. The copies share the records, to which
    any thread may add without a lock.
    """

    job: str
    stop: threading.Event  # set when the task should give up
    ipc_client: IpcClient  # to a client on this host
    mailbox: Mailbox  # to a client on another host
    chunk_store: ChunkStore  # to the chunks that this worker and the others hold
    neighbours: Neighbours  # to the other workers of this host
    permit: Callable[[], None]  # returns when the task may write, and raises if it never will
    operand: str = "an operand"  # its name, for the report and the log
    relayed_sizes: list[int] = field(default_factory=list)  # of messages from and to the client
    peer_sizes: list[int] = field(default_factory=list)  # of messages from other workers
    transports: set[tuple[str, str]] = field(default_factory=set)  # (operand, transport)

    def record(self, transport: str) -> None:
        """Note for the report that this transport serves the operand."""
        self.transports.add((self.operand, transport))
