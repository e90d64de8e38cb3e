"""Moves the tensors of safetensors files, through the lanes of their device. The native module finds them."""

from __future__ import annotations

import contextlib
import importlib
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from . import _native
from ._dtypes import CODES, NAMES
from ._lanes import Lanes
from ._native import Error
from ._tensors import Memory, device_name, stream_for, view

# The first launch is small, so that the later tensors are allocated while it runs.
_FIRST_BATCH_BYTES = 64 << 20
_BATCH_BYTES = 1 << 30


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
    # Raw bytes may have grown since either attachment has asked.
    least_bytes = 1 << 64 if name is None else 0
    lanes.volume(volume, least_bytes)
    with contextlib.closing(_native.Checkpoint(host.native, host.volume(volume, least_bytes), name)) as checkpoint:
        stored = checkpoint.tensors()
        wanted = None if keys is None else set(keys)
        if wanted and (missing := wanted.difference(key for key, _ in stored)):
            raise KeyError(f"{name or volume!r} has no tensors {sorted(missing)[:10]}")
        tensors = {}
        with _Batches(lanes, volume, write=False) as batches:
            for position, (key, code) in enumerate(stored):
                if wanted is None or key in wanted:
                    axis = None if ranks == 1 else split(key) if callable(split) else split
                    shape, file, runs = checkpoint.piece(position, axis, rank, ranks)
                    tensors[key] = allocate(key, code, tuple(shape))
                    batches.add(view(tensors[key]), file, runs)
            batches.launch()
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
    if metadata is not None and not _is_metadata(metadata):
        raise ValueError("the metadata must map text to text")
    specs = [_describe(key, memory) for key, memory in memories.items()]
    header, offsets, size = _native.compose_header(specs, None if metadata is None else dict(metadata))
    parts = [(view(header), 0), *zip(memories.values(), offsets, strict=True)]
    with host.change(volume, erase_volume) as change:
        draft = change.add(name, size)
        for gpu in {memory.gpu for memory, _ in parts}:
            with _Batches(lanes_on(gpu), volume, write=True) as batches:
                for memory, offset in parts:
                    if memory.gpu == gpu:
                        batches.add(memory, draft, (offset, 1, memory.nbytes, 0))
                batches.launch()


def _is_metadata(metadata: object) -> bool:
    return isinstance(metadata, Mapping) and all(isinstance(text, str) for pair in metadata.items() for text in pair)


def _describe(key: object, memory: Memory) -> tuple[str, str, list[int]]:
    if not isinstance(key, str):
        raise ValueError(f"{key!r} cannot be the key of a tensor")
    code, shape = CODES.get(memory.dtype), list(memory.shape)
    if code is None or (code == "F4" and not shape):
        raise ValueError(f"safetensors cannot hold the tensor {key!r} of type {memory.dtype}")
    if code == "F4":
        shape[-1] *= 2
    return key, code, shape


class _Batches:
    """Reads or writes many tensors in few launches. Its end waits, and raises the first failure."""

    def __init__(self, lanes: Lanes, volume: str, write: bool) -> None:
        self._lanes, self._volume, self._write = lanes, volume, write
        self._stream = stream_for(lanes.gpu)
        self._jobs: list[_native.Job] = []
        self._waiting: list[tuple[_native.Object | None, int, Memory]] = []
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

    def add(self, memory: Memory, file: _native.Object | None, runs: tuple[int, int, int, int]) -> None:
        """`runs` are the offset of the first, their count, their size and their stride."""
        offset, count, run_bytes, stride = runs
        if count > 1 and run_bytes != stride and memory.nbytes:
            self._keep(self._lanes.rows(self._stream, self._volume, self._write, file, runs, memory))
        elif memory.nbytes:
            self._waiting.append((file, offset, memory))
            self._bytes += memory.nbytes
            if self._bytes >= self._limit:
                self.launch()

    def launch(self) -> None:
        # Either all lie in files, or none does.
        files = [file for file, _, _ in self._waiting if file] or None
        extents = [(offset, memory.address, memory.nbytes) for _, offset, memory in self._waiting]
        memories = [memory for _, _, memory in self._waiting]
        self._keep(self._lanes.extents(self._stream, self._volume, self._write, files, extents, memories))
        self._waiting, self._bytes, self._limit = [], 0, min(4 * self._limit, _BATCH_BYTES)

    def _keep(self, job: _native.Job) -> None:
        self._jobs.append(job)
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
        name = NAMES.get(code, code)
        dtype = np.bool_ if (framework, name) == ("numpy", "bool") else getattr(module, name, None)
        if dtype is None and framework == "numpy":
            with contextlib.suppress(ImportError):
                dtype = getattr(importlib.import_module("ml_dtypes"), name, None)
        if dtype is None:
            hint = "; the package ml_dtypes adds some" if framework == "numpy" else ""
            raise ValueError(f"the tensor {key!r} has the type {code}, which {framework} lacks{hint}")
        return np.empty(shape, dtype) if module is np else module.empty(shape, dtype=dtype, device=device_name(gpu))

    return allocate
