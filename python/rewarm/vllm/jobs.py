"""What the scheduler and the workers tell each other."""

from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorWorkerMetadata,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import (
    OffloadingConnectorMetadata,
    OffloadingWorkerMetadata,
)
from vllm.v1.kv_offload.base import LoadStoreSpec, OffloadKey

from rewarm.vllm.identity.adapters import Claim
from rewarm.vllm.identity.namespace import Identity


@dataclass(frozen=True)
class Greeting(KVConnectorHandshakeMetadata):
    """A worker's namespace or why it has none, and its speed at a matrix product."""

    host: str
    identity: Identity | str
    operations_per_second: float
    ticket: str | None = None
    """After a reload of the weights, what the worker must hear back before it moves blocks."""


class Run(NamedTuple):
    """The blocks that a job moves for one KV cache group, and the chain before them."""

    keys: list[OffloadKey]
    after: list[OffloadKey]


@dataclass(frozen=True)
class Runs(LoadStoreSpec):
    """A job's blocks: one run for each group that has any, in the order of the groups."""

    runs: list[Run]
    request_id: str
    rival: tuple[float, float] | None = None
    """For a load that may prove slower than recomputing, the arguments of `Transfer.race`."""
    uploads: bool = True


@dataclass
class Orders(OffloadingConnectorMetadata):
    """A step's jobs, with the adapters that its requests and its jobs rely on."""

    computed_claims: set[Claim] = field(default_factory=set)
    job_claims: dict[int, Claim] = field(default_factory=dict)
    tickets: frozenset[str | None] = frozenset()
    """The reloads of the weights that the scheduler has just begun to cache for."""


class LoadEnd(NamedTuple):
    """How a load went in one worker. Workers are on the scheduler's host, and share its clock."""

    request_id: str
    seconds: float
    at: float
    share: float
    """Under 1 if it was cut short."""


@dataclass
class Report(OffloadingWorkerMetadata):
    """vLLM's report of finished jobs, with what has changed the weights if anything has."""

    weights_change: str | None = None
    load_ends: list[LoadEnd] = field(default_factory=list)
    loaded_adapters: dict[int, str | None] = field(default_factory=dict)
    broken_claims: set[str] = field(default_factory=set)

    def aggregate(self, other: KVConnectorWorkerMetadata) -> "Report":
        """Merges the reports of two workers."""
        assert isinstance(other, Report)
        return Report(
            **vars(super().aggregate(other)),
            weights_change=self.weights_change or other.weights_change,
            load_ends=self.load_ends + other.load_ends,
            loaded_adapters=self.loaded_adapters | other.loaded_adapters,
            broken_claims=self.broken_claims | other.broken_claims,
        )
