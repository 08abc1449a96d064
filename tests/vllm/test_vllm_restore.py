"""After `kill -9`, a restore gives what a hit in vLLM's own memory gives, to the last bit.

The cases marked `models` run under `make test-models`.
"""

import pytest
from engines import Engine, namespaces
from forked import ForkedEngine
from tiny_models import prompt, save_model

TOKENS = 640
TP, PP = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
RECURRENT = {"enable_prefix_caching": True}


def case(name, architecture, *, slow=True, **options):
    return pytest.param(architecture, options, id=name, marks=[pytest.mark.models] * slow)


CASES = [
    case("full attention", "llama"),
    case("bf16", "llama", slow=False, dtype="bfloat16"),
    case("fp16", "llama", dtype="float16"),
    case("small blocks", "llama", block_size=32),
    case("chunked prefill", "llama", max_num_batched_tokens=256, max_num_seqs=4),
    case("cbor hashes", "llama", prefix_caching_hash_algo="sha256_cbor"),
    case("mixture of experts", "qwen3_moe", dtype="bfloat16"),
    case("window and full", "gemma2", slow=False),
    case("three windows to one full", "gemma3_text"),
    case("window only", "mistral"),
    case("window with every block kept", "gemma2", prefix_cache_retention_interval=None),
    case("window as full attention", "gemma2", disable_hybrid_kv_cache_manager=True),
    case("convolution and attention", "lfm2", slow=False),
    case("mamba", "mamba2", **RECURRENT),
    case("mamba and attention", "falcon_h1", **RECURRENT),
    case("MLA", "deepseek_v2"),
    case("tensor parallel", "llama", **TP),
    case("pipeline parallel", "llama", **PP),
    case("tensor and pipeline parallel", "llama", **TP, **PP),
    case("window, tensor parallel", "gemma2", **TP),
    case("window, pipeline parallel", "gemma2", **PP),
    case("hybrid, tensor parallel", "lfm2", **TP),
    case("MLA, pipeline parallel", "deepseek_v2", **PP),
]


def keep_prefix_caching():
    """vLLM turns it off for MLA on a CPU, and the hit to compare with would be the store's."""
    from vllm.platforms import current_platform

    update = current_platform.check_and_update_config

    def update_and_keep(config):
        update(config)
        config.cache_config.enable_prefix_caching = True

    type(current_platform).check_and_update_config = staticmethod(update_and_keep)


def split_prefills():
    """Has Mamba2 end a step at the state to keep. Saving it in mid-step needs Triton."""
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

    MambaMixer2.get_cache_checkpoint_alignment = lambda _: None


def swap_a_block():
    """Makes each load take its last block from the first load."""
    from rewarm.vllm.scheduler.planner import Planner

    prepare_load, first = Planner.prepare_load, []

    def load_another(planner, keys, context):
        job = prepare_load(planner, keys, context)
        first.append(keys[-1])
        job.runs[-1].keys[-1] = first[0]
        return job

    Planner.prepare_load = load_another


def hit_and_restored(model, store_dir, options, before_restart=None):
    """The second of two prompts: from vLLM's own memory, and from the store in a new process."""
    config = (model / "config.json").read_text()
    prepare = keep_prefix_caching if "deepseek" in config else None
    prepare = split_prefills if "mamba" in config else prepare
    writer = {"access_mode": "write"}
    with ForkedEngine(model, store_dir, writer, prepare=prepare, **options) as engine:
        assert [engine.ask(prompt(seed)).cached_tokens for seed in (1, 0)] == [0, 0]
        hit = engine.ask(prompt(0))
        engine.flush()
    prepare = before_restart or prepare
    with ForkedEngine(model, store_dir, prepare=prepare, **options) as engine:
        engine.ask(prompt(1))
        restored = engine.ask(prompt(0))
    assert hit.cached_tokens == TOKENS
    return hit, restored


@pytest.mark.parametrize(("architecture", "options"), CASES)
def test_a_restart_restores(architecture, options, tmp_path, store_dir):
    model = save_model(tmp_path / "model", architecture)
    hit, restored = hit_and_restored(model, store_dir, options)
    assert restored == hit


@pytest.mark.parametrize(
    ("architecture", "options"),
    [case("full attention", "llama", slow=False), case("window", "gemma2"), case("state", "lfm2")],
)
def test_the_comparison_notices_a_swapped_block(architecture, options, tmp_path, store_dir):
    model = save_model(tmp_path / "model", architecture)
    hit, restored = hit_and_restored(model, store_dir, options, swap_a_block)
    assert restored.cached_tokens == hit.cached_tokens
    assert restored.logprobs != hit.logprobs


@pytest.mark.models
def test_a_restart_restores_each_salt_its_own_blocks(llama, store_dir):
    def salted(salt):
        return {"prompt_token_ids": prompt(0), "cache_salt": salt}

    with ForkedEngine(llama, store_dir, {"access_mode": "write"}) as engine:
        _, hit = engine.ask(salted("a")), engine.ask(salted("a"))
        engine.flush()
    with ForkedEngine(llama, store_dir) as engine:
        assert engine.ask(salted("b")).cached_tokens == engine.ask(prompt(0)).cached_tokens == 0
        assert engine.ask(salted("a")) == hit
    assert hit.cached_tokens == TOKENS


def test_mla_is_stored_once_for_all_ranks(tmp_path, store_dir):
    model = save_model(tmp_path / "model", "deepseek_v2")
    hit, restored = hit_and_restored(model, store_dir, TP)
    assert restored == hit
    (namespace,) = namespaces(store_dir)
    assert namespace["blocks"] == 2 * TOKENS // int(namespace["info"]["block_size"])


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        case("window", "gemma2", slow=False),
        case("state", "lfm2", slow=False),
        case("window only", "mistral"),
        case("mamba", "mamba2", **RECURRENT),
    ],
)
def test_a_new_host_finds_windows_and_states_on_the_remote(architecture, options, tmp_path):
    model = save_model(tmp_path / "model", architecture)
    remote = {"remote": (tmp_path / "remote").as_uri()}
    if architecture == "mamba2":
        split_prefills()
    options = options | {"max_model_len": 2048}
    next_turn = prompt(0) + prompt(1, 700)
    with Engine(model, tmp_path / "a", remote, **options) as engine:
        engine.ask(prompt(0))
        hit = engine.ask(prompt(0))
        engine.flush()
    with Engine(model, tmp_path / "b", remote | {"access_mode": "read"}, **options) as engine:
        assert engine.ask(prompt(0)) == hit
    with Engine(model, tmp_path / "c", remote, **options) as engine:
        assert engine.ask(next_turn).cached_tokens == hit.cached_tokens == TOKENS


@pytest.mark.models
def test_two_windows_of_one_request_are_each_found_on_the_remote(tmp_path):
    model, system = save_model(tmp_path / "model", "gemma2"), prompt(0, 512)
    remote, options = {"remote": (tmp_path / "remote").as_uri()}, {"block_size": 32}
    chats = [system + prompt(seed, 1500) for seed in range(1, 4)]
    with Engine(model, tmp_path / "a", remote, max_model_len=2048, **options) as engine:
        # The second keeps a window where it leaves the first, and one at its end.
        engine.ask(chats[0])
        engine.ask(chats[1])
    with Engine(model, tmp_path / "b", remote, max_model_len=2048, **options) as engine:
        assert engine.ask(chats[1]).cached_tokens == len(chats[1]) // 32 * 32
    with Engine(model, tmp_path / "c", remote, max_model_len=2048, **options) as engine:
        assert engine.ask(chats[2]).cached_tokens == len(system)
