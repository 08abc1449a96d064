"""Runs a vLLM server on the loopback address, for the demo, the benchmark and the tests."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import psutil
from servers import free_ports

import rewarm

REWARM = (sys.executable, "-m", "rewarm", "serve")
VLLM = (sys.executable, "-m", "vllm.entrypoints.cli.main", "serve")
# Given outright, since by default a store keeps nothing on a file system that is 80% full.
DISK_BYTES = 8 << 30

_START_TIMEOUT_SECONDS = 900
_REQUEST_TIMEOUT_SECONDS = 600
_WRITE_TIMEOUT_SECONDS = 30
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Answer:
    """A greedy completion."""

    text: str
    tokens: list[int]
    cached_tokens: int
    first_token_seconds: float


class Server:
    """A server that has been launched. Leaving its `with` block kills it."""

    def __init__(self, command: Sequence[object], env: Mapping[str, str] | None = None) -> None:
        [port] = free_ports(1)
        self.url = f"http://127.0.0.1:{port}"
        self._scratch = tempfile.TemporaryDirectory(prefix="rewarm-")
        self._log = Path(self._scratch.name, "log")
        quiet_and_local = {
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "TMPDIR": self._scratch.name,
            "REWARM_COMPILE_CACHE": "off",  # Each new store would compile anew.
        }
        flags = ["--host", "127.0.0.1", "--port", port, "--enable-prompt-tokens-details"]
        self._process = self._launch(
            [str(word) for word in (*command, *flags)],
            {**os.environ, **quiet_and_local, **(env or {})},
        )

    def _launch(self, command: list[str], env: dict[str, str]) -> subprocess.Popen[bytes]:
        with self._log.open("wb") as log:
            return subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._scratch.cleanup()

    @property
    def log(self) -> str:
        """All that the server has printed."""
        return self._log.read_text(errors="replace")

    def wait_until_ready(self) -> Self:
        """Raises with the end of the log if the server does not come up."""
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), self._open("/health"):
                return self
            time.sleep(0.2)
        raise RuntimeError(f"vLLM did not start:\n{self.log[-8000:]}")

    @property
    def process(self) -> psutil.Process:
        """The process that was launched."""
        return psutil.Process(self._process.pid)

    def stop(self) -> int:
        """Sends SIGTERM, and returns the exit status."""
        self._process.terminate()
        return self._process.wait(_START_TIMEOUT_SECONDS)

    def kill(self) -> None:
        """Sends SIGKILL to the server's processes."""
        kill_group(self._process)

    def post(
        self,
        path: str,
        body: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Any:
        """The JSON reply to a request, if it has one."""
        with self._open(path, body or {}, headers) as reply:
            return json.loads(reply.read() or "null")

    def metric(self, name: str) -> float:
        """The sum of a metric's series."""
        with self._open("/metrics") as reply:
            series = [line.decode() for line in reply if line.startswith(f"{name}{{".encode())]
        return sum(float(line.rpartition(" ")[2]) for line in series)

    def complete(self, prompt: Sequence[int], max_tokens: int = 16, **options: Any) -> Answer:
        """Streams an answer, and times its first token."""
        body = {
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_token_ids": True,
            **options,
        }
        events, times = [], []
        start = time.perf_counter()
        with self._open("/v1/completions", body) as reply:
            for line in reply:
                if line.startswith(b"data: {"):
                    times.append(time.perf_counter() - start)
                    events.append(json.loads(line.removeprefix(b"data: ")))
        if not events or any("error" in event for event in events):
            raise RuntimeError(f"the request failed: {events[-1:]}\n{self.log[-8000:]}")
        choices = [choice for event in events for choice in event["choices"]]
        return Answer(
            text="".join(choice["text"] for choice in choices),
            tokens=[token for choice in choices for token in choice["token_ids"]],
            cached_tokens=events[-1]["usage"]["prompt_tokens_details"]["cached_tokens"],
            first_token_seconds=times[0],
        )

    def _open(
        self,
        path: str,
        body: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Any:
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **(headers or {})}
        request = urllib.request.Request(self.url + path, data, headers)
        return _direct.open(request, timeout=_REQUEST_TIMEOUT_SECONDS)


def kill_group(leader: subprocess.Popen[bytes]) -> None:
    """Sends SIGKILL to a process group, and removes the shared memory files that it had."""
    members, shared_inodes = [], set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getpgid(process.pid) == leader.pid:
                members.append(process)
                shared_inodes |= _shared_memory_inodes(process.pid)
    if members:
        os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()
    for process in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                time.sleep(0.01)
    for entry in list(os.scandir("/dev/shm")):
        if entry.inode() in shared_inodes:
            Path(entry).unlink(missing_ok=True)


def wait_until_on_disk(store_dir: Path, tokens: int) -> None:
    """Waits until each rank has `tokens` on disk: a server writes in the background."""
    deadline = time.monotonic() + _WRITE_TIMEOUT_SECONDS
    with rewarm.Store(store_dir, hbm=0, dram=0, disk=DISK_BYTES) as store:
        while True:
            of_kv = [it for it in store.namespaces() if "block_size" in it["info"]]
            held = [it["blocks"] * int(it["info"]["block_size"]) for it in of_kv]
            if min(held, default=0) >= tokens:
                return
            if time.monotonic() > deadline:
                raise RuntimeError(f"{store_dir} holds {held} tokens, not {tokens}")
            time.sleep(0.05)


def _shared_memory_inodes(pid: int) -> set[int]:
    """By inode, because a semaphore is mapped under a name that it no longer has."""
    regions = (line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines())
    return {int(it[4]) for it in regions if len(it) > 5 and it[5].startswith("/dev/shm/")}
