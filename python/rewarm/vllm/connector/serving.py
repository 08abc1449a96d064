"""The connector's hooks for speed, metrics and events."""

from collections.abc import Iterable, Sequence
from typing import cast

from vllm.distributed.kv_events import KVCacheEvent
from vllm.distributed.kv_transfer.kv_connector.v1 import offloading_connector
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorStats
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

import rewarm
from rewarm._native import Advisor
from rewarm.vllm import metrics
from rewarm.vllm.config import settings
from rewarm.vllm.jobs import Report
from rewarm.vllm.scheduler.events import Announcer
from rewarm.vllm.scheduler.planner import Planner
from rewarm.vllm.scheduler.prefill import PrefillMeter
from rewarm.vllm.scheduler.restores import Restores
from rewarm.vllm.worker.mover import Mover

_GAUGED_PROMPT_TOKENS = 4096


class ServingConnector(offloading_connector.OffloadingConnector):
    """Tells the planner what vLLM's offloading does not: whose turn it is, and each step's time."""

    _store: rewarm.Store | None = None

    @property
    def _mover(self) -> Mover:
        assert self.connector_worker is not None
        return cast(Mover, self.connector_worker.worker)

    @property
    def _planner(self) -> Planner:
        return cast(Planner, self.scheduler.manager)

    def _start_planner(
        self, store: rewarm.Store, ranks: Sequence[rewarm.Namespace], operations_per_second: float
    ) -> None:
        """`operations_per_second` is the slowest worker's speed at a matrix product."""
        config, offload, counts = self._vllm_config, self.scheduler.config, self._planner.metrics
        extra = self._kv_transfer_config.kv_connector_extra_config
        advisor = Advisor(store, always_load=settings.flag(extra, "always_load"))
        prefill = PrefillMeter(config, operations_per_second)
        has_events = config.kv_events_config and config.kv_events_config.enable_kv_cache_events
        announcer = Announcer(ranks[0], offload) if has_events else None
        self._planner.start(ranks, Restores(advisor, ranks, offload, prefill, counts), announcer)
        # A series that first appears with a value would hide that value from a rate.
        for cause in metrics.CAUSES:
            counts.count("recomputed_tokens", 0, cause)
        for tier in metrics.tiers_in_use(store.stats()):
            counts.count("hit_tokens", 0, tier)

    def on_new_request(self, request: Request) -> None:
        """Starts fetching the request's blocks."""
        self._planner.introduce(request)
        super().on_new_request(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        """The tokens that are worth loading, or `None` while the request should wait."""
        if not self._planner.take_turn(request, num_computed_tokens):
            return None, False
        tokens, is_async = super().get_num_new_matched_tokens(request, num_computed_tokens)
        return tokens, is_async

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        """Ends the fetching ahead, and starts the load if there is one."""
        if restores := self._planner.restores:
            with self._planner.stopping_at_faults():
                restores.admit(request.request_id, num_external_tokens)
        super().update_state_after_alloc(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> KVConnectorMetadata:
        """Starts timing a step."""
        meta = super().build_connector_meta(scheduler_output)
        if restores := self._planner.restores:
            restores.prefill.start_step(scheduler_output)
        return meta

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        """Learns how long the workers' loads took."""
        report = connector_output.kv_connector_worker_meta
        if isinstance(report, Report) and (restores := self._planner.restores):
            restores.hear(report.load_ends)
        super().update_connector_output(connector_output)

    def take_events(self) -> Iterable[KVCacheEvent]:
        """The KV events of a step. It is the one call that vLLM makes at the end of every step."""
        if restores := self._planner.restores:
            restores.prefill.end_step()
        return [*super().take_events(), *self._planner.take_events()]

    def get_kv_connector_stats(self) -> KVConnectorStats | None:
        """This process's metrics, with vLLM's own."""
        theirs = super().get_kv_connector_stats()
        if self._store is None:
            return theirs
        is_scheduler = self.connector_scheduler is not None
        counts = self._planner.metrics if is_scheduler else self._mover.metrics
        try:
            if counts.is_sample_due:
                counts.sample(stats := self._store.stats())
                if is_scheduler:
                    self._gauge(counts, stats["remote"])
        except rewarm.Error:
            pass  # The calls that move blocks report a store that has failed.
        ours = counts.take()
        return theirs.aggregate(ours) if theirs is not None and ours is not None else theirs or ours

    def _gauge(self, counts: metrics.Metrics, remote: dict[str, object] | None) -> None:
        if remote is not None:
            counts.set("remote_up", int(remote["problem"] is None))
        if restores := self._planner.restores:
            speed = restores.prefill.tokens_per_second(_GAUGED_PROMPT_TOKENS)
            counts.set("prefill_tokens_per_second", round(speed))
            for tier, rate in restores.advisor.bytes_per_second():
                counts.set("tier_bytes_per_second", round(rate), tier)
