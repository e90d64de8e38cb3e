"""What the scheduler asks the service: lookups, uses, evictions and clearing. One thread of its own makes the calls."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from .._engines import Settings
from .._offload import Offload, Space

Result = TypeVar("Result")
# For each rank that stores a part of a block.
Spaces = Sequence[Space]

MAX_WATCHED_KEYS = 1 << 20


class Index:
    def __init__(self, settings: Settings, watches_evictions: bool) -> None:
        self.patience = settings.timeout / 10
        self._offload = Offload(settings)
        self._thread = ThreadPoolExecutor(1, "forebay-index")
        self._busy_since: float | None = None
        # The rest belongs to the thread.
        self._uncleared: set[Space] = set()
        self._next_eviction: int | None = None
        # By the service's key, the name that the caller gave.
        self._watched: dict[bytes, bytes] = {}
        self._unwatched: list[bytes] = []
        if watches_evictions:
            self._evicted()

    @property
    def is_responsive(self) -> bool:
        busy_since = self._busy_since
        return self._offload.is_attached and (busy_since is None or time.monotonic() - busy_since < self.patience)

    def prefix(self, spaces: Spaces, hashes: Sequence[bytes]) -> Future[list[bool]]:
        """Whether each block is stored, with all before it."""

        def prefix() -> list[bool]:
            found = self._lookup(spaces, hashes)
            return [True] * found + [False] * (len(hashes) - found)

        return self._submit(prefix)

    def window(self, spaces: Spaces, hashes: Sequence[bytes], size: int) -> Future[list[bool]]:
        """Whether each block is stored, as far as the first `size` that are stored in a row."""

        def window() -> list[bool]:
            found: list[bool] = []
            until = time.monotonic() + self.patience / 2
            while len(found) < len(hashes) and time.monotonic() < until:
                run = self._lookup(spaces, hashes[len(found) : len(found) + size])
                found += [True] * run
                if run == size:
                    return found
                found.append(False)
            return (found + [False] * len(hashes))[: len(hashes)]

        return self._submit(window)

    def clear(self, space: Space) -> None:
        """If the service is away, a later lookup tries again, and finds nothing before it has succeeded."""

        def clear() -> None:
            self._uncleared.add(space)
            self._is_clear()

        self._submit(clear)

    def watch(self, spaces: Spaces, names: Mapping[bytes, bytes]) -> None:
        """Makes `evicted` report these blocks. `names` has what to call each hash."""

        def watch() -> None:
            for space in spaces:
                if (keys := self._offload.keys(space, list(names))) is None:
                    self._unwatched += names.values()
                else:
                    self._watched.update(zip(keys, names.values(), strict=True))
            if len(self._watched) > MAX_WATCHED_KEYS:
                self._unwatched += [self._watched.pop(key) for key in list(self._watched)[: MAX_WATCHED_KEYS // 8]]

        self._submit(watch)

    def evicted(self) -> Future[list[bytes]]:
        """The watched blocks that have gone, or of which it has lost track."""
        return self._submit(self._evicted)

    def close(self) -> None:
        self._thread.shutdown()
        self._offload.close()

    def _submit(self, call: Callable[[], Result]) -> Future[Result]:
        def timed() -> Result:
            self._busy_since = time.monotonic()
            try:
                return call()
            finally:
                self._busy_since = None

        return self._thread.submit(timed)

    def _is_clear(self) -> bool:
        self._uncleared = {space for space in self._uncleared if not self._offload.clear(space)}
        return not self._uncleared

    def _lookup(self, spaces: Spaces, hashes: Sequence[bytes]) -> int:
        found = len(hashes) if self._is_clear() else 0
        for space in spaces:
            found = self._offload.lookup(space, hashes[:found])
        return found

    def _evicted(self) -> list[bytes]:
        gone, self._unwatched = self._unwatched, []
        if evictions := self._offload.evictions(self._next_eviction):
            self._next_eviction = evictions.next
            keys = list(self._watched) if evictions.has_gap else evictions.keys
            gone += [self._watched.pop(key) for key in keys if key in self._watched]
        return list(dict.fromkeys(gone))
