"""Loads of a model that lies across a network, and so is cached."""

import multiprocessing
import random
import shutil
import signal
import subprocess
import sys
import time
import zlib

import pytest
import torch
from checkpoints import (
    HEADER_READ_BYTES,
    MIB,
    assert_same,
    expected,
    raw,
    report,
    run,
    save_sharded,
    size_bytes,
)

import rewarm
from rewarm._native import Checkpoint

MODEL = "org/model"
SLACK_BYTES = 3 * HEADER_READ_BYTES


def load(store, **options):
    weights = rewarm.Weights(store, MODEL, **options)
    return dict(weights.stream()), weights.traffic


def test_the_first_load_fills_the_cache_and_yields_the_digest(store, hub, folder, tensors):
    assert_same(store.load_weights(MODEL), tensors)
    sent_bytes = hub.sent_bytes
    assert sent_bytes < size_bytes(tensors) + SLACK_BYTES
    digest = Checkpoint(sorted(folder.glob("*.safetensors"))).digest(store.dirs[0])
    assert rewarm.Weights(store, MODEL).digest() == digest
    assert store.stats()["hits"] == 0
    assert_same(store.load_weights(MODEL), tensors)
    assert hub.sent_bytes == sent_bytes
    (listed,) = store.namespaces()
    assert listed["info"] == {"source": MODEL, "commit": hub.main}
    assert listed["bytes"] < 0.8 * size_bytes(tensors)


def test_a_new_commit_is_seen_and_a_pinned_one_needs_no_hub(
    store, hub, tensors, tmp_path, monkeypatch
):
    old = hub.main
    store.load_weights(MODEL)
    hub.publish(save_sharded(tmp_path / "new", seed=1, shards=1, layers=1))
    assert_same(store.load_weights(MODEL), expected(tmp_path / "new"))
    hub.stop()
    assert_same(store.load_weights(MODEL, revision=old), tensors)
    with pytest.raises(rewarm.StorageError, match="org/model: the hub cannot be reached"):
        store.load_weights(MODEL)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert_same(store.load_weights(MODEL), expected(tmp_path / "new"))
    with pytest.raises(rewarm.StorageError, match="HF_HUB_OFFLINE is set"):
        store.load_weights("org/other")


def test_the_token_goes_to_the_hub_alone(store, hub, tensors, tmp_path):
    hub.token = "hf_private"
    with pytest.raises(rewarm.StorageError, match=r"401.*HF_TOKEN"):
        store.load_weights(MODEL)
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf" / "token").write_text("hf_private\n")
    assert_same(store.load_weights(MODEL), tensors)
    assert hub.tokens_at_content_host == []


def test_what_hugging_face_has_downloaded_is_not_fetched(store, hub, folder, tensors, tmp_path):
    shutil.copytree(folder, tmp_path / "hf/hub/models--org--model/snapshots" / hub.main)
    assert_same(store.load_weights(MODEL), tensors)
    assert store.stats()["disk"]["writes"] == 0
    report("pull", MODEL, "--dir", store.dirs[0], "--dram", 0)
    assert load(store)[1]["cache_bytes"] == size_bytes(tensors)
    assert hub.sent_bytes < SLACK_BYTES


def test_a_copy_in_hugging_faces_cache_is_held_to_the_hubs_facts(
    store, store_dir, hub, folder, tensors, tmp_path
):
    copy = shutil.copytree(folder, tmp_path / "hf/hub/models--org--model/snapshots" / hub.main)
    path, sound = copy / "model-1.safetensors", (folder / "model-1.safetensors").read_bytes()
    path.write_bytes(sound[:-9] + b"different")
    refused = run("pull", MODEL, "--dir", store_dir, "--dram", 0)
    assert refused.returncode == 2 and "model-1.safetensors" in refused.stderr
    with pytest.raises(rewarm.StorageError, match=r"model-1\.safetensors.*SHA-256"):
        store.load_weights(MODEL)
    path.write_bytes(sound)
    assert_same(store.load_weights(MODEL), tensors)
    # The version has passed its check, and the copy changes afterwards.
    path.write_bytes(sound[:-9] + b"different")
    with pytest.raises(rewarm.StorageError, match="differ from those of an earlier read"):
        store.load_weights(MODEL)
    assert hub.sent_bytes < SLACK_BYTES
    path.write_bytes(sound[:-9])
    assert_same(store.load_weights(MODEL), tensors)


LOAD_WITHOUT_TORCH = """
import ctypes, signal, sys, rewarm._native
signal.signal(signal.SIGINT, signal.default_int_handler)
model = rewarm._native.Model(rewarm.Store(sys.argv[1], dram=0), "org/model")
print(flush=True), input()
load = model.begin([0])
memory = ctypes.create_string_buffer(model.tensors()[0][3])
load.supply(memory, ctypes.addressof(memory), len(memory))
try:
    load.wait(1)
finally:
    load.close()
"""


@pytest.mark.parametrize("is_open", [False, True])
def test_ctrl_c_does_not_wait_out_a_silent_server(store_dir, hub, is_open):
    hub.ignored = None if is_open else "/"
    command = [sys.executable, "-c", LOAD_WITHOUT_TORCH, store_dir]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, **pipes, bufsize=0) as child:
        if is_open:
            child.stdout.readline()
            hub.ignored = "/"
            child.stdin.write(b"\n")
        assert hub.is_ignoring.wait(100)
        child.send_signal(signal.SIGINT)
        # The tries would take two minutes.
        assert b"KeyboardInterrupt" in child.communicate(timeout=100)[1]


def test_a_broken_connection_goes_on_where_it_stopped(store, hub, tensors):
    hub.cuts = 12
    assert_same(store.load_weights(MODEL), tensors)
    assert hub.cuts == 0 and hub.sent_bytes < size_bytes(tensors) + SLACK_BYTES


def test_an_interrupted_pull_resumes(store_dir, hub, tensors):
    hub.allowance_bytes = size_bytes(tensors) // 2
    failed = run("pull", MODEL, "--dir", store_dir)
    assert failed.returncode == 2 and "410" in failed.stderr and "secret" not in failed.stderr
    hub.allowance_bytes = None
    pulled = report("pull", MODEL, "--dir", store_dir)
    assert pulled["cache_bytes"] >= size_bytes(tensors) // 3
    assert hub.sent_bytes < size_bytes(tensors) + SLACK_BYTES


def test_bytes_that_fail_the_sha256_are_refused_and_erased(store, hub, tensors):
    entry = hub.commits[hub.main]["model-1.safetensors"]
    sound = entry[0]
    entry[0] = sound[:-9] + b"different"
    with pytest.raises(rewarm.StorageError, match=r"model-1\.safetensors.*SHA-256"):
        store.load_weights(MODEL)
    entry[0] = sound
    assert_same(store.load_weights(MODEL), tensors)


def test_damage_is_repaired_from_the_source(store, store_dir, hub, tensors):
    store.load_weights(MODEL)
    store.flush()
    for path in store_dir.glob("*.rewarm-data"):
        with path.open("r+b") as file:
            file.seek(100_000)
            file.write(b"damage")
    for path in [*store_dir.glob("*.rewarm-digest"), *store_dir.glob("*.rewarm-notes")]:
        path.write_bytes(path.read_bytes()[::-1])
    loaded, traffic = load(store)
    assert_same(loaded, tensors)
    assert 0 < traffic["source_bytes"] < size_bytes(tensors) / 2
    assert load(store)[1]["source_bytes"] == 0


def test_unwanted_tensors_are_not_fetched(store, hub, tensors):
    def is_wanted(name):
        return name.endswith(("1.up", "norm"))

    wanted = {name: tensor for name, tensor in tensors.items() if is_wanted(name)}
    assert_same(store.load_weights(MODEL, only=is_wanted), wanted)
    assert hub.sent_bytes < size_bytes(wanted) + SLACK_BYTES
    assert_same(store.load_weights(MODEL), tensors)
    assert hub.sent_bytes < size_bytes(tensors) + SLACK_BYTES


@pytest.mark.parametrize("budgets", [{"dram": 0, "disk": "24MiB"}, {"dram": "1MiB", "disk": 0}])
def test_a_model_larger_than_the_budget_streams_through(store_dir, hub, tensors, budgets):
    with rewarm.Store(store_dir, **budgets) as store:
        for _ in range(2):
            loaded, traffic = load(store)
            assert_same(loaded, tensors)
    if budgets["disk"]:
        assert traffic["cache_bytes"] > 20 * MIB
        refused = run("pull", MODEL, "--dir", store_dir, "--disk", budgets["disk"])
        assert refused.returncode == 2 and "raise --disk" in refused.stderr


def test_kv_evicts_no_model_that_is_in_use_or_pinned(store_dir, hub, tensors):
    flags, noise = ["--dir", store_dir, "--dram", 0, "--disk", "64MiB"], random.Random(0)

    def refetched_after_a_flood():
        time.sleep(0.15)  # A drive looks for holds ten times a second.
        kv, block = store.namespace("kv"), noise.randbytes(MIB)
        for _ in range(100):
            kv.put([key := noise.randbytes(8)], [block])
        assert kv.prefix([key]) == 1
        return load(store)[1]["source_bytes"]

    with rewarm.Store(store_dir, dram=0, disk="64MiB") as store:
        weights = rewarm.Weights(store, MODEL)
        list(weights.stream())
        assert refetched_after_a_flood() == 0
        del weights
        assert refetched_after_a_flood() == size_bytes(tensors)
        assert report("pull", MODEL, "--pin", *flags)["pinned"]
        assert refetched_after_a_flood() == 0
        report("pull", MODEL, "--unpin", *flags)
        assert refetched_after_a_flood() == size_bytes(tensors)


def checksum(tensor):
    return zlib.crc32(raw(tensor).numpy())


def rank(store_dir, barrier, results):
    torch.set_num_threads(1)
    with rewarm.Store(store_dir, dram="128MiB", disk="512MiB") as store:
        weights = rewarm.Weights(store, MODEL)
        barrier.wait(60)
        sums = {name: checksum(tensor) for name, tensor in weights.stream()}
        results.put((sums, store.stats()["disk"]["read_bytes"]))
        barrier.wait(60)


def run_ranks(store_dir, tensors, count=8):
    """Returns the bytes that they read from disk together."""
    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(count), context.Queue()
    ranks = [context.Process(target=rank, args=[store_dir, barrier, results]) for _ in range(count)]
    for process in ranks:
        process.start()
    outcomes = [results.get(timeout=120) for _ in ranks]
    for process in ranks:
        process.join()
    wanted = {name: checksum(tensor) for name, tensor in tensors.items()}
    assert all(sums == wanted for sums, _ in outcomes)
    return sum(read_bytes for _, read_bytes in outcomes)


def test_eight_ranks_share_one_fetch_and_later_one_disk_read(store_dir, hub, tensors):
    run_ranks(store_dir, tensors)
    assert hub.sent_bytes < size_bytes(tensors) + 8 * SLACK_BYTES
    # The first to start is alone for a moment, and reads for itself.
    assert 0 < run_ranks(store_dir, tensors) < 2.5 * size_bytes(tensors)


def test_a_model_on_the_real_hub(store, monkeypatch, tmp_path):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    name = "sentence-transformers/all-MiniLM-L6-v2"
    wanted = load_file(hf_hub_download(name, "model.safetensors", cache_dir=tmp_path / "theirs"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "empty"))
    assert_same(store.load_weights(name), wanted)
    assert store.stats()["disk"]["writes"] > 0


def test_a_pulled_commit_loads_with_the_hub_down(store, store_dir, hub, tensors):
    report("pull", f"{MODEL}/", "--revision", hub.main, "--dir", store_dir, "--disk", "512MiB")
    hub.stop()
    assert_same(store.load_weights(MODEL, revision=hub.main), tensors)


def test_a_wrong_header_is_not_remembered(store, hub, tensors):
    file = hub.commits[hub.main]["model-0.safetensors"]
    sound, file[0] = file[0], file[0].replace(b"layers.0.up", b"layers.0.uq", 1)
    with pytest.raises(rewarm.StorageError, match="SHA-256"):
        store.load_weights(MODEL)
    file[0] = sound
    assert_same(store.load_weights(MODEL), tensors)
