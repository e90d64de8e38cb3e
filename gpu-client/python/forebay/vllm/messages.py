"""What the connector's scheduler side and its workers tell each other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorWorkerMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import (
    OffloadingConnectorMetadata,
    OffloadingWorkerMetadata,
)
from vllm.v1.kv_offload.base import LoadStoreSpec

from .._offload import Space


class Identity(NamedTuple):
    """Digests of all that gives the bytes of a KV block their meaning: one worker's part of that, or the engine's."""

    weights: str
    layout: str

    def space(self, rank: int, block_bytes: int = 1) -> Space:
        return Space(self.weights, f"vllm {self.weights} {self.layout} {rank}", block_bytes)


class Report(NamedTuple):
    """A worker's answer to `Step.identify`."""

    generation: int
    rank: int
    identity: Identity
    # The KV cache groups of which it has a layer.
    groups: frozenset[int]


@dataclass
class Keys(LoadStoreSpec):
    """The blocks of a load or a store."""

    identity: Identity
    hashes: list[bytes]


@dataclass
class Step(OffloadingConnectorMetadata):
    # Asks each worker for a `Report` of this generation. One begins with each reset of the prefix cache.
    identify: int | None = None


@dataclass
class StepOutcome(KVConnectorWorkerMetadata):
    jobs: OffloadingWorkerMetadata
    reports: list[Report]

    def aggregate(self, other: StepOutcome) -> StepOutcome:
        return StepOutcome(self.jobs.aggregate(other.jobs), self.reports + other.reports)
