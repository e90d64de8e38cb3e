"""One attachment, of a GPU or of CPU lanes: the volumes that it knows, its registrations and its launches."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from . import _native
from ._tensors import Memory, forbid_resizing, natural, view


@dataclass(frozen=True)
class Volume:
    """A volume as its tenant sees it. One that is not online has a size of zero."""

    name: str
    size_bytes: int
    block_size: int
    read_only: bool


@dataclass(frozen=True)
class File:
    """Where a catalogued file's bytes lie, until it is replaced or removed."""

    volume: str
    name: str
    offset: int
    size_bytes: int
    _id: int = field(repr=False)


class Choices(NamedTuple):
    direct: bool | None
    nic: str | None
    queues: int
    depth: int
    deadline: float
    tls: tuple[str, ...] | None


class _Registered(NamedTuple):
    start: int
    end: int
    registration: _native.Registration
    release: weakref.finalize[..., Any]


class Lanes:
    def __init__(self, native: _native.Attachment, gpu: int | None) -> None:
        self.native = native
        self.gpu = gpu
        self._volumes: dict[str, _native.Volume] = {}
        # By the identity of the memory's owner, and not by address: other memory may take that address later.
        self._registered: dict[int, list[_Registered]] = {}
        # The identifiers in each volume's catalogue, as it was last read.
        self._listed: dict[str, set[int]] = {}
        self.volumes()

    def volumes(self) -> list[Volume]:
        found = {Volume(*volume.describe()): volume for volume in self.native.volumes()}
        self._volumes = {volume.name: native for volume, native in found.items() if volume.block_size}
        return list(found)

    def volume(self, name: str, least_bytes: int = 0) -> _native.Volume:
        """Asks the service only about a volume that is new, or that must have grown."""
        volume = self._volumes.get(name)
        if volume is None or volume.describe()[1] < least_bytes:
            volume = self._volumes[name] = self.native.volume(name)
        return volume

    def locate(self, place: str | File, offset: int, nbytes: int) -> tuple[str, int, int]:
        """Checks a range of a volume or a file. Gives the volume, the offset in it, and the bytes from there on."""
        offset = natural(offset, "the offset")
        if isinstance(place, File):
            name, start, size, what = place.volume, place.offset, place.size_bytes, f"file {place.name!r} of "
            self.volume(name, start + size)
        else:
            name, start, size, what = place, 0, self.volume(place, offset + nbytes).describe()[1], ""
        if offset + nbytes > size:
            raise ValueError(f"{nbytes} bytes at offset {offset} do not fit in {what}volume {name!r}, of {size}")
        return name, start + offset, size - offset

    def register(self, memory: Memory) -> None:
        if memory.nbytes and not self._registrations([memory]):
            key = id(memory.owner)
            # This also proves that the owner can be watched, before anything is registered.
            release = weakref.finalize(memory.owner, _release, self._registered, key)
            release.atexit = False
            try:
                registration = self.native.register(memory.address, memory.nbytes)
            except BaseException:
                release.detach()
                raise
            forbid_resizing(memory)
            entry = _Registered(memory.address, memory.address + memory.nbytes, registration, release)
            self._registered.setdefault(key, []).append(entry)

    def _registrations(self, memories: Sequence[Memory]) -> list[_native.Registration]:
        return [
            entry.registration
            for memory in memories
            for entry in self._registered.get(id(memory.owner), ())
            if entry.start <= memory.address and memory.address + memory.nbytes <= entry.end
        ]

    def _call(self, stream: int, volume: str, write: bool, memories: Sequence[Memory]) -> _native._Call:
        return stream, self.volume(volume), write, self._registrations(memories), memories

    def rows(
        self,
        stream: int,
        volume: str,
        write: bool,
        table: tuple[int, int, int, int],
        memory: Memory,
        indices: Memory | None = None,
    ) -> _native.Job:
        """`table` is an offset, a count of rows, their size and their stride."""
        if indices is None:
            return self.native.rows(self._call(stream, volume, write, [memory]), table, None, memory.address)
        size = 4 if indices.dtype == "int32" else 8
        call = self._call(stream, volume, write, [memory, indices])
        return self.native.rows(call, table, (indices.address, indices.nbytes // size, size), memory.address)

    def extents(
        self,
        stream: int,
        volume: str,
        write: bool,
        extents: Any,
        memories: Sequence[Memory],
        summed: bool = False,
    ) -> _native.Job:
        """Each extent is an offset, an address within one of `memories`, and a length."""
        packed = np.asarray(extents, np.uint64).tobytes()
        return self.native.extents(self._call(stream, volume, write, memories), packed, summed)

    def read(self, volume: str, offset: int, nbytes: int) -> bytearray:
        """On CPU lanes."""
        data = bytearray(nbytes)
        self._transfer(volume, False, offset, view(data))
        return data

    def write(self, volume: str, offset: int, data: object) -> None:
        """On CPU lanes."""
        self._transfer(volume, True, offset, view(data))

    def _transfer(self, volume: str, write: bool, offset: int, memory: Memory) -> None:
        self.rows(0, volume, write, (offset, 1, memory.nbytes, 0), memory).result()

    def flush(self, volume: str) -> None:
        """Only the attachment that made a write hears that it was lost."""
        self.native.flush(self.volume(volume))

    def files(self, volume: str) -> dict[str, File]:
        """On CPU lanes."""
        files = {entry[0]: File(volume, *entry) for entry in self.native.files(self.native.volume(volume))}
        self._listed[volume] = {file._id for file in files.values()}
        return files

    def confirm(self, file: File) -> None:
        """On CPU lanes. Refuses a file that is known to be gone, since another may have its space."""
        if file._id not in self._listed.get(file.volume, ()) and file not in self.files(file.volume).values():
            raise FileNotFoundError(f"file {file.name!r} of volume {file.volume!r} has been replaced or removed")

    @contextlib.contextmanager
    def change(self, volume: str, erase_volume: bool) -> Iterator[_native.Change]:
        """On CPU lanes. It is published unless the body raises."""
        change = _native.Change(self.native, self.native.volume(volume), erase_volume)
        try:
            yield change
            change.commit()
        except BaseException:
            change.discard()
            raise
        finally:
            self._listed.pop(volume, None)

    def close(self, hurried: bool = False) -> None:
        for entries in list(self._registered.values()):
            for entry in entries:
                entry.release()
        self.native.close(hurried)


def _release(registered: dict[int, list[_Registered]], key: int) -> None:
    for entry in registered.pop(key, ()):
        entry.release.detach()
        entry.registration.close()
