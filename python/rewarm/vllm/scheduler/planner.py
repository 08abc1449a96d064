"""The scheduler's side: decides which blocks to load and store. It never waits."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

from vllm.distributed.kv_events import KVCacheEvent
from vllm.v1.kv_offload.base import (
    Locality,
    LookupResult,
    Medium,
    OffloadingManager,
    OffloadKey,
    PrepareStoreOutput,
    ReqContext,
    RequestOffloadingContext,
    ScheduleEndContext,
    StepEndContext,
    StepResult,
    StoreTrigger,
    get_offload_group_idx,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import Request

import rewarm
from rewarm.vllm.jobs import Run, Runs
from rewarm.vllm.log import logger
from rewarm.vllm.metrics import Metrics
from rewarm.vllm.scheduler.events import Announcer
from rewarm.vllm.scheduler.restores import Restores

_SOURCES: dict[str | None, CacheHitSource] = {
    "hbm": CacheHitSource.DEVICE,
    "dram": CacheHitSource.HOST,
    "disk": CacheHitSource.DISK,
}


@dataclass
class _Turn:
    """The request that vLLM is looking up, and how far it should load."""

    request_id: str
    limit_tokens: int
    presence: dict[OffloadKey, bool] | None = None


class Planner(OffloadingManager):
    """Pins nothing, so that an abort or a preemption can leak nothing.

    A block that is evicted between its lookup and its load fails the load, and is recomputed.
    """

    def __init__(self, *, reads: bool) -> None:
        self.metrics = Metrics()
        self.restores: Restores | None = None
        self.stores = True
        self._reads = reads
        self._announcer: Announcer | None = None
        self._ranks: Sequence[rewarm.Namespace] = ()
        self._turn: _Turn | None = None
        # A request's last jobs may end after it has.
        self._requests: WeakValueDictionary[str, Request] = WeakValueDictionary()
        self._excluded_requests: set[str] = set()
        # Those that may load.
        self._readers: dict[str, ReqContext] = {}
        self._unsent_requests: set[str] = set()

    def start(
        self, ranks: Sequence[rewarm.Namespace], restores: Restores, announcer: Announcer | None
    ) -> None:
        """Starts caching. A block is present when every rank's namespace holds its part."""
        self._ranks, self.restores, self._announcer = ranks, restores, announcer

    def stop(self, reason: object) -> None:
        """Makes every lookup miss and stores nothing more."""
        self._ranks, self.restores, self._announcer, self._turn = (), None, None, None
        logger.warning_once("rewarm: serving without the cache: %s", str(reason))

    @contextlib.contextmanager
    def stopping_at_faults(self) -> Iterator[None]:
        """Turns an error of the store into serving without it."""
        try:
            yield
        except rewarm.Error as error:
            self.stop(error)

    def exclude(self, request_id: str) -> None:
        """Neither loads nor stores this request's blocks."""
        self._excluded_requests.add(request_id)

    def introduce(self, request: Request) -> None:
        """Precedes `on_new_request`, whose context says less of the request."""
        self._requests[request.request_id] = request

    def on_new_request(self, req_context: ReqContext) -> RequestOffloadingContext:
        """Starts fetching ahead, and asks to be offered the blocks that were not loaded."""
        request = self._requests.get(req_context.req_id)
        reads = self._reads and request is not None and not request.skip_reading_external_kv
        if reads and self.restores and self._serves(req_context):
            self._readers[req_context.req_id] = req_context
            with self.stopping_at_faults():
                self.restores.arrive(req_context)
        return RequestOffloadingContext()

    def on_request_finished(self, req_context: ReqContext) -> None:
        """Forgets the request, of which vLLM will offer nothing more."""
        request_id = req_context.req_id
        self._excluded_requests.discard(request_id)
        self._stop_reading(request_id)
        if request_id in self._unsent_requests:
            self._unsent_requests.remove(request_id)
            with self.stopping_at_faults():
                for chain in _by_group(req_context.get_prefix_keys(None)):
                    for rank in self._ranks:
                        rank.upload_later(chain)

    def take_turn(self, request: Request, computed_tokens: int) -> bool:
        """Decides how far the lookups that follow may hit. False if the request should wait."""
        self._turn = None
        context = self._readers.get(request.request_id)
        if context is None or not self.restores or not self._serves(context):
            return True
        with self.stopping_at_faults():
            if (
                limit := self.restores.advise(context, request.num_tokens, computed_tokens)
            ) is None:
                return False
            self._turn = _Turn(request.request_id, limit)
        return True

    def lookup(self, key: OffloadKey, req_context: ReqContext) -> LookupResult:
        """Hits on what is present, and worth loading."""
        turn = self._turn
        if turn is None or turn.request_id != req_context.req_id or not self.restores:
            return LookupResult.MISS
        if (req_context.get_offload_key_position(key) or 0) > turn.limit_tokens:
            return LookupResult.MISS
        if turn.presence is None:
            keys = self.restores.keys(turn.request_id)
            turn.presence = dict(zip(keys, self._presence(keys), strict=True))
        is_present = turn.presence[key] if key in turn.presence else self._presence([key])[0]
        return LookupResult.HIT if is_present else LookupResult.MISS

    def commit_hits(
        self, keys: Collection[OffloadKey], req_context: ReqContext
    ) -> Mapping[OffloadKey, CacheHitSource] | None:
        """The tier of each key, or `None` to recompute."""
        if not keys or not self.restores:
            return None
        tiers: Sequence[str | None] = [None]
        with self.stopping_at_faults():
            tiers = self.restores.sources(req_context.req_id, keys)
        for tier in set(tiers):
            medium = Medium.CPU if tier in ("hbm", "dram") else Medium.STORAGE
            locality = Locality.REMOTE if tier == "remote" else Locality.LOCAL
            if tier is None or not req_context.load_tier_filter.allows(medium, locality):
                return None
        return {
            key: _SOURCES.get(tier, CacheHitSource.EXTERNAL_UNSPECIFIED)
            for key, tier in zip(keys, tiers, strict=True)
        }

    def prepare_load(self, keys: Collection[OffloadKey], req_context: ReqContext) -> Runs:
        """The job that loads `keys`."""
        runs = [_run(group, req_context) for group in _by_group(keys)]
        rival = self.restores.rival(req_context.req_id) if self.restores else None
        return Runs(runs, req_context.req_id, rival)

    def prepare_store(
        self,
        keys: Collection[OffloadKey],
        req_context: ReqContext,
        *,
        trigger: StoreTrigger,
        drain: bool = False,
    ) -> PrepareStoreOutput:
        """The job that stores each group's `keys` from the first that this host lacks."""
        runs = []
        for group in _by_group(keys) if self.stores and self._serves(req_context) else ():
            held = [*self._presence(group, on_host=True), False].index(False)
            self._announce(group[:held], req_context)
            if absent := group[held:]:
                runs.append(_run(absent, req_context))
            else:
                # vLLM served these from its own memory, which must keep them warm here too.
                self._touch(_run(group, req_context))
        # Generated blocks come one by one, and go to the remote together when the request ends.
        starts = [req_context.get_offload_key_position(run.keys[0]) or 0 for run in runs]
        is_generated = min(starts, default=0) > req_context.num_prompt_tokens
        # So do windows with a gap between them, each of which must start a pack of its own.
        is_deferred = is_generated or any(_has_gap(run, req_context) for run in runs)
        if is_deferred:
            self._unsent_requests.add(req_context.req_id)
        job = Runs(runs, req_context.req_id, uploads=not is_deferred)
        return PrepareStoreOutput([key for run in runs for key in run.keys], job, [])

    def on_schedule_end(self, context: ScheduleEndContext) -> bool:
        """Fetches ahead for those that did not get their turn."""
        if self.restores:
            with self.stopping_at_faults():
                self.restores.look_ahead()
        return self._is_pending

    def on_step_end(self, context: StepEndContext) -> StepResult:
        """Learns from the jobs that ended. The store itself drops a block that fails to load."""
        for job in context.transfers:
            self.metrics.hasten()
            request_id, is_load = job.req_context.req_id, job.trigger is None
            if is_load and self.restores:
                with self.stopping_at_faults():
                    self.restores.loaded(request_id, success=job.success)
            if job.success:
                self._announce(job.keys, job.req_context)
            elif is_load:
                self._stop_reading(request_id)  # vLLM loads nothing more for it.
        return StepResult(self._is_pending)

    def take_events(self) -> list[KVCacheEvent]:
        """The KV events since the last call."""
        with self.stopping_at_faults():
            return self._announcer.take() if self._announcer else []
        return []

    def reset_cache(self) -> None:
        """Erases nothing, but routers have been told to forget all blocks."""
        if self._announcer:
            self._announcer.reset()

    @property
    def _is_pending(self) -> bool:
        return self._announcer is not None and self._announcer.is_pending

    def _serves(self, request: ReqContext) -> bool:
        return bool(self._ranks) and request.req_id not in self._excluded_requests

    def _stop_reading(self, request_id: str) -> None:
        self._readers.pop(request_id, None)
        if self.restores:
            self.restores.forget(request_id)

    def _presence(self, keys: list[OffloadKey], *, on_host: bool = False) -> list[bool]:
        away = {None, "remote"} if on_host else {None}
        with self.stopping_at_faults():
            if ranks := [rank.locate(keys) for rank in self._ranks]:
                return [away.isdisjoint(tiers) for tiers in zip(*ranks, strict=True)]
        return [False] * len(keys)

    def _announce(self, keys: Collection[OffloadKey], context: ReqContext) -> None:
        if keys and self._announcer and (request := self._requests.get(context.req_id)):
            self._announcer.expect(request, keys, context)

    def _touch(self, run: Run) -> None:
        with self.stopping_at_faults():
            for rank in self._ranks:
                rank.touch(run.after + run.keys)


def _by_group(keys: Iterable[OffloadKey]) -> list[list[OffloadKey]]:
    groups: defaultdict[int, list[OffloadKey]] = defaultdict(list)
    for key in keys:
        groups[get_offload_group_idx(key)].append(key)
    return [groups[index] for index in sorted(groups)]


def _run(keys: list[OffloadKey], request: ReqContext) -> Run:
    """Each group is a chain of its own."""
    group = get_offload_group_idx(keys[0])
    end_token = request.get_offload_key_position(keys[0]) or 1
    before = request.get_prefix_keys(end_token - 1)
    return Run(keys, [key for key in before if get_offload_group_idx(key) == group])


def _has_gap(run: Run, request: ReqContext) -> bool:
    """Whether the run's last block ends later than it would if they all followed one another."""
    first, last = (request.get_offload_key_position(run.keys[at]) or 0 for at in (0, -1))
    block_tokens = first // (len(run.after) + 1)
    return last - first > block_tokens * (len(run.keys) - 1)
