"""Takes each request through the engine's advice: fetch ahead, wait, load or recompute."""

import itertools
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.state import SchedulerOffloadConfig
from vllm.v1.kv_offload.base import Locality, Medium, OffloadKey, ReqContext, get_offload_group_idx

import rewarm
from rewarm._native import Advisor, Restore
from rewarm.vllm.jobs import LoadEnd
from rewarm.vllm.metrics import TIERS, Metrics
from rewarm.vllm.scheduler.prefill import PrefillMeter

# How far down vLLM's queue blocks are fetched ahead.
_LOOKAHEAD_REQUESTS = 32


@dataclass
class _Attempt:
    """A request's try at restoring. A preempted request gets another."""

    restore: Restore
    keys: list[OffloadKey]
    may_prefetch: bool
    asked_at: float | None = None
    waited_seconds: float = 0.0
    is_admitted: bool = False
    tiers: Counter[str] = field(default_factory=Counter)
    tokens: int = 0
    rival: tuple[float, float] | None = None
    ends: list[LoadEnd] = field(default_factory=list)


class Restores:
    """Holds nothing for a request once it is forgotten, whatever it was in the middle of."""

    def __init__(
        self,
        advisor: Advisor,
        ranks: Sequence[rewarm.Namespace],
        config: SchedulerOffloadConfig,
        prefill: PrefillMeter,
        metrics: Metrics,
    ) -> None:
        self.advisor, self.prefill = advisor, prefill
        self._ranks, self._groups, self._metrics = ranks, config.kv_group_configs, metrics
        # Those that have not started, in their order of arrival.
        self._waiting: dict[str, ReqContext] = {}
        self._attempts: dict[str, _Attempt] = {}

    def arrive(self, request: ReqContext) -> None:
        """Asks the remote at once. The disk is read ahead only for a request that has to wait."""
        self._waiting[request.req_id] = request
        if len(self._waiting) <= _LOOKAHEAD_REQUESTS:
            self._attempt(request, request.num_tokens)
            if self.prefill.is_stepping:
                self.look_ahead()

    def look_ahead(self) -> None:
        """Fetches ahead for the first in the queue, as far as DRAM has room."""
        has_room = True
        for request in itertools.islice(self._waiting.values(), _LOOKAHEAD_REQUESTS):
            attempt = self._attempt(request, request.num_tokens)
            if has_room and attempt.may_prefetch:
                has_room = attempt.restore.prefetch()
                attempt.may_prefetch = not has_room

    def advise(self, request: ReqContext, tokens: int, computed_tokens: int) -> int | None:
        """The furthest position to load, or `None` if the request should wait.

        A request that was preempted has more `tokens` than it arrived with.
        """
        if (attempt := self._attempts.get(request.req_id)) and attempt.is_admitted:
            self.forget(request.req_id)
        attempt, now = self._attempt(request, tokens), time.monotonic()
        attempt.asked_at = attempt.asked_at or now
        limit = attempt.restore.advise(computed_tokens, self.prefill.cost)
        if limit is None:
            attempt.waited_seconds = now - attempt.asked_at
        return limit

    def keys(self, request_id: str) -> list[OffloadKey]:
        """The keys of the request's whole blocks, once it has been advised."""
        return self._attempts[request_id].keys

    def sources(self, request_id: str, keys: Collection[OffloadKey]) -> list[str | None]:
        """The tier of each key that the request is about to load."""
        attempt = self._attempts[request_id]
        sources = attempt.restore.sources(self._ranks[0], list(keys))
        attempt.tiers = Counter(filter(None, sources))
        return sources

    def admit(self, request_id: str, loaded_tokens: int) -> None:
        """The request starts now, with a load of so many tokens."""
        self._waiting.pop(request_id, None)
        attempt = self._attempts.get(request_id)
        if attempt is not None and not attempt.is_admitted:
            attempt.is_admitted, attempt.tokens, attempt.keys = True, loaded_tokens, []
            attempt.rival = attempt.restore.admit(loaded_tokens > 0)

    def rival(self, request_id: str) -> tuple[float, float] | None:
        """What the request's load has to beat."""
        return attempt.rival if (attempt := self._attempts.get(request_id)) else None

    def hear(self, ends: Iterable[LoadEnd]) -> None:
        """Notes how loads went in some of the workers."""
        for end in ends:
            if attempt := self._attempts.get(end.request_id):
                attempt.ends.append(end)

    def loaded(self, request_id: str, *, success: bool) -> None:
        """The request's load has ended in all workers."""
        if (attempt := self._attempts.get(request_id)) is None:
            return
        worst = max(attempt.ends, key=lambda it: (-it.share, it.seconds), default=None)
        was_cut = worst is not None and worst.share < 1
        timing = worst and (worst.seconds, time.monotonic() - worst.at, worst.share)
        attempt.restore.loaded(timing if success or was_cut else None)
        if not success:
            cause = "abandoned_load" if was_cut else "failed_load"
            self._metrics.count("recomputed_tokens", attempt.tokens, cause)
        elif worst is not None and attempt.tiers:
            for tier, keys in attempt.tiers.items():
                tokens = round(attempt.tokens * keys / attempt.tiers.total())
                self._metrics.count("hit_tokens", tokens, tier)
            slowest = max(attempt.tiers, key=TIERS.index)
            self._metrics.observe("load_seconds", attempt.waited_seconds + worst.seconds, slowest)

    def forget(self, request_id: str) -> None:
        """Stops all that was started for the request."""
        self._waiting.pop(request_id, None)
        attempt = self._attempts.pop(request_id, None)
        if attempt and attempt.is_admitted and (passed_over := attempt.restore.passed_over()):
            tokens, tier = passed_over
            self._metrics.count("recomputed_tokens", tokens, f"slow_{tier}")

    def _attempt(self, request: ReqContext, tokens: int) -> _Attempt:
        if attempt := self._attempts.get(request.req_id):
            return attempt
        chains: dict[int, list[OffloadKey]] = {group.group_idx: [] for group in self._groups}
        block_tokens = {group.group_idx: group.tokens_per_chunk for group in self._groups}
        for key in request.get_prefix_keys(None):
            index = get_offload_group_idx(key)
            if request.get_offload_key_position(key) % block_tokens[index] == 0:
                chains[index].append(key)
        strands = [
            (rank, chains[it.group_idx], it.tokens_per_chunk, it.sliding_window_size_in_chunks)
            for it in self._groups
            for rank in self._ranks
        ]
        # With a window, vLLM leaves the last token out of a hit.
        tokens -= any(window is not None for *_, window in strands)
        allows = request.load_tier_filter.allows
        reads_remote = allows(Medium.STORAGE, Locality.REMOTE)
        attempt = self._attempts[request.req_id] = _Attempt(
            self.advisor.begin(strands, tokens, self.prefill.cost, reads_remote=reads_remote),
            keys=[key for chain in chains.values() for key in chain],
            may_prefetch=allows(Medium.STORAGE, Locality.LOCAL),
        )
        return attempt
