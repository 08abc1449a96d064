"""Load or recompute, in an engine whose remote can be throttled or hung."""

import os
import uuid
from unittest import mock

import numpy as np
import pytest
import servers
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
from waiting import until

from rewarm.vllm.scheduler.prefill import PrefillMeter

REMOTE = f"s3://{servers.BUCKET}/{uuid.uuid4()}"
# At these a block takes 1.3 s or more to download, and 0.5 s or two hours to compute.
THROTTLE_BYTES_PER_SECOND = 150e3
FASTER_THAN_THROTTLE, SLOWER_THAN_ANY_LOAD = 0.004, 60.0


@pytest.fixture(scope="module")
def proxy(s3_server):
    with servers.Proxy(s3_server.host, s3_server.port) as proxy:
        kept = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        with mock.patch.dict(os.environ, kept | s3_server.environment(proxy.port), clear=True):
            yield proxy


@pytest.fixture(scope="module")
def shared_engine(llama, tmp_path_factory, proxy):
    settings = {"remote": REMOTE, "always_load": False}
    with Engine(llama, tmp_path_factory.mktemp("store"), settings, disable_log_stats=False) as it:
        it.ask(prompt(0))
        yield it


@pytest.fixture
def engine(shared_engine, proxy):
    yield shared_engine
    proxy.bytes_per_second, proxy.delay_seconds = None, 0
    assert_nothing_is_held(shared_engine)


@pytest.fixture
def prefill(monkeypatch):
    """Sets the seconds that a token is taken to cost, so that no outcome depends on the machine."""
    return lambda seconds: monkeypatch.setattr(PrefillMeter, "cost", (seconds, 0.0))


def only_on_remote(engine, directory, tokens, local_blocks=0):
    """Has another host put blocks of NaNs there, so that any use of them shows in the answer."""
    unstored = GREEDY.clone()
    unstored.extra_args = {"kv_transfer_params": {"max_offload_tokens": local_blocks * 128}}
    engine.ask(tokens, unstored)
    engine.forget()
    keys = keys_of(engine, tokens)
    with same_namespace(engine, directory, remote=REMOTE, dram=0) as other:
        shape = (len(keys), BLOCK_BYTES // 4)
        noise = np.random.default_rng(0).integers(1 << 22, size=shape, dtype=np.uint32)
        other.put(keys, (noise | 0x7FC00000).view(np.float32))
    engine.forget()
    return keys


def is_sound(answer):
    return all(np.isfinite(list(step.values())).all() for step in answer.logprobs)


def test_the_prefill_is_measured(engine):
    meter = engine.connector._planner.restores.prefill
    before = len(meter._operation_seconds)
    engine.ask(prompt(1))
    assert len(meter._operation_seconds) == before + 1  # No step of the decoding counts.
    # Two operations for each weight of the four layers, and four for each channel of attention.
    assert (meter._token_operations, meter._context_operations) == (2 * 4 * 147_456, 4 * 4 * 128)
    assert metric(engine, "prefill_tokens_per_second") > 0


def test_a_fast_remote_is_fetched_while_the_request_waits_its_turn(engine, tmp_path, prefill):
    prefill(SLOWER_THAN_ANY_LOAD)
    keys = only_on_remote(engine, tmp_path, prompt(2))
    with (
        rises(engine, "hit_tokens", 640, tier="remote"),
        rises(engine, "hit_tokens", 0, tier="dram"),
    ):
        request = add(engine, "early", prompt(2))
        until(lambda: set(namespace_of(engine).locate(keys)) == {"dram"})
        assert request.status.name == "WAITING"
        engine.settle()
    assert metric(engine, "load_seconds", tier="remote") > 0
    assert metric(engine, "read_bytes", tier="remote") > 0
    assert metric(engine, "remote_up") == 1


def test_generated_blocks_reach_the_remote_when_the_request_ends(engine, tmp_path):
    long_answer = GREEDY.clone()
    long_answer.max_tokens = 20
    request = add(engine, "chat", prompt(6, 250), long_answer)
    engine.settle()
    keys = keys_of(engine, list(request.all_token_ids))
    with same_namespace(engine, tmp_path, remote=REMOTE, dram=0) as other:
        until(lambda: other.prefix(keys) == 2)


def test_an_abort_during_a_download_leaks_nothing(engine, tmp_path, proxy, prefill):
    prefill(SLOWER_THAN_ANY_LOAD)
    only_on_remote(engine, tmp_path, prompt(3))
    proxy.bytes_per_second = THROTTLE_BYTES_PER_SECOND
    request = add(engine, "aborted", prompt(3))
    engine.llm.llm_engine.step()
    assert request.status.name == "WAITING"
    # A request behind it does not wait for it.
    other = add(engine, "other", prompt(0)[:100])
    while not other.is_finished():
        engine.llm.llm_engine.step()
    engine.llm.llm_engine.abort_request(["aborted"])
    engine.settle()


def test_a_slow_tail_is_recomputed_and_a_fast_head_is_loaded(engine, tmp_path, proxy, prefill):
    prefill(FASTER_THAN_THROTTLE)
    keys = only_on_remote(engine, tmp_path, prompt(4), local_blocks=2)
    until(lambda: namespace_of(engine).prefix(keys) == 5)
    proxy.bytes_per_second = THROTTLE_BYTES_PER_SECOND / 100
    with rises(engine, "recomputed_tokens", 384, cause="slow_remote"):
        answer = engine.ask(prompt(4))
    assert answer.cached_tokens == 256
    assert is_sound(answer)
    assert set(namespace_of(engine).locate(keys)) == {"dram"}


def test_a_remote_that_was_slow_is_used_again(engine, tmp_path, prefill):
    prefill(FASTER_THAN_THROTTLE * 10)
    seeds = iter(range(100, 1000))

    def is_restored():
        only_on_remote(engine, tmp_path, tokens := prompt(next(seeds)))
        return engine.ask(tokens).cached_tokens == 640

    until(is_restored)


def test_a_hung_remote_holds_no_request(engine, tmp_path, proxy, prefill):
    prefill(FASTER_THAN_THROTTLE)
    only_on_remote(engine, tmp_path, prompt(5))
    proxy.delay_seconds = 3600
    answer = engine.ask(prompt(5))
    assert answer.cached_tokens == 0
    assert is_sound(answer)
