"""Weights that change under a running engine, and sleep: no stale block, and none deleted."""

import shutil

import pytest
import torch
from engines import GREEDY, Engine, namespaces, stored_blocks
from safetensors.torch import load_file, save_file
from tiny_models import prompt, save_model
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import Worker

TOKENS, BLOCKS = 640, 5


@pytest.fixture(scope="module")
def retrained(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("retrained"), seed=1)


def reload(engine, path):
    engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(path)})


@pytest.mark.parametrize("route", ["reload_weights", "load_weights"])
def test_weights_from_memory_bypass_until_files_are_loaded(route, llama, store_dir, log):
    weights = [(name, -it) for name, it in load_file(llama / "model.safetensors").items()]
    with Engine(llama, store_dir) as engine:
        old, hit = engine.ask(prompt(0)), engine.ask(prompt(0))
        if route == "reload_weights":
            engine.llm.collective_rpc("reload_weights", args=(weights,))
        else:
            engine.worker.get_model().load_weights(weights)
        engine.forget()
        first = engine.ask(prompt(0))
        engine.forget()
        second = engine.ask(prompt(0))
        assert first.logprobs == second.logprobs != old.logprobs
        assert second.cached_tokens == 0
        assert "_weights() may have changed the weights" in log.text
        reload(engine, llama)
        assert engine.ask(prompt(0)) == hit
    assert stored_blocks(store_dir) == BLOCKS


@pytest.mark.parametrize("load_format", ["auto", pytest.param("rewarm", marks=pytest.mark.models)])
def test_a_reload_from_files_joins_the_replicas_of_those_weights(
    llama, retrained, store_dir, load_format
):
    with Engine(retrained, store_dir) as engine:
        _, hit = engine.ask(prompt(0)), engine.ask(prompt(0))
    with Engine(llama, store_dir, load_format=load_format) as engine:
        engine.ask_all([prompt(0), prompt(1)])
        reload(engine, retrained)
        assert engine.ask(prompt(0)) == hit
        # vLLM itself would have kept the old weights' blocks.
        assert engine.ask(prompt(1)).cached_tokens == 0
        second_hit = engine.ask(prompt(1))
    with Engine(retrained, store_dir) as engine:
        assert engine.ask(prompt(1)) == second_hit
    of_kv = [it for it in namespaces(store_dir) if it["name"].startswith("vllm-")]
    assert [namespace["blocks"] for namespace in of_kv] == [2 * BLOCKS] * 2


def test_a_request_that_spans_a_reload_stores_nothing_more(llama, retrained, store_dir, log):
    with Engine(llama, store_dir, max_num_batched_tokens=256, max_num_seqs=4) as engine:
        engine.llm.llm_engine.add_request("99", {"prompt_token_ids": prompt(0)}, GREEDY)
        engine.llm.llm_engine.step()
        reload(engine, retrained)
        assert "reloaded under running requests" in log.text
        engine.ask(prompt(1))
        assert engine.ask(prompt(0)).cached_tokens == 0
    assert [namespace["blocks"] for namespace in namespaces(store_dir)] == [BLOCKS, 0]


def test_a_store_that_waits_for_its_step_stays_out_of_the_new_namespace(
    llama, retrained, store_dir
):
    with Engine(llama, store_dir) as engine:
        leave_a_store_waiting(engine)
        reload(engine, retrained)
        engine.settle()
        assert engine.ask(prompt(0)).cached_tokens == 0


def test_a_reload_of_some_tensors_bypasses(llama, retrained, tmp_path, store_dir, log, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")  # The other mode refuses it.
    part = shutil.copytree(retrained, tmp_path / "part")
    name = "model.norm.weight"
    save_file({name: load_file(part / "model.safetensors")[name]}, part / "model.safetensors")
    with Engine(llama, store_dir) as engine:
        reload(engine, part)
        engine.ask(prompt(0))
    assert stored_blocks(store_dir) == 0
    assert "only some of the weights" in log.text


def test_no_reload_undoes_a_function_applied_to_the_model(llama, store_dir, log):
    with Engine(llama, store_dir) as engine:
        engine.llm.apply_model(lambda model: None)
        reload(engine, llama)
        engine.ask(prompt(0))
    assert stored_blocks(store_dir) == 0
    assert "apply_model() may have changed the weights" in log.text


@torch.inference_mode()
def negate(worker):
    for parameter in worker.get_model().parameters():
        parameter.neg_()


@pytest.mark.parametrize("call", [negate, pytest.param("negate", marks=pytest.mark.models)])
def test_code_that_writes_into_the_parameters_bypasses(call, llama, store_dir, log, monkeypatch):
    monkeypatch.setattr(CPUWorker, "negate", negate, raising=False)  # As an extension adds it.
    with Engine(llama, store_dir) as engine:
        engine.llm.collective_rpc("check_health")
        engine.ask(prompt(0))
        engine.llm.collective_rpc(call)
        engine.forget()
        assert [it.cached_tokens for it in engine.ask_all([prompt(0), prompt(1)])] == [0, 0]
    assert stored_blocks(store_dir) == BLOCKS
    assert "collective_rpc() may have changed the weights" in log.text


def leave_a_store_waiting(engine):
    """vLLM starts a step's stores at the next step, and `generate` returns before that."""
    params = GREEDY.clone()
    params.max_tokens = 1
    engine.llm.generate({"prompt_token_ids": prompt(0)}, params, use_tqdm=False)
    assert engine.worker_connector.connector_worker._unsubmitted_store_jobs


class Amnesia:
    """Stands in for the GPU's allocator, which unmaps memory for the time of a sleep."""

    def __init__(self, engine):
        self.engine = engine

    @torch.inference_mode()
    def suspend(self, discardable):
        parameters = self.engine.worker.get_model().parameters() if discardable else ()
        for tensor in (*self.engine.kv_caches, *parameters):
            tensor.fill_(7.0)

    def resume(self, tags):
        pass


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_and_wake(level, llama, tmp_path, store_dir, monkeypatch):
    """A CPU's worker ignores a sleep, so this runs the GPU's worker's code for it."""
    with Engine(llama, tmp_path / "other") as engine:
        _, hit = engine.ask(prompt(0)), engine.ask(prompt(0))
    with Engine(llama, store_dir) as engine:
        for method in ("sleep", "wake_up"):
            monkeypatch.setattr(CPUWorker, method, getattr(Worker, method))
        monkeypatch.setattr(Worker, "sleep_mode_backend", Amnesia(engine))
        monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda *_: (0, 0))
        leave_a_store_waiting(engine)
        if level == 2:
            engine.settle()  # The store would be refused, as the weights are about to go.
        engine.llm.sleep(level)
        engine.llm.wake_up()
        if level == 2:
            engine.llm.collective_rpc("reload_weights")
        assert engine.ask(prompt(0)) == hit
    assert stored_blocks(store_dir) == BLOCKS
