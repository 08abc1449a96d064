"""A mistake stops the start with its cause, and only harmless settings share a namespace."""

import dataclasses
import importlib
import importlib.util
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import vllm
from engines import Engine, transfer_config
from vllm.config import AttentionConfig, VllmConfig
from vllm.entrypoints.common import startup
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import AttentionSpec

import rewarm
from rewarm.vllm.config import settings
from rewarm.vllm.config.engine import BACKENDS_WITHOUT_CONNECTORS, REPLACEMENT_BACKENDS
from rewarm.vllm.identity import harmless, namespace
from rewarm.vllm.identity.bypass import Bypass


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"dirr": "x"}, "no setting 'dirr'.* takes .*dir"),
        ({"blocks_per_chunk": 4}, "no setting 'blocks_per_chunk'"),
        ({"sync_load_budget_bytes": 1}, "no setting 'sync_load_budget_bytes'"),
        ({"spec_name": "FSOffloadingSpec"}, "no setting 'spec_name'"),
        ({"always_load": "maybe"}, "always_load must be true or false, not 'maybe'"),
        ({"kv_role": "kv_producer"}, "needs kv_role 'kv_both'"),
    ],
)
def test_a_mistake_stops_the_start_before_the_model_loads(mistake, message):
    with pytest.raises(ValueError, match=message):
        VllmConfig(kv_transfer_config=transfer_config(**mistake))


def test_vllm_logs_no_password_of_a_remote(llama, caplog, monkeypatch):
    monkeypatch.setattr(startup.logger, "handlers", [caplog.handler])
    caplog.set_level("INFO", logger=startup.logger.name)
    remote = {"remote": "redis://me:s3cr@t%s@127.0.0.1:1/0"}
    config = transfer_config(**remote)
    startup.log_non_default_args(
        vllm.EngineArgs(str(llama), kv_transfer_config=config, model_loader_extra_config=remote)
    )
    assert "redis://***@127.0.0.1:1/0" in caplog.text and "s3cr" not in caplog.text


def test_a_bad_size_stops_the_start(llama, store_dir):
    with pytest.raises(rewarm.InvalidArgument, match=r"dram.*lots"):
        Engine(llama, store_dir, {"dram": "lots"})


def test_a_value_of_the_wrong_type_is_named(store_dir):
    with pytest.raises(rewarm.InvalidArgument, match="dram"):
        settings.open_store(transfer_config(dir=str(store_dir), dram=[1]))


@pytest.mark.parametrize("version", ["0.35.2", "0.37.0", "0.360.0"])
def test_another_vllm_is_refused(version, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", version)
    monkeypatch.delitem(sys.modules, "rewarm.vllm")
    with pytest.raises(rewarm.InvalidArgument, match=f"vLLM 0.36.x, and vLLM {version} is"):
        importlib.import_module("rewarm.vllm")


def test_failed_loads_are_recomputed_with_no_setting():
    config = VllmConfig(kv_transfer_config=transfer_config())
    assert config.kv_transfer_config.kv_load_failure_policy == "recompute"


def test_every_harmless_field_exists():
    for name, fields in harmless.FIELDS.items():
        if name != "PreTrainedConfig":
            actual = {field.name for field in dataclasses.fields(getattr(vllm.config, name))}
            assert fields - actual == set(), name


def test_settings_count_unless_they_are_listed_as_harmless(llama):
    def described(**options):
        arguments = vllm.EngineArgs(model=str(llama), skip_tokenizer_init=True, **options)
        return namespace._describe(arguments.create_engine_config())

    plain = described()
    assert described(served_model_name="x", gpu_memory_utilization=0.2, max_logprobs=3) == plain
    for options in ({"max_model_len": 512}, {"dtype": "float32"}, {"block_size": 32}):
        assert described(**options) != plain, options


def test_variables_count_unless_they_are_listed_as_harmless(monkeypatch):
    plain = namespace._environment()
    for name in ("VLLM_PORT", "VLLM_DP_RANK", "VLLM_API_KEY", "VLLM_ENGINE_READY_TIMEOUT_S"):
        monkeypatch.setenv(name, "5")
    assert namespace._environment() == plain
    monkeypatch.setenv("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT", "1")
    assert namespace._environment() != plain


def test_a_setting_with_no_content_to_hash_bypasses():
    with pytest.raises(Bypass, match="no identity"):
        namespace._describe({"option": object()})


def refuses_connectors(backend):
    """From its source, since vLLM's modules for ROCm cannot be imported without a GPU."""
    module = AttentionBackendEnum[backend].get_path().rpartition(".")[0]
    source = Path(importlib.util.find_spec(module).origin).read_text()
    return re.search(r"def supports_kv_connector.*\n( +#.*\n)* +return False", source) is not None


@pytest.mark.parametrize("backend", BACKENDS_WITHOUT_CONNECTORS)
def test_a_rocm_back_end_without_connectors_is_refused_with_one_that_has_them(backend):
    assert refuses_connectors(backend)
    attention = AttentionConfig(backend=backend)
    VllmConfig(attention_config=attention)
    with pytest.raises(ValueError, match=f"{backend} .* use --attention-backend TRITON_ATTN"):
        VllmConfig(attention_config=attention, kv_transfer_config=transfer_config())
    for replacement in REPLACEMENT_BACKENDS:
        assert not refuses_connectors(replacement)


def test_the_users_own_text_is_not_shown_in_a_field():
    fields = dict(namespace._fields("additional_config", {"key": "secret", "count": 3}))
    assert fields["additional_config.count"] == "3"
    assert "secret" not in fields["additional_config.key"]


@pytest.mark.parametrize("cache_dtype", ["fp8", "fp8_e4m3", "fp8_e5m2"])
def test_the_codec_is_told_of_fp8_which_vllm_declares_as_bytes(cache_dtype, store_dir):
    spec = AttentionSpec(block_size=16, num_kv_heads=2, head_size=32, dtype=torch.uint8)
    config = SimpleNamespace(kv_cache_groups=[SimpleNamespace(kv_cache_specs={"layer": spec})])
    assert namespace._main_dtype(config, cache_dtype) == cache_dtype
    with rewarm.Store(store_dir, dram=0) as store:
        store.namespace("fp8", cache_dtype)
