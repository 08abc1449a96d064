"""When vLLM starts and stops, and that nothing of it is left."""

import fcntl
import http.client
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from supervised import is_running
from waiting import until

import rewarm

# Puts blocks that never reach the remote, because that is not there, and dies.
KILLED_WRITER = """
import os, sys, time, pathlib, rewarm
store = rewarm.Store(sys.argv[1], dram=0, disk="256MiB", remote=sys.argv[2])
store.namespace("kv").put([b"a", b"b"], [bytes(999)] * 2)
while not any(it.stat().st_size for it in pathlib.Path(sys.argv[1]).glob("*uploads*")):
    time.sleep(0.01)
os._exit(0)
"""


def test_it_sleeps_only_when_no_request_is_left_and_wakes_again(serve):
    server = serve("--start-asleep", idle="100ms", told={"busy": ""})
    answer = server.send("/v1/stream").getresponse()
    assert server.metric("active_requests") == 1
    server.tell("finish")
    assert answer.read() == b"first\nlast\n"
    # As for a background response: vLLM has work, and no connection waits for it.
    scrapes = len(server.events("scraped"))
    until(lambda: len(server.events("scraped")) >= scrapes + 2)
    assert len(server.survivors()) == 3
    server.untell("busy")
    server.reach("asleep")
    assert not server.survivors() and server.probes() == [200, 200, 200]
    assert server.post("/v1/echo").status == 201
    assert (server.metric("starts_total"), server.metric("unclean_stops_total")) == (2, 0)


def test_a_run_whose_adapters_were_changed_stays_awake(serve):
    server = serve("--start-asleep", idle="20ms", told={"busy": ""})
    assert server.post("/v1/load_lora_adapter").status == 201
    server.untell("busy")
    time.sleep(0.3)
    assert server.metric("state", state="awake") and "stays awake" in server.log
    assert server.post("/v1/crash").status == 502
    server.reach("asleep")


def test_background_responses_that_it_could_not_see_are_refused(serve):
    server = serve("--disable-log-stats", idle="5m", env={"VLLM_ENABLE_RESPONSES_API_STORE": "1"})
    assert server.wait() == 2 and "background responses" in server.log


def test_a_vllm_that_gives_no_metrics_is_not_taken_for_idle(serve):
    server = serve(idle="100ms", told={"swamped": ""})
    until(lambda: len(server.events("scraped")) >= 3 or "is idle" in server.log)
    assert len(server.survivors()) == 3 and "is idle" not in server.log
    server.untell("swamped")
    server.reach("asleep")


def test_a_request_during_a_stop_waits_for_the_next_run(serve):
    server = serve(idle=0.1, told={"slow stop": ""}).reach("stopping")
    waiting = server.send("/v1/echo")
    until(lambda: server.metric("queued_requests") == 1)
    assert len(server.events("start")) == 1
    server.untell("slow stop")
    assert waiting.getresponse().status == 201 and len(server.events("start")) == 2


def test_the_probes_tell_starting_serving_and_failing_apart(serve):
    server = serve(told={"hold": ""})
    assert server.probes() == [503, 503, 200] and server.get("/health").status == 503
    server.untell("hold")
    assert server.reach("awake").probes() == [200, 200, 200]
    assert "vllm:num_requests_running" in server.get("/metrics").text
    server.tell("hold")
    assert server.post("/v1/crash").status == 502
    until(lambda: len(server.events("start")) == 2)
    assert server.probes() == [200, 503, 200]


def test_a_crashed_vllm_is_restarted_after_ever_longer_pauses(serve):
    server = serve()
    answer = server.send("/v1/stream").getresponse()
    server.tell("fail", "1")
    os.kill(server.events("start")[0]["pids"][1], signal.SIGKILL)
    with pytest.raises(http.client.IncompleteRead):
        answer.read()
    until(lambda: server.metric("failures_total"))
    waiting = server.send("/v1/echo")
    until(lambda: server.metric("failures_total") >= 2)
    server.untell("fail")
    assert waiting.getresponse().status == 201
    assert re.findall(r"next start is in (\d+) s", server.log)[:2] == ["1", "2"]
    assert server.survivors() == server.events("start")[-1]["pids"]


@pytest.mark.parametrize(("status", "starts"), [("2", 1), ("1", 3)])
def test_a_vllm_that_never_comes_up_ends_the_command(serve, status, starts):
    server = serve(told={"fail": status})
    assert server.wait() == 2 and f"exited with status {status}" in server.log
    assert len(server.events("start")) == starts and not server.survivors()


def test_a_start_that_hangs_is_given_up(serve):
    server = serve("--start-timeout", "100ms", told={"hold": ""})
    assert server.wait() == 2 and "--start-timeout" in server.log
    assert not server.survivors()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_requests_finish_and_refuses_new_ones(serve, number):
    server = serve()
    answer = server.send("/v1/stream").getresponse()
    os.killpg(server.process.pid, number)
    until(lambda: server.probes() == [200, 503, 200])
    refused = server.post("/v1/echo")
    assert refused.status == server.get("/health").status == 503
    assert "Retry-After" in refused.headers
    server.tell("finish")
    assert answer.read() == b"first\nlast\n"
    assert server.wait() == 0 and not server.survivors()


def test_a_signal_during_a_start_releases_the_queue(serve):
    server = serve(told={"hold": ""})
    waiting = server.send("/v1/echo")
    until(lambda: server.metric("queued_requests") == 1 and server.events("start"))
    server.process.terminate()
    assert waiting.getresponse().status == 503
    assert server.wait() == 0 and not server.survivors()


@pytest.mark.parametrize("idle", ["never", None])
@pytest.mark.parametrize("how", ["grace period", "second signal"])
def test_what_will_not_stop_is_killed(serve, idle, how):
    flags = ["--grace-period", 1 if how == "grace period" else "1h"]
    server = serve(*flags, idle=idle, told={"stubborn": ""})
    until(lambda: server.events("start"))
    held = idle and server.send("/v1/stream").getresponse()
    server.process.terminate()
    if how == "second signal":
        server.process.send_signal(signal.SIGINT)
    assert server.wait() == 1 and not server.survivors(), held


def test_a_killed_proxy_takes_vllm_with_it(serve):
    server = serve().reach("awake")
    arguments = server.events("start")[0]["arguments"]
    server.process.kill()
    until(lambda: not server.survivors())
    assert not Path(arguments[arguments.index("--uds") + 1]).parent.exists()


def test_a_killed_keeper_is_cleared_up_after_and_replaced(serve):
    server = serve().reach("awake")
    os.kill(server.events("start")[0]["pids"][0], signal.SIGKILL)
    until(lambda: len(server.events("start")) == 2)
    assert server.survivors() == server.events("start")[1]["pids"]


def test_without_the_flag_vllm_gets_the_port_and_the_signal_and_gives_its_status(serve):
    server = serve("--port", 1234, idle=None)
    arguments = " ".join(until(lambda: server.events("start"))[0]["arguments"])
    assert "--port 1234" in arguments and "--uds" not in arguments
    assert "--shutdown-timeout 50" in arguments
    server.process.terminate()
    assert server.wait() == 0 and not server.survivors()

    failing = serve(idle=None, told={"fail": "7"})
    assert failing.wait() == 7 and not failing.survivors()

    killed = serve(idle=None)
    _, vllm, _ = until(lambda: killed.events("start"))[0]["pids"]
    killed.process.kill()
    until(lambda: not is_running(vllm))


def test_a_stop_uploads_what_a_killed_engine_had_not(serve, tmp_path):
    """Even while another replica, which is unpacking its compile cache, holds their lock."""

    def is_uploaded():
        with rewarm.Store(tmp_path / "other host", dram="16MiB", disk=0, remote=remote) as store:
            return store.namespace("kv").prefix([b"a", b"b"]) == 2

    remote = f"file://{tmp_path}/remote"
    server = serve("--remote", remote).reach("awake")
    (tmp_path / "a file").touch()
    unreachable = f"file://{tmp_path}/a file/remote"
    subprocess.run(
        [sys.executable, "-c", KILLED_WRITER, tmp_path / "store", unreachable], check=True
    )
    [caches] = tmp_path.glob("store/rewarm-compiled-*")
    lock = os.open(caches, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        server.process.terminate()
        until(is_uploaded)
    finally:
        os.close(lock)
    assert server.wait() == 0


def test_a_wake_lifts_the_models_prefixes_into_dram_and_sleep_frees_them(serve, tmp_path):
    def tiers():
        with rewarm.Store(tmp_path / "store", dram="16MiB", disk="256MiB") as store:
            return [store.namespace(name).locate([b"key"])[0] for name in ("model", "other")]

    with rewarm.Store(tmp_path / "store", dram=0, disk="256MiB") as store:
        for name in ("model", "other"):
            store.namespace(name, info={"model": name}).put([b"key"], [bytes(9999)])
    server = serve(idle=0.1, told={"hold": ""})
    until(lambda: server.metric("wake_phase_seconds", phase="prefixes"))
    assert tiers() == ["dram", "disk"]
    server.untell("hold")
    server.reach("asleep")
    assert tiers() == ["disk", "disk"]
