"""The examples of the Python and Rust interfaces. tests/c runs the one in C."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RESTORED = "16 of 16 blocks were present, and 16 came back exact\n"


def test_python(tmp_path):
    command = [sys.executable, ROOT / "examples" / "restore.py", tmp_path]
    assert subprocess.check_output(command, text=True) == RESTORED


def test_rust(tmp_path):
    # With these packages, it is the build that `cargo test` has made.
    packages = ["-p", "rewarm", "-p", "rewarm-cli", "-p", "rewarm-ffi"]
    build = ["cargo", "build", *packages, "--example", "restore"]
    built = subprocess.check_output([*build, "--message-format=json"], cwd=ROOT)
    (program,) = filter(None, (json.loads(line).get("executable") for line in built.splitlines()))
    assert subprocess.check_output([program, tmp_path], text=True) == RESTORED


def save_model(path, seed):
    import tokenizers
    import torch
    import transformers

    words = tokenizers.models.WordLevel({str(number): number for number in range(128)}, "0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(path)
    config = transformers.LlamaConfig(
        vocab_size=128,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        # Large weights make the answer depend on every block.
        initializer_range=0.3,
        eos_token_id=None,
    )
    torch.manual_seed(seed)
    transformers.LlamaForCausalLM(config).save_pretrained(path)


def test_a_transformers_cache(tmp_path, monkeypatch, capsys):
    def run(words):
        arguments = [tmp_path / "store", "--model", tmp_path / "model", "--prompt", " ".join(words)]
        monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments)])
        runpy.run_path(ROOT / "examples" / "transformers_cache.py", run_name="__main__")
        return capsys.readouterr().out.splitlines()

    save_model(tmp_path / "model", seed=0)
    words = [str(number) for number in range(3, 103)]
    restored, answer = run(words)
    assert restored == "Restored 0 of 100 tokens" and len(set(answer.split())) > 3
    assert run(words) == ["Restored 96 of 100 tokens", answer]
    assert run(words[:40] + words[:24])[0] == "Restored 32 of 64 tokens"
    assert run(words[:5])[0] == "Restored 0 of 5 tokens"
    save_model(tmp_path / "model", seed=1)
    assert run(words)[0] == "Restored 0 of 100 tokens"
