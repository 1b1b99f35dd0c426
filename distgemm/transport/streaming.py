"""Host copies with non-temporal stores, which bypass the CPU's cache.

An ordinary store first reads the line that it will overwrite. A copy into or out of staging that
does without this is about 1.4 times as fast. NumPy has none, so llvmlite compiles one where it is
installed.
"""

import ctypes
import math
import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from distgemm.core import dtypes
from distgemm.core.dtypes import HostArray
from distgemm.core.geometry import Box, Shape, coalesce, offsets, split
from distgemm.core.units import KiB, MiB
from distgemm.transport.copy_threads import CopyThreads, Piece

_SMALLEST_BYTES = 2 * MiB  # a smaller copy is better left in the cache
_SHORTEST_ROW_BYTES = 512  # a shorter row has too few whole cache lines
_SMALLEST_CALL_BYTES = 512 * KiB  # with less for each call, Python's overhead dominates

# Of each row, the whole lines of 64 bytes in the target are streamed, and the ends are copied.
# A CPU's own prefetcher stops at the end of each page. So the source is prefetched 8 KiB ahead in
# the order of the copy, which may be some rows further down.
_SOURCE = """
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)

define void @copy(i64 %target, i64 %source, i64 %down, i64 %source_down, i64 %width, i64 %height) {
entry:
  %rows_ahead = udiv i64 8192, %width
  %columns_ahead = urem i64 8192, %width
  %down_ahead = mul i64 %rows_ahead, %source_down
  %near = add i64 %down_ahead, %columns_ahead
  %gap = sub i64 %source_down, %width
  %far = add i64 %near, %gap
  %wraps_at = sub i64 %width, %columns_ahead
  br label %row
row:
  %number = phi i64 [0, %entry], [%next_number, %ends]
  %to_at = phi i64 [%target, %entry], [%next_to, %ends]
  %from_at = phi i64 [%source, %entry], [%next_from, %ends]
  %to = inttoptr i64 %to_at to ptr
  %from = inttoptr i64 %from_at to ptr
  %negated = sub i64 0, %to_at
  %head = and i64 %negated, 63
  %body = sub i64 %width, %head
  %tail = and i64 %body, 63
  %stop = sub i64 %width, %tail
  br label %line
line:
  %at = phi i64 [%head, %row], [%next_at, %line]
  %read = getelementptr i8, ptr %from, i64 %at
  %written = getelementptr i8, ptr %to, i64 %at
  %wraps = icmp uge i64 %at, %wraps_at
  %ahead = select i1 %wraps, i64 %far, i64 %near
  %wanted = getelementptr i8, ptr %read, i64 %ahead
  call void @llvm.prefetch.p0(ptr %wanted, i32 0, i32 2, i32 1)
  %value = load <8 x i64>, ptr %read, align 1
  store <8 x i64> %value, ptr %written, align 64, !nontemporal !{i32 1}
  %next_at = add i64 %at, 64
  %more = icmp ult i64 %next_at, %stop
  br i1 %more, label %line, label %ends
ends:
  %to_tail = getelementptr i8, ptr %to, i64 %stop
  %from_tail = getelementptr i8, ptr %from, i64 %stop
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %head, i1 false)
  call void @llvm.memcpy.p0.p0.i64(ptr %to_tail, ptr %from_tail, i64 %tail, i1 false)
  %next_to = add i64 %to_at, %down
  %next_from = add i64 %from_at, %source_down
  %next_number = add i64 %number, 1
  %again = icmp ult i64 %next_number, %height
  br i1 %again, label %row, label %done
done:
  fence seq_cst
  ret void
}
"""
_compiling = threading.Lock()
# Where a thread has set this, its large copies are divided among those threads.
copy_threads: ContextVar[CopyThreads | None] = ContextVar("copy_threads", default=None)


def copy(target: HostArray, source: HostArray) -> None:
    """Copy between arrays of one shape that do not overlap, bypassing the cache where it pays."""
    if not _stream(target, source):
        dtypes.copy_elements(target, source)


def _stream(target: HostArray, source: HostArray) -> bool:
    """Copy with non-temporal stores. Returns False, and copies nothing, if they do not suit."""
    alike = target.dtype == source.dtype and target.shape == source.shape
    if target.nbytes < _SMALLEST_BYTES or not alike or not target.flags.writeable:
        return False
    *outer, (length, steps) = coalesce(target.shape, target.strides, source.strides)
    width = length * target.itemsize
    height, pitches = outer.pop() if outer else (1, (0, 0))
    few_calls = math.prod(count for count, _ in outer) * _SMALLEST_CALL_BYTES <= target.nbytes
    if steps != (target.itemsize,) * 2 or width < _SHORTEST_ROW_BYTES or not few_calls:
        return False
    with _compiling:
        rows = _compiled()
    if rows is None:
        return False
    corners, threads = offsets(outer, (target.ctypes.data, source.ctypes.data)), copy_threads.get()
    if threads is None or target.nbytes <= threads.piece_bytes:
        for addresses in corners:
            rows(*addresses, *pitches, width, height)
    else:
        boxes = list(split((height, width), threads.piece_bytes))
        threads.run([_piece(rows, corner, pitches, box) for corner in corners for box in boxes])
    return True


def _piece(rows: Callable[..., None], addresses: Shape, pitches: Shape, box: Box) -> Piece:
    """Return the call that copies a box of the rows at these addresses. Its columns are bytes."""
    down, across = box
    starts = [
        address + down.start * pitch + across.start
        for address, pitch in zip(addresses, pitches, strict=True)
    ]
    return partial(rows, *starts, *pitches, len(across), len(down))


@cache
def _compiled() -> Callable[..., None] | None:
    """Return `_SOURCE` as a function, or None if llvmlite is missing or cannot compile it."""
    try:
        from llvmlite import binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine(
            cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), jit=True
        )
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_SOURCE), machine)
        engine.finalize_object()
    except (ImportError, OSError, RuntimeError):
        return None
    rows: Any = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)(engine.get_function_address("copy"))
    rows.engine = engine  # which owns the code
    return rows  # type: ignore[no-any-return]
