"""The scheduler's side of the connector. The scheduler's thread runs it, and never waits for the service."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.kv_offload.base import (
    CompletedTransfer,
    LookupResult,
    Medium,
    OffloadingEvent,
    OffloadingManager,
    PrepareStoreOutput,
    ReqContext,
    RequestOffloadingContext,
    StepEndContext,
    StepResult,
    get_offload_group_idx,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from .._engines import Settings
from .._offload import Space
from .adapters import Adapters
from .identity import combine
from .index import Index
from .messages import Identity, Keys, Report

EVICTION_POLL_SECONDS = 1.0


@dataclass
class _Request:
    # Its `LoRARequest`, and what that adds to each hash.
    adapter: Any = None
    salt: Future[bytes] | None = None
    # What lookups have found since it was last scheduled.
    found: dict[bytes, bool] = field(default_factory=dict)
    # By KV cache group, the keys to look up at the end of this step.
    wanted: dict[int, list[bytes]] = field(default_factory=lambda: defaultdict(list))
    lookups: list[tuple[list[bytes], Future[list[bool]]]] = field(default_factory=list)
    waiting_since: float | None = None
    running_stores: int = 0
    has_stored: bool = False
    is_finished: bool = False

    def has_salt(self) -> bool:
        return self.salt is None or self.salt.done()

    def hashes(self, keys: Iterable[bytes]) -> list[bytes]:
        salt = self.salt.result() if self.salt else b""
        return [key + salt for key in keys]

    def collect_answers(self) -> None:
        if self.lookups and all(answer.done() for _, answer in self.lookups):
            for keys, answer in self.lookups:
                self.found.update(zip(keys, answer.result(), strict=False))
            self.lookups, self.waiting_since = [], None

    def forget_lookups(self) -> None:
        self.found.clear()
        self.wanted.clear()
        self.lookups, self.waiting_since = [], None


class Manager(OffloadingManager):
    """It stores and finds nothing until every worker has reported what it holds."""

    def __init__(self, config: Any, settings: Settings) -> None:
        self._config, self._namespace = config, settings.namespace
        self._windows = {group.group_id: group.sliding_window_size_in_chunks for group in config.groups}
        self._index = Index(settings, config.enable_kv_cache_events)
        self._adapters = Adapters()
        self._requests: dict[str, _Request] = defaultdict(_Request)
        self._asking: set[str] = set()
        self._storing: set[bytes] = set()
        self._generation = 0
        self._has_asked_workers = False
        self._reports: dict[int, Report] = {}
        self._identity: Identity | None = None
        # That of the blocks which a reset is to drop. It outlasts its generation.
        self._last_identity: Identity | None = None
        self._is_clear_owed = False
        self._clear_after_flush: Identity | None = None
        self._evictions: Future[list[bytes]] | None = None
        self._next_eviction_poll = 0.0

    def begin_generation(self) -> None:
        """Call it only while the engine holds no KV block. The weights may be others from here on."""
        self._generation += 1
        self._has_asked_workers, self._reports, self._identity = False, {}, None
        self._adapters.renew()
        for request in self._requests.values():
            if request.adapter:
                request.salt = self._adapters.salt(request.adapter)

    def generation_to_identify(self, runs_model: bool) -> int | None:
        """Workers are asked only once a request needs them, since a sleeping engine steps without its weights."""
        if self._has_asked_workers or not (runs_model or self._asking):
            return None
        self._has_asked_workers = True
        return self._generation

    def take_reports(self, reports: Iterable[Report]) -> None:
        self._reports.update((it.rank, it) for it in reports if it.generation == self._generation)
        if self._identity is None and len(self._reports) == self._config.parallel.world_size:
            workers = [report.identity for _, report in sorted(self._reports.items())]
            self._identity = self._last_identity = combine(self._namespace, workers)
            if self._is_clear_owed:
                self.clear()

    def clear(self) -> None:
        """Drops the blocks of these weights, for every replica."""
        self._is_clear_owed = self._last_identity is None
        if self._last_identity:
            self._index.clear(self._last_identity.space(0))

    def clear_when_flushed(self) -> None:
        """Also drops what the stores that are under way will leave."""
        self._clear_after_flush = self._last_identity

    def note_adapter(self, request_id: str, adapter: Any) -> None:
        request = self._requests[request_id]
        request.adapter, request.salt = adapter, self._adapters.salt(adapter)

    def on_new_request(self, req_context: ReqContext) -> RequestOffloadingContext:
        return RequestOffloadingContext()

    def lookup(self, key: bytes, req_context: ReqContext) -> LookupResult:
        request = self._requests[req_context.req_id]
        if req_context.req_id not in self._asking:
            self._asking.add(req_context.req_id)
            request.collect_answers()
        if (is_stored := request.found.get(key)) is not None:
            return LookupResult.HIT if is_stored else LookupResult.MISS
        if self._identity is None:
            return LookupResult.RETRY
        now = time.monotonic()
        request.waiting_since = request.waiting_since or now
        is_allowed = req_context.load_tier_filter.allows(Medium.STORAGE, None)
        if now - request.waiting_since > self._index.patience or not (is_allowed and self._index.is_responsive):
            return LookupResult.MISS
        if request.has_salt() and not request.lookups:
            request.wanted[get_offload_group_idx(key)].append(key)
        return LookupResult.RETRY

    def commit_hits(self, keys: Collection[bytes], req_context: ReqContext) -> dict[bytes, CacheHitSource] | None:
        """The lookup has made them the last to be evicted. If one goes even so, its request is recomputed."""
        return dict.fromkeys(keys, CacheHitSource.DISK) or None

    def prepare_load(self, keys: Collection[bytes], req_context: ReqContext) -> Keys:
        assert self._identity
        return Keys(self._identity, self._requests[req_context.req_id].hashes(keys))

    def prepare_store(self, keys: Collection[bytes], req_context: ReqContext, **_: object) -> PrepareStoreOutput | None:
        request = self._requests[req_context.req_id]
        if self._identity is None or not request.has_salt():
            # vLLM offers them again.
            return None
        new = [key for key in keys if key not in self._storing] if self._index.is_responsive else []
        self._storing.update(new)
        request.running_stores += bool(new)
        return PrepareStoreOutput(new, Keys(self._identity, request.hashes(new)), [])

    def on_schedule_end(self, context: Any) -> bool:
        for request_id in self._asking & self._requests.keys():
            self._start_lookups(self._requests[request_id])
        for request_id in self._requests.keys() & context.live_plan_req_ids:
            self._requests[request_id].forget_lookups()
        self._asking.clear()
        return False

    def on_step_end(self, context: StepEndContext) -> StepResult:
        events = self._eviction_events()
        for transfer in context.transfers:
            if transfer.trigger is not None:
                events += self._end_store(transfer)
        return StepResult(events=events)

    def on_request_finished(self, req_context: ReqContext) -> None:
        self._requests[req_context.req_id].is_finished = True
        self._retire(req_context)

    def reset_cache(self) -> None:
        """vLLM has forgotten its jobs. The volume keeps its blocks."""
        self._storing.clear()
        for request_id, request in list(self._requests.items()):
            request.forget_lookups()
            request.running_stores, request.has_stored = 0, False
            if request.is_finished:
                del self._requests[request_id]

    def on_reset_flushed(self) -> None:
        if self._clear_after_flush:
            self._index.clear(self._clear_after_flush.space(0))
            self._clear_after_flush = None

    def shutdown(self) -> None:
        self._adapters.close()
        self._index.close()

    def _spaces(self, group: int) -> list[Space]:
        assert self._identity
        ranks = [rank for rank, report in self._reports.items() if group in report.groups]
        return [self._identity.space(rank) for rank in ([0] if self._config.replicated_layout else ranks)]

    def _start_lookups(self, request: _Request) -> None:
        """Full attention goes first, since its hit says where a window is worth looking for."""
        full = [group for group in request.wanted if self._windows[group] is None]
        for group in full or request.wanted:
            keys = list(dict.fromkeys(request.wanted[group]))
            spaces, hashes = self._spaces(group), request.hashes(keys)
            # vLLM asks for a window's keys from the last one back. One that starts within a block takes one more.
            window = self._windows[group]
            answer = self._index.window(spaces, hashes, window + 1) if window else self._index.prefix(spaces, hashes)
            request.lookups.append((keys, answer))
        request.wanted.clear()

    def _end_store(self, transfer: CompletedTransfer) -> list[OffloadingEvent]:
        context, keys = transfer.req_context, list(transfer.keys)
        request = self._requests[context.req_id]
        request.running_stores -= 1
        request.has_stored |= transfer.success
        self._storing.difference_update(keys)
        self._retire(context)
        if not (transfer.success and self._config.enable_kv_cache_events):
            return []
        for group, members in _by_group(keys).items():
            self._index.watch(self._spaces(group), dict(zip(request.hashes(members), members, strict=True)))
        positions = [context.get_offload_key_position(key) for key in keys]
        return [
            OffloadingEvent(
                keys, Medium.STORAGE, False, removal_expected=True, req_id=context.req_id, positions=positions
            )
        ]

    def _retire(self, context: ReqContext) -> None:
        """A prompt is stored in steps. One more lookup makes its end the first to be evicted, and not its start."""
        request = self._requests[context.req_id]
        if not request.is_finished or request.running_stores:
            return
        del self._requests[context.req_id]
        if request.has_stored and self._index.is_responsive:
            for group, keys in _by_group(context.get_prefix_keys(None)).items():
                if self._windows[group] is None:
                    self._index.prefix(self._spaces(group), request.hashes(keys))

    def _eviction_events(self) -> list[OffloadingEvent]:
        gone = []
        if self._evictions and self._evictions.done():
            gone, self._evictions = self._evictions.result(), None
        if self._config.enable_kv_cache_events and not self._evictions and time.monotonic() > self._next_eviction_poll:
            self._evictions = self._index.evicted()
            self._next_eviction_poll = time.monotonic() + EVICTION_POLL_SECONDS
        return [OffloadingEvent(gone, Medium.STORAGE, True)] if gone else []


def _by_group(keys: Iterable[bytes]) -> dict[int, list[bytes]]:
    groups = defaultdict(list)
    for key in keys:
        groups[get_offload_group_idx(key)].append(key)
    return groups
