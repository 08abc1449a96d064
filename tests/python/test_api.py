"""The Python interface: the forms that blocks take, and what bad input is told."""

import array
import datetime
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import rewarm

KEYS = [b"one", b"two", b"three"]


def blocks(seed=0):
    return np.random.default_rng(seed).integers(0, 256, (3, 4000), dtype=np.uint8)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def addresses(rows):
    starts = rows.ctypes.data + np.arange(0, rows.nbytes, 1000, dtype=np.uint64)
    return rewarm.Fragments(starts, np.full(len(starts), 1000))


FORMS = {
    "array": lambda rows: rows,
    "three axes": lambda rows: rows.view(np.float32).reshape(3, 10, 100),
    "rows": list,
    "memoryviews": lambda rows: tuple(memoryview(row) for row in rows),
    "fragments": lambda rows: [[row[:1], row[1:1], row[1:2999], row[2999:]] for row in rows],
    "tensor": lambda rows: torch.from_numpy(rows).view(torch.bfloat16),
    "parameters": lambda rows: [
        torch.from_numpy(row).view(torch.float16).requires_grad_() for row in rows
    ],
    "fp8 fragments": lambda rows: [
        list(torch.from_numpy(row).view(torch.float8_e4m3fn).chunk(4)) for row in rows
    ],
    "dlpack": OnlyDLPack,
    "addresses": addresses,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_a_source_and_a_destination(store, form):
    for name, (source, destination) in {"to": ("array", form), "from": (form, "array")}.items():
        kv, rows, out = store.namespace(name), blocks(), np.zeros((3, 4000), np.uint8)
        kv.put(KEYS, FORMS[source](rows))
        assert kv.get(KEYS, FORMS[destination](out)) == [True] * 3
        assert (out == rows).all()


def test_plain_buffers_misses_and_empty_calls(kv):
    kv.put([b"a", bytearray(b"b")], [b"x", array.array("H", [1, 2])])
    out = [bytearray(1), bytearray(9), bytearray(4)]
    assert kv.get([b"a", b"absent", memoryview(b"b")], out) == [True, False, True]
    assert out == [b"x", bytes(9), b"\1\0\2\0"]
    assert kv.prefix([b"a", b"absent", b"b"]) == 1
    assert kv.locate([b"a", b"absent"]) == ["dram", None]
    assert (kv.put([], []), kv.get([], []), kv.prefix([]), kv.prefetch([])) == (None, [], 0, None)


def test_a_started_transfer_keeps_its_buffers_and_its_outcome(kv):
    assert kv.start_put(KEYS[1:], blocks()[1:], after=KEYS[:1]).wait() == [True, True]
    out = [bytearray(4000) for _ in KEYS]
    transfer = kv.start_get(KEYS, out)
    with pytest.raises(BufferError):
        out[1].clear()
    assert transfer.wait() == transfer.wait() == [False, True, True]
    assert transfer.done()
    assert out[2] == blocks()[2].tobytes()


@pytest.mark.parametrize(
    ("hint", "shrinks"),
    [(None, True), ("bfloat16", True), (torch.bfloat16, True), (np.uint8, False)],
)
def test_the_dtype_comes_from_the_hint_or_the_tensor(store, hint, shrinks):
    values = torch.randn(3, 100_000, generator=torch.Generator().manual_seed(0)).bfloat16()
    store.namespace("floats", hint).put(KEYS, values)
    assert (store.stats()["dram"]["written_bytes"] < values.nbytes / 1.35) == shrinks


def read_only():
    rows = blocks()
    rows.flags.writeable = False
    return rows


@pytest.mark.parametrize(
    ("keys", "out", "cause"),
    [
        (KEYS, np.zeros((2, 4000), np.uint8), "3 keys but 2 rows"),
        (KEYS, [bytearray(4000)], "3 keys but 1 blocks"),
        (KEYS, np.zeros((3, 3999), np.uint8), "stored with 4000 bytes.*3999"),
        (KEYS, read_only(), "read-only"),
        (KEYS, OnlyDLPack(read_only()), "read-only"),
        (KEYS, [bytes(4000)] * 3, "block 0 is read-only"),
        (KEYS, np.zeros((3, 8000), np.uint8)[:, ::2], "strided"),
        (KEYS, torch.zeros(1000, 3).T, "strided"),
        (KEYS, [bytearray(4000)] * 3, "overlap"),
        (KEYS, bytearray(12000), "no rows"),
        (KEYS, [bytearray(4000), bytearray(), bytearray(4000)], "block 1 has 0 bytes"),
        (KEYS, [1, 2, 3], "not int"),
        (KEYS, np.zeros((3, 500), object), "Python objects"),
        (KEYS, np.zeros((3, 500), [("a", object)]), "Python objects"),
        (KEYS, torch.zeros(3, 1000, device="meta"), "tensor's memory"),
        (KEYS, rewarm.Fragments([0, 0, 0], [4000] * 3), "null"),
        (["one", "two", "three"], blocks(), "must be bytes, not str"),
        (b"one", blocks(), "list of bytes"),
        ([b"", b"two", b"three"], blocks(), "key has 0 bytes"),
        ([b"k" * 1025, b"two", b"three"], blocks(), "key has 1025 bytes"),
    ],
)
def test_a_bad_call_names_its_cause_and_loses_nothing(kv, keys, out, cause):
    kv.put(KEYS, blocks())
    with pytest.raises(rewarm.InvalidArgument, match=cause):
        kv.get(keys, out)
    again = np.zeros((3, 4000), np.uint8)
    assert kv.get(KEYS, again) == [True] * 3
    assert (again == blocks()).all()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"dram": "lots"}, 'dram: "lots" is not a size'),
        ({"disk": -1}, "disk.*not a size"),
        ({"disk": True}, "disk.*not a size"),
        ({"dram": 4}, "give a unit"),
        ({"dram": "100PiB"}, "more than"),
        ({"dram": 0, "disk": "0"}, "every tier is off"),
        ({"max_age": "soon"}, "not a time"),
        ({"drma": None}, 'unknown setting "drma"'),
        ({"dir": []}, "one or more paths"),
        ({"dir": ""}, "empty"),
    ],
)
def test_a_bad_setting_names_its_cause(settings, cause):
    with pytest.raises(rewarm.InvalidArgument, match=cause):
        rewarm.Store(**settings)


def test_settings_come_from_keywords_then_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("REWARM_DIR", "~/a:~/b c")
    monkeypatch.setenv("REWARM_DRAM", "2 mb")
    monkeypatch.setenv("REWARM_DISK", "1GiB")
    with rewarm.Store(disk=64e6, max_age=datetime.timedelta(hours=1), remote=None) as store:
        assert store.dirs == [str(tmp_path / "a"), str(tmp_path / "b c")]
        stats = store.stats()
    assert (stats["dram"]["budget_bytes"], stats["disk"]["budget_bytes"]) == (2e6, 64e6)


def test_a_block_that_no_tier_can_hold_is_refused(tmp_path):
    with (
        rewarm.Store(tmp_path, dram="1MiB", disk="2MiB") as store,
        pytest.raises(rewarm.InvalidArgument, match="no tier's budget"),
    ):
        store.namespace("model").put([b"k"], [bytes(3 << 20)])


def test_a_directory_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "file").write_text("mine")
    for path in [tmp_path / "file", tmp_path / "file" / "below", "/proc/rewarm"]:
        with pytest.raises(rewarm.StorageError, match=str(path)):
            rewarm.Store(path)
    assert (tmp_path / "file").read_text() == "mine"


def test_use_after_close_or_fork_is_an_error(store, kv):
    kv.put(KEYS, blocks())
    if (child := os.fork()) == 0:
        try:
            kv.prefix(KEYS)
        except rewarm.Closed as error:
            store.close()
            with rewarm.Store(os.path.dirname(os.environ["XDG_CACHE_HOME"]) + "/store") as own:
                found = own.namespace("model").prefix(KEYS)
            os._exit(0 if "fork" in str(error) and found == 3 else 2)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    assert kv.prefix(KEYS) == 3
    store.close()
    with pytest.raises(rewarm.Closed, match="closed"):
        kv.prefix(KEYS)


def test_other_threads_run_during_a_transfer(kv):
    """With this switch interval, the other thread can run only if the call lets the GIL go."""
    rows, started, ran = np.ones((16, 4 << 20), np.uint8), threading.Event(), []
    thread = threading.Thread(target=lambda: (started.wait(), ran.append(True)))
    thread.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        started.set()
        kv.put([bytes([n]) for n in range(16)], rows)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def test_a_store_that_is_never_closed_is_flushed_at_exit(tmp_path):
    script = (
        "import rewarm, sys; kv = rewarm.Store(sys.argv[1], disk='1GiB').namespace('m');"
        "kv.put([b'k'], [b'v'])"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    with rewarm.Store(tmp_path, disk="1GiB") as store:
        assert store.namespace("m").locate([b"k"]) == ["disk"]


def test_the_stub_matches_the_module(cache):
    command = [sys.executable, "-m", "mypy.stubtest", "rewarm._native"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=cache.mkdir("stubtest"))
    assert result.returncode == 0, result.stdout + result.stderr
