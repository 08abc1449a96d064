"""Stands in for `vllm serve`, and starts in milliseconds.

Files in the folder `$STAND_IN` steer it, and it notes what happens in that folder's `events`.
"""

import argparse
import hashlib
import json
import os
import select
import signal
import socketserver
import sys
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path

FOLDER = Path(os.environ["STAND_IN"])


def note(event, **facts):
    with (FOLDER / "events").open("a") as events:
        events.write(json.dumps({"event": event, **facts}) + "\n")


def told(name):
    return (FOLDER / name).exists()


def wait_while(name):
    while told(name):
        time.sleep(0.01)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        pieces = []
        while size := int(self.rfile.readline() or "0", 16):
            pieces.append(self.rfile.read(size + 2)[:-2])
        return b"".join(pieces)

    def reply(self, text, status=200):
        self.send_response(status)
        self.send_header("Content-Length", len(text))
        self.send_header("Set-Cookie", "a=1")
        self.send_header("Set-Cookie", "b=2")
        self.end_headers()
        self.wfile.write(text.encode())

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def stream(self, route):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.chunk(b"first\n")
        while route == "flood":
            self.chunk(bytes(1 << 16))
        self.think()
        self.chunk(b"last\n")
        self.chunk(b"")

    def think(self):
        note("thinking")
        while not told("finish"):
            if select.select([self.connection], [], [], 0.01)[0]:
                raise ConnectionError

    def answer(self):
        route, body = self.path.split("?")[0].rsplit("/")[-1], self.body()
        if route == "health":
            self.reply("")
        elif route == "models":
            self.reply(json.dumps({"data": [{"id": "as vLLM lists it"}]}))
        elif route == "metrics":
            note("scraped", is_busy=(is_busy := told("busy")))
            if told("swamped"):
                raise ConnectionError
            self.reply(f'vllm:num_requests_running{{engine="0"}} {float(is_busy)}\n')
        elif route == "version":
            self.reply('{"version": "0"}')
        elif route in ("stream", "flood"):
            self.stream(route)
        elif route == "think":
            self.think()
            self.reply("thought")
        elif route == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        elif route == "realtime":
            self.send_response(101)
            self.send_header("Connection", self.headers["Connection"])
            self.send_header("Upgrade", self.headers["Upgrade"])
            self.end_headers()
            while data := self.rfile.read1():
                self.wfile.write(data.upper())
            raise ConnectionError
        else:
            note("echo")
            digest = hashlib.sha256(body).hexdigest()
            self.reply(json.dumps([self.command, self.path, dict(self.headers), digest]), 201)

    def do_GET(self):
        try:
            self.answer()
        except ConnectionError:
            self.close_connection = True
            note("hung up")

    do_POST = do_PUT = do_GET


class Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 128


def start_engine():
    """A child that leaves our session, and does not end when we do."""
    if (pid := os.fork()) == 0:
        os.setsid()
        while FOLDER.exists() and not told("test is over"):
            time.sleep(0.1)
        os._exit(0)
    return pid


def compile_something():
    """Returns what earlier runs compiled."""
    if "VLLM_CACHE_ROOT" not in os.environ:
        return None
    cache = Path(os.environ["VLLM_CACHE_ROOT"], "kernels")
    found = sorted(path.read_text() for path in cache.glob("*.so"))
    cache.mkdir(parents=True, exist_ok=True)
    if told("compile"):
        name = (FOLDER / "compile").read_text()
        (cache / f"{name}.so").write_text(name)
    return found


def stop(*_):
    wait_while("slow stop")
    os._exit(0)


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--uds")
    path = parser.parse_known_args()[0].uds
    if told("stubborn"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    engine = start_engine()
    if not told("stubborn"):
        signal.signal(signal.SIGTERM, stop)
    found, pids = compile_something(), [os.getppid(), os.getpid(), engine]
    note("start", arguments=sys.argv[1:], environment=dict(os.environ), pids=pids, found=found)
    if told("fail") or "poison" in (found or ()):
        os._exit(int((FOLDER / "fail").read_text()) if told("fail") else 1)
    while path is None:
        time.sleep(0.1)
    server = Server(path, Handler, bind_and_activate=False)
    server.server_bind()
    wait_while("hold")
    server.server_activate()
    server.serve_forever()


main()
