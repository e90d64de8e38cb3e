"""The client. It has an attachment on CPU lanes for the host's memory, and one for its GPU if it has any."""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import math
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

import numpy as np

from . import _checkpoints, _native, _nvrtc
from ._closing import close_after_interrupt, close_unwatched
from ._kv import KVStore
from ._lanes import Choices, File, Lanes, Volume
from ._tensors import (
    Memory,
    await_copies,
    current_gpu,
    device_name,
    has_known_stream,
    natural,
    note_change,
    parse_device,
    stream_for,
    view,
)

Tensor = TypeVar("Tensor")
_Path = str | os.PathLike[str]


def attach(
    control: _Path,
    tenant: str,
    *,
    device: object = None,
    path: Literal["direct", "staged"] | None = None,
    nic: str | None = None,
    queues: int = 0,
    depth: int = 0,
    deadline: float = 60.0,
    tls: tuple[_Path, _Path, _Path] | None = None,
) -> Client:
    """Attaches to the service at `control`, such as "unix:/run/forebay/control.sock".

    `device` is "cpu" or a GPU. By default it is PyTorch's current GPU, or the first, or the CPU where no GPU
    can be used. A call fails once the service has shown no progress for `deadline` seconds. For a service at
    "HOST:PORT", `tls` has the files of the client's certificate, of its key and of the service's authorities.
    """
    if path not in (None, "direct", "staged"):
        raise ValueError(f"the path must be 'direct' or 'staged', not {path!r}")
    if not (0 <= queues <= 1024 and 0 <= depth <= 1024):
        raise ValueError("queues and depth must each be from 1 to 1,024, or 0 for the service's choice")
    if tls is not None and len(tls) != 3:
        raise ValueError("tls must be three files: the certificate, its key and the authorities")
    files = None if tls is None else tuple(os.fspath(file) for file in tls)
    choices = Choices(None if path is None else path == "direct", nic, queues, depth, deadline, files)
    ordinal = current_gpu() if device is None else parse_device(device)

    def open_lanes(gpu: int | None) -> Lanes:
        return Lanes(_native.Attachment.open(os.fspath(control), tenant, choices, gpu), gpu)

    host = open_lanes(None)
    if ordinal is None:
        return Client(host, host)
    _nvrtc.preload()
    try:
        return Client(host, open_lanes(ordinal))
    except BaseException as error:
        if device is None and isinstance(error, _native.NoGpuError):
            return Client(host, host, f", since {error}")
        host.close()
        raise


class Client:
    """A tenant's connection to a service, from `attach`. Threads may share it.

    A call on GPU tensors is put on the current stream, or on `stream`, and returns at once. Its failure stops the
    calls behind it, and is raised once to its thread: by a later call, by `synchronize` or by `close`. A call on CPU
    tensors first waits for the earlier calls, and has finished when it returns. `volume` is a volume's name or,
    where offsets are given, a `File`.
    """

    def __init__(self, host: Lanes, main: Lanes, why_cpu: str = "") -> None:
        self._host, self._main, self._why_cpu = host, main, why_cpu
        self._stores: list[KVStore] = []
        self._process = os.getpid()
        self._closer = weakref.finalize(self, close_unwatched, functools.partial(_detach, self._process, main, host))
        # Ahead of the handlers that are there already, one of which may stop the service.
        atexit.unregister(_close_at_exit)
        atexit.register(_close_at_exit)
        _CLIENTS.add(self)
        self._path, reason = self._main.native.path()
        if main is not host and reason:
            logging.getLogger("forebay").warning("the data path is staged, since %s", reason)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            close_after_interrupt(self._close)
        else:
            self.close()

    @property
    def device(self) -> str:
        """Either "cpu", or the GPU as in "cuda:0"."""
        return device_name(self._main.gpu)

    @property
    def path(self) -> str:
        """How payloads travel: "direct" or "staged"."""
        return self._path

    def volumes(self) -> dict[str, Volume]:
        """Asks the service for the tenant's volumes as they are now."""
        self._host.volumes()
        return {volume.name: volume for volume in self._main.volumes()}

    def empty(self, shape: int | Sequence[int], dtype: Any, device: object = None) -> Any:
        """A registered tensor for a PyTorch type, by default on the client's device; otherwise a NumPy array."""
        torch = sys.modules.get("torch")
        if torch and isinstance(dtype, torch.dtype):
            return self.register(torch.empty(shape, dtype=dtype, device=self.device if device is None else device))
        if device is not None and parse_device(device) is not None:
            raise ValueError("a tensor on a GPU needs one of PyTorch's types")
        return self.register(np.empty(shape, dtype))

    def register(self, tensor: Tensor) -> Tensor:
        """Lets the tensor and its views go direct for as long as its memory lives, and returns it."""
        self._main.native.check()
        memory = view(tensor)
        self._lanes_on(memory.gpu).register(memory)
        return tensor

    def read_into(self, volume: str | File, tensor: Tensor, offset: int = 0, *, stream: object = None) -> Tensor:
        """Fills a contiguous tensor from any byte offset, and returns it."""
        self._move(False, volume, offset, tensor, None, None, stream)
        return tensor

    def write_from(self, volume: str | File, tensor: object, offset: int = 0, *, stream: object = None) -> None:
        """Writes exactly the tensor's bytes. They are durable after `flush`."""
        self._move(True, volume, offset, tensor, None, None, stream)

    def gather(
        self,
        volume: str | File,
        indices: object,
        out: Tensor,
        offset: int = 0,
        *,
        rows: int | None = None,
        stream: object = None,
    ) -> Tensor:
        """`out[i] = table[indices[i]]`, for a table at `offset` that has `rows` rows, by default as many as fit.

        The shape of `out` is that of `indices` followed by that of a row. With an index out of range, nothing moves.
        """
        self._move(False, volume, offset, out, _required(indices), rows, stream)
        return out

    def scatter(
        self,
        volume: str | File,
        indices: object,
        source: object,
        offset: int = 0,
        *,
        rows: int | None = None,
        stream: object = None,
    ) -> None:
        """`table[indices[i]] = source[i]`, as for `gather`. A row that is named twice gets its last source."""
        self._move(True, volume, offset, source, _required(indices), rows, stream)

    def flush(self, volume: str) -> None:
        """Waits for the earlier calls, and makes all completed writes to the volume durable."""
        self.synchronize()
        self._host.flush(volume)
        if self._main is not self._host:
            self._main.flush(volume)

    def synchronize(self) -> None:
        """Waits for the earlier calls and replays of all threads, and raises if one has failed unheard."""
        self._catch_up(all_threads=True)
        for store in list(self._stores):
            store._raise_unheard(of_gets=True)

    def _catch_up(self, all_threads: bool = False) -> None:
        if self._main.native.is_capturing(stream_for(self._main.gpu)):
            raise ValueError("a CUDA graph can capture only read_into, write_from, gather and scatter of GPU tensors")
        self._main.native.synchronize(all_threads)
        self._host.native.await_abandoned()
        for store in list(self._stores):
            store._poll()

    def files(self, volume: str) -> dict[str, File]:
        """The volume's files, by name. Listing them keeps none from being removed."""
        self._main.native.check()
        return _by_name(volume, _native.list_files(self._host.native, self._host.volume(volume)))

    @contextlib.contextmanager
    def open_files(self, volume: str, name: str) -> Iterator[dict[str, File]]:
        """A file, or the files of a folder, which keep their bytes in this block even if they are replaced."""
        self._main.native.check()
        with contextlib.closing(_native.OpenFiles(self._host.native, self._host.volume(volume), name)) as files:
            yield _by_name(volume, files.files())
            self._catch_up()

    def put_files(self, volume: str, path: _Path, name: str | None = None, *, erase_volume: bool = False) -> None:
        """Stores a file or a folder of this machine, as `forebay files put` does."""
        self._catch_up()
        with self._host.change(volume, erase_volume) as change:
            change.put(path, name)

    def remove_files(self, volume: str, name: str) -> None:
        """Removes a file or a folder."""
        self._catch_up()
        with self._host.change(volume) as change:
            change.remove(name)

    def rename_files(self, volume: str, old: str, new: str) -> None:
        """Renames a file or a folder at once. A file replaces the one of its new name."""
        self._catch_up()
        with self._host.change(volume) as change:
            change.rename(old, new)

    def erase_volume(self, volume: str) -> None:
        """Makes the volume blank, whatever it holds, so that it can take raw blocks, files or a cache."""
        self._catch_up()
        _native.erase(self._host.native, self._host.volume(volume))

    def load_safetensors(
        self,
        volume: str,
        name: str | None = None,
        device: object = None,
        *,
        framework: Literal["torch", "numpy"] = "torch",
        keys: Iterable[str] | None = None,
        rank: int = 0,
        ranks: int = 1,
        split: int | Callable[[str], int | None] = 0,
    ) -> dict[str, Any]:
        """Loads a stored file or model folder, or with no name the file at the volume's start, and waits.

        `keys` picks tensors. With `ranks`, each is cut as by `torch.chunk` along the dimension `split`, or the one
        that `split` gives for its key, and only the piece of `rank` is read. One without that dimension comes whole.
        """
        self._catch_up()
        if device is None:
            device = "cpu" if framework == "numpy" else self.device
        lanes = self._lanes_on(parse_device(device))
        return _checkpoints.load(self._host, lanes, volume, name, framework, keys, rank, ranks, split)

    def save_safetensors(
        self,
        volume: str,
        name: str,
        tensors: Mapping[str, Any],
        metadata: Mapping[str, str] | None = None,
        *,
        erase_volume: bool = False,
    ) -> None:
        """Publishes tensors as one file, whole and durable when this returns."""
        self.synchronize()
        _checkpoints.save(self._host, self._lanes_on, volume, name, tensors, metadata, erase_volume)

    def kv_store(
        self,
        volume: str,
        caches: Sequence[Any],
        *,
        model: str,
        layout: str = "",
        rank: int = 0,
        ranks: int = 1,
        pages_per_block: int = 1,
        erase_volume: bool = False,
    ) -> KVStore:
        """Opens a cache of KV blocks, which all processes, ranks and models of the tenant may share.

        The first dimension of each of `caches` counts its pages. A block is `pages_per_block` pages of each.
        `model` and `layout` name whatever else gives the bytes their meaning; blocks of other names are never found.
        """
        self._catch_up()
        memories = [view(cache) for cache in caches]
        if len({memory.gpu for memory in memories}) != 1:
            raise ValueError("there must be a cache or more, all on one device")
        lanes = self._lanes_on(memories[0].gpu)
        store = KVStore(
            self, lanes, volume, memories, caches, model, layout, rank, ranks, pages_per_block, erase_volume
        )
        self._stores.append(store)
        return store

    def close(self) -> None:
        """Waits for the earlier calls, makes all writes durable, detaches, and raises a failure that has not been."""
        self._close(hurried=False)

    def _close(self, hurried: bool) -> None:
        if self._is_here():
            self._closer.detach()
            steps: list[Callable[[bool], None]] = [store._close for store in self._stores]
            _close_all([*steps, self._main.close, self._host.close], hurried)

    def _is_here(self) -> bool:
        return self._process == os.getpid()

    def _lanes_on(self, gpu: int | None) -> Lanes:
        if gpu is not None and gpu != self._main.gpu:
            raise ValueError(
                f"the device {device_name(gpu)} is not the client's, which is {self.device}{self._why_cpu}"
            )
        return self._host if gpu is None else self._main

    def _move(
        self,
        write: bool,
        place: str | File,
        offset: int,
        tensor: object,
        indices: object,
        rows: int | None,
        stream: object,
    ) -> None:
        memory = view(tensor, stream)
        lanes = self._lanes_on(memory.gpu)
        if not (write or memory.writable):
            raise ValueError("the tensor is read-only")
        if lanes is self._host:
            self._catch_up()
            if self._main is not self._host:
                await_copies(tensor, stream)
        else:
            self._host.native.await_abandoned()
            lanes.native.check()
        offset = natural(offset, "the offset")
        handle = stream_for(lanes.gpu, stream, tensor)
        chosen = None
        if indices is None:
            volume, file, _ = lanes.locate(place, offset, memory.nbytes)
            table = (offset, 1, memory.nbytes, 0)
        else:
            chosen = view(indices, _Handle(handle))
            row_bytes = _row_bytes(chosen, memory, write)
            rows = None if rows is None else natural(rows, "the number of rows")
            volume, file, room = lanes.locate(place, offset, (rows or 0) * row_bytes)
            if rows is None:
                rows = room // row_bytes if row_bytes else sys.maxsize
            table = (offset, rows, row_bytes, row_bytes)
        if not write:
            note_change(tensor)
        job = lanes.rows(handle, volume, write, file, table, memory, chosen)
        if lanes is self._host:
            job.result()
        elif stream is None and not (has_known_stream(tensor) and (indices is None or has_known_stream(indices))):
            _await_unordered(lanes, handle, job)


class _Handle:
    """A stream that is known by its handle."""

    def __init__(self, cuda_stream: int) -> None:
        self.cuda_stream = cuda_stream


def _by_name(volume: str, files: list[tuple[str, _native.Object]]) -> dict[str, File]:
    return {name: File(volume, name, file.size_bytes, file.key) for name, file in files}


def _required(indices: object) -> object:
    if indices is None:
        raise TypeError("the indices must be a tensor, not None")
    return indices


def _row_bytes(indices: Memory, rows: Memory, write: bool) -> int:
    if indices.dtype not in ("int32", "int64"):
        raise ValueError(f"the indices must be int32 or int64, not {indices.dtype}")
    if indices.gpu != rows.gpu:
        raise ValueError(f"the indices are on {device_name(indices.gpu)}, and the rows on {device_name(rows.gpu)}")
    if rows.shape[: len(indices.shape)] != indices.shape:
        raise ValueError(f"the rows' shape {rows.shape} must start with that of the indices, {indices.shape}")
    if not write and max(indices.address, rows.address) < min(it.address + it.nbytes for it in (indices, rows)):
        raise ValueError("the rows would overwrite their own indices")
    return rows.nbytes // (math.prod(indices.shape) or 1)


def _await_unordered(lanes: Lanes, stream: int, job: _native.Job) -> None:
    """DLPack cannot make a framework's later work wait for ours, so the host waits."""
    if not lanes.native.is_capturing(stream):
        try:
            job.result()
        except KeyboardInterrupt:
            job.abandon()
            raise


def _detach(process: int, main: Lanes, host: Lanes, hurried: bool) -> None:
    if process == os.getpid():
        _close_all([main.close, host.close], hurried)


def _close_all(steps: Sequence[Callable[[bool], None]], hurried: bool) -> None:
    """Takes every step, whichever fails. Ctrl-C in one hurries the rest."""
    if steps:
        try:
            steps[0](hurried)
        except KeyboardInterrupt:
            close_after_interrupt(functools.partial(_close_all, steps[1:]))
            raise
        except BaseException:
            _close_all(steps[1:], hurried)
            raise
        _close_all(steps[1:], hurried)


_CLIENTS: weakref.WeakSet[Client] = weakref.WeakSet()


def _close_at_exit() -> None:
    for client in list(_CLIENTS):
        client._closer()
