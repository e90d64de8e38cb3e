"""Loads and saves safetensors files. Headers go through CPU lanes, and tensors through those of their device."""

from __future__ import annotations

import contextlib
import importlib
import json
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from . import _native, _safetensors
from ._lanes import File, Lanes
from ._native import Error
from ._safetensors import DTYPES, MAX_HEADER_BYTES, Entry
from ._tensors import Memory, device_name, stream_for, view

# The first launch is small, so that the later tensors are allocated while it runs.
_FIRST_BATCH_BYTES = 64 << 20
_BATCH_BYTES = 1 << 30
_INDEX_SUFFIX = ".safetensors.index.json"
# As in model-00002-of-00003.safetensors.
_SHARD_NAME = re.compile(r"(.*[^0-9]|)([0-9]{1,9})([-_]of[-_])([0-9]{1,9})([^0-9/][^/]*)", re.DOTALL)


def load(
    host: Lanes,
    lanes: Lanes,
    volume: str,
    name: str | None,
    framework: str,
    keys: Iterable[str] | None,
    rank: int,
    ranks: int,
    split: int | Callable[[str], int | None],
) -> dict[str, Any]:
    if not 0 <= operator.index(rank) < operator.index(ranks):
        raise ValueError(f"there is no rank {rank} among {ranks}")
    if isinstance(keys, str):
        raise TypeError("keys must be a collection of names")
    allocate = _allocator(framework, lanes.gpu)
    used: list[File] = []
    try:
        stored = _find_tensors(host, volume, name, used)
        wanted = stored.keys() if keys is None else set(keys)
        if missing := wanted - stored.keys():
            raise KeyError(f"{name or volume!r} has no tensors {sorted(missing)[:10]}")
        # The GPU's attachment may not have heard that the volume has grown.
        lanes.volume(volume, max((base + entry.end for base, entry in stored.values()), default=0))
        tensors = {}
        with _Batches(lanes, volume) as batches:
            for key, (base, entry) in stored.items():
                if key in wanted:
                    axis = None if ranks == 1 else split(key) if callable(split) else split
                    shape, (skip, count, run_bytes, stride) = _cut(key, entry, axis, rank, ranks)
                    tensors[key] = allocate(key, entry.code, shape)
                    batches.add(view(tensors[key]), base + entry.start + skip, count, run_bytes, stride)
            batches.launch()
    except Error:
        _confirm(host, volume, used)
        raise
    _confirm(host, volume, used)
    return tensors


def save(
    host: Lanes,
    lanes_on: Callable[[int | None], Lanes],
    volume: str,
    name: str,
    tensors: Mapping[str, Any],
    metadata: Mapping[str, str] | None,
    erase_volume: bool,
) -> None:
    memories = {}
    for key, tensor in tensors.items():
        try:
            memories[key] = view(tensor)
            lanes_on(memories[key].gpu)
        except (TypeError, ValueError) as error:
            raise type(error)(f"cannot save {key!r}: {error}") from None
    header, starts = _safetensors.compose(memories, metadata)
    size = len(header) + sum(memory.nbytes for memory in memories.values())
    with host.change(volume, erase_volume) as change:
        offset = change.add(name, size)
        host.volume(volume, offset + size)
        host.write(volume, offset, header)
        for gpu in {memory.gpu for memory in memories.values()}:
            lanes_on(gpu).volume(volume, offset + size)
            with _Batches(lanes_on(gpu), volume, change) as batches:
                for key, start in starts.items():
                    if memories[key].gpu == gpu:
                        batches.add(memories[key], offset + start, 1, memories[key].nbytes, 0)
                batches.launch()
            if gpu is not None:
                lanes_on(gpu).flush(volume)


class _Batches:
    """Reads many tensors, or writes them for a change, in few launches. Its end waits, and raises the first failure."""

    def __init__(self, lanes: Lanes, volume: str, change: _native.Change | None = None) -> None:
        self._lanes, self._volume, self._change = lanes, volume, change
        self._write = change is not None
        self._stream = stream_for(lanes.gpu)
        self._jobs: list[_native.Job] = []
        self._waiting: list[tuple[int, Memory]] = []
        self._bytes, self._limit = 0, _FIRST_BATCH_BYTES

    def __enter__(self) -> _Batches:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if not isinstance(error, KeyboardInterrupt | Error):
                self._wait()
        finally:
            for job in self._jobs:
                job.abandon()
            self._jobs.clear()
        if error is None:
            self._lanes.native.check()

    def add(self, memory: Memory, offset: int, count: int, run_bytes: int, stride: int) -> None:
        if count > 1 and run_bytes != stride and memory.nbytes:
            table = (offset, count, run_bytes, stride)
            self._keep(self._lanes.rows(self._stream, self._volume, self._write, table, memory))
        elif memory.nbytes:
            self._waiting.append((offset, memory))
            self._bytes += memory.nbytes
            if self._bytes >= self._limit:
                self.launch()

    def launch(self) -> None:
        if self._change:
            self._wait()
            self._change.check()
        extents = [(offset, memory.address, memory.nbytes) for offset, memory in self._waiting]
        memories = [memory for _, memory in self._waiting]
        self._keep(self._lanes.extents(self._stream, self._volume, self._write, extents, memories))
        self._waiting, self._bytes, self._limit = [], 0, min(4 * self._limit, _BATCH_BYTES)

    def _keep(self, job: _native.Job) -> None:
        self._jobs.append(job)
        if self._change:
            self._change.outlast(job)
        if self._lanes.gpu is None:
            self._wait()

    def _wait(self) -> None:
        for job in self._jobs:
            job.result()
        self._jobs.clear()


def _allocator(framework: str, gpu: int | None) -> Callable[[str, str, tuple[int, ...]], Any]:
    if framework not in ("torch", "numpy") or (framework == "numpy" and gpu is not None):
        raise ValueError("the framework must be 'torch', or on the CPU 'numpy'")
    try:
        module = importlib.import_module(framework)
    except ImportError as error:
        raise ImportError("PyTorch is not installed; pass framework='numpy' for arrays") from error

    def allocate(key: str, code: str, shape: tuple[int, ...]) -> Any:
        name = DTYPES[code][1] or code
        dtype = np.bool_ if (framework, name) == ("numpy", "bool") else getattr(module, name, None)
        if dtype is None and framework == "numpy":
            with contextlib.suppress(ImportError):
                dtype = getattr(importlib.import_module("ml_dtypes"), name, None)
        if dtype is None:
            hint = "; the package ml_dtypes adds some" if framework == "numpy" else ""
            raise ValueError(f"the tensor {key!r} has the type {code}, which {framework} lacks{hint}")
        return np.empty(shape, dtype) if module is np else module.empty(shape, dtype=dtype, device=device_name(gpu))

    return allocate


def _cut(
    key: str, entry: Entry, axis: int | None, rank: int, ranks: int
) -> tuple[tuple[int, ...], tuple[int, int, int, int]]:
    """The shape of a rank's piece. Also its runs: the first one's offset, their count, size and stride."""
    shape, size = list(entry.shape), entry.end - entry.start
    if entry.code == "F4":
        if shape[-1] % 2:
            raise ValueError(f"the tensor {key!r} has the type F4 and an odd last dimension")
        shape[-1] //= 2
    if axis is None or not -len(shape) <= axis < len(shape):
        return tuple(shape), (0, 1, size, size)
    axis %= len(shape)
    whole, count = shape[axis], math.prod(shape[:axis])
    piece = -(-whole // ranks)
    first = min(rank * piece, whole)
    shape[axis] = min(piece, whole - first)
    step = size // (count * whole) if size else 0
    return tuple(shape), (first * step, count, shape[axis] * step, whole * step)


def _confirm(host: Lanes, volume: str, used: list[File]) -> None:
    """A file's space is reused once it has been replaced, so what was read counts only if it still stands."""
    files = host.files(volume) if used else {}
    for file in used:
        if files.get(file.name) != file:
            raise Error(f"{file.name!r} in volume {volume!r} was replaced or removed while it was being read")


def _find_tensors(host: Lanes, volume: str, name: str | None, used: list[File]) -> dict[str, tuple[int, Entry]]:
    """Each tensor, with the offset in the volume from which its own offsets count. Notes the files in `used`."""
    if name is None:
        size = host.volume(volume, 1 << 64).describe()[1]
        return _read_header(host, File(volume, "", 0, size, 0))
    files = host.files(volume)
    chosen = _choose(files, volume, name.rstrip("/"))
    used += chosen
    if chosen[0].name.endswith(_INDEX_SUFFIX):
        return _read_shards(host, files, chosen[0], used)
    stored: dict[str, tuple[int, Entry]] = {}
    for file in chosen:
        more = _read_header(host, file)
        if twice := more.keys() & stored.keys():
            raise Error(f"{name!r} in volume {volume!r} has the tensor {min(twice)!r} in two files; name one")
        stored |= more
    return stored


def _choose(files: dict[str, File], volume: str, name: str) -> list[File]:
    """A file stands for itself. A folder means model.safetensors, or else its index, or else all that it has."""
    for candidate in (name, f"{name}/model.safetensors", f"{name}/model{_INDEX_SUFFIX}"):
        if candidate in files:
            return [files[candidate]]
    inside = [file for file in files.values() if file.name.rpartition("/")[0] == name]
    indexes = [file for file in inside if file.name.endswith(_INDEX_SUFFIX)]
    chosen = indexes if len(indexes) == 1 else [file for file in inside if file.name.endswith(".safetensors")]
    if not chosen:
        raise FileNotFoundError(f"volume {volume!r} has no file {name!r}, nor such a folder with .safetensors files")
    _require_all_shards(chosen)
    return chosen


def _require_all_shards(files: list[File]) -> None:
    """Without an index, only their names say how many there must be. Some writers count from 0."""
    series: dict[tuple[str, str], set[int]] = {}
    for file in files:
        if found := _SHARD_NAME.fullmatch(file.name):
            before, number, between, total, after = found.groups()
            series.setdefault((f"{before}*{between}{total}{after}", total), set()).add(int(number))
    for (pattern, total), numbers in series.items():
        first = 0 if 0 in numbers else 1
        for expected in range(first, first + int(total)):
            if expected not in numbers:
                raise Error(f"volume {files[0].volume!r} lacks shard {expected} of {pattern!r}")


def _read_shards(host: Lanes, files: dict[str, File], index: File, used: list[File]) -> dict[str, tuple[int, Entry]]:
    fault = f"{index.name!r} in volume {index.volume!r} is not a proper index"
    if index.size_bytes > MAX_HEADER_BYTES:
        raise Error(f"{fault}: it has more than {MAX_HEADER_BYTES} bytes")
    text = host.read(*host.locate(index, 0, index.size_bytes))
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Error(f"{fault}: {error}") from None
    places = fields.get("weight_map") if isinstance(fields, dict) else None
    if not isinstance(places, dict) or not all(isinstance(shard, str) for shard in places.values()):
        raise Error(f"{fault}: it has no weight_map of file names")
    folder, headers = index.name[: index.name.rfind("/") + 1], {}
    for shard in set(places.values()):
        if folder + shard not in files:
            raise Error(f"{fault}: the file {shard!r} is missing")
        used.append(files[folder + shard])
        headers[shard] = _read_header(host, used[-1])
    for key, shard in places.items():
        if key not in headers[shard]:
            raise Error(f"{fault}: the tensor {key!r} is not in {shard!r}")
    stored = {key: headers[shard][key] for key, shard in places.items()}
    for header in headers.values():
        unlisted = header.keys() - places.keys()
        if twice := unlisted & stored.keys():
            raise Error(f"{fault}: it omits the tensor {min(twice)!r}, which two files have")
        stored |= {key: header[key] for key in sorted(unlisted)}
    return stored


def _read_header(host: Lanes, file: File) -> dict[str, tuple[int, Entry]]:
    """A file with no name is all of a volume, and may end before that does."""
    volume, offset, size = host.locate(file, 0, 0)
    what = f"{file.name!r} in volume {volume!r}" if file.name else f"the start of volume {volume!r}"
    start = host.read(volume, offset, min(size, 64))
    length = int.from_bytes(start[:8], "little")
    try:
        if start.startswith(b"FOREBAYF") and not file.name:
            raise ValueError("it holds a catalogue; name one of its files")
        if start.startswith(b"version https://git-lfs"):
            raise ValueError("it is a Git LFS pointer; fetch the file itself")
        if not 2 <= length <= size - 8:
            raise ValueError(f"it has {size} bytes, and claims a header of {length}")
        if length > MAX_HEADER_BYTES:
            raise ValueError(f"it claims a header of {length} bytes, and the limit is {MAX_HEADER_BYTES}")
        entries, data_bytes = _safetensors.parse(host.read(volume, offset + 8, length))
        if 8 + length + data_bytes > size or (file.name and 8 + length + data_bytes < size):
            raise ValueError(f"it has {size} bytes, and its header describes {8 + length + data_bytes}")
    except ValueError as error:
        raise Error(f"{what} is not a proper safetensors file: {error}") from None
    return {key: (offset + 8 + length, entry) for key, entry in entries.items()}
