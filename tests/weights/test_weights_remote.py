"""Models in S3, and copies that are pushed to a remote tier."""

import json
import os
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from checkpoints import MIB, assert_same, expected, report, run, save_sharded, size_bytes
from servers import BUCKET, Proxy
from waiting import until

import rewarm

MODEL = "org/model"


def upload(s3, folder, prefix):
    for path in folder.iterdir():
        s3.client().put_object(Bucket=BUCKET, Key=f"{prefix}/{path.name}", Body=path.read_bytes())
    return f"s3://{BUCKET}/{prefix}"


@pytest.fixture
def prefix():
    return uuid.uuid4().hex


@pytest.fixture
def remote(tmp_path):
    (tmp_path / "remote").mkdir()
    return tmp_path / "remote"


def load(store, source, **options):
    weights = rewarm.Weights(store, source)
    return dict(weights.stream(**options)), weights.traffic


def test_a_model_in_s3_is_cached_until_it_changes(s3, store, prefix, folder, tensors, tmp_path):
    url = upload(s3, folder, prefix)
    assert_same(store.load_weights(url), tensors)
    loaded, traffic = load(store, url + "/")
    assert_same(loaded, tensors)
    assert traffic["source_bytes"] == 0
    under_way = store.stream_weights(f"{url}/model-0.safetensors")
    upload(s3, save_sharded(tmp_path / "new", seed=1), prefix)
    assert_same(store.load_weights(url), expected(tmp_path / "new"))
    with pytest.raises(rewarm.StorageError, match=r"model-0\.safetensors: it changed"):
        list(under_way)


def test_a_model_in_azure_is_cached_until_it_changes(azure, store, prefix, tmp_path):
    def put(name, content):
        azure.client().upload_blob(name, content, overwrite=True)

    check_source(store, f"az://{BUCKET}/{prefix}", put, tmp_path)


def test_a_model_is_read_through_the_client_for_gcs(s3, store, prefix, tmp_path, monkeypatch):
    """SeaweedFS stands in: GCS's XML API lists and reads as S3's does."""
    for name in [name for name in os.environ if name.startswith(("GOOGLE_", "SERVICE_ACCOUNT"))]:
        monkeypatch.delenv(name)
    key = dict.fromkeys(["private_key", "private_key_id", "client_email"], "")
    key |= {"gcs_base_url": s3.environment()["AWS_ENDPOINT_URL"], "disable_oauth": True}
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(key))
    client, bucket = s3.client(), f"arn:aws:s3:::{BUCKET}"
    public = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    public["Resource"] = [bucket, f"{bucket}/{prefix}/*"]
    policy = {"Version": "2012-10-17", "Statement": [public]}
    client.put_bucket_policy(Bucket=BUCKET, Policy=json.dumps(policy))

    def put(name, content):
        client.put_object(Bucket=BUCKET, Key=name, Body=content)

    try:
        check_source(store, f"gs://{BUCKET}/{prefix}", put, tmp_path)
    finally:
        client.delete_bucket_policy(Bucket=BUCKET)


def check_source(store, url, put, tmp_path):
    def publish(seed):
        folder = save_sharded(tmp_path / "model", seed, shards=1, layers=1)
        for path in folder.iterdir():
            put(f"{url.rpartition('/')[2]}/{path.name}", path.read_bytes())
        return expected(folder)

    first = publish(0)
    under_way = store.stream_weights(f"{url}/model-0.safetensors")
    second = publish(1)
    with pytest.raises(rewarm.StorageError, match=r"model-0\.safetensors: it changed"):
        list(under_way)
    for origin in ("source_bytes", "cache_bytes"):
        loaded, traffic = load(store, url)
        assert_same(loaded, second)
        assert traffic[origin] == size_bytes(second)
    publish(0)
    assert_same(store.load_weights(url), first)
    with pytest.raises(rewarm.Error, match="does not exist"):
        store.load_weights(f"{url}/lost.safetensors")


def test_s3_errors_name_the_cause(s3, store, prefix, monkeypatch):
    for url, cause in [
        (f"s3://{BUCKET}/{prefix}", "holds no .safetensors files"),
        (f"s3://{BUCKET}/{prefix}.safetensors", "does not exist"),
        ("s3://no-such-bucket/model", "does not exist"),
    ]:
        with pytest.raises(rewarm.Error, match=cause):
            store.load_weights(url)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    with pytest.raises(rewarm.StorageError, match="secret key is wrong"):
        store.load_weights(f"s3://{BUCKET}/{prefix}")


def test_other_hosts_load_the_pushed_copy(s3, hub, prefix, tensors, tmp_path):
    remote = f"s3://{BUCKET}/{prefix}"
    assert "--push needs --remote" in run("pull", MODEL, "--push").stderr
    pushed = report("pull", MODEL, "--push", "--dir", tmp_path / "a", "--remote", remote)
    sent_bytes = hub.sent_bytes
    with rewarm.Store(tmp_path / "b", dram=0, disk="256MiB", remote=remote) as store:
        loaded, traffic = load(store, MODEL)
        assert_same(loaded, tensors)
        assert traffic["remote_bytes"] == size_bytes(tensors)
        assert store.stats()["remote"]["read_bytes"] < 0.8 * size_bytes(tensors)
        assert rewarm.Weights(store, MODEL).digest() == pushed["digest"]
        assert load(store, MODEL)[1]["cache_bytes"] == size_bytes(tensors)
    assert hub.sent_bytes - sent_bytes < 1 << 20


def test_a_push_describes_the_model_once(s3, prefix, folder, store_dir, monkeypatch):
    with Proxy(s3.host, s3.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.environment(proxy.port)["AWS_ENDPOINT_URL"])
        report("pull", folder, "--push", "--dir", store_dir, "--remote", f"s3://{BUCKET}/{prefix}")
    writes = [request for request in proxy.requests if request.startswith(b"PUT")]
    assert len(writes) > 5 and sum(b"namespace.json" in write for write in writes) == 1


def test_weights_never_go_to_the_remote_unasked(hub, remote, store_dir):
    with rewarm.Store(store_dir, dram="64MiB", disk="256MiB", remote=remote.as_uri()) as store:
        for _ in range(3):
            store.load_weights(MODEL)
        store.flush()
    report("pull", MODEL, "--dir", store_dir, "--remote", remote.as_uri())
    assert [path for path in remote.rglob("*") if path.is_file()] == []


def test_a_wrong_pushed_copy_is_refused_by_a_rank_that_skips(hub, remote, tensors, tmp_path):
    # Sound values under the model's keys, with other bytes than the model's.
    with rewarm.Store(tmp_path / "a", dram=0, disk="256MiB", remote=remote.as_uri()) as store:
        sizes = [tensor.size_bytes for tensor in rewarm.Weights(store, MODEL).tensors]
        pieces = [min(4 * MIB, size - at) for size in sizes for at in range(0, size, 4 * MIB)]
        space = store.namespace(store.namespaces()[0]["name"])
        for index, size in enumerate(pieces):
            space.put([index.to_bytes(8, "big")], [bytes(size)])
        space.put([b"pushed"], [b"1"])
        store.flush()
    with (
        rewarm.Store(tmp_path / "b", dram=0, disk="256MiB", remote=remote.as_uri()) as store,
        pytest.raises(rewarm.StorageError, match=r"SHA-256.*remote copy will not be used"),
    ):
        store.load_weights(MODEL, only=lambda name: name == "layers.4.norm")
    # What a load that was killed may leave behind is checked too, with the remote out of reach.
    with rewarm.Store(tmp_path / "b", dram=0, disk="256MiB") as store:
        space = store.namespace(store.namespaces()[0]["name"])
        space.put([(0).to_bytes(8, "big")], [bytes(pieces[0])])
        first = rewarm.Weights(store, MODEL).tensors[0].name
        with pytest.raises(rewarm.StorageError, match=r"SHA-256|differ"):
            store.load_weights(MODEL, only=lambda name: name == first)
    with rewarm.Store(tmp_path / "b", dram=0, disk="256MiB", remote=remote.as_uri()) as store:
        assert_same(store.load_weights(MODEL), tensors)


def test_a_damaged_pushed_copy_is_repaired_from_the_source(hub, remote, tensors, tmp_path):
    report("pull", MODEL, "--push", "--dir", tmp_path / "a", "--remote", remote.as_uri())
    largest = max(remote.rglob("*"), key=lambda path: path.stat().st_size)
    with largest.open("r+b") as file:
        file.seek(1 << 20)
        file.write(b"damage")
    with rewarm.Store(tmp_path / "b", dram=0, disk="256MiB", remote=remote.as_uri()) as store:
        loaded, traffic = load(store, MODEL)
    assert_same(loaded, tensors)
    assert 0 < traffic["source_bytes"] < traffic["remote_bytes"]


ECHO_VLLM = """
import json, sys
print(json.dumps(sys.argv[1:]))
"""
PRETEND_VLLM = """
import json, sys, time, rewarm
deadline = time.monotonic() + 30
with rewarm.Store(disk="256MiB") as store:
    while time.monotonic() < deadline and store.stats()["disk"]["blocks"] < 30:
        time.sleep(0.02)
    print(json.dumps([sys.argv[1:], store.stats()["disk"]["blocks"]]))
"""


def serve(tmp_path, store_dir, *arguments, vllm=ECHO_VLLM):
    """What `vllm` prints when `rewarm serve` runs it."""
    (tmp_path / "vllm").write_text(f"#!{sys.executable}{vllm}")
    (tmp_path / "vllm").chmod(0o755)
    script = "import sys; from rewarm._native import run_command; run_command(sys.argv)"
    command = [sys.executable, "-c", script, "serve", *map(str, arguments)]
    paths = {"PATH": str(tmp_path), "TMPDIR": str(tmp_path), "REWARM_DIR": str(store_dir)}
    return json.loads(subprocess.check_output(command, env=os.environ | paths))


def test_serve_leaves_vllm_a_bucket_that_is_not_the_first_argument(s3, store_dir, tmp_path):
    url = f"s3://{BUCKET}/model"
    (tmp_path / "vllm.yaml").write_text(f"model: {url}\n")
    for arguments in [
        ["--model", url],
        [f"--model={url}"],
        ["--config", str(tmp_path / "vllm.yaml")],
        [url, "--load-format", "runai_streamer"],
    ]:
        given = serve(tmp_path, store_dir, *arguments)
        assert given[:-4] == ["serve", *arguments]
        assert given[-4::2] == ["--shutdown-timeout", "--kv-transfer-config"]


def test_serve_keeps_the_users_name_for_a_bucket_and_needs_no_store(s3, prefix, tmp_path):
    s3.client().put_object(Bucket=BUCKET, Key=f"{prefix}/config.json", Body=b"{}")
    (tmp_path / "file").touch()
    arguments = [f"s3://{BUCKET}/{prefix}", "--served-model-name=mine", "--load-format=rewarm"]
    _, model, *flags = serve(tmp_path, tmp_path / "file" / "store", *arguments)
    assert os.listdir(model) == ["config.json"]
    assert flags[:2] == arguments[1:]
    assert flags[2::2] == [
        "--model-loader-extra-config",
        "--shutdown-timeout",
        "--kv-transfer-config",
    ]


def test_serve_reads_ahead_and_hands_vllm_the_config(s3, prefix, folder, store_dir, tmp_path):
    url = upload(s3, folder, prefix)
    s3.client().put_object(Bucket=BUCKET, Key=f"{prefix}/config.json", Body=b"{}")
    (_, model, *flags), blocks = serve(tmp_path, store_dir, url, vllm=PRETEND_VLLM)
    given = dict(zip(flags[::2], flags[1::2], strict=True))
    assert blocks == 30
    assert sorted(os.listdir(model)) == ["config.json", "model.safetensors.index.json"]
    assert (given["--load-format"], given["--served-model-name"]) == ("rewarm", url)
    assert json.loads(given["--model-loader-extra-config"]) == {"source": url, "source_of": model}


def test_serve_copies_pooling_modules_and_keeps_one_version(s3, prefix, store_dir, tmp_path):
    modules = [{"path": path} for path in ("", "1_Pooling", "2_Dense", "../outside")]
    files = {"modules.json": json.dumps(modules), "1_Pooling/config.json": "{}"}
    files |= {"2_Dense/model.safetensors": "dense"}
    for config in ("{}", "{ }"):
        files["config.json"] = config
        for name, text in (files | {"logs/run.txt": "log", "model.safetensors": "w"}).items():
            s3.client().put_object(Bucket=BUCKET, Key=f"{prefix}/{name}", Body=text.encode())
        model = Path(serve(tmp_path, store_dir, f"s3://{BUCKET}/{prefix}")[1])
        copies = [path for path in model.rglob("*") if path.is_file()]
        assert {str(path.relative_to(model)): path.read_text() for path in copies} == files
        assert list(store_dir.glob("*.rewarm-config")) == [model]


def test_a_load_rides_out_throttling(s3, store, prefix, folder, tensors, monkeypatch):
    url = upload(s3, folder, prefix)
    with Proxy(s3.host, s3.port) as proxy, ThreadPoolExecutor() as pool:
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.environment(proxy.port)["AWS_ENDPOINT_URL"])
        proxy.refuse("503 Service Unavailable", "SlowDown")
        loading = pool.submit(store.load_weights, url)
        until(lambda: loading.done() or len(proxy.requests) > 12)
        proxy.answer = None
        assert_same(loading.result(), tensors)
