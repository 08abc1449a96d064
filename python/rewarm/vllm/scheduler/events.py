"""KV events, which tell cache-aware routers what this replica has in DRAM and on disk."""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vllm.distributed.kv_events import (
    MEDIUM_CPU,
    MEDIUM_STORAGE,
    BlockRemoved,
    BlockStored,
    KVCacheEvent,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.state import SchedulerOffloadConfig
from vllm.v1.core.kv_cache_utils import (
    generate_block_hash_extra_keys,
    maybe_convert_block_hash,
    to_event_extra_keys,
)
from vllm.v1.kv_offload.base import (
    Locality,
    OffloadKey,
    ReqContext,
    get_offload_block_hash,
    get_offload_group_idx,
)
from vllm.v1.request import Request

import rewarm
from rewarm._native import Watch

_MEDIUMS = {"dram": MEDIUM_CPU, "disk": MEDIUM_STORAGE}
_LOOK_SECONDS = 0.05
_KEYS_PER_LOOK = 8192
# A block that takes longer to reach the disk is announced when a request next uses it.
_DISK_SECONDS = 2.0


class _Expected(NamedTuple):
    request: Request
    keys: list[OffloadKey]
    end_tokens: list[int]
    until: float


class Announcer:
    """Announces each copy of a block that a request used, once, and later its removal.

    vLLM's own tracker would keep the tokens of every block until it is evicted, which for a disk
    is more than memory holds.
    """

    def __init__(self, namespace: rewarm.Namespace, config: SchedulerOffloadConfig) -> None:
        self._namespace, self._watch = namespace, Watch(namespace)
        self._groups = {group.group_idx: group for group in config.kv_group_configs}
        self._lookahead_tokens = config.num_hash_lookahead_tokens
        self._expected: list[_Expected] = []
        self._new: list[_Expected] = []
        self._look_at = 0.0

    @property
    def is_pending(self) -> bool:
        """Whether blocks are on their way to the disk, so that the engine should keep stepping."""
        return bool(self._expected or self._new)

    def expect(self, request: Request, keys: Iterable[OffloadKey], context: ReqContext) -> None:
        """Notes blocks that `request` has stored or used. Parts of blocks are not announced."""
        ends = {key: context.get_offload_key_position(key) for key in keys}
        whole = {
            key: end
            for key, end in ends.items()
            if end and end % self._groups[get_offload_group_idx(key)].tokens_per_chunk == 0
        }
        until = time.monotonic() + _DISK_SECONDS
        self._new.append(_Expected(request, list(whole), list(whole.values()), until))

    def reset(self) -> None:
        """Starts afresh, as routers do when vLLM tells them that all blocks are cleared."""
        self._watch = Watch(self._namespace)

    def take(self) -> list[KVCacheEvent]:
        """The events since the last call."""
        now, events = time.monotonic(), []
        due, self._new = self._new, []
        if is_look_due := now >= self._look_at:
            due, self._expected, self._look_at = self._expected + due, [], now + _LOOK_SECONDS
        for expected in due:
            arrivals, is_on_disk = self._watch.arrivals(expected.keys)
            events += [self._stored(expected, index, tier) for index, tier in arrivals]
            if not is_on_disk and now < expected.until:
                self._expected.append(expected)
        if is_look_due or (due and not self._expected):  # The engine may be about to go idle.
            events += self._removed()
        return events

    def _stored(self, expected: _Expected, index: int, tier: str) -> BlockStored:
        request, key, end = expected.request, expected.keys[index], expected.end_tokens[index]
        group = self._groups[get_offload_group_idx(key)]
        start = end - group.tokens_per_chunk
        hashes_before = start // group.tokens_per_chunk * group.hashes_per_chunk
        parent = request.block_hashes[hashes_before - 1] if hashes_before else None
        lookahead = request.all_token_ids[end : end + self._lookahead_tokens]
        extra_keys, _ = generate_block_hash_extra_keys(request, start, end, 0)
        adapter = request.lora_request
        return BlockStored(
            block_hashes=[maybe_convert_block_hash(get_offload_block_hash(key))],
            parent_block_hash=parent and maybe_convert_block_hash(parent),
            # A recurrent state stands for one position, and for no range of tokens.
            token_ids=[] if group.requires_cow_source else request.all_token_ids[start:end],
            lookahead_token_ids=[lookahead] if lookahead else None,
            block_size=group.tokens_per_chunk,
            lora_id=adapter.adapter_id if adapter else None,
            lora_name=adapter.name if adapter else None,
            extra_keys=to_event_extra_keys([extra_keys]),
            medium=_MEDIUMS[tier],
            locality=Locality.LOCAL.value,
            group_idx=group.group_idx,
            **group.kv_event_group_spec._asdict(),
        )

    def _removed(self) -> Iterator[BlockRemoved]:
        hashes: dict[tuple[str, int], list[object]] = {}
        for key, tier in self._watch.departures(_KEYS_PER_LOOK):
            block_hash = maybe_convert_block_hash(get_offload_block_hash(key))
            hashes.setdefault((tier, get_offload_group_idx(key)), []).append(block_hash)
        for (tier, group), removed in hashes.items():
            yield BlockRemoved(removed, _MEDIUMS[tier], group, Locality.LOCAL.value)
