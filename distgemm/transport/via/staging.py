"""The client copies between an operand and a worker's staging buffers, which are shared memory."""

import contextlib
from dataclasses import dataclass
from typing import Self

from distgemm.core.dtypes import HostArray
from distgemm.core.geometry import Box, Shape
from distgemm.core.regions import Region
from distgemm.transport.base import ClientOperand, Transport
from distgemm.transport.handle import OperandHandle
from distgemm.transport.ipc_client import IpcClient
from distgemm.transport.task_io import TaskIO


@dataclass(frozen=True)
class StagingTransport(Transport):
    """Any operand of the client's, for workers on its host."""

    name, is_served_by_client = "staging", True

    export_id: int
    grain: Shape | None

    @classmethod
    def export(cls, operand: ClientOperand, release: contextlib.ExitStack) -> Self:
        return cls(operand.export_id, operand.grain)

    def is_reachable(self, task_io: TaskIO) -> bool:
        return task_io.ipc_client.reaches_client

    def open(self, task_io: TaskIO) -> OperandHandle:
        return StagingHandle(task_io.ipc_client, self.export_id, self.grain)


class StagingHandle(OperandHandle):
    """Asks the client for each read and write."""

    def __init__(self, ipc_client: IpcClient, export_id: int, grain: Shape | None) -> None:
        self._ipc_client, self._export_id, self.grain = ipc_client, export_id, grain

    def read(self, region: Region, target: HostArray) -> None:
        self._ipc_client.read(self._export_id, region, target)

    def write(self, box: Box, source: HostArray) -> None:
        self._ipc_client.write(self._export_id, box, source)
