"""An environment that is the same on every machine, and real servers, each started once."""

import os
import shutil

import pytest
import servers

# With no budget, a store keeps nothing on a file system that is 80% full.
DISK = {"REWARM_DISK": "1GiB"}


def replace_variables(monkeypatch, prefix, variables):
    for name in [name for name in os.environ if name.startswith(prefix)]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def started(server, program):
    if shutil.which(program) is None:
        pytest.skip(f"{program} is not installed: `make test` gets it if micromamba and npm are")
    with server() as running:
        yield running


@pytest.fixture(scope="session", autouse=True)
def disk_budget():
    with pytest.MonkeyPatch.context() as patch:
        replace_variables(patch, "REWARM_DISK", DISK)
        yield


@pytest.fixture
def clean_environment(monkeypatch, tmp_path):
    """Hides the user's settings and caches."""
    replace_variables(monkeypatch, "REWARM_", DISK | {"XDG_CACHE_HOME": str(tmp_path / "cache")})


@pytest.fixture(scope="session")
def s3_server():
    yield from started(servers.S3, "weed")


@pytest.fixture(scope="session")
def valkey():
    yield from started(servers.Valkey, "valkey-server")


@pytest.fixture(scope="session")
def azurite():
    yield from started(servers.Azurite, "azurite-blob")


@pytest.fixture
def s3(s3_server, monkeypatch):
    """SeaweedFS, with the environment set to reach it and nothing else."""
    replace_variables(monkeypatch, "AWS_", s3_server.environment())
    return s3_server


@pytest.fixture
def azure(azurite, monkeypatch):
    """Azurite, with the environment set to reach it and nothing else."""
    variables = {"AZURE_STORAGE_CONNECTION_STRING": azurite.connection_string}
    replace_variables(monkeypatch, "AZURE_", variables)
    return azurite
