"""Every later version must open, whole, what each earlier format wrote."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

import rewarm


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda path: path.name)
def expected(request, tmp_path, clean_environment):
    """Unpacks a fixture in `tmp_path`, and says what it holds."""
    shutil.unpack_archive(request.param, tmp_path)
    return json.loads((tmp_path / "expected.json").read_text())


@pytest.fixture(params=["disk", "remote"])
def tier(request):
    return request.param


@pytest.fixture
def store(expected, tier, tmp_path):
    """The stored directory with no remote, or a new one with the stored remote."""
    name, remote = ("store", None) if tier == "disk" else ("new", (tmp_path / "remote").as_uri())
    with rewarm.Store(tmp_path / name, dram=0, disk="64MiB", remote=remote) as store:
        yield store


@pytest.fixture
def hub(expected, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "weights")
    from fake_hub import Hub

    hub = Hub()
    hub.publish(tmp_path / "source")
    for name in ("HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "none"))
    yield hub
    hub.stop()


def keys(chain):
    return [bytes.fromhex(key) for key, _, _ in chain]


def assert_holds(store, name, chain):
    out = [bytearray(size) for _, size, _ in chain]
    assert all(store.namespace(name).get(keys(chain), out)), name
    assert [hashlib.sha256(value).hexdigest() for value in out] == [sha for *_, sha in chain], name


def test_every_block_comes_back_exact(expected, store, tier):
    listed = {found["name"]: found["info"] for found in store.namespaces()}
    for name, chain in expected["chains"].items():
        assert listed[name] == {"about": f"{name} \N{SNOWMAN}"}
        assert_holds(store, name, chain)
    assert "purged" not in listed
    assert store.namespace("chat").locate(keys(expected["dropped"])) == [None]
    assert store.stats()[tier]["hits"] == sum(map(len, expected["chains"].values()))


def test_the_model_loads_without_its_source(expected, store, tier, hub):
    torch = pytest.importorskip("torch")
    weights = rewarm.Weights(store, "org/model")
    # A new host needs the header from the source, and nothing more.
    assert (hub.sent_bytes > 0) == (tier == "remote")
    hub.allowance_bytes = 0
    loaded = {
        name: hashlib.sha256(bytes(tensor.reshape(-1).view(torch.uint8).numpy())).hexdigest()
        for name, tensor in weights.stream()
    }
    assert loaded == expected["tensors"]
    assert rewarm._native.Model(store, "org/model").digest() == expected["digest"]


def test_verify_finds_no_damage(expected, tmp_path):
    flags = [f"--dir={tmp_path / 'store'}", f"--remote={(tmp_path / 'remote').as_uri()}"]
    assert rewarm._native.run_command(["rewarm", "verify", *flags]) == 0


def test_a_route_leads_past_a_missing_pack(expected, tmp_path):
    route = min(tmp_path.glob("remote/*/*/*.route"), key=lambda path: -path.stat().st_size)
    route.with_name(f"{route.read_bytes()[:16].hex()}.pack").unlink()
    with rewarm.Store(tmp_path / "new", dram=0, remote=(tmp_path / "remote").as_uri()) as store:
        kv, chat = store.namespace("chat"), keys(expected["chains"]["chat"])
        assert kv.prefix(chat) == 2
        assert kv.locate(chat)[2:10] == [None] + ["remote"] * 7


def test_what_was_unsent_goes_up(expected, tmp_path):
    shutil.rmtree(tmp_path / "remote")
    (tmp_path / "remote").mkdir()
    settings = {"dram": 0, "disk": "64MiB", "remote": (tmp_path / "remote").as_uri()}
    with rewarm.Store(tmp_path / "store", **settings) as store:
        store.flush()
    with rewarm.Store(tmp_path / "new", **settings) as store:
        assert_holds(store, "unsent", expected["unsent"])
