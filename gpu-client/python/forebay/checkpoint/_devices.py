"""The batches of one rank's save or load, on each device that its tensors are on."""

from __future__ import annotations

import contextlib

import torch

from .._batches import Batches
from .._client import Client
from .._urls import borrow_client, drop_if_ended


class Devices(contextlib.ExitStack):
    """Its end waits for all of them. Writes are then durable, and run beside the work of the current stream."""

    def __init__(self, client: Client | None, volume: str, write: bool) -> None:
        super().__init__()
        self._client, self._volume, self._write = client, volume, write
        self._batches: dict[int | None, Batches] = {}

    def on(self, device: torch.device) -> Batches:
        gpu = device.index if device.type == "cuda" else None
        if gpu not in self._batches:
            drop_if_ended(self._client, self._volume, gpu)
            client = self.enter_context(borrow_client(self._client, gpu))
            lanes = client._lanes_on(gpu)
            client._catch_up()
            if gpu is None:
                _await_copies()
            if self._write:
                self.push(lambda kind, error, trace: None if error else lanes.flush(self._volume))
            side = torch.cuda.Stream(gpu) if self._write and gpu is not None else None  # type: ignore[no-untyped-call]
            self._batches[gpu] = self.enter_context(Batches(lanes, self._volume, self._write, side))
        return self._batches[gpu]

    def settle(self) -> None:
        for batches in self._batches.values():
            batches.settle()


def _await_copies() -> None:
    """Copies from or to pinned tensors may be under way on the current stream.

    The thread of an asynchronous save has GPU 0 as its device on every rank. A wait would make a context there.
    """
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved():  # type: ignore[no-untyped-call]
        torch.cuda.current_stream().synchronize()
