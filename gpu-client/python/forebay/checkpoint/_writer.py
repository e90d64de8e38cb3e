"""Saves a checkpoint. The coordinator makes a draft for each rank, the ranks fill them, and one commit names them all.

So a save that fails or is killed leaves nothing behind: drafts end with the attachment that made them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import math
import os
import pickle
import posixpath
import threading
import traceback
import uuid
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from .. import _native, _urls
from .._client import Client
from .._lanes import File
from .._packing import describe
from ._devices import Devices
from ._format import METADATA, OBJECTS, SUFFIX, Place, is_plain
from ._planners import may_reuse_tensors

_CPU = torch.device("cpu")


class _Draft(NamedTuple):
    """What the coordinator tells a rank."""

    volume: str
    relative_path: str
    key: bytes
    size_bytes: int


class _Failure(NamedTuple):
    """What a rank reports in place of its results, so that the coordinator gets to free the drafts."""

    text: str


@dataclasses.dataclass
class _Save:
    client: Client
    change: _native.Change
    url: str

    def __del__(self) -> None:
        self.change.close()


class _Coordinator(threading.local):
    """PyTorch tells a writer nothing if a rank dies. The drafts then end with this thread, or at its next save."""

    save: _Save | None = None


class _Destination(threading.local):
    """The `checkpoint_id` of this thread's save, since asynchronous saves may overlap and share a writer."""

    url: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


_coordinator = _Coordinator()


class Writer(StorageWriter):
    """Saves to the folder at `url`, as in "forebay://checkpoints/step-100", and replaces a checkpoint that is there.

    It uses `client`, or else attaches to FOREBAY_CONTROL as FOREBAY_TENANT.
    """

    def __init__(self, url: str, client: Client | None = None) -> None:
        _urls.split(url)
        self._client, self._url, self._save_id = client, str(url), str(uuid.uuid4())
        self._destination = _Destination()

    @property
    def checkpoint_id(self) -> str:
        return self._destination.url or self._url

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return str(checkpoint_id).startswith(_urls.SCHEME)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        _urls.split(checkpoint_id or self._url)
        self._destination.url = self._url = str(checkpoint_id or self._url)
        self._save_id = str(uuid.uuid4())

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(checkpoint_id=self.checkpoint_id, save_id=self._save_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise ValueError("the ranks publish a checkpoint together, so use_collectives must be True")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        if _coordinator.save:
            _coordinator.save.change.close()
        volume, folder = _urls.split(url := self.checkpoint_id)
        _urls.drop_if_ended(self._client, volume)
        with _urls.borrow_client(self._client) as client, contextlib.ExitStack() as on_failure:
            change = _native.Change(client._host.native, client._host.volume(volume), False)
            on_failure.callback(change.close)
            prepared = []
            for rank, plan in enumerate(_in_full(plans)):
                path = f"{rank}{SUFFIX}"
                draft = change.add(f"{folder}/{path}", sum(map(_planned_bytes, plan.items)))
                prepared.append(
                    dataclasses.replace(plan, storage_data=_Draft(volume, path, draft.key, draft.size_bytes))
                )
            on_failure.pop_all()
        _coordinator.save = _Save(client, change, url)
        return prepared

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        self._destination.url = None
        try:
            results = self._write(plan, planner)
        except Exception:
            results = [WriteResult(MetadataIndex(""), 0, _Failure(traceback.format_exc()))]
        written: Future[list[WriteResult]] = Future()
        written.set_result(results)
        return written

    def _write(self, plan: SavePlan, planner: SavePlanner) -> list[WriteResult]:
        volume, path, key, size_bytes = plan.storage_data
        draft, results, offset = _native.Object(key, size_bytes), [], 0
        with Devices(self._client, volume, write=True) as devices:
            # Whole blocks come first, so that no two of those tensors share one.
            for item in sorted(plan.items, key=lambda item: _planned_bytes(item) % 4096 != 0):
                data, end = planner.resolve_data(item), offset + _planned_bytes(item)
                data = data.detach() if isinstance(data, torch.Tensor) else data
                if isinstance(data, torch.Tensor) and is_plain(data) and offset + data.nbytes <= end:
                    devices.on(data.device).add_packed(describe(data), draft, offset)
                    place = Place(path, offset, data.nbytes, data.dtype, tuple(data.shape))
                    results.append(WriteResult(item.index, data.nbytes, place))
                    offset += data.nbytes
                    if may_reuse_tensors(planner):
                        devices.settle()
                else:
                    serialised = _serialise(data)
                    results.append(WriteResult(item.index, len(serialised), serialised))
            # A commit wants every byte of a draft written.
            zeros = bytes(min(size_bytes - offset, 1 << 20))
            for start in range(offset, size_bytes, 1 << 20):
                devices.on(_CPU).add_packed(describe(memoryview(zeros)[: size_bytes - start]), draft, start)
        return results

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        save, _coordinator.save = _coordinator.save, None
        assert save
        client, change, (volume, folder) = save.client, save.change, _urls.split(save.url)
        with contextlib.closing(change):
            places, objects = {}, io.BytesIO()
            for rank, result in ((rank, result) for rank, own in enumerate(results) for result in own):
                place = result.storage_data
                if isinstance(place, _Failure):
                    raise _native.Error(f"rank {rank} has failed, so nothing is saved to {save.url}:\n{place.text}")
                if isinstance(place, bytes):
                    place = Place(OBJECTS, objects.tell(), objects.write(place))
                places[result.index] = place
            metadata.storage_data, metadata.storage_meta = places, StorageMeta(save.url, self._save_id)
            for path, data in ((OBJECTS, objects.getvalue()), (METADATA, pickle.dumps(metadata))):
                draft = change.add(f"{folder}/{path}", len(data))
                client.write_from(File(volume, path, len(data), draft.key), data)
            current = {OBJECTS, *(f"{rank}{SUFFIX}" for rank in range(len(results)))}
            for path in _data_files(client, volume, folder) - current:
                change.remove(f"{folder}/{path}")
            change.commit()


def _in_full(plans: list[SavePlan]) -> list[SavePlan]:
    """A planner that caches its plans leaves out those that are unchanged, but each rank must hear of its new draft."""
    if all(getattr(plan, "usable", True) for plan in plans):
        return plans
    cached = list(SavePlanner._cached_global_plan.values())
    if len(cached) != 1:
        raise ValueError("only one class of planner in a process can cache its plans; pass enable_plan_caching=False")
    return cached[0]


def _planned_bytes(item: WriteItem) -> int:
    tensor = item.tensor_data
    if tensor is None or tensor.properties.layout != torch.strided:
        return 0
    return math.prod(tensor.chunk.sizes) * tensor.properties.dtype.itemsize


def _serialise(data: torch.Tensor | io.BytesIO) -> bytes:
    if isinstance(data, io.BytesIO):
        return data.getvalue()
    torch.save(data.cpu().clone(), stream := io.BytesIO())
    return stream.getvalue()


def _data_files(client: Client, volume: str, folder: str) -> set[str]:
    """Those of an earlier checkpoint. The folder's other files are not the checkpoint's, and stay."""
    try:
        listed = _native.list_files(client._host.native, client._host.volume(volume), folder)
    except FileNotFoundError:
        return set()
    paths = (posixpath.split(name) for name, _ in listed)
    return {base for parent, base in paths if parent == folder and base.endswith(SUFFIX)}
