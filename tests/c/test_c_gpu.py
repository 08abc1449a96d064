"""The C library's GPU path, on the test driver."""

import random
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

sys.path.append(str(Path(__file__).parents[1] / "device"))
import toolchain


@pytest.fixture(params=["cuda", "hip"])
def driver(request, monkeypatch):
    try:
        environment = toolchain.driver_environment(request.param)
    except toolchain.Missing as missing:
        pytest.skip(str(missing))
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    return toolchain.LIBRARIES[request.param][0]


def test_blocks_follow_the_callers_stream_in_every_tier(run, driver):
    run("gpu.c", "blocks", driver)


def test_weights(run, driver, tmp_path, monkeypatch):
    data, model = random.Random(0).randbytes(300_000), tmp_path / "model.safetensors"
    save_file({"only": np.frombuffer(data, np.uint8)}, model)
    monkeypatch.setenv("MODEL", str(model))
    assert run("gpu.c", "weights", driver) == data
