"""One engine under awkward traffic: no request fails, and every job is reported once."""

import copy
from collections import Counter

import pytest
import torch
from engines import GREEDY, Engine
from observed import assert_nothing_is_held
from tiny_models import prompt

from rewarm.vllm.scheduler.planner import Planner
from rewarm.vllm.worker.mover import Mover

KV_BLOCKS = 14


@pytest.fixture(scope="module")
def shared_engine(llama, tmp_path_factory):
    options = {"num_gpu_blocks_override": KV_BLOCKS, "disable_log_stats": False}
    with Engine(llama, tmp_path_factory.mktemp("store"), **options) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine, monkeypatch):
    submitted, reported = Counter(), Counter()
    submit, get_finished = Mover._submit, Mover.get_finished

    def count_submitted(mover, job_id, *args, **options):
        submitted[job_id] += 1
        submit(mover, job_id, *args, **options)

    def count_reported(mover):
        results = get_finished(mover)
        reported.update(result.job_id for result in results)
        return results

    monkeypatch.setattr(Mover, "_submit", count_submitted)
    monkeypatch.setattr(Mover, "get_finished", count_reported)
    yield shared_engine
    assert reported == submitted
    assert set(reported.values()) == {1}
    assert_nothing_is_held(shared_engine)


def with_params(**changes):
    params = copy.copy(GREEDY)
    for name, value in changes.items():
        setattr(params, name, value)
    return params


def test_a_load_continues_a_hit_in_memory_and_a_store_continues_the_load(engine):
    tokens = prompt(1, 900)
    engine.ask(tokens[:650])
    hit = engine.ask(tokens)
    whole_hit = engine.ask(tokens)
    engine.forget()
    assert engine.ask(tokens[:300]).cached_tokens == 256
    assert engine.ask(tokens) == whole_hit
    assert (hit.cached_tokens, whole_hit.cached_tokens) == (640, 896)


def test_a_prompt_of_whole_blocks_is_restored_whole(engine):
    computed = engine.ask(prompt(2, 512))
    engine.forget()
    restored = engine.ask(prompt(2, 512))
    assert restored.cached_tokens == 512
    assert restored.logprobs[0] == pytest.approx(computed.logprobs[0], abs=1e-4)


def test_blocks_that_vllm_reuses_at_once_are_stored_intact(engine):
    prompts = [prompt(seed) for seed in range(10, 18)]
    one_token = with_params(max_tokens=1)
    computed = engine.ask_all(prompts, one_token)
    engine.forget()
    for before, after in zip(computed, engine.ask_all(prompts, one_token), strict=True):
        assert after.cached_tokens == 640
        assert after.logprobs[0] == pytest.approx(before.logprobs[0], abs=1e-4)


def test_a_preempted_request_resumes_with_the_same_answer(engine):
    def preemptions():
        metrics = engine.llm.get_metrics()
        return sum(it.value for it in metrics if it.name == "vllm:num_preemptions")

    prompts, longer = [prompt(20, 760), prompt(21, 760)], with_params(max_tokens=20)
    before = preemptions()
    together = engine.ask_all(prompts, longer)
    assert preemptions() > before
    for tokens, answer in zip(prompts, together, strict=True):
        alone = engine.ask(tokens, longer)
        assert answer.logprobs[-1] == pytest.approx(alone.logprobs[-1], abs=1e-3)


def test_a_request_aborted_during_its_load_leaks_nothing(engine):
    engine.ask(prompt(3))
    hit = engine.ask(prompt(3))
    engine.forget()
    engine.llm.llm_engine.add_request("aborted", {"prompt_token_ids": prompt(3)}, GREEDY)
    engine.llm.llm_engine.step()
    (request,) = engine.core.scheduler.requests.values()
    assert request.status.name == "WAITING_FOR_REMOTE_KVS"
    engine.llm.llm_engine.abort_request(["aborted"])
    engine.settle()
    engine.forget()
    assert engine.ask(prompt(3)) == hit


def test_a_block_gone_between_lookup_and_load_is_recomputed(engine, monkeypatch, log):
    computed = engine.ask(prompt(4))
    engine.forget()
    with torch.inference_mode():
        for cache in engine.kv_caches:
            cache.fill_(1.0)
    prepare_load, settle, zeroed = Planner.prepare_load, Mover._settle, []

    def lose_two(planner, keys, context):
        return prepare_load(planner, [*keys[:3], *(b"gone" + key for key in keys[3:])], context)

    def count_zeroed(mover, job_id):
        settle(mover, job_id)
        zeroed.append([int((cache == 0).flatten(1).all(1).sum()) for cache in engine.kv_caches])

    monkeypatch.setattr(Planner, "prepare_load", lose_two)
    monkeypatch.setattr(Mover, "_settle", count_zeroed)
    assert engine.ask(prompt(4)).logprobs == computed.logprobs
    assert zeroed[0] == [2] * len(engine.kv_caches)
    assert "a load failed and is recomputed" in log.text


def test_a_salt_keeps_tenants_apart(engine):
    def ask(salt):
        engine.forget()
        return engine.ask({"prompt_token_ids": prompt(5), "cache_salt": salt}).cached_tokens

    assert [ask("a"), ask("b"), ask("a")] == [0, 0, 640]


def test_a_request_can_refuse_every_tier(engine):
    engine.ask(prompt(6))
    engine.forget()
    no_tiers = with_params(extra_args={"kv_transfer_params": {"kv_load_tiers": []}})
    assert engine.ask(prompt(6), no_tiers).cached_tokens == 0


def test_a_reset_of_the_connector_deletes_nothing(engine):
    engine.ask(prompt(7))
    assert engine.llm.reset_prefix_cache(reset_connector=True)
    assert engine.ask(prompt(7)).cached_tokens == 640
