"""The `rewarm` command."""

import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from command import WITH_ANY_VLLM, report, run

import rewarm


@pytest.fixture
def filled(tmp_path):
    with rewarm.Store(tmp_path / "store", dram=0, disk="64MiB") as store:
        for name, count in [("large", 20), ("small\x1b[2J", 3)]:
            kv = store.namespace(name, info={"dtype": "bf16"})
            kv.put([bytes([n]) for n in range(count)], [os.urandom(50_000)] * count)
    return tmp_path / "store"


def test_ls_and_stats_describe_the_store(filled, monkeypatch):
    monkeypatch.delenv("REWARM_DISK")
    listed = report("ls", "--dir", filled)
    assert [(row["name"], row["blocks"]) for row in listed] == [("large", 20), ("small\x1b[2J", 3)]
    text = run("ls", "--dir", filled)
    assert "dtype: bf16" in text
    assert "\x1b" not in text
    disk = report("stats", "--dir", filled)["disk"]
    assert (disk["blocks"], disk["budget_bytes"]) == (23, 64 << 20)
    assert "64.0 MiB" in run("stats", "--dir", filled)


def test_ls_names_the_field_that_differs_from_the_nearest_filled_namespace(tmp_path):
    with rewarm.Store(tmp_path, dram=0, disk="64MiB") as store:
        store.namespace("old", info={"a.same": "1", "a.dtype": "bf16"}).put([b"key"], [b"value"])
        store.namespace("new", info={"a.same": "1", "a.dtype": "fp8\x1b", "label": "shown"})
        explained = store.explain_empty("new")
        assert store.explain_empty("old") is None
    old, new = report("ls", "--dir", tmp_path)
    difference = {"field": "a.dtype", "here": "fp8\x1b", "there": "bf16"}
    assert new["nearest"] == {"id": old["id"], "differences": [difference]}
    assert old["nearest"] is None
    assert explained == f"differs from {old['id']} in a.dtype (fp8\x1b here, bf16 there)"
    text = run("ls", "--dir", tmp_path)
    assert explained.replace("\x1b", r"\u{1b}") in text
    assert "label: shown" in text
    assert "a.same" not in text


def test_verify_fails_once_for_damage(filled):
    assert report("verify", "--dir", filled)["damaged"] == 0
    with next(filled.glob("*.rewarm-data")).open("r+b") as data:
        data.seek(1000)
        data.write(b"damage")
    assert report("verify", "--dir", filled, status=1)["damaged"] == 1
    assert "22 blocks" in run("verify", "--dir", filled)


def test_gc_applies_a_budget_or_an_age(filled):
    assert report("gc", "--dir", filled)["removed"]["blocks"] == 0
    assert 0 < report("gc", "--dir", filled, "--disk", "600 kb")["removed"]["blocks"] < 23
    run("gc", "--dir", filled, "--max-age", "1ms")
    assert report("stats", "--dir", filled)["disk"]["blocks"] == 0


def test_purge_needs_to_be_told_what(filled):
    assert "required" in run("purge", "--dir", filled, status=2)
    assert "no namespace" in run("purge", "larg", "--dir", filled, status=2)
    small = report("ls", "--dir", filled)[1]["id"]
    assert report("purge", small, "--dir", filled)["removed"]["blocks"] == 3
    assert report("purge", "--all", "--dir", filled, "--disk", 0)["removed"]["blocks"] == 20
    assert not list(filled.glob("*.rewarm-data"))


def test_a_mistyped_directory_is_not_made_into_a_store(tmp_path):
    assert "no store there" in run("gc", "--dir", tmp_path, status=2)
    assert "typo" in run("ls", "--dir", tmp_path / "typo", status=2)
    checks = report("doctor", "--dir", tmp_path / "new")["checks"]
    assert {"codec", "io_uring", "dram", "direct I/O"} <= {check["subject"] for check in checks}
    assert list(tmp_path.iterdir()) == []


def test_doctor_names_a_problem_and_its_fix(filled):
    (filled / "0009.rewarm-format").touch()
    checks = report("doctor", "--dir", filled, status=1)["checks"]
    [problem] = [check for check in checks if check["status"] == "problem"]
    assert "format 9" in problem["found"]
    assert problem["fix"]


def test_bench_reports_every_side_and_cleans_up(tmp_path):
    options = ["--size", "4MiB", "--block", "64KiB", "--rounds", 1, "--chart", tmp_path / "c.svg"]
    result = report("bench", "kv", "--dir", tmp_path / "a", "--dir", tmp_path / "b", *options)
    sides = {c["task"]: {side["name"]: side for side in c["sides"]} for c in result["contests"]}
    assert {"rewarm", "rewarm, one drive", "vLLM's file tier"} <= set(sides["disk_load"])
    assert sides["encode"]["rewarm"]["shrink"] > 1.4
    assert "load from DRAM" in "".join(ElementTree.parse(tmp_path / "c.svg").getroot().itertext())
    assert list((tmp_path / "a").iterdir()) == []


@pytest.fixture
def serve(tmp_path):
    """Runs `rewarm serve` over a `vllm` that prints what it was given."""
    vllm = tmp_path / "vllm"
    vllm.write_text(
        f"#!{sys.executable}\nimport json, os, sys\n"
        "print(json.dumps([sys.argv[1:], os.environ.get('REWARM_DRAM')]))"
    )
    vllm.chmod(0o755)

    def serve(*arguments):
        command = [*WITH_ANY_VLLM, "serve", *map(str, arguments)]
        environment = os.environ | {"PATH": str(tmp_path), "HF_HUB_OFFLINE": "1"}
        result = subprocess.run(command, capture_output=True, text=True, env=environment)
        return json.loads(result.stdout) if result.returncode == 0 else result.stderr

    return serve


def test_serve_passes_vllm_its_flags_and_adds_the_plug_in(serve, tmp_path):
    folder = str(tmp_path / 'a "b":c')
    given, _ = serve("m", "--dir", folder, "--port=1", "--dram=1 GiB", "-tp", 2, "--max_age", 9)
    assert given[:5] == ["serve", "m", "--port=1", "-tp", "2"]
    config = json.loads(given[given.index("--kv-transfer-config") + 1])
    assert config["kv_connector_module_path"] == "rewarm.vllm"
    assert config["kv_connector_extra_config"] == {
        "dir": [folder],
        "dram": "1 GiB",
        "max_age": "9",
    }
    assert "not a size" in serve("m", "--disk", "big")
    assert "name a model" in serve()


def test_serve_never_overwrites_the_users_connector(serve, tmp_path):
    (tmp_path / "vllm.yaml").write_text("port: 1\nkv_transfer_config:\n  kv_role: kv_both\n")
    for flags in [
        ["--kv-transfer-config", "{}"],
        ["--kv_transfer_config={}"],
        ["--kv-transfer-config.kv_role", "kv_both"],
        ["--kv-transfer", "{}"],
        ["--kv-offloading-size", "4"],
        ["--config", str(tmp_path / "vllm.yaml")],
    ]:
        expected = ["serve", "m", *flags, "--load-format", "rewarm", "--shutdown-timeout", "15"]
        assert serve("m", *flags, "--dram", "1GiB") == [expected, "1GiB"]


def test_serve_never_overwrites_the_users_loader(serve, tmp_path):
    (tmp_path / "vllm.yaml").write_text("load_format: dummy\n")
    for flags in [
        ["--load-format", "dummy"],
        ["--load_format=dummy"],
        ["--download-dir", "d"],
        ["--config", str(tmp_path / "vllm.yaml")],
    ]:
        assert "rewarm" not in serve("m", *flags)[0]
    assert serve("m", "--load-format", "rewarm")[0].count("rewarm") == 1


def test_a_disk_that_another_program_filled_still_serves_and_can_be_purged(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this user may not mount a file system")
    try:
        keys, out = [bytes([n]) for n in range(200)], [bytearray(10_000) for _ in range(200)]
        with rewarm.Store(tmp_path / "store", dram=0, disk="1GiB") as store:
            kv = store.namespace("model")
            kv.put(keys, [b"x" * 10_000] * 200)
            with pytest.raises(OSError, match="No space"):
                (tmp_path / "filler").write_bytes(bytes(8 << 20))
            with pytest.raises(rewarm.StorageError, match="No space"):
                kv.put([b"more"], [bytes(100_000)])
            assert all(kv.get(keys, out))
        assert report("purge", "--all", "--dir", tmp_path / "store")["removed"]["blocks"] == 200
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def test_replay_reports_each_capacity_beside_lru_and_the_optimum(tmp_path):
    chains = [[1, 2], [3, 4], [5, 6], [1, 2], [3, 4]]
    lines = [{"timestamp": at * 21_600_000, "hash_ids": ids} for at, ids in enumerate(chains)]
    trace, chart = tmp_path / "trace.jsonl", tmp_path / "chart.svg"
    trace.write_text("\n".join(map(json.dumps, lines)))
    flags = ["--capacity=100%,2MB", "--block-tokens=500", "--token-bytes=1kB", "--chart", chart]
    small, whole = report("replay", trace, *flags)["capacities"]
    assert (small["blocks"], small["lru_hit_rate"], small["optimal_hit_rate"]) == (4, 0, 0.4)
    assert (whole["hit_rate"], whole["written_bytes_per_day"]) == (0.4, 6 * 500_000)
    assert "optimum" in "".join(ElementTree.parse(chart).getroot().itertext())
    assert "give a size" in run("replay", trace, "--capacity=2,5%", status=2)
    assert "cannot hold one block" in run("replay", trace, "--capacity=1MiB", status=2)
