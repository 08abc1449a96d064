"""Loads of files on a local disk."""

import gc
import json
import os
import random
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from checkpoints import assert_same, expected, raw, report, save_sharded, size_bytes, write_raw
from gpu_check.weights import drop_page_cache, load_weights
from safetensors.torch import load_file, save_file

import rewarm
from rewarm._native import Checkpoint

BITS = {
    **dict.fromkeys(["BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"], 8),
    **dict.fromkeys(["F8_E4M3FNUZ", "F8_E5M2FNUZ"], 8),
    **dict.fromkeys(["U16", "I16", "F16", "BF16"], 16),
    **dict.fromkeys(["U32", "I32", "F32"], 32),
    **dict.fromkeys(["U64", "I64", "F64", "C64"], 64),
    "F4": 4,
}


@pytest.mark.parametrize("cold", [False, True])
def test_a_local_model_is_read_where_it_is(store, folder, tensors, cold):
    if cold:
        drop_page_cache(folder)
    assert_same(store.load_weights(folder), tensors)
    assert store.stats()["disk"]["writes"] == 0
    assert store.namespaces() == []


def test_purge_removes_the_notes_on_a_model_that_is_read_in_place(store, store_dir, folder):
    rewarm.Weights(store, folder)
    (notes,) = store_dir.glob("*.rewarm-notes")
    report("purge", "--all", "--dir", store_dir)
    assert not notes.exists()


def test_gc_removes_a_memo_whose_writer_was_killed(store, store_dir, folder):
    # Past the limit on a file's size, the kernel kills the writer.
    script = """
import resource, signal, sys, rewarm._native
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
rewarm._native.Checkpoint([sys.argv[1]]).digest(sys.argv[2])
"""
    before = set(store_dir.iterdir())
    command = [sys.executable, "-Bc", script, folder / "model-0.safetensors", store_dir]
    assert subprocess.run(command).returncode == -signal.SIGXFSZ
    (left,) = set(store_dir.iterdir()) - before
    report("gc", "--dir", store_dir)
    assert not left.exists()


@pytest.mark.parametrize("pulled", [False, True])
def test_every_dtype_and_odd_shape_at_any_alignment(store, store_dir, tmp_path, pulled):
    noise, described = random.Random(0), {}
    for dtype, bits in BITS.items():
        for shape in ([3, 1402], [0, 4], *([[]] if bits > 4 else [])):
            size = torch.Size(shape).numel() * bits // 8
            described[f"{dtype}{shape}"] = (dtype, shape, noise.randbytes(size))
        described[f"after {dtype}"] = ("U8", [1], b"x")
    packed = {"six": ("F6_E2M3", [4, 4], noise.randbytes(12))}
    reference = load_file(write_raw(tmp_path / "plain.safetensors", described))
    path = write_raw(tmp_path / "model.safetensors", described | packed, padding=100_003)
    if pulled:
        report("pull", path, "--dir", store_dir, "--dram", 0)
    loaded = store.load_weights(path)
    assert bytes(loaded.pop("six").tolist()) == packed["six"][2]
    assert_same(loaded, reference)
    assert (store.stats()["disk"]["hits"] > 0) == pulled


def test_tensors_outlive_the_stream_the_store_and_the_file(store, tmp_path):
    torch.manual_seed(0)
    wanted = {f"{at:02}": torch.randn(1 << 20) for at in range(80)}
    save_file(wanted, tmp_path / "model.safetensors")
    # Only a view of each third tensor is kept, so the others' memory is used again.
    stream = store.stream_weights(tmp_path / "model.safetensors")
    kept = {name: tensor[5:] for name, tensor in stream if int(name) % 3 == 0}
    store.close()
    os.truncate(tmp_path / "model.safetensors", 0)
    gc.collect()
    assert_same(kept, {name: wanted[name][5:] for name in kept})


def test_existing_tensors_are_filled(store, folder, tensors):
    weights = rewarm.Weights(store, folder)
    names = ["layers.1.up", "layers.4.norm"]
    out = {name: torch.nn.Parameter(torch.zeros_like(tensors[name])) for name in names}
    weights.load_into(out)
    assert_same({name: it.data for name, it in out.items()}, {name: tensors[name] for name in out})
    for wrong, cause in [
        ({"other": torch.zeros(1)}, "no tensor 'other'"),
        ({"layers.4.norm": torch.zeros(77)}, "float16"),
        ({"layers.0.down": torch.zeros(1001, 300).T}, "contiguous"),
    ]:
        with pytest.raises(rewarm.InvalidArgument, match=cause):
            weights.load_into(wrong)


def test_the_load_yields_the_digest_of_the_files(store, store_dir, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    wanted = Checkpoint(sorted(folder.glob("*.safetensors"))).digest(store_dir)
    assert rewarm.Weights(store, folder).digest() == wanted
    weights = rewarm.Weights(store, copy)
    list(weights.stream(hashes=True))
    shutil.rmtree(copy)
    assert weights.digest() == wanted


def test_a_changed_file_is_never_served_from_the_cache(store, store_dir, tmp_path):
    folder = save_sharded(tmp_path / "model", shards=1, layers=1)
    report("pull", folder, "--dir", store_dir, "--dram", 0)
    path, before = folder / "model-0.safetensors", rewarm.Weights(store, folder)
    times = path.stat()
    with path.open("r+b") as file:
        file.seek(3_000_001)
        file.write(b"changed")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert_same(store.load_weights(folder), expected(folder))
    assert rewarm.Weights(store, folder).digest() != before.digest()


def test_a_change_during_the_load_fails_it(store, tmp_path):
    folder = save_sharded(tmp_path / "model", shards=1, layers=1)
    stream = store.stream_weights(folder)
    save_sharded(folder, seed=1, shards=1, layers=1)
    with pytest.raises(rewarm.Error, match=r"model-0\.safetensors changed while it was in use"):
        list(stream)


def test_the_index_chooses_the_files(store, tmp_path):
    for name, value in [("model-a", 1), ("stray", 2), ("consolidated", 3)]:
        save_file({name: torch.tensor(value)}, tmp_path / f"{name}.safetensors")
    assert sorted(store.load_weights(tmp_path)) == ["model-a", "stray"]
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"x": "model-a.safetensors"}}))
    assert list(store.load_weights(f"file://{tmp_path}")) == ["model-a"]
    (only,) = rewarm.Weights(store, tmp_path, prefers_consolidated=True).tensors
    assert only.name == "consolidated"
    for text, cause in [
        ('{"weight_map": {"x": "../a.safetensors"}}', "outside it"),
        ('{"weight_map": {"x": "lost.safetensors"}}', "lost.safetensors: No such file"),
        ("[", "index.json is not an index"),
    ]:
        index.write_text(text)
        with pytest.raises(rewarm.Error, match=cause):
            store.load_weights(tmp_path)


def header(text):
    return len(text).to_bytes(8, "little") + text


ONE = b'{"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}'


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "too short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        ((1 << 40).to_bytes(8, "little") + b"{}", "claims a header of 1099511627776 bytes"),
        (header(b"{nonsense"), "line 1"),
        (header(ONE) + b"1234", "cut short"),
        (header(ONE) + bytes(9), "lists 8 bytes and holds 9"),
        (header(ONE.replace(b"F32", b"F33")) + bytes(8), "F33"),
        (header(ONE.replace(b"[2]", b"[3]")) + bytes(8), "shape"),
        (header(ONE.replace(b"[0, 8]", b"[4, 12]")) + bytes(12), "offset"),
        (header(ONE[:-1] + b"," + ONE[1:].replace(b"[0, 8]", b"[8, 16]")) + bytes(16), "twice"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(store, tmp_path, content, cause):
    (tmp_path / "bad.safetensors").write_bytes(content)
    with pytest.raises(rewarm.InvalidArgument, match=rf"bad\.safetensors is not a .*{cause}"):
        store.load_weights(tmp_path)


def test_bad_arguments_are_explained(store, folder, tmp_path):
    for arguments, cause in [
        ([tmp_path], "holds no .safetensors files"),
        ([tmp_path / "lost"], "lost: No such file"),
        ([""], "name a file"),
        ([7], "not int"),
        (["ftp://host/model"], "s3://"),
        ([folder, "meta"], "'cpu' or 'cuda'"),
    ]:
        with pytest.raises(rewarm.Error, match=cause):
            store.load_weights(*arguments)


def test_a_stream_can_be_left(store, folder, tensors):
    stream = store.stream_weights(folder)
    name, first = next(stream)
    stream.close()
    assert torch.equal(raw(first), raw(tensors[name]))
    assert store.load_weights(folder, only=lambda _: False) == {}


def test_bench_load_checks_and_reports_every_side(folder, tensors, tmp_path):
    chart, remote = tmp_path / "load.svg", tmp_path / "remote"
    remote.mkdir()
    flags = ["--dir", tmp_path / "drive", "--remote", remote.as_uri(), "--chart", chart]
    summary = report("bench", "load", folder, "--rounds", 2, *flags)
    assert summary["bytes"] == size_bytes(tensors)
    assert [[side["name"] for side in it["sides"]] for it in summary["contests"]] == [
        ["rewarm, first load", "rewarm, pushed copy", "8 x 16 MiB reads", "mapped file"],
        ["rewarm from disk", "rewarm from DRAM", "8 x 16 MiB reads", "mapped file"],
    ]
    assert "rewarm from DRAM" in chart.read_text()
    assert list((tmp_path / "drive").iterdir()) == []


def test_the_sides_of_gpu_check_agree_on_the_cpu(tmp_path):
    names = [figure["name"] for figure in load_weights(tmp_path, 1, 1, torch.device("cpu"))]
    assert {"weights from DRAM", "weights from disk / safetensors"} <= set(names)


def test_a_name_in_two_files_is_refused_unless_they_agree(store, tmp_path):
    save_file({"a": torch.ones(9), "b": torch.ones(3)}, tmp_path / "model.safetensors")
    save_file({"a": torch.ones(9)}, tmp_path / "model_old.safetensors")
    assert_same(store.load_weights(tmp_path), {"a": torch.ones(9), "b": torch.ones(3)})
    save_file({"a": torch.zeros(9)}, tmp_path / "model_old.safetensors")
    with pytest.raises(rewarm.InvalidArgument, match=r"model\.safe.*model_old.* named a"):
        store.load_weights(tmp_path)


def test_a_pin_is_found_however_its_source_is_typed(store_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = save_sharded(tmp_path / "model", shards=1, layers=1)
    report("pull", "~/model/", "--pin", "--dir", store_dir)
    shutil.rmtree(folder)
    monkeypatch.chdir(tmp_path)
    unpins = [report("pull", it, "--unpin", "--dir", store_dir) for it in ("model", folder)]
    assert [unpin["was_pinned"] for unpin in unpins] == [True, False]
