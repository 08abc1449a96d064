"""`rewarm serve --idle-timeout` with real vLLM and the `openai` client."""

import concurrent.futures
import contextlib
import http.client
import os
import re
import shutil
import sys
import time
import urllib.request
from pathlib import Path

import openai
import psutil
import pytest
import tokenizers
import transformers
from command import WITH_ANY_VLLM
from prometheus_client.parser import text_string_to_metric_families
from tiny_models import VOCABULARY
from vllm_server import Server

KEY = "a-key-for-no-log"
# vLLM's own command, but its processes fork and do not each repeat the imports.
VLLM = """
import preloaded
from vllm import envs
from vllm.entrypoints.cli.main import main
envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"
main()
"""


@pytest.fixture
def chat_model(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    words = tokenizers.models.WordLevel({f"w{it}": it for it in range(VOCABULARY)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    tokenizer.chat_template = "{% for it in messages %}{{ it.content }} w3 {% endfor %}"
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def server(chat_model, tmp_path, store_dir):
    (tmp_path / "vllm").write_text(f"#!{sys.executable}{VLLM}")
    (tmp_path / "vllm").chmod(0o755)
    command = [*WITH_ANY_VLLM, "serve", chat_model, "--served-model-name", "m"]
    command += ["--idle-timeout", "1s", "--start-asleep", "--api-key", "another", KEY]
    command += ["--queue-timeout", "10m", "--client-timeout", "10m", "--grace-period", "5m"]
    command += ["--dir", store_dir, "--dram", "64MiB", "--remote", f"file://{tmp_path}/remote"]
    command += ["--enforce-eager", "--dtype", "float32", "--kv-cache-memory-bytes", 32 << 20]
    command += ["--gpu-memory-utilization", 0.1]
    env = {
        "PATH": os.pathsep.join([str(tmp_path), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), os.getenv("PYTHONPATH", "")]),
        "REWARM_COMPILE_CACHE": "local",
    }
    with Server(command, env) as server:
        try:
            yield server.wait_until_ready()
        finally:
            server.stop()
            print(server.log)


def scrape(server):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{server.url}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    return {(it.name, *it.labels.values()): it.value for of in families for it in of.samples}


@contextlib.contextmanager
def kept_awake(server):
    """A request whose body is still to come, so that a busy machine causes no early sleep."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request(
        "POST", "/tokenize", b"{", {"Authorization": f"Bearer {KEY}", "Content-Length": 9}
    )
    with contextlib.closing(connection):
        yield


def pools_made_by(pids):
    rows = [line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
    return [row for row in rows if int(row[4]) in pids]


def test_a_chat_goes_idle_and_is_restored_by_one_start_for_twenty_requests(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)

    def ask(messages, **options):
        options |= {"max_tokens": 8, "temperature": 0, "extra_body": {"ignore_eos": True}}
        return client.chat.completions.create(model="m", messages=messages, **options)

    def turn(number):
        return {
            "role": "user",
            "content": " ".join(f"w{(it * number) % 499 + 4}" for it in range(200)),
        }

    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").chat.completions.create(model="m", messages=[turn(1)])
    assert [model.id for model in client.models.list()] == ["m"]
    assert scrape(server)["rewarm_serve_starts_total",] == 0

    chat = []
    with kept_awake(server):
        for number in (1, 2, 3):
            chat.append(turn(number))
            last = ask(chat)
            chat.append({"role": "assistant", "content": last.choices[0].message.content})
        family = server.process.children(recursive=True)
        assert len(family) >= 3 and pools_made_by({it.pid for it in family})
    while not scrape(server)["rewarm_serve_state", "asleep"]:
        time.sleep(0.1)
    assert not [it for it in family if it.is_running()] and not server.process.children()
    assert not pools_made_by({it.pid for it in family})
    assert server.process.memory_info().rss < 64 << 20
    assert client.models.list().data[0].max_model_len == 2048
    assert scrape(server)["rewarm_serve_unclean_stops_total",] == 0

    with concurrent.futures.ThreadPoolExecutor(20) as pool:
        answers = pool.map(ask, [[{"role": "user", "content": f"w{it}"}] for it in range(4, 24)])
        with kept_awake(server):
            assert [it.usage.completion_tokens for it in answers] == [8] * 20
            restored = ask([*chat, turn(4)]).usage
            stream = ask([turn(1)], stream=True)
            assert list(stream)[-1].choices[0].finish_reason
            metrics, family = scrape(server), server.process.children(recursive=True)
    assert restored.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens // 128 * 128 > 0
    assert metrics["rewarm_serve_starts_total",] == 2
    assert metrics["rewarm_serve_compile_cache_restored",] == 1

    deploy = Path(__file__).parents[2] / "deploy" / "components" / "monitoring"
    for file in ("alerts.yaml", "dashboard.json"):
        named = set(re.findall(r"\b(?:rewarm_serve_|vllm:)\w+", (deploy / file).read_text()))
        assert named and not named - {key[0] for key in metrics}

    assert server.stop() == 0
    assert not psutil.wait_procs(family, timeout=0)[1]
    assert KEY not in server.log
