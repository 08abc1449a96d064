"""A drive that stops answering holds no request, and no block of vLLM's."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
from engines import GREEDY, Engine
from observed import (
    BLOCK_BYTES,
    add,
    assert_nothing_is_held,
    hung,
    keys_of,
    namespace_of,
    rises,
    same_namespace,
)
from tiny_models import prompt

from rewarm.vllm.scheduler.prefill import PrefillMeter
from rewarm.vllm.worker import mover


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def shared_engine(llama, directory):
    options = {"num_gpu_blocks_override": 10, "disable_log_stats": False}
    with Engine(llama, directory, {"dram": 0, "always_load": False}, **options) as engine:
        engine.ask(prompt(0))
        yield engine


@pytest.fixture
def engine(shared_engine):
    yield shared_engine
    assert_nothing_is_held(shared_engine)


@contextlib.contextmanager
def unreadable(engine, directory, *prompts):
    """Lists each prompt's blocks in a file that cannot be opened, and yields their keys."""
    chains, before = [keys_of(engine, it) for it in prompts], set(directory.glob("*.rewarm-data"))
    with same_namespace(engine, directory, dram=0) as other:
        for keys in chains:
            other.put(keys, np.full((len(keys), BLOCK_BYTES // 4), np.nan, np.float32))
    (data,) = set(directory.glob("*.rewarm-data")) - before
    with hung(data):
        yield chains


def test_a_hung_load_is_given_up_and_the_disk_is_passed_over(engine, directory, monkeypatch, log):
    monkeypatch.setattr(PrefillMeter, "cost", (0.001, 0.0))
    unstored = GREEDY.clone()
    unstored.extra_args = {"kv_transfer_params": {"max_offload_tokens": 0}}
    computed = engine.ask_all([prompt(1)], unstored) + engine.ask_all([prompt(2)], unstored)
    engine.forget()
    with unreadable(engine, directory, prompt(1), prompt(2)):
        # The engine's own deadline, ten seconds without progress, is not what ends it.
        with rises(engine, "recomputed_tokens", 640, cause="abandoned_load"):
            assert engine.ask(prompt(1), unstored).logprobs == computed[0].logprobs
        assert "a load failed and is recomputed: it was too slow" in log.text
        with rises(engine, "recomputed_tokens", 640, cause="slow_disk"):
            assert engine.ask(prompt(2), unstored) == computed[1]


def test_a_request_aborted_during_a_hung_load_gives_its_blocks_back(engine, directory, monkeypatch):
    monkeypatch.setattr(engine.connector._planner.restores, "advisor", fresh_advisor(engine))
    monkeypatch.setattr(PrefillMeter, "cost", (0.001, 0.0))
    with unreadable(engine, directory, prompt(3)):
        request = add(engine, "aborted", prompt(3))
        engine.llm.llm_engine.step()
        assert request.status.name == "WAITING_FOR_REMOTE_KVS"
        engine.llm.llm_engine.abort_request(["aborted"])
        engine.settle()
        assert_nothing_is_held(engine)


def fresh_advisor(engine):
    return type(engine.connector._planner.restores.advisor)(engine.connector._store)


def test_a_hung_store_holds_the_model_up_once(engine, directory, monkeypatch, log):
    monkeypatch.setattr(mover, "_STORE_PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(mover, "_STORE_PAUSE_SECONDS", 3600)
    one_token = GREEDY.clone()
    one_token.max_tokens = 1
    with unreadable(engine, directory, prompt(4)) as [keys]:
        # No write can be hung from outside, so each store is a transfer that is hung.
        def start_put(*_, **__):
            return namespace_of(engine).start_get(keys, np.empty((5, BLOCK_BYTES), np.uint8))

        worker = engine.worker_connector._mover
        monkeypatch.setattr(worker, "_namespace", SimpleNamespace(start_put=start_put))
        monkeypatch.setattr(worker, "_stores_resume_at", 0.0)
        with rises(engine, "stalls", 1):
            engine.ask_all([prompt(seed) for seed in range(10, 14)], one_token)
    assert "a store held up the model" in log.text
