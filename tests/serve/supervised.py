"""`rewarm serve` over the stand-in for vLLM."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import psutil
from command import WITH_ANY_VLLM
from prometheus_client.parser import text_string_to_metric_families
from waiting import PATIENCE_SECONDS, until


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def install_stand_in(folder):
    folder.mkdir(exist_ok=True)
    source = Path(__file__).with_name("stand_in.py").read_text()
    (folder / "vllm").write_text(f"#!{sys.executable} -S\n{source}")
    (folder / "vllm").chmod(0o755)


class Supervised:
    def __init__(self, folder, programs, flags, env):
        self.folder, self.tls = folder, None
        with (folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [*WITH_ANY_VLLM, "serve", *map(str, flags)],
                env=os.environ | {"PATH": str(programs), "STAND_IN": str(folder)} | env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def close(self):
        (self.folder / "finish").touch()
        (self.folder / "slow stop").unlink(missing_ok=True)
        self.process.terminate()
        self.wait()
        (self.folder / "test is over").touch()
        print(self.log)

    def wait(self):
        return self.process.wait(PATIENCE_SECONDS)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def port(self):
        def announced():
            assert self.process.poll() is None, self.log
            return re.search(r"listening on .*:(\d+)\n", self.log)

        return int(until(announced)[1])

    def tell(self, name, text=""):
        (self.folder / name).write_text(text)

    def untell(self, name):
        (self.folder / name).unlink()

    def events(self, name):
        path = self.folder / "events"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == name]

    def survivors(self):
        """The processes of all runs that are still there."""
        return [pid for run in self.events("start") for pid in run["pids"] if is_running(pid)]

    def connect(self):
        raw = socket.create_connection(("127.0.0.1", self.port), PATIENCE_SECONDS)
        return self.tls.wrap_socket(raw, server_hostname="localhost") if self.tls else raw

    def send(self, path, body=b"{}", method="POST", key=None, headers=None):
        """Sends a request, and returns its connection."""
        connection = http.client.HTTPConnection("localhost")
        connection.sock = self.connect()
        headers = (headers or {}) | ({"Authorization": f"Bearer {key}"} if key else {})
        connection.request(method, path, body, headers)
        return connection

    def post(self, path, *arguments, **options):
        with contextlib.closing(self.send(path, *arguments, **options)) as connection:
            answer = connection.getresponse()
            answer.text = answer.read().decode()
            return answer

    def get(self, path, **options):
        return self.post(path, None, **{"method": "GET"} | options)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        [found] = [it for it in samples if (it.name, it.labels) == (f"rewarm_serve_{name}", labels)]
        return found.value

    def probes(self):
        return [self.get(path).status for path in ("/startupz", "/readyz", "/livez")]

    def reach(self, state):
        until(lambda: self.metric("state", state=state))
        return self
