"""A server's process, and ports for it."""

import contextlib
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self

_START_SECONDS = 120


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


class Process:
    """A server in a scratch directory. Leaving its `with` block kills it and removes that."""

    def __init__(self, host: str) -> None:
        self.host = host
        self._scratch = tempfile.TemporaryDirectory(prefix="rewarm-server-")
        self.dir = Path(self._scratch.name)

    def _launch(self, command: Sequence[object], check: Callable[[], object]) -> None:
        with (self.dir / "log").open("wb") as log:
            words = [str(word) for word in command]
            self._process = subprocess.Popen(words, cwd=self.dir, stdout=log, stderr=log)
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(Exception):
                check()
                return
            time.sleep(0.1)
        output = (self.dir / "log").read_text()[-4000:]
        self.__exit__()
        raise RuntimeError(f"{words} did not start:\n{output}")

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """While this lasts the server accepts connections and answers nothing."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        self._scratch.cleanup()
