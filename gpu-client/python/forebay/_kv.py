"""A cache of KV blocks in a volume: which key has which slot, what to evict, and the jobs that move blocks."""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import hashlib
import itertools
import json
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _native
from ._closing import close_after_interrupt, close_unwatched
from ._lanes import Lanes
from ._native import Error
from ._partition import MAX_RANKS, Partition
from ._tensors import Memory, note_change, stream_for

if TYPE_CHECKING:
    from ._client import Client

_Array = np.ndarray[Any, Any]


class KVJob:
    """One batch of a `KVStore`. If it fails, its blocks are not in the store, and a get's pages hold nothing of use."""

    def __init__(self, store: KVStore, native: _native.Job, conclude: Callable[[_Array | None], None]) -> None:
        self._store = store
        self._native: _native.Job | None = native
        self._conclude = conclude
        self._error: Error | None = None

    def done(self) -> bool:
        """Whether it has finished or failed. It never waits for the GPU."""
        if self._native:
            self._store._poll()
        return self._native is None

    def wait(self) -> None:
        """Waits until it is done, and raises its failure."""
        if native := self._native:
            native.wait()
            self.done()
        if self._error:
            self._store._unheard.pop(self, None)
            raise self._error


class KVStore:
    """Blocks of a paged KV cache by hash, from `Client.kv_store`. The least recently used make room for new ones.

    A batch is one kernel launch, on the current stream or on `stream`. Threads may share the store.
    """

    def __init__(
        self,
        client: Client,
        lanes: Lanes,
        volume: str,
        caches: list[Memory],
        tensors: Sequence[object],
        model: str,
        layout: str,
        rank: int,
        ranks: int,
        pages_per_block: int,
        erase_volume: bool,
    ) -> None:
        rank, ranks, pages_per_block = map(operator.index, (rank, ranks, pages_per_block))
        if not 0 <= rank < ranks <= MAX_RANKS:
            raise ValueError(f"there is no rank {rank} among {ranks}, of at most {MAX_RANKS}")
        if not all(cache.shape and cache.nbytes and cache.writable for cache in caches) or pages_per_block < 1:
            raise ValueError("each cache must be writable and have pages, and a block must have a page or more")
        if not (isinstance(model, str) and isinstance(layout, str)):
            raise TypeError("the model and the layout must be text")
        self._client, self._lanes, self._caches, self._pages_per_block = (
            client,
            lanes,
            caches,
            pages_per_block,
        )
        self._tensors = list(tensors)
        self._starts = np.array([cache.address for cache in caches])
        self._page_bytes = np.array([cache.nbytes // cache.shape[0] for cache in caches])
        by_address = sorted((cache.address, cache.address + cache.nbytes) for cache in caches)
        self._bounds = np.maximum.accumulate(np.array(by_address)).T
        self._block_bytes = int(self._page_bytes.sum()) * pages_per_block
        identity = [
            model,
            layout,
            rank,
            ranks,
            pages_per_block,
            [(cache.dtype, cache.shape[1:]) for cache in caches],
        ]
        self._prefix = hashlib.blake2b(json.dumps(identity, separators=(",", ":")).encode() + b"\0", digest_size=32)
        self._partition = Partition(client._host, volume, rank, ranks, self._block_bytes, erase_volume)
        lanes.volume(volume, self._partition.first_slot + self.capacity * self._partition.slot_bytes)

        index = self._partition.index[: self.capacity]
        by_use = np.argsort(index["used"], kind="stable")[np.count_nonzero(index["used"] == 0) :]
        # The slot of each stored key, the least recently used first.
        self._stored = collections.OrderedDict(zip(index["key"][by_use].tolist(), by_use.tolist(), strict=True))
        self._free = sorted(set(range(self.capacity)).difference(self._stored.values()), reverse=True)
        index["used"][self._free] = 0
        self._clock = int(index["used"].max())
        self._writing: dict[bytes, KVJob] = {}
        self._reading: collections.Counter[bytes] = collections.Counter()
        self._pins: collections.Counter[bytes] = collections.Counter()
        self._running: list[KVJob] = []
        self._unheard: dict[KVJob, Error] = {}
        self._lock = threading.RLock()
        self._closed = False
        # Registered after the client's own handler, so it runs before that.
        self._at_exit = atexit.register(functools.partial(_close_if_alive, weakref.ref(self)))

    def __enter__(self) -> KVStore:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            close_after_interrupt(self._close)
        else:
            self.close()

    def __len__(self) -> int:
        with self._turn():
            return len(self._stored)

    @property
    def capacity(self) -> int:
        """How many blocks the partition can hold."""
        return self._partition.slots

    @property
    def block_bytes(self) -> int:
        return self._block_bytes

    def lookup(self, hashes: Iterable[bytes]) -> int:
        """How many of the hashes, from the first on, are stored. That counts as a use of those."""
        with self._turn():
            found = list(itertools.takewhile(self._stored.__contains__, self._keys(hashes)))
            self._touch(found)
            return len(found)

    def pin(self, hashes: Iterable[bytes]) -> None:
        """Keeps stored blocks from eviction until each has been unpinned as often, or the store is closed."""
        self._await_puts(keys := self._keys(hashes))
        with self._turn():
            self._pins.update(self._require(keys))

    def unpin(self, hashes: Iterable[bytes]) -> None:
        with self._turn():
            fewer = collections.Counter(self._keys(hashes))
            if any(self._pins[key] < count for key, count in fewer.items()):
                raise KeyError("a block is not pinned")
            _release(self._pins, fewer.elements())

    def put(self, hashes: Sequence[bytes], pages: Any, *, stream: object = None) -> KVJob:
        """Stores those of the blocks that are new. `pages` has the numbers of each block's pages in the caches."""
        return self.put_at(hashes, *self._pieces(len(hashes), pages), stream=stream)

    def get(self, hashes: Sequence[bytes], pages: Any, *, stream: object = None) -> KVJob:
        """Restores blocks into these pages. Unless all are stored, it raises KeyError and moves nothing."""
        return self.get_at(hashes, *self._pieces(len(hashes), pages), stream=stream)

    def put_at(self, hashes: Sequence[bytes], addresses: Any, sizes: Any, *, stream: object = None) -> KVJob:
        """As `put`, with a row of addresses within the caches for each block, and sizes that add up to a block."""
        keys, (addresses, sizes) = self._keys(hashes), self._check(len(hashes), addresses, sizes)
        with self._turn():
            handle = self._stream(stream)
            new = {key: row for row, key in enumerate(keys) if key not in self._stored and key not in self._writing}
            rows, slots = list(new.values()), self._make_room(len(new), set(keys))
            try:
                native = self._launch(handle, True, slots, addresses[rows], sizes[rows])
            except BaseException:
                self._free += slots
                raise

            def conclude(sums: _Array | None) -> None:
                for key in new:
                    del self._writing[key]
                if sums is None:
                    self._free += slots
                    return
                self._partition.index["key"][slots] = list(new)
                self._partition.index["sum"][slots] = sums.reshape(len(new), addresses.shape[1]).sum(axis=1)
                self._stored.update(zip(new, slots, strict=True))
                self._touch(keys)
                try:
                    self._partition.store(slots)
                except Error:
                    self._forget(new)
                    raise

            self._touch(keys)
            self._running.append(job := KVJob(self, native, conclude))
            self._writing.update(dict.fromkeys(new, job))
            return job

    def get_at(self, hashes: Sequence[bytes], addresses: Any, sizes: Any, *, stream: object = None) -> KVJob:
        """As `get`, with addresses and sizes as for `put_at`. They may cut a block differently."""
        keys, (addresses, sizes) = self._keys(hashes), self._check(len(hashes), addresses, sizes)
        _refuse_overlap(addresses, sizes)
        self._await_puts(keys)
        with self._turn():
            handle = self._stream(stream)
            slots = [self._stored[key] for key in self._require(keys)]
            for tensor in self._tensors:
                note_change(tensor)
            expected, native = (
                self._partition.index["sum"][slots],
                self._launch(handle, False, slots, addresses, sizes),
            )

            def conclude(sums: _Array | None) -> None:
                _release(self._reading, keys)
                wrong = (
                    np.ones(len(keys), bool) if sums is None else sums.reshape(addresses.shape).sum(axis=1) != expected
                )
                if wrong.any():
                    with contextlib.suppress(Error):
                        self._partition.store(self._forget(itertools.compress(keys, wrong)))
                    if sums is not None:
                        raise Error(
                            f"the block at position {wrong.argmax()} in volume {self._partition.volume!r} "
                            "is not what was stored under its key"
                        )

            self._touch(keys)
            self._reading.update(keys)
            self._running.append(job := KVJob(self, native, conclude))
            return job

    def close(self) -> None:
        """Waits for the jobs, makes the partition durable, and raises a failure that no `wait` has raised."""
        self._close(hurried=False)

    def _close(self, hurried: bool) -> None:
        """After Ctrl-C it gives up the running jobs, and the order of use."""
        if self._closed or not self._client._is_here():
            return
        with self._lock:
            try:
                if not hurried:
                    for job in list(self._running):
                        if job._native:
                            job._native.wait()
                    self._settle()
                    if self._lanes.gpu is not None:
                        self._lanes.flush(self._partition.volume)
                    self._partition.close()
            finally:
                for job in self._running:
                    if job._native:
                        job._native.abandon()
                self._closed, self._caches, self._tensors = True, [], []
                atexit.unregister(self._at_exit)
                with contextlib.suppress(ValueError):
                    self._client._stores.remove(self)
        for error in self._unheard.values():
            raise error

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        # This comes first, since a forked child may have inherited the lock as held.
        self._lanes.native.check()
        with self._lock:
            if self._closed:
                raise Error("the store is closed")
            self._settle()
            yield

    def _poll(self) -> None:
        """Concludes finished jobs, and raises no failure of the client's other calls."""
        self._lanes.native.path()
        with self._lock:
            self._settle()

    def _await_puts(self, keys: list[bytes]) -> None:
        """Waits without the lock, so that other threads can poll meanwhile."""
        self._lanes.native.path()
        for job in {self._writing.get(key) for key in keys}:
            if native := job and job._native:
                native.wait()

    def _settle(self) -> None:
        for job in [job for job in self._running if job._native and job._native.is_done()]:
            assert job._native
            sums = None
            try:
                sums = np.array(job._native.result(), np.uint64)
            except Error as error:
                job._error = error
            self._running.remove(job)
            try:
                job._conclude(sums)
            except Error as error:
                job._error = error
            finally:
                job._native = None
            if job._error:
                self._unheard[job] = job._error

    def _keys(self, hashes: Iterable[bytes]) -> list[bytes]:
        keys = []
        for block_hash in hashes:
            if not isinstance(block_hash, bytes):
                raise TypeError(f"a block's hash must be bytes, not {type(block_hash).__name__}")
            digest = self._prefix.copy()
            digest.update(block_hash)
            keys.append(digest.digest())
        return keys

    def _require(self, keys: list[bytes]) -> list[bytes]:
        """Waits for those that are still being put."""
        if writers := {self._writing[key]._native for key in keys if key in self._writing}:
            for native in filter(None, writers):
                native.wait()
            self._settle()
        for position, key in enumerate(keys):
            if key not in self._stored:
                raise KeyError(f"the block at position {position} is not stored")
        return keys

    def _touch(self, keys: Sequence[bytes]) -> None:
        # The start of a prefix is of use without its end, but not the other way round, so it stays longest.
        for key in reversed(keys):
            if key in self._stored:
                self._stored.move_to_end(key)
                self._clock += 1
                self._partition.index["used"][self._stored[key]] = self._clock

    def _forget(self, keys: Iterable[bytes]) -> list[int]:
        slots = [self._stored.pop(key) for key in keys if key in self._stored]
        self._partition.index["used"][slots] = 0
        self._free += slots
        return slots

    def _make_room(self, count: int, spared: set[bytes]) -> list[int]:
        lacking = max(count - len(self._free), 0)
        idle = (key for key in self._stored if not (key in self._pins or key in self._reading or key in spared))
        victims = list(itertools.islice(idle, lacking))
        if len(victims) < lacking:
            raise Error(
                f"volume {self._partition.volume!r} has no room for {count} more blocks: of this rank's "
                f"{self.capacity} slots, all but {len(self._free) + len(victims)} are pinned or in use"
            )
        if count:
            # A slot's entry goes before its bytes do, so that a crash leaves a miss.
            self._partition.store(self._forget(victims))
        return [self._free.pop() for _ in range(count)]

    def _stream(self, stream: object) -> int:
        handle = stream_for(self._lanes.gpu, stream, self._caches[0].owner)
        if self._lanes.native.is_capturing(handle):
            raise ValueError("a CUDA graph cannot capture the calls of a KV store")
        return handle

    def _launch(self, stream: int, write: bool, slots: list[int], addresses: _Array, sizes: _Array) -> _native.Job:
        starts = self._partition.first_slot + np.array(slots, np.int64) * self._partition.slot_bytes
        extents = np.stack([starts[:, None] + sizes.cumsum(axis=1) - sizes, addresses, sizes], axis=-1)
        return self._lanes.extents(stream, self._partition.volume, write, extents, self._caches, summed=True)

    def _pieces(self, count: int, pages: Any) -> tuple[_Array, _Array]:
        """A block is its pages in the first cache, then those in the second, and so on."""
        numbers = _integers(pages, "pages")
        if numbers.size != count * self._pages_per_block:
            raise ValueError(f"{count} blocks have {count * self._pages_per_block} pages, not {numbers.size}")
        limit = min((cache.shape[0] for cache in self._caches), default=1 << 62)
        if ((numbers < 0) | (numbers >= limit)).any():
            raise IndexError(f"a page is outside the {limit} that the caches have")
        sizes = self._page_bytes.repeat(self._pages_per_block)
        numbers = np.tile(numbers.reshape(count, self._pages_per_block), len(self._starts))
        return self._starts.repeat(self._pages_per_block) + numbers * sizes, sizes

    def _check(self, count: int, addresses: Any, sizes: Any) -> tuple[_Array, _Array]:
        addresses, sizes = _integers(addresses, "addresses"), _integers(sizes, "sizes")
        if addresses.ndim != 2 or len(addresses) != count:
            raise ValueError(f"{count} blocks need as many rows of addresses, not the shape {addresses.shape}")
        sizes = np.broadcast_to(sizes, addresses.shape)
        if ((sizes < 0) | (sizes > self._block_bytes)).any() or (sizes.sum(axis=1) != self._block_bytes).any():
            raise ValueError(f"the sizes of each block must add up to {self._block_bytes} bytes")
        nearest = np.searchsorted(self._bounds[0], addresses, "right") - 1
        if ((nearest < 0) | (sizes > self._bounds[1][nearest] - addresses)).any():
            raise ValueError("an address range is outside the store's caches")
        return addresses, sizes


def _close_if_alive(store: weakref.ref[KVStore]) -> None:
    if (alive := store()) is not None:
        close_unwatched(alive._close)


def _refuse_overlap(addresses: _Array, sizes: _Array) -> None:
    """Blocks that land on each other would fail their checksums, and be dropped though they are good."""
    starts, lengths = addresses[sizes > 0], sizes[sizes > 0]
    order = np.argsort(starts)
    if (np.diff(starts[order]) < lengths[order][:-1]).any():
        raise ValueError("the places of the blocks overlap")


def _integers(values: Any, what: str) -> _Array:
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"the {what} must be integers, not {array.dtype}")
    return array.astype(np.int64)


def _release(counts: collections.Counter[bytes], keys: Iterable[bytes]) -> None:
    for key in keys:
        counts[key] -= 1
        if not counts[key]:
            del counts[key]
