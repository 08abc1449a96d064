"""From zero to the first token of a long chat, with the model in S3 behind a shaped link.

It needs root for the link, and `runai-model-streamer[s3]`, with which plain vLLM reads the model.
Each side is timed once, from its launch or the request that wakes it. The phases are read off
vLLM's log.
"""

import argparse
import concurrent.futures
import importlib.util
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import boto3
import openai
from botocore.config import Config
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

sys.path.append(str(Path(__file__).parents[1] / "tools"))
import servers
from link import shaped_link
from vllm_server import REWARM, VLLM, Server

HISTORY_TOKENS = 4096
MODEL_URL, REMOTE_URL = (f"s3://{servers.BUCKET}/{name}" for name in ("model", "tier"))
# Each phase ends when vLLM logs this. The last, `first_token`, ends at the client.
PHASES = {
    "imports": "non-default args",
    "engine_processes": "Loading model from scratch|Starting to load model",
    "weights": "Model loading took",
    "compile_and_warm_up": "init engine",
    "http_server": "Application startup complete",
}

Chat = list[dict[str, str]]


def make_history(folder: Path) -> Chat:
    """Turns that end with the user's, and are a little longer than `HISTORY_TOKENS`."""
    tokenizer, choose, chat = AutoTokenizer.from_pretrained(folder), random.Random(0).choice, []
    things, places = ["kettle", "ladder", "violin", "atlas"], ["attic", "cellar", "shed", "hall"]
    while True:
        note = f"Note {len(chat) // 2}: the {choose(things)} is now in the {choose(places)}."
        chat.append({"role": "user", "content": note})
        if (
            len(tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False)))
            > HISTORY_TOKENS
        ):
            return chat
        chat.append({"role": "assistant", "content": "Noted."})


def ask(server: Server, chat: Chat) -> dict[str, object]:
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=3600)
    options = {"max_tokens": 8, "temperature": 0, "stream_options": {"include_usage": True}}
    stream = client.chat.completions.create(model=MODEL_URL, messages=chat, stream=True, **options)
    times, chunks = zip(*((time.monotonic(), chunk) for chunk in stream), strict=True)
    texts = [chunk.choices[0].delta.content or "" for chunk in chunks[:-1]]
    return {
        "first_token_at": next(at for at, text in zip(times, texts, strict=False) if text),
        "text": "".join(texts),
        "prompt_tokens": chunks[-1].usage.prompt_tokens,
        "cached_tokens": chunks[-1].usage.prompt_tokens_details.cached_tokens,
    }


def scrape(server: Server) -> str:
    with urllib.request.urlopen(f"{server.url}/metrics") as page:
        return page.read().decode()


def timed(server: Server, began: float, answer: concurrent.futures.Future) -> dict[str, object]:
    ends: dict[str, float] = {}
    while not answer.done():
        time.sleep(0.05)
        log = server.log
        for phase, line in PHASES.items():
            if phase not in ends and re.search(line, log):
                ends[phase] = time.monotonic()
    result = answer.result()
    ends["first_token"] = result.pop("first_token_at")
    starts = [began, *ends.values()]
    phases = {name: round(end - starts[at], 2) for at, (name, end) in enumerate(ends.items())}
    return {"seconds": round(ends["first_token"] - began, 2), "phases": phases, **result}


class Contest:
    def __init__(self, scratch: Path, history: Chat, flags: list[str]) -> None:
        self.scratch, self.history, self.flags = scratch, history, flags
        question = {"role": "user", "content": "Where is the violin now?"}
        self.chat = [*history, {"role": "assistant", "content": "Noted."}, question]
        self.pool = concurrent.futures.ThreadPoolExecutor(1)

    def home(self, name: str) -> dict[str, str]:
        """All of a host's caches, as far as they are not in a store."""
        (folder := self.scratch / name).mkdir(exist_ok=True)
        return {name: str(folder) for name in ("HOME", "XDG_CACHE_HOME", "TMPDIR")}

    def plain(self) -> dict[str, object]:
        command = [*VLLM, MODEL_URL, "--load-format", "runai_streamer", *self.flags]
        began = time.monotonic()
        with Server(command, self.home("plain")) as server:
            answer = self.pool.submit(lambda: ask(server.wait_until_ready(), self.chat))
            return timed(server, began, answer) | {"log": server.log}

    def ours(self, chat: Chat) -> dict[str, object]:
        command = [*REWARM, MODEL_URL, *self.flags, "--dir", self.scratch / "store"]
        command += ["--disk", "32GiB", "--remote", REMOTE_URL, "--compile-cache", "shared"]
        command += ["--idle-timeout", "5m", "--start-asleep"]
        command += ["--queue-timeout", "1h", "--grace-period", "10m"]
        with Server(command, self.home("ours") | {"REWARM_COMPILE_CACHE_SECRET": "a"}) as server:
            try:
                server.wait_until_ready()
                result = timed(server, time.monotonic(), self.pool.submit(ask, server, chat))
                found = re.findall(r'wake_phase_seconds{phase="(\w+)"} (.*)', scrape(server))
                result["own_phases"] = {name: round(float(it), 2) for name, it in found}
            except openai.APIError as error:
                raise RuntimeError(server.log[-8000:]) from error
            finally:
                status = server.stop()
            assert status == 0, server.log
            return result | {"log": server.log}

    def prepare(self) -> None:
        """The chat so far, and a copy of the weights on the remote."""
        self.ours(self.history)
        pull = [*REWARM[:-1], "pull", MODEL_URL, "--push", "--remote", REMOTE_URL, "--dram", "0"]
        pull += ["--dir", str(self.scratch / "store"), "--disk", "32GiB"]
        subprocess.run(pull, check=True)

    def measure(self, side: str) -> dict[str, object]:
        if side == "rewarm_new_host":
            for name in ("store", "ours"):
                shutil.rmtree(self.scratch / name)
        os.sync()
        return self.ours(self.chat) if side.startswith("rewarm") else self.plain()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--dir", type=Path, default=Path(), help="on the drive to test")
    parser.add_argument("--gigabits", type=float, default=1)
    parser.add_argument("--json", type=Path, default=Path("wake.json"), help="logs go beside it")
    arguments, flags = parser.parse_known_args()
    if importlib.util.find_spec("runai_model_streamer_s3") is None:
        parser.error("plain vLLM needs this: pip install 'runai-model-streamer[s3]'")
    flags += ["--max-model-len", "4608", "--max-num-batched-tokens", "512"]
    flags += ["--kv-cache-memory-bytes", str(1 << 30), "--gpu-memory-utilization", "0.2"]
    patterns = ["model*.safetensors", "*.json", "*.txt"]
    folder = Path(snapshot_download(arguments.model, allow_patterns=patterns))
    files = [file for pattern in patterns for file in folder.glob(pattern)]
    # Every side gets Python's bytecode, as from a well-made image.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # Importing PyTorch has set this, and all sides would share that cache.
    os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)
    with (
        tempfile.TemporaryDirectory(prefix="wake-", dir=arguments.dir) as scratch,
        shaped_link(None) as far,
        servers.S3(far.address, far.launcher) as s3,
    ):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(s3.environment(), RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0")
        # A new SeaweedFS refuses uploads now and then while it adds volumes.
        client = boto3.client("s3", config=Config(retries={"max_attempts": 10}, proxies={}))
        for file in files:
            client.upload_file(str(file), servers.BUCKET, f"model/{file.name}")
        contest = Contest(Path(scratch).resolve(), make_history(folder), flags)
        contest.prepare()
        far.shape(arguments.gigabits)
        sides: dict[str, dict[str, object]] = {}
        report = {"model": arguments.model, "gigabits": arguments.gigabits, "flags": flags}
        report |= {"model_bytes": sum(file.stat().st_size for file in files), "sides": sides}
        for side in ("rewarm_same_host", "rewarm_new_host", "plain_new_host", "plain_same_host"):
            sides[side] = contest.measure(side)
            arguments.json.with_suffix(f".{side}.log").write_text(str(sides[side].pop("log")))
            arguments.json.write_text(json.dumps(report, indent=2))
            print(side, sides[side], flush=True)
    for host in ("same_host", "new_host"):
        ratio = sides[f"plain_{host}"]["seconds"] / sides[f"rewarm_{host}"]["seconds"]
        print(f"{host}: {ratio:.2f} times sooner than plain vLLM")


if __name__ == "__main__":
    main()
