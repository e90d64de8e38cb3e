"""Moves KV blocks behind an engine's back. Loads and stores each have a thread, a client and a CUDA stream.

The engine's thread starts and polls them, and never calls the service.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import torch

from ._engines import Settings
from ._offload import Blocks, Offload, Space
from ._pages import span
from ._tensors import Memory

# For how long the engine waits for stores whose pages it needs. After one such wait in vain, it waits for none a while.
STORE_PATIENCE_SECONDS = 1.0
IMPATIENT_SECONDS = 30.0


@functools.cache
def _stream(device: torch.device, priority: int) -> torch.cuda.Stream:
    """PyTorch hands out the 32 of its pool in turn. A new one at each wake-up would in time be the engine's own."""
    return torch.cuda.Stream(device, priority)  # type: ignore[no-untyped-call]


class _Direction:
    def __init__(self, name: str, offload: Offload, device: torch.device, priority: int) -> None:
        self.offload, self.device = offload, device
        self.stream = _stream(device, priority) if device.type == "cuda" else None
        self.thread = ThreadPoolExecutor(1, f"forebay-{name}", initializer=self._choose_device)

    def _choose_device(self) -> None:
        if self.stream:
            torch.cuda.set_device(self.device)


class Transfer:
    """One load or store. It comes after the work that was on the engine's stream when it was made."""

    def __init__(self, direction: _Direction, is_store: bool, batches: Sequence[Blocks], timeout: float) -> None:
        self.is_store = is_store
        self.nbytes = sum(len(blocks.hashes) * blocks.space.block_bytes for blocks in batches)
        self.seconds = 0.0
        self._direction = direction
        self._until = time.monotonic() + timeout
        self._is_spoiled = threading.Event()
        self._ready = torch.cuda.current_stream(direction.device).record_event() if direction.stream else None
        self.future = direction.thread.submit(self._run, batches)

    def outcome(self) -> bool | None:
        """Whether all its blocks have moved, or None while it may still touch their pages."""
        if self.future.done() or (time.monotonic() > self._until and self.future.cancel()):
            return not self.future.cancelled() and self.future.result()
        return None

    def spoil(self) -> None:
        """The pages of this store are about to change, so it publishes none that it has yet to read."""
        self._is_spoiled.set()
        self.future.cancel()

    def _run(self, batches: Sequence[Blocks]) -> bool:
        offload, stream = self._direction.offload, self._direction.stream
        if stream and self._ready:
            stream.wait_event(self._ready)

        def move(blocks: Blocks) -> bool:
            if not self.is_store:
                return offload.get(blocks, stream, self._until)
            return offload.put(blocks, stream, self._until, lambda: not self._is_spoiled.is_set()) == len(blocks.hashes)

        began = time.perf_counter()
        has_moved = all(move(blocks) for blocks in batches)
        self.seconds = time.perf_counter() - began
        return has_moved


class Transfers:
    """For the pages of `caches`, which are on one device. The other arguments are those of `Offload`."""

    def __init__(
        self, settings: Settings, caches: Sequence[torch.Tensor], spaces: Sequence[Space] = (), must_attach: bool = True
    ) -> None:
        self.memories = _joined([span(cache) for cache in caches])
        self._timeout = settings.timeout
        self._impatient_until = 0.0
        device = caches[0].device

        def offload() -> Offload:
            return Offload(settings, str(device), self.memories, spaces, must_attach)

        # A request waits for its load, and none for a store.
        self._loads = _Direction("load", offload(), device, priority=-1)
        self._stores = _Direction("store", offload(), device, priority=0)

    def load(self, batches: Sequence[Blocks]) -> Transfer:
        return Transfer(self._loads, False, batches, self._timeout)

    def store(self, batches: Sequence[Blocks]) -> Transfer:
        return Transfer(self._stores, True, batches, self._timeout)

    def release(self, transfers: Sequence[Transfer]) -> None:
        """Returns once the engine may overwrite their pages. It gives up a store rather than wait long for it."""
        stores = [transfer for transfer in transfers if transfer.is_store]
        patience = STORE_PATIENCE_SECONDS if time.monotonic() >= self._impatient_until else 0
        if _unfinished(stores, patience) and patience:
            self._impatient_until = time.monotonic() + IMPATIENT_SECONDS
        for store in stores:
            store.spoil()
        _unfinished([transfer for transfer in transfers if not transfer.is_store], None)

    def close(self) -> None:
        """Waits for the transfers, each of which has its time-out."""
        for direction in (self._loads, self._stores):
            direction.thread.shutdown()
            direction.offload.close()


def _unfinished(transfers: Sequence[Transfer], patience: float | None) -> bool:
    # A cancelled future counts as done for `wait` only once its thread has reached it.
    return bool(wait([it.future for it in transfers if not it.future.done()], patience).not_done)


def _joined(memories: list[Memory]) -> list[Memory]:
    """Joins those that overlap, as the layers of a pool do. Mere neighbours may be separate allocations."""
    joined: list[Memory] = []
    for memory in sorted(memories, key=lambda memory: memory.address):
        if joined and memory.address < (end := joined[-1].address + joined[-1].nbytes):
            nbytes = max(end, memory.address + memory.nbytes) - joined[-1].address
            joined[-1] = joined[-1]._replace(nbytes=nbytes)
        else:
            joined.append(memory)
    return joined
