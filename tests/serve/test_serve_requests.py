"""What the proxy does with each request."""

import contextlib
import hashlib
import itertools
import json
import random
import socket
import stat
from pathlib import Path

import pytest
from waiting import until


def test_requests_that_arrive_together_cause_one_start(serve):
    server = serve("--start-asleep", told={"hold": ""})
    waiting = [server.send("/v1/echo", b"%d" % number) for number in range(20)]
    until(lambda: server.metric("queued_requests") == 20)
    assert server.probes() == [200, 200, 200]
    server.untell("hold")
    digests = [json.load(connection.getresponse())[3] for connection in waiting]
    assert digests == [hashlib.sha256(b"%d" % number).hexdigest() for number in range(20)]
    assert len(server.events("start")) == server.metric("wake_seconds_count") == 1
    assert server.metric("queue_wait_seconds_count") == server.metric("requests_total") == 20
    phases = [server.metric("wake_phase_seconds", phase=it) for it in ("prepare", "engine")]
    assert min(phases) > 0 and sum(phases) <= server.metric("wake_seconds_sum")


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_large_request_and_its_answer_pass_unchanged(serve, is_chunked):
    server, body = serve("--start-asleep"), random.Random(0).randbytes(40 << 20)
    pieces = (body[at : at + 100_000] for at in range(0, len(body), 100_000))
    path, headers = "/v1/a%20b/../echo?x=%2F&y", {"X-Request-Id": "é ; 1"}
    answer = server.post(path, pieces if is_chunked else body, "PUT", headers=headers)
    method, seen_path, seen, digest = json.loads(answer.text)
    assert (method, seen_path, digest) == ("PUT", path, hashlib.sha256(body).hexdigest())
    length = {"transfer-encoding": "chunked"} if is_chunked else {"content-length": str(len(body))}
    sent = {"host": "localhost", "accept-encoding": "identity", "x-request-id": "é ; 1"}
    assert seen == sent | length
    assert (answer.status, answer.headers.get_all("Set-Cookie")) == (201, ["a=1", "b=2"])


def test_a_stream_arrives_piece_by_piece_and_its_connection_is_used_again(serve):
    server = serve()
    connection = server.send("/v1/stream")
    answer = connection.getresponse()
    assert answer.readline() == b"first\n"
    server.tell("finish")
    assert answer.read() == b"last\n"
    connection.request("POST", "/v1/echo")
    assert connection.getresponse().status == 201


@pytest.mark.parametrize("path", ["/v1/stream", "/v1/think"])
def test_a_client_that_leaves_cancels_its_request(serve, path):
    server = serve()
    connection = server.send(path)
    until(lambda: server.events("thinking"))
    connection.close()
    until(lambda: server.events("hung up") and server.metric("active_requests") == 0)


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(serve):
    server = serve("--queue_size=2", told={"hold": ""})
    staying, leaving = server.send("/v1/echo"), server.send("/v1/echo", bytes(500_000))
    until(lambda: server.metric("queued_requests") == 2)
    refused = server.post("/v1/echo")
    assert refused.status == 503 and 1 <= int(refused.headers["Retry-After"]) <= 60
    assert json.loads(refused.text)["error"]["type"] == "queue_full"
    leaving.close()
    until(lambda: server.metric("queued_requests") == 1)
    server.untell("hold")
    assert staying.getresponse().status == 201
    assert len(server.events("echo")) == server.metric("requests_total") == 1


@pytest.mark.parametrize("size_bytes", [2, 40 << 20])
def test_a_request_past_its_deadline_is_told_when_to_return(serve, size_bytes):
    server = serve(told={"hold": ""}, env={"REWARM_QUEUE_TIMEOUT": "0.2"})
    refused = server.post("/v1/echo", bytes(size_bytes))
    assert refused.status == 503 and int(refused.headers["Retry-After"]) >= 1
    assert server.metric("refused_requests_total", reason="queue_timeout") == 1


def test_listings_probes_and_metrics_never_wake_it(serve):
    names = ["a", 'b "c"']
    server = serve("--start-asleep", "--served-model-name", *names, "--root-path=/llm", idle=0.1)
    paths = ["/health", "/ping", "/health_generate", "/load", "/metrics", "/v1/models/?x"]
    for root in ("", "/llm"):
        assert {server.get(root + path).status for path in paths} == {200}
    assert server.post("/ping").status == 200
    assert server.get("/").status == 404
    assert [card["id"] for card in json.loads(server.get("/v1/models").text)["data"]] == names
    assert server.metric("starts_total") == 0

    assert server.post("/llm/v1/echo").status == 201
    until(lambda: [server.get(path) for path in paths] and server.metric("state", state="asleep"))
    assert "as vLLM lists it" in server.get("/v1/models").text
    assert json.loads(server.get("/version").text) == {"version": "0"}
    assert server.metric("starts_total") == 1


@pytest.mark.parametrize("source", ["flag", "short flag", "file", "variable"])
def test_only_a_key_wakes_it(serve, tmp_path, source):
    (tmp_path / "vllm.yml").write_text("api_key:\n  - other\n  - 'hush: 1'  # ours\n")
    flags = {
        "flag": ["--api-key", "other", "hush: 1"],
        "short flag": ["--api_k=hush: 1"],
        "file": ["--config", tmp_path / "vllm.yml"],
        "variable": [],
    }[source]
    variable = "hush: 1" if source == "variable" else "overridden"
    server = serve(*flags, "--start-asleep", env={"VLLM_API_KEY": variable, "REWARM_LOG": "trace"})
    for key in (None, "hush", "hush: 12", "overridden"):
        for path in ("/v1/echo", "/%761/echo", "//v1/echo", "/invocations", "/v1/models"):
            assert server.post(path, key=key).status == 401
    assert server.get("/health").status == server.get("/v1/models", key="hush: 1").status == 200
    assert server.metric("starts_total") == 0

    assert server.post("/v1/echo", headers={"authorization": "bearer hush: 1"}).status == 201
    assert server.post("/v1/echo").status == 401
    assert server.post("/tokenize").status == 201, "vLLM asks for no key here"
    assert "hush" not in server.log


def test_requests_with_no_key_do_not_keep_it_awake(serve):
    server = serve("--api-key", "hush", "--start-asleep", idle="1s")
    assert server.post("/v1/echo", key="hush").status == 201

    def is_refused():
        with contextlib.suppress(OSError):
            return server.post("/tokenize").status == 401

    until(is_refused)


def test_vllm_listens_where_no_other_user_can_reach_it(serve, tmp_path):
    (config := tmp_path / "vllm.yaml").write_text("api-key: hush\n")
    server = serve("--config", config).reach("awake")
    arguments = server.events("start")[0]["arguments"]
    given = dict(itertools.pairwise(arguments))
    assert stat.S_IMODE(Path(given["--uds"]).parent.stat().st_mode) == 0o700
    assert given["--port"] == "0" and "hush" not in str(arguments)
    config.write_text("api-key: changed\n")
    assert Path(given["--config"]).read_text() == "api-key: hush\n"


def test_a_browser_gets_its_preflight_without_a_wake(serve):
    server = serve("--start-asleep", "--api-key=k", "--allowed-origins", '["https://a.example"]')
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-a, x-b"}
    answers = [
        server.get("/v1/echo", method="OPTIONS", headers=asked | {"Origin": origin})
        for origin in ("https://a.example", "https://b.example")
    ]
    origins = [(it.status, it.headers["Access-Control-Allow-Origin"]) for it in answers]
    assert origins == [(200, "https://a.example"), (400, None)]
    assert answers[0].headers["Access-Control-Allow-Headers"] == "x-a, x-b"
    assert server.metric("starts_total") == 0


def test_a_websocket_wakes_it_and_counts_until_it_closes(serve):
    server = serve("--start-asleep", idle=0.1)
    with server.connect() as client, client.makefile("rb") as answers:
        client.sendall(b"GET /v1/realtime HTTP/1.1\r\nHost: x\r\n")
        client.sendall(b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
        head = b"".join(iter(answers.readline, b"\r\n")).lower()
        assert head.startswith(b"http/1.1 101") and b"upgrade: websocket" in head
        client.sendall(b"ping\n")
        assert answers.readline() == b"PING\n"
        assert server.metric("active_requests") == 1
    server.reach("asleep")


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"POST /v1/flood HTTP/1.1\r\nHost: x\r\n\r\n",
        b"POST /v1/echo HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\nhalf",
    ],
    ids=["stops reading", "stops sending"],
)
def test_a_stalled_client_cannot_keep_it_awake(serve, request_bytes):
    server = serve(
        "--client-timeout=1",
        "--start-asleep",
        idle=0.1,
        env={"VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "600"},
    )
    with server.connect() as client:
        client.sendall(request_bytes)
        until(lambda: "asleep" in server.log)


def test_an_old_client_and_a_garbled_one_get_their_answers(serve):
    server = serve(told={"finish": ""})
    for sent, start, end in [
        (b"GET /v1/stream HTTP/1.0\r\n\r\n", b"HTTP/1.0 200", b"\r\n\r\nfirst\nlast\n"),
        (b"\x16\x03\x01 hello\r\n\r\n", b"HTTP/1.1 400", b"\r\n\r\n"),
    ]:
        with server.connect() as client, client.makefile("rb") as answers:
            client.sendall(sent)
            answer = answers.read()
            assert answer.startswith(start) and answer.endswith(end), answer


def test_it_listens_on_a_socket_file_that_a_killed_server_left(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind("front.sock")
    server = serve("--uds", "front.sock")
    until(lambda: "listening on unix:front.sock" in server.log)
    assert serve("--uds", "front.sock").wait() == 2
    with socket.socket(socket.AF_UNIX) as client:
        client.connect("front.sock")
        client.sendall(b"POST /v1/echo HTTP/1.0\r\n\r\n")
        assert client.recv(12) == b"HTTP/1.0 201"
    server.close()
    assert not (tmp_path / "front.sock").exists()


@pytest.mark.parametrize(
    ("flags", "idle", "message"),
    [
        ([], "soon", "is not a time"),
        ([], "0", "or `never`"),
        (["--queue-size", 5], None, "--idle-timeout"),
        (["--port", "http"], "5m", '--port "http"'),
        (["--headless"], "5m", "--headless"),
        (["--grpc-port", 1], "5m", "--grpc-port"),
        (["--nnodes", 2], "5m", "other hosts"),
        (["--ssl-certfile", "absent.pem"], "5m", "absent.pem"),
        (["--allowed-origins", "*"], "5m", "JSON list"),
        (["--compile-cache", "shared"], None, "--remote"),
        (["--compile-cache", "shared", "--remote", "file:///absent"], None, "CACHE_SECRET"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(serve, flags, idle, message):
    server = serve(*flags, idle=idle)
    assert server.wait() == 2 and message in server.log
    assert not server.events("start")


def test_a_missing_vllm_is_named_before_the_first_request(serve, tmp_path):
    server = serve("--start-asleep", env={"PATH": str(tmp_path)})
    assert server.wait() == 2 and "no `vllm` on the PATH" in server.log


def test_a_port_in_use_is_named(serve):
    port = serve("--start-asleep").port
    second = serve("--port", port)
    assert second.wait() == 2 and f"cannot listen on 127.0.0.1, port {port}" in second.log
