import pytest

import rewarm

pytest.importorskip("safetensors.torch", reason="these tests need torch and safetensors")


@pytest.fixture(autouse=True)
def disk_budget(clean_environment, monkeypatch):
    """With none, a file system that is nearly full would hold nothing."""
    monkeypatch.setenv("REWARM_DISK", "1GiB")


@pytest.fixture
def store_dir(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def store(store_dir):
    with rewarm.Store(store_dir, dram=0, disk="512MiB") as opened:
        yield opened


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    from checkpoints import save_sharded

    return save_sharded(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def tensors(folder):
    from checkpoints import expected

    return expected(folder)


@pytest.fixture
def hub(monkeypatch, tmp_path, folder):
    from fake_hub import serving

    with serving(folder, monkeypatch, tmp_path) as hub:
        yield hub
