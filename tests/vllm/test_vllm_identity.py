"""Which engines share blocks, and how one that finds none says why."""

import shutil

import pytest
import vllm
from command import run
from engines import Engine, namespaces
from safetensors.torch import load_file, save_file
from tiny_models import prompt, save_model
from vllm.v1.attention import selector
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

BLOCKS = 5


class OtherBackend(CPUAttentionBackend):
    """vLLM has one back end for a CPU, and a plug-in may register its own in that one's place."""


def test_only_the_same_weights_and_meaning_share_blocks(llama, tmp_path, store_dir, log):
    with Engine(llama, store_dir) as engine:
        engine.ask(prompt(0))
        hit = engine.ask(prompt(0))
    memos = {path: path.stat().st_ino for path in store_dir.glob("*.rewarm-digest")}

    # Another path, other shards and harmless settings.
    moved = save_model(tmp_path / "moved", max_shard_size="1MB")
    assert len(list(moved.glob("*.safetensors"))) > 1
    harmless = {"served_model_name": "other", "kv_cache_memory_bytes": 8 << 20, "max_num_seqs": 3}
    with Engine(moved, store_dir, **harmless) as engine:
        assert engine.ask(prompt(0)) == hit

    # One bit of one weight.
    changed = shutil.copytree(llama, tmp_path / "changed")
    weights = load_file(llama / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"].numpy().view("uint8")[7, 0] ^= 1
    save_file(weights, changed / "model.safetensors")
    assert "differs from" not in log.text
    with Engine(changed, store_dir) as engine:
        assert engine.ask(prompt(0)).cached_tokens == 0
    assert "in weights.digest (" in log.text

    # The same weights under another configuration.
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
    with Engine(llama, store_dir, hf_overrides=rope) as engine:
        assert engine.ask(prompt(0)).cached_tokens == 0

    assert "in model_config.hf_config.rope_parameters.rope_theta (500.0 here, 10000.0 " in log.text

    found = namespaces(store_dir)
    assert [namespace["blocks"] for namespace in found] == [BLOCKS] * 3
    assert len({namespace["info"]["weights"] for namespace in found}) == 2
    # Hashing the first model again would have replaced its memo.
    assert [path.stat().st_ino for path in memos] == [*memos.values()] != []


@pytest.mark.parametrize("change", ["version", "backend", "seed"])
def test_an_upgrade_gets_no_old_block_and_deletes_none(change, llama, store_dir, log, monkeypatch):
    with Engine(llama, store_dir) as engine:
        engine.ask(prompt(0))
        hit = engine.ask(prompt(0))
    with monkeypatch.context() as patch:
        if change == "version":
            patch.setattr(vllm, "__version__", "0.36.9")
            difference = "version.vllm (0.36.9 here, 0.36."
        elif change == "backend":
            patch.setattr(selector, "_cached_get_attn_backend", lambda **_: OtherBackend)
            difference = "worker.attention (OtherBackend here, CPUAttentionBackend there)"
        else:
            patch.setenv("PYTHONHASHSEED", "7")
            difference = "environment.PYTHONHASHSEED ("
        with Engine(llama, store_dir) as engine:
            assert engine.ask(prompt(0)).cached_tokens == 0
    assert difference in log.text
    assert difference in run("ls", "--dir", store_dir)
    with Engine(llama, store_dir) as engine:
        assert engine.ask(prompt(0)) == hit
