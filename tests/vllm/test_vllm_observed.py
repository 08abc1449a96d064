"""Generated tokens, fetching ahead from disk, metrics and KV events, in one engine."""

import re
from pathlib import Path

import numpy as np
import pytest
from engines import GREEDY, Engine
from observed import (
    BLOCK_BYTES,
    add,
    assert_nothing_is_held,
    keys_of,
    metric,
    namespace_of,
    rises,
    same_namespace,
)
from tiny_models import prompt
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import BlockRemoved, BlockStored
from waiting import until

from rewarm.vllm import metrics
from rewarm.vllm.scheduler import events


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def shared_engine(llama, directory):
    options = {
        "disable_log_stats": False,
        "max_num_seqs": 1,
        "kv_events_config": KVEventsConfig(enable_kv_cache_events=True, publisher="null"),
    }
    with Engine(llama, directory, {"dram": "8MiB"}, **options) as engine:
        engine.ask(prompt(0))
        yield engine


@pytest.fixture
def engine(shared_engine, monkeypatch):
    monkeypatch.setattr(events, "_DISK_SECONDS", 120)
    yield shared_engine
    assert_nothing_is_held(shared_engine)


@pytest.fixture
def published(engine, monkeypatch):
    heard = []
    publisher = engine.core.scheduler.kv_event_publisher
    monkeypatch.setattr(publisher, "publish", lambda batch: heard.extend(batch.events))
    return heard


def hashes(heard, kind, medium):
    matching = [it for it in heard if isinstance(it, kind) and it.medium == medium]
    return [block_hash for it in matching for block_hash in it.block_hashes]


def push_out_of_dram(engine, directory, keys):
    """As another process of the store would, with blocks that it keeps using."""
    noise, others = np.random.default_rng(0), [b"%d" % number + keys[0] for number in range(40)]
    with same_namespace(engine, directory, dram="8MiB") as other:

        def is_out():
            other.put(others, noise.integers(256, size=(40, BLOCK_BYTES), dtype=np.uint8))
            return set(other.locate(keys)) == {"disk"}

        until(is_out)


def test_the_next_turn_of_a_chat_hits_on_the_last_answer(engine):
    long_answer = GREEDY.clone()
    long_answer.max_tokens = 40
    question = prompt(1, 230)
    (output,) = engine.llm.generate({"prompt_token_ids": question}, long_answer, use_tqdm=False)
    next_turn = [*question, *output.outputs[0].token_ids, *prompt(2, 20)]
    hit = engine.ask(next_turn)
    engine.forget()
    with rises(engine, "hit_tokens", 256, tier="dram"):
        assert engine.ask(next_turn) == hit
    assert hit.cached_tokens == 256


def test_a_request_that_waits_its_turn_is_read_from_disk_meanwhile(engine, directory):
    engine.ask(prompt(3))
    engine.forget()
    keys = keys_of(engine, prompt(3))
    push_out_of_dram(engine, directory, keys)
    with rises(engine, "hit_tokens", 640, tier="disk"):
        add(engine, "first", prompt(4, 100))
        second = add(engine, "second", prompt(3))
        engine.llm.llm_engine.step()
        until(lambda: set(namespace_of(engine).locate(keys)) == {"dram"})
        assert second.status.name == "WAITING"
        engine.settle()


def test_events_describe_each_copy_as_vllm_describes_its_own(engine, published):
    engine.ask({"prompt_token_ids": prompt(5), "cache_salt": "tenant"})

    def blocks(medium):
        found = []
        for event in (
            it for it in published if isinstance(it, BlockStored) and it.medium == medium
        ):
            parents, size = [event.parent_block_hash, *event.block_hashes], event.block_size
            for at, block_hash in enumerate(event.block_hashes):
                tokens = event.token_ids[at * size : (at + 1) * size]
                extra = event.extra_keys[at] if event.extra_keys else None
                found.append((block_hash, parents[at], tokens, extra, event.kv_cache_spec_kind))
        return sorted(found, key=lambda block: block[0])

    assert len(blocks("GPU")) == 5
    assert blocks("CPU") == blocks("STORAGE") == blocks("GPU")


def test_an_eviction_by_another_process_is_announced_once(engine, directory, published):
    engine.ask(prompt(6))
    stored = set(hashes(published, BlockStored, "CPU"))
    push_out_of_dram(engine, directory, keys_of(engine, prompt(6)))

    def removed(medium):
        engine.ask(prompt(7, 10))
        return sorted(it for it in hashes(published, BlockRemoved, medium) if it in stored)

    until(lambda: len(removed("CPU")) >= 5)
    assert removed("CPU") == sorted(stored)
    assert removed("STORAGE") == []


def test_metrics_follow_the_store(engine):
    engine.ask(prompt(8))
    worker, scheduler = engine.worker_connector._store, engine.connector._store
    worker.flush()
    engine.forget()
    with rises(engine, "load_seconds", 1, tier="dram"):
        engine.ask(prompt(8))
    for tier in ("dram", "disk"):
        stats = [store.stats()[tier] for store in (worker, scheduler)]
        assert metric(engine, "blocks", tier=tier) == stats[0]["blocks"] > 0
        assert metric(engine, "budget_bytes", tier=tier) == stats[0]["budget_bytes"]
        assert metric(engine, "errors", tier=tier) == 0
        for name in ("written_bytes", "read_bytes"):
            assert metric(engine, name, tier=tier) == sum(it[name] for it in stats)


def test_the_manual_lists_every_metric():
    page = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()
    named = {it.removesuffix("_total") for it in re.findall(r"`(\w+)`", page)}
    assert {name.removeprefix("vllm:rewarm_") for name in metrics.DEFINITIONS} <= named
    assert set(metrics.CAUSES) <= named
