"""Writing to a Zarr array, so that no chunk is still being stored once a call has ended."""

import asyncio
import threading
from collections.abc import Callable
from typing import Any

from distgemm.core.chunks import Chunks
from distgemm.core.dtypes import HostArray
from distgemm.core.errors import JobFailed
from distgemm.core.geometry import Box, Shape, index, relative
from distgemm.operands.files import replacing
from distgemm.operands.zarr.assembly import Assembler
from distgemm.operands.zarr.stores import local_directory, run_on_zarr_loop
from distgemm.transport.handle import OperandHandle


def open_writer(
    array: Any,
    label: str,
    chunk: Shape,
    check: Callable[[], None],
    client: tuple[Chunks, OperandHandle] | None = None,
) -> OperandHandle:
    """Open an array for writing. `client` is as in `Assembler`.

    `check` raises if the array has gone. It is called first, and after each write.
    """
    chunks = Chunks.regular(array.shape, chunk)

    def write_chunks(box: Box, values: HostArray) -> None:
        values = values.view(array.dtype) if array.dtype.kind == "V" else values
        try:
            _store_chunks(array, chunks, box, values)
        except OSError as error:
            raise JobFailed(
                f"{label} cannot be written: {replacing.explain_write_error(error)}"
            ) from None
        finally:
            check()

    check()
    return Assembler(chunks, write_chunks, client, local_directory(array))


def _store_chunks(array: Any, chunks: Chunks, box: Box, values: HostArray) -> None:
    """Store a box of whole chunks, several at once. Before raising, wait for those under way.

    Zarr's own assignment raises at the first error or signal, and goes on storing the other chunks.
    They could bring a removed draft back, or overwrite what the caller writes next.
    """
    import zarr

    boxes = [chunks.box(number) for number, _, _ in chunks.intersections(box)]
    at_once = min(len(boxes), zarr.config.get("async.concurrency") or len(boxes))
    remaining, errors, storing = iter(boxes), list[BaseException](), threading.Lock()

    async def store_remaining() -> None:
        while not errors and (chunk := next(remaining, None)) is not None:
            try:
                await array._async_array.setitem(index(chunk), values[index(relative(chunk, box))])
            except Exception as error:
                errors.append(error)

    async def store_concurrently() -> None:
        with storing:
            await asyncio.gather(*(store_remaining() for _ in range(at_once)))

    try:
        run_on_zarr_loop(store_concurrently())
    except BaseException as interruption:  # as by Ctrl-C
        errors.insert(0, interruption)
    with storing:
        if errors:
            raise errors[0]
