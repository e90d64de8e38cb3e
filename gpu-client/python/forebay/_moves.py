"""Checks a call that moves the caller's own tensor, and orders it among the calls of its device."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterable
from typing import Any

from . import _native
from ._allocation import Allocator, Framework
from ._connection import Connection
from ._lanes import File, Lanes
from ._tensors import (
    Memory,
    StreamHandle,
    await_copies,
    device_name,
    has_known_stream,
    natural,
    note_change,
    stream_for,
    view,
)

# A whole file, or an offset and a length in a file or in a volume.
Source = File | tuple[str | File, int, int]


def move(
    client: Connection,
    write: bool,
    place: str | File,
    offset: int,
    tensor: object,
    indices: object,
    rows: int | None,
    stream: object,
) -> None:
    lanes, memory = _begin(client, write, tensor, stream)
    offset = natural(offset, "the offset")
    handle = stream_for(lanes.gpu, stream, tensor)
    chosen = None
    if indices is None:
        volume, file, _ = lanes.locate(place, offset, memory.nbytes)
        table = (offset, 1, memory.nbytes, 0)
    else:
        chosen = view(indices, StreamHandle(handle))
        row_bytes = _row_bytes(chosen, memory)
        rows = None if rows is None else natural(rows, "the number of rows")
        volume, file, room = lanes.locate(place, offset, (rows or 0) * row_bytes)
        if rows is None:
            rows = room // row_bytes if row_bytes else sys.maxsize
        table = (offset, rows, row_bytes, row_bytes)
    if not write:
        note_change(tensor)
    job = lanes.rows(handle, volume, write, file, table, memory, chosen)
    has_streams = has_known_stream(tensor) and (indices is None or has_known_stream(indices))
    _finish(lanes, handle, job, is_ordered=stream is not None or has_streams)


def read_many(
    client: Connection, sources: Iterable[Source], out: Any, framework: Framework, stream: object
) -> list[Any]:
    ranges = [_as_range(source) for source in sources]
    if not ranges:
        return []
    starts = [0, *itertools.accumulate(nbytes for _, _, nbytes in ranges)]
    located = [client._host.locate(*it) for it in ranges]
    if len({(volume, file is None) for volume, file, _ in located}) > 1:
        raise ValueError("the sources must all be files of one volume, or all be ranges of one volume")
    if out is None:
        if stream is not None:
            raise ValueError("a new tensor belongs to the current stream; pass out, or make the stream current")
        out = Allocator(client, framework, None).empty("out", "U8", (starts[-1],))
    lanes, memory = _begin(client, False, out, stream)
    if memory.shape != (memory.nbytes,) or memory.nbytes < starts[-1]:
        raise ValueError(
            f"out must be a flat tensor of at least {starts[-1]} bytes, not {memory.dtype} of shape {memory.shape}"
        )
    whole = out if hasattr(out, "shape") else memoryview(out)
    note_change(out)
    views = [whole[start:end] for start, end in itertools.pairwise(starts)]
    volume, files = located[0][0], [file for _, file, _ in located if file] or None
    if files is None:
        lanes.volume(volume, max(offset + nbytes for _, offset, nbytes in ranges))
    tables = [
        (offset, 1, nbytes, 0, memory.address + start)
        for (_, offset, nbytes), start in zip(ranges, starts, strict=False)
    ]
    handle = stream_for(lanes.gpu, stream, out)
    job = lanes.tables(handle, volume, False, files, tables, [memory])
    _finish(lanes, handle, job, is_ordered=stream is not None or has_known_stream(out))
    return views


def required(indices: object) -> object:
    if indices is None:
        raise TypeError("the indices must be a tensor, not None")
    return indices


def _as_range(source: object) -> tuple[str | File, int, int]:
    match source:
        case File():
            return source, 0, source.size_bytes
        case (str() | File() as place, offset, nbytes):
            return place, natural(offset, "an offset"), natural(nbytes, "a length")
    raise TypeError(f"a source must be a File, or a File or a volume's name with an offset and a length: {source!r}")


def _begin(client: Connection, write: bool, tensor: object, stream: object) -> tuple[Lanes, Memory]:
    memory = view(tensor, stream)
    lanes = client._lanes_on(memory.gpu)
    if not (write or memory.writable):
        raise ValueError("the tensor is read-only")
    if lanes.gpu is None:
        client._catch_up()
        if client._main is not lanes:
            await_copies(tensor, stream)
    else:
        client._host.native.await_abandoned()
        lanes.native.check()
    return lanes, memory


def _finish(lanes: Lanes, stream: int, job: _native.Job, is_ordered: bool) -> None:
    """DLPack cannot make a framework's later work wait for ours, so then the host waits."""
    if lanes.gpu is None:
        job.result()
    elif not (is_ordered or lanes.native.is_capturing(stream)):
        try:
            job.result()
        except KeyboardInterrupt:
            job.abandon()
            raise


def _row_bytes(indices: Memory, rows: Memory) -> int:
    if indices.dtype not in ("int32", "int64"):
        raise ValueError(f"the indices must be int32 or int64, not {indices.dtype}")
    if indices.gpu != rows.gpu:
        raise ValueError(f"the indices are on {device_name(indices.gpu)}, and the rows on {device_name(rows.gpu)}")
    if rows.shape[: len(indices.shape)] != indices.shape:
        raise ValueError(f"the rows' shape {rows.shape} must start with that of the indices, {indices.shape}")
    return rows.nbytes // (math.prod(indices.shape) or 1)
