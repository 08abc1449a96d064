"""A link to a server that misbehaves on request."""

import contextlib
import math
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, Self

from .stores import KEYS

_THROTTLE_BYTES = 32 << 10


class Proxy:
    """Relays HTTP to a server, and can delay, throttle, refuse or cut its requests."""

    def __init__(self, host: str, port: int, wrap: Callable[[socket.socket], Any] | None = None):
        self.delay_seconds = 0.0
        self.bytes_per_second: float | None = None
        """The limit on all answers together."""
        self._link_free_at, self._link_lock = 0.0, threading.Lock()
        self.answer: bytes | None = None
        """Sent in place of the server's answers."""
        self.stalls = 0
        """This many large answers stop partway."""
        self.requests: list[bytes] = []
        self.arrivals: list[float] = []
        self._server, self._wrap = (host, port), wrap
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=128)
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def refuse(self, status: str, code: str) -> None:
        body = f"<Error><Code>{code}</Code><Token>{KEYS['AWS_SECRET_ACCESS_KEY']}</Token></Error>"
        head = f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        self.answer = (head + body).encode()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with contextlib.suppress(OSError), self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        """One request at a time, each side's body by its `Content-Length` or in chunks."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            client = stack.enter_context(self._wrap(client) if self._wrap else client)
            server = stack.enter_context(socket.create_connection(self._server))
            for side in (client, server):
                side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            asks, answers = (stack.enter_context(side.makefile("rb")) for side in (client, server))
            while head := _head(asks):
                self.requests.append(head)
                self.arrivals.append(time.monotonic())
                time.sleep(self.delay_seconds)
                if answer := self.answer:
                    asks.read(_length(head))
                    return client.sendall(answer)
                _relay(head, asks, server, _length(head))
                reply = _head(answers)
                length = 0 if head.startswith(b"HEAD") else _length(reply)
                if length > 1 << 20 and self.stalls > 0:
                    self.stalls -= 1
                    _relay(reply, answers, client, length // 2)
                    asks.read()
                    return None
                while self.bytes_per_second and length > 0:
                    part = min(length, _THROTTLE_BYTES)
                    self._await_link(part)
                    _relay(reply, answers, client, part)
                    reply, length = b"", length - part
                _relay(reply, answers, client, length)
        return None

    def _await_link(self, size_bytes: int) -> None:
        with self._link_lock:
            start = max(self._link_free_at, time.monotonic())
            end = self._link_free_at = start + size_bytes / (self.bytes_per_second or math.inf)
        time.sleep(max(0, end - time.monotonic()))


def _head(stream: Any) -> bytes:
    lines = iter(stream.readline, b"\r\n")
    head = b""
    for line in lines:
        if not line:
            return b""
        head += line
    return head + b"\r\n"


def _length(head: bytes) -> int:
    _, found, rest = head.lower().partition(b"\r\ncontent-length:")
    return int(rest.split()[0]) if found else 0


def _relay(head: bytes, source: Any, target: socket.socket, length: int) -> None:
    target.sendall(head)
    while length > 0 and (chunk := source.read1(min(length, 1 << 20))):
        target.sendall(chunk)
        length -= len(chunk)
    while b"transfer-encoding: chunked" in head.lower() and (line := source.readline()):
        target.sendall(line + source.read(int(line, 16) + 2))
        if int(line, 16) == 0:
            return
