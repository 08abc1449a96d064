"""vLLM's compile caches: when a run gets those of an earlier one, and when it must not."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from waiting import until

import rewarm


@pytest.fixture
def run(serve):
    """One whole run that compiles `name`. Returns what it found compiled."""

    def run(*flags, name=None, **options):
        server = serve(*flags, idle=None, told={"compile": name} if name else {}, **options)
        [start] = until(lambda: server.events("start"))
        server.process.terminate()
        assert server.wait() == 0
        return start["found"]

    return run


def test_each_run_adds_to_the_cache_and_leaves_no_folder(run, tmp_path):
    assert run(name="a") == []
    assert run("--api-key", "x", "y", "--served-model-name=n", "--port=1", name="b") == ["a"]
    assert run(env={"VLLM_HOST_IP": "127.0.0.2", "VLLM_SERVICE_PORT_HTTP": "80"}) == ["a", "b"]
    assert [it.name for it in tmp_path.glob("store/rewarm-compiled-*/*")] == ["secret"]


def test_other_flags_variables_or_packages_get_another_cache(run, tmp_path):
    (record := tmp_path / "site" / "triton-1.dist-info" / "RECORD").parent.mkdir(parents=True)
    record.write_text("triton.py,sha256=a")
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), os.getenv("PYTHONPATH", "")])}
    (config := tmp_path / "vllm.yaml").write_text("dtype: half")
    assert run(name="a", env=env) == [] and run(env=env) == ["a"]
    assert run("--dtype=half", env=env) == run("--config", config, env=env) == []
    assert run(env=env | {"TORCHINDUCTOR_FREEZING": "1"}) == run(env=env, model="other") == []
    record.write_text("triton.py,sha256=b")
    assert run(env=env) == []


def test_the_users_own_folder_and_choice_stand(run, tmp_path):
    assert run("--compile-cache", "off") is run("--disk", 0) is None
    run(name="a", env={"VLLM_CACHE_ROOT": str(tmp_path / "mine")})
    assert (tmp_path / "mine" / "kernels" / "a.so").exists()


def test_files_that_a_killed_run_left_are_never_used(run, serve):
    run(name="a")
    server = serve(idle=None)
    [start] = until(lambda: server.events("start"))
    os.kill(server.process.pid, signal.SIGKILL)
    server.wait()
    Path(start["environment"]["VLLM_CACHE_ROOT"], "kernels", "a.so").write_text("torn")
    assert run() == ["a"]


def test_a_damaged_cache_is_compiled_again(run, tmp_path):
    run(name="a")
    segments = list(tmp_path.glob("store/*.rewarm-data"))
    assert segments
    for segment in segments:
        with segment.open("r+b") as file:
            file.write(b"\xff" * (1 << 16))
    assert run(name="b") == [] and run() == ["b"]


def test_replicas_on_one_host_share_the_folder(run, serve):
    first = serve(told={"compile": "a"}).reach("awake")
    assert run(name="b") == ["a"]
    folder = Path(first.events("start")[0]["environment"]["VLLM_CACHE_ROOT"])
    assert len(list(folder.glob("kernels/*"))) == 2


@pytest.mark.parametrize("store", ["group", "group/store"])
def test_no_code_runs_from_where_a_group_can_write(serve, run, tmp_path, store):
    (tmp_path / "group").mkdir()
    (tmp_path / "group").chmod(0o2770)
    (scratch := tmp_path / "scratch").mkdir(0o700)
    env = {"TMPDIR": str(scratch), "REWARM_COMPILE_CACHE_SECRET": "ours"}
    run(name="a", store=store, env=env)
    shutil.rmtree(next(scratch.glob("rewarm-compiled-*")))
    server = serve(idle=None, store=store, env=env)
    [start] = until(lambda: server.events("start"))
    assert Path(start["environment"]["VLLM_CACHE_ROOT"]).is_relative_to(scratch)
    assert start["found"] == ["a"]


def test_only_the_explicit_flag_shares_a_cache_between_hosts(run, tmp_path):
    def on_a_new_host(*flags, secret="", **options):
        env = {"REWARM_COMPILE_CACHE_SECRET": secret}
        found = run("--remote", f"file://{tmp_path}/remote", *flags, env=env, **options)
        (tmp_path / "store").rename(tmp_path / f"old{len(list(tmp_path.iterdir()))}")
        return found

    on_a_new_host(name="local")
    assert not [it for it in (tmp_path / "remote").rglob("*") if it.is_file()]
    assert on_a_new_host("--compile-cache=shared", name="a", secret="ours") == []
    assert on_a_new_host("--compile-cache=shared", name="b", secret="ours\n") == ["a"]
    assert on_a_new_host("--compile-cache=shared", secret="ours") == ["a", "b"]
    assert on_a_new_host("--compile-cache=shared", secret="theirs") == []
    assert on_a_new_host(secret="ours") == []


def test_a_cache_that_makes_vllm_fail_is_replaced(run, serve):
    run(name="poison")
    server = serve(idle=0.1, told={"compile": "a"}).reach("asleep")
    assert [it["found"] for it in server.events("start")] == [["poison"], ["poison"], []]
    assert server.post("/v1/echo").status == 201
    assert server.events("start")[-1]["found"] == ["a"]
    assert server.metric("compile_cache_restored") == 1


def test_so_is_one_that_makes_it_crash_once_it_is_up(run, serve):
    run(name="a")
    server = serve()
    for crashes in (1, 2):
        assert server.post("/v1/crash").status == 502
        until(lambda crashes=crashes: server.metric("failures_total") == crashes)
    assert server.post("/v1/echo").status == 201
    assert [it["found"] for it in server.events("start")] == [["a"], ["a"], []]


def test_a_spent_budget_of_writes_does_not_keep_it_off_the_disk(run, tmp_path):
    with rewarm.Store(tmp_path / "store", dram=0) as store:
        store.namespace("kv").put([b"key"], [bytes(2 << 20)])
    assert run("--daily-writes", "1MiB", name="a") == []
    assert run("--daily-writes", "1MiB") == ["a"]


def test_bytecode_is_kept_only_where_the_installation_has_none(serve, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPYCACHEPREFIX", raising=False)
    (package := tmp_path / "site" / "vllm").mkdir(parents=True)
    env = {"PYTHONPATH": os.pathsep.join([str(package.parent), os.getenv("PYTHONPATH", "")])}

    def prefix():
        server = serve(idle=None, env=env)
        return until(lambda: server.events("start"))[0]["environment"].get("PYTHONPYCACHEPREFIX")

    assert Path(prefix()).is_relative_to(tmp_path / "store")
    (package / "__pycache__").mkdir()
    assert prefix() is None
