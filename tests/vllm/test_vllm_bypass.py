"""What cannot be identified by its content is neither stored nor loaded, and the log says why."""

import inspect
import os
import shutil

import pytest
import torch
import transformers
from engines import Engine, stored_blocks
from safetensors.torch import load_file
from tiny_models import prompt, save_model, save_tokenizer
from vllm.config import CacheConfig, PoolerConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading import worker
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models import config as adjusters

from rewarm.vllm.connector import offloading
from rewarm.vllm.identity.bypass import WITHOUT_PREFIX_CACHING, Bypass, check_engine


def assert_serves_uncached(engine, store_dir, log, reason):
    with engine:
        first = engine.ask(prompt(0))
        engine.forget()
        assert engine.ask(prompt(0)) == first
    assert stored_blocks(store_dir) == 0
    assert "serving without the cache" in log.text
    assert reason in log.text


def test_dummy_weights(llama, store_dir, log):
    engine = Engine(llama, store_dir, load_format="dummy")
    assert_serves_uncached(engine, store_dir, log, "no digest: they come from --load-format dummy")


def test_pickled_weights(llama, tmp_path, store_dir, log):
    shutil.copy(llama / "config.json", tmp_path)
    torch.save(load_file(llama / "model.safetensors"), tmp_path / "pytorch_model.bin")
    engine = Engine(tmp_path, store_dir)
    assert_serves_uncached(engine, store_dir, log, "pytorch_model.bin is not a safetensors file")


def test_weights_replaced_while_they_load(llama, tmp_path, store_dir, log, monkeypatch):
    model = shutil.copytree(llama, tmp_path / "model")
    load_weights = DefaultModelLoader.load_weights

    def load_then_replace(*args):
        load_weights(*args)
        os.replace(shutil.copy(llama / "model.safetensors", tmp_path), model / "model.safetensors")

    monkeypatch.setattr(DefaultModelLoader, "load_weights", load_then_replace)
    assert_serves_uncached(Engine(model, store_dir), store_dir, log, "changed while it was in use")


def test_block_hashes_that_can_collide():
    config = VllmConfig(cache_config=CacheConfig(prefix_caching_hash_algo="xxhash"))
    with pytest.raises(Bypass, match="xxhash block hashes can collide"):
        check_engine(config)


def test_a_worker_on_another_host(llama, store_dir, log, monkeypatch):
    greeting = offloading.Greeting
    monkeypatch.setattr(offloading, "Greeting", lambda _, *rest: greeting("elsewhere", *rest))
    assert_serves_uncached(Engine(llama, store_dir), store_dir, log, "a worker on elsewhere")


def test_a_layout_that_vllm_cannot_offload(llama, store_dir, log, monkeypatch):
    def refuse(*_):
        raise NotImplementedError("padded pages")

    monkeypatch.setattr(worker, "group_kernel_blocks", refuse)
    assert_serves_uncached(Engine(llama, store_dir), store_dir, log, "padded pages")


def test_recurrent_layers_without_prefix_caching(tmp_path, store_dir, log):
    model = save_model(tmp_path / "model", "lfm2")
    with Engine(model, store_dir, enable_prefix_caching=False) as engine:
        assert engine.ask(prompt(0)) == engine.ask(prompt(0))
    assert "keep their states only with --enable-prefix-caching" in log.text


@pytest.mark.parametrize("architecture", ["llama", pytest.param("bert", marks=pytest.mark.models)])
def test_an_embedding_that_needs_every_token(architecture, llama, tmp_path, store_dir, log):
    options, reason = {"convert": "embed"}, "does not support this model or its pooling"
    model = shutil.copytree(llama, tmp_path / "llama")
    if architecture == "bert":
        sizes = {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
        config = transformers.BertConfig(**sizes, max_position_embeddings=1024, vocab_size=512)
        transformers.BertModel(config).save_pretrained(model := tmp_path / "bert")
        options, reason = {}, "the model has no KV cache"
    options |= {"runner": "pooling", "pooler_config": PoolerConfig(seq_pooling_type="MEAN")}
    save_tokenizer(model)
    with Engine(model, store_dir, skip_tokenizer_init=False, **options) as engine:
        first, second = (engine.llm.embed({"prompt_token_ids": prompt(0)})[0] for _ in range(2))
    assert first.outputs.embedding == second.outputs.embedding
    assert reason in log.text


def test_every_model_for_which_vllm_turns_prefix_caching_off_is_listed():
    classes = inspect.getsource(adjusters).split("\nclass ")
    found = {it.partition("(")[0] for it in classes if "enable_prefix_caching = False" in it}
    assert found == WITHOUT_PREFIX_CACHING
