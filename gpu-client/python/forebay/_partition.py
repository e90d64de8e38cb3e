"""One rank's part of a volume of KV blocks: its header, its index and its slots. docs/formats.md has the format."""

from __future__ import annotations

import os
import struct
import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from ._lanes import Lanes
from ._native import Error
from ._tensors import view

BLOCK = 4096
# limit: partition.ranks
MAX_RANKS = 4096
# limit: partition.slots
MAX_SLOTS = 1 << 22
_BLANK_BYTES = 1 << 20
_VERSION = 1
# The magic, the version, the number of ranks and the size of a partition.
_VOLUME_HEADER = struct.Struct("<8sIIQ")
# The magic, the size of a block and the number of slots. The owner's token follows.
_PARTITION_HEADER = struct.Struct("<8sQQ")
# A slot is empty while `used` is zero.
_ENTRY = np.dtype([("key", "V32"), ("sum", "<u8"), ("used", "<u8"), ("reserved", "V16")])


def _whole_blocks(nbytes: int) -> int:
    return -(-nbytes // BLOCK) * BLOCK


class Partition:
    """Opening it takes it over from whoever had it. All its I/O is the host's."""

    def __init__(self, host: Lanes, volume: str, rank: int, ranks: int, block_bytes: int, erase_volume: bool) -> None:
        self._host, self.volume, self._rank = host, volume, rank
        size, is_new = _measure(host, volume, ranks, erase_volume)
        self._start, self.slot_bytes = BLOCK + rank * size, _whole_blocks(block_bytes)
        self.slots = min((size - 2 * BLOCK) // (self.slot_bytes + _ENTRY.itemsize), MAX_SLOTS)
        if self.slots < 1:
            raise ValueError(f"volume {volume!r} has no room for a block of {block_bytes} bytes for {ranks} ranks each")
        if is_new:
            host.write(volume, 0, _VOLUME_HEADER.pack(b"FOREBAYK", _VERSION, ranks, size).ljust(BLOCK, b"\0"))
            host.flush(volume)
        self.index: np.ndarray[Any, Any] = np.zeros(
            _whole_blocks(self.slots * _ENTRY.itemsize) // _ENTRY.itemsize, _ENTRY
        )
        self.first_slot = self._start + BLOCK + self.index.nbytes
        shape = _PARTITION_HEADER.pack(b"FOREBAYP", block_bytes, self.slots)
        if host.read(volume, self._start, len(shape)) != shape:
            host.write(volume, self._start + BLOCK, self.index)
            host.flush(volume)
        self._header = shape + os.urandom(16)
        host.write(volume, self._start, self._header.ljust(BLOCK, b"\0"))
        self.index = np.frombuffer(host.read(volume, self._start + BLOCK, self.index.nbytes), _ENTRY)

    def is_ours(self) -> bool:
        return self._host.read(self.volume, self._start, len(self._header)) == self._header

    def store(self, slots: Iterable[int]) -> None:
        """Writes the index's entries of these slots, provided that the partition is still ours."""
        if not self.is_ours():
            raise Error(f"another store has opened rank {self._rank} of volume {self.volume!r}, and owns it now")
        memory = view(self.index)
        starts = {slot * _ENTRY.itemsize // BLOCK * BLOCK for slot in slots}
        extents = [(self._start + BLOCK + start, memory.address + start, BLOCK) for start in starts]
        if extents:
            self._host.extents(0, self.volume, True, extents, [memory]).result()

    def close(self) -> None:
        """Keeps the order of use too, and makes everything durable."""
        if self.is_ours():
            self._host.write(self.volume, self._start + BLOCK, self.index)
            self._host.flush(self.volume)


def _measure(host: Lanes, volume: str, ranks: int, erase_volume: bool) -> tuple[int, bool]:
    """The size of a partition, and whether the volume's header is yet to be written."""
    volume_bytes = host.volume(volume, 1 << 64).describe()[1]
    # Ranks that start together each write the same header, and one may be half-way through.
    for pause in (0.0, 0.02, 0.1):
        time.sleep(pause)
        start = host.read(volume, 0, min(volume_bytes, _BLANK_BYTES))
        magic, version, stored_ranks, size = _VOLUME_HEADER.unpack_from(start)
        if (magic, version, stored_ranks) == (
            b"FOREBAYK",
            _VERSION,
            ranks,
        ) and 0 < ranks * size < volume_bytes:
            return size, False
        if erase_volume or start.count(0) == len(start):
            return max(volume_bytes - BLOCK, 0) // ranks // BLOCK * BLOCK, True
    if magic != b"FOREBAYK":
        holds = "other data than KV blocks"
    elif version != _VERSION:
        holds = f"KV blocks in version {version} of the format, which this package does not know"
    else:
        holds = f"KV blocks in {stored_ranks} partitions of {size} bytes, and {ranks} are wanted"
    raise Error(f"volume {volume!r} holds {holds}; erase_volume=True starts anew, and loses that")
