"""A worker's side of the connector: vLLM's jobs as transfers. The thread that runs the model runs it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from vllm.v1.kv_offload.base import CanonicalKVCaches, DevicePointers, OffloadingWorker, TransferResult
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups

from .._engines import Settings
from .._offload import Blocks, Space
from .._transfers import Transfer, Transfers
from .messages import Keys


class Worker(OffloadingWorker):
    """It refuses jobs unless `has_known_weights`."""

    def __init__(
        self, config: Any, settings: Settings, caches: CanonicalKVCaches, has_known_weights: Callable[[], bool]
    ) -> None:
        self.rank = config.parallel.rank % config.parallel.world_size
        self._stored_rank = 0 if config.replicated_layout else self.rank
        self._settings, self._has_known_weights = settings, has_known_weights
        self._caches = [cache.tensor for cache in caches.tensors]
        self._sizes = [np.array([it.page_size_bytes for it in pages], np.int64) for pages in caches.group_data_refs]
        self.groups = frozenset(it.group_id for it, sizes in zip(config.groups, self._sizes, strict=True) if len(sizes))
        largest = Space("", "", max(int(sizes.sum()) for sizes in self._sizes))
        self._transfers: Transfers | None = Transfers(settings, self._caches, [largest])
        self._jobs: dict[int, Transfer] = {}

    def submit_store(self, job_id: int, device_ptrs: DevicePointers, dst_spec: Keys) -> bool:
        return self._submit(job_id, Transfers.store, dst_spec, device_ptrs)

    def submit_load(self, job_id: int, src_spec: Keys, device_ptrs: DevicePointers, expedited: bool = False) -> bool:
        return self._submit(job_id, Transfers.load, src_spec, device_ptrs)

    def get_finished(self) -> list[TransferResult]:
        results = []
        for job_id, transfer in list(self._jobs.items()):
            if (has_moved := transfer.outcome()) is not None:
                del self._jobs[job_id]
                results.append(TransferResult(job_id, has_moved, transfer.nbytes, transfer.seconds))
        return results

    def wait(self, job_ids: set[int]) -> None:
        if self._transfers:
            self._transfers.release([self._jobs[job_id] for job_id in job_ids & self._jobs.keys()])

    def make_compute_wait(self, job_ids: set[int]) -> None:
        """The host waits, since the GPU could not give up on a slow service."""
        self.wait(job_ids)

    def resume(self) -> None:
        """After `shutdown`, once the caches have memory again."""
        self._transfers = self._transfers or Transfers(self._settings, self._caches, must_attach=False)

    def shutdown(self) -> None:
        if self._transfers:
            self._transfers.close()
            self._transfers = None

    def _submit(
        self, job_id: int, start: Callable[[Transfers, list[Blocks]], Transfer], keys: Keys, pointers: DevicePointers
    ) -> bool:
        if not (self._transfers and self._has_known_weights()):
            return False
        self._jobs[job_id] = start(self._transfers, list(self._batches(self._transfers, keys, pointers)))
        return True

    def _batches(self, transfers: Transfers, keys: Keys, pointers: DevicePointers) -> Iterator[Blocks]:
        """One for each KV cache group. Its pointers are those of its first layer's pages, then of its second's."""
        first = 0
        for group in iter_pointer_groups(pointers, 1):
            hashes = keys.hashes[first : first + group.group_size]
            first += group.group_size
            if len(sizes := self._sizes[group.group_idx]):
                addresses = pointers.ptrs[group.dev_ptr_offset :][: len(sizes) * len(hashes)].astype(np.int64)
                space = keys.identity.space(self._stored_rank, int(sizes.sum()))
                yield Blocks(space, hashes, addresses.reshape(len(sizes), -1).T, sizes, transfers.memories)
        assert first == len(keys.hashes)
