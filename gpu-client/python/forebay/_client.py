"""The client's calls."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

import numpy as np

from . import _moves, _native, _ranks, _saving
from ._allocation import Allocator, Framework
from ._closing import close_after_interrupt
from ._connection import Connection, Settings, find_service
from ._kv import KVStore
from ._lanes import Choices, File, Volume, files_by_name
from ._loading import SafeFile
from ._moves import Source
from ._pages import span
from ._tensors import device_name, parse_device, view

Tensor = TypeVar("Tensor")
_Path = str | os.PathLike[str]


def attach(
    control: _Path | None = None,
    tenant: str | None = None,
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

    `control` and `tenant` are by default those in FOREBAY_CONTROL and FOREBAY_TENANT.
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
    files = None if tls is None else tuple(os.path.abspath(file) for file in tls)
    choices = Choices(None if path is None else path == "direct", nic, queues, depth, deadline, files)
    client = Client(Settings(*find_service(control, tenant), choices))
    client._attach(device)
    return client


class Client(Connection):
    """A tenant's connection to a service, from `attach`. Threads may share it.

    A call on GPU tensors is put on the current stream, or on `stream`, and returns at once. Its failure stops the
    calls behind it, and is raised once to its thread: by a later call, by `synchronize` or by `close`. A call on CPU
    tensors first waits for the earlier calls, and has finished when it returns. `volume` is a volume's name or,
    where offsets are given, a `File`.

    A copy that a fork or pickling has made attaches by itself at its first call, for CPU tensors only.
    """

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
        return self._attached().path

    @property
    def address(self) -> int:
        """The `forebay::Client*` for kernels of your own on the client's device. It is valid until `close`."""
        return self._main.native.address()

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
        _moves.move(self, False, volume, offset, tensor, None, None, stream)
        return tensor

    def read_many(
        self, sources: Iterable[Source], out: Any = None, *, framework: Framework = "torch", stream: object = None
    ) -> list[Any]:
        """Reads files, or ranges as `(volume, offset, length)`, all of one volume and in one launch.

        It gives the bytes of each as a view of `out`, a flat tensor of bytes in which they follow each other. By
        default that is a new tensor on the client's device, or with `framework="numpy"` a new array.
        """
        return _moves.read_many(self, sources, out, framework, stream)

    def write_from(self, volume: str | File, tensor: object, offset: int = 0, *, stream: object = None) -> None:
        """Writes exactly the tensor's bytes. They are durable after `flush`."""
        _moves.move(self, True, volume, offset, tensor, None, None, stream)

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
        _moves.move(self, False, volume, offset, out, _moves.required(indices), rows, stream)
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
        _moves.move(self, True, volume, offset, source, _moves.required(indices), rows, stream)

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

    def files(self, volume: str) -> dict[str, File]:
        """The volume's files, by name. Listing them keeps none from being removed."""
        self._main.native.check()
        return files_by_name(volume, _native.list_files(self._host.native, self._host.volume(volume)))

    @contextlib.contextmanager
    def open_files(self, volume: str, name: str) -> Iterator[dict[str, File]]:
        """A file, or the files of a folder, which keep their bytes in this block even if they are replaced."""
        self._main.native.check()
        with contextlib.closing(_native.OpenFiles(self._host.native, self._host.volume(volume), name)) as files:
            yield files_by_name(volume, files.files())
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
        framework: Framework = "torch",
        variant: str | None = None,
        keys: Iterable[str] | None = None,
        rank: int = 0,
        ranks: int = 1,
        split: int | Callable[[str], int | None] = 0,
        group: Any = None,
    ) -> dict[str, Any]:
        """Loads a stored file or model folder, or with no name the file at the volume's start, and waits.

        `keys` picks tensors. With `ranks`, each is cut as by `torch.chunk` along the dimension `split`, or the one
        that `split` gives for its key, and only the piece of `rank` is read. One without that dimension comes whole.
        With a process `group`, each rank reads a share of the bytes, and all get every tensor.
        """
        if group is not None and ranks != 1:
            raise ValueError("the ranks of a group all get whole tensors; pass either group or ranks")
        with contextlib.ExitStack() as stack:
            with _ranks.failing_together(group, self._main.gpu):
                file = stack.enter_context(self.safe_open(volume, name, framework, device, variant=variant))
            if group is not None:
                return dict(file.tensors(keys, group=group))
            return file._load(keys, rank, ranks, split)

    def safe_open(
        self,
        volume: str,
        name: str | None = None,
        framework: Framework = "torch",
        device: object = None,
        *,
        variant: str | None = None,
    ) -> SafeFile:
        """Opens what `load_safetensors` would load, and reads only its headers."""
        return SafeFile(self, volume, name, variant, Allocator(self, framework, device))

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
        _saving.save(self, volume, name, tensors, metadata, erase_volume)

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
        memories = [span(cache) for cache in caches]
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
