"""Models of bf16 tensors, loaded into existing memory with a cold page cache"""

import json
import shutil
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from .. import limits, peers
from ..contest import Bench, counted
from ..interfaces import Model, Opener, Settings, command
from ..results import Feature
from ..work import check, start_cold

IN_PLACE, PULLED, PULL = ((Feature(it),) for it in ("load in place", "load once pulled", "pull"))
TENSOR_COUNTS = 4, 50_000


def _generate(bench: Bench, file: Path, count: int) -> Model:
    torch, each_bytes = peers.require("torch"), bench.data.nbytes // count // 64 * 64
    header = {
        f"model.experts.{at}.weight": {
            "dtype": "BF16",
            "shape": [each_bytes // 64, 32],
            "data_offsets": [at * each_bytes, (at + 1) * each_bytes],
        }
        for at in range(count)
    }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as opened:
        opened.write(len(text).to_bytes(8, "little") + text)
        opened.write(bench.data[: count * each_bytes].data)
    out = bench.out[: count * each_bytes]
    tensors = torch.from_numpy(out).view(torch.bfloat16).view(count, -1, 32)
    return Model(file, out, dict(zip(header, tensors.unbind(), strict=True)))


def _load(bench: Bench, model: Model, load: Callable[[Model], float]) -> tuple[float]:
    model.out[:] = 0
    start_cold([model.file], 2 * model.out.nbytes)
    seconds = load(model)
    check(model.out, bench.data[: model.out.nbytes])
    return (model.out.nbytes / seconds / 1e9,)


def _ours(bench: Bench, model: Model, settings: Settings, opener: Opener) -> tuple[float]:
    with closing(opener(settings)) as client:
        return _load(bench, model, client.load)


def _pull(model: Model, settings: Settings) -> tuple[float]:
    """By the command's own clock, which leaves out the start of its process."""
    shutil.rmtree(settings.dir, ignore_errors=True)
    start_cold([model.file], 2 * model.out.nbytes)
    report = command(settings, "pull", model.file)
    return (report["source_bytes"] / report["seconds"] / 1e9,)


def _read_then_write(bench: Bench) -> tuple[float]:
    return (1 / sum(1 / rate for rate in limits.fio(bench)),)


def _measure(bench: Bench, case: str, model: Model) -> None:
    pulled = Settings(model.file.with_name("pulled"), disk=8 * bench.data.nbytes)
    empty = pulled._replace(dir=model.file.with_name("empty"))
    copying = {"fio, a read and a write": partial(_read_then_write, bench)}
    bench.contest(PULL, case, {"Command": partial(_pull, model, pulled)}, copying)
    command(pulled, "pull", model.file)
    others = {
        "safetensors": partial(_load, bench, model, peers.safetensors),
        "Run:ai": partial(_load, bench, model, peers.runai),
    }
    for features, settings in ((IN_PLACE, empty), (PULLED, pulled)):
        ours = {
            name: partial(_ours, bench, model, settings, it) for name, it in bench.openers.items()
        }
        bench.contest(features, case, ours, {"fio": lambda: limits.fio(bench)[1:]}, others)


def run(bench: Bench) -> None:
    for count in TENSOR_COUNTS:
        count = min(count, 2000) if bench.is_quick else count
        if bench.wants(IN_PLACE + PULLED + PULL, case := counted(count, "tensor")):
            with bench.scratch() as directory:
                _measure(bench, case, _generate(bench, directory / "model.safetensors", count))
