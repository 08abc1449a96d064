"""Stores of many blocks, of 64 bytes each in chains of 1,000"""

import json
import mmap
import os
import subprocess
import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .. import limits
from ..contest import Bench, counted
from ..interfaces import Client, NativeClient, Settings, command
from ..results import Feature
from ..work import MIB, Work, check, keys, start_cold, timed
from .lookups import PREFIX

OPEN = Feature("open", "ms"), Feature("memory", "bytes a block")
GET = (Feature("get from disk", "M blocks/s"),)
COMMANDS = {name: (Feature(f"rewarm {name}", "ms"),) for name in ("ls", "stats", "verify", "gc")}
FEATURES = (*OPEN, *PREFIX, *GET, *(it for (it,) in COMMANDS.values()))
COUNTS = 1000, 100_000, 1_000_000, 10_000_000
QUICK_COUNTS = 1000, 100_000
CHAIN_BLOCKS = 1000
CHAINS_A_TURN = 50
EVENT_BYTES = 64
BUDGET_BYTES = 32 << 30


def _chains(numbers: NDArray[np.int64]) -> Work:
    """Each block holds its key twice."""
    names = keys((numbers[:, None] * CHAIN_BLOCKS + np.arange(CHAIN_BLOCKS)).ravel())
    return Work(names, np.tile(names, 2).ravel(), CHAIN_BLOCKS)


def _grow(bench: Bench, settings: Settings, held: int, count: int) -> None:
    numbers = np.arange(held // CHAIN_BLOCKS, count // CHAIN_BLOCKS)
    with closing(NativeClient(bench.c_side, settings)) as client:
        for first in range(0, len(numbers), CHAINS_A_TURN):
            client.put(_chains(numbers[first : first + CHAINS_A_TURN]))


def _files(settings: Settings, *kinds: str) -> list[Path]:
    return [path for kind in kinds for path in settings.dir.glob(f"*.rewarm-{kind}")]


def _start_cold(settings: Settings, count: int) -> None:
    start_cold(_files(settings, "index"), 2 * count * EVENT_BYTES + 64 * MIB)


def _open(settings: Settings, count: int) -> tuple[float, float]:
    _start_cold(settings, count)
    line = [sys.executable, "-P", Path(__file__).parents[1] / "first_open.py"]
    found = json.loads(subprocess.check_output([*line, settings.dir, str(settings.disk)]))
    if found["blocks"] != count:
        raise RuntimeError(f"the store has {found['blocks']} blocks of {count}")
    return found["seconds"] * 1e3, found["memory_bytes"] / count


def _read(bench: Bench, settings: Settings, *kinds: str) -> tuple[float, float]:
    return limits.read_once(bench, _files(settings, *kinds)) * 1e3, EVENT_BYTES


def _prefix(client: Client, work: Work) -> tuple[float]:
    return (work.count / client.prefix(work) / 1e6,)


def _get(bench: Bench, client: Client, work: Work) -> tuple[float]:
    seconds = client.get(out := work.into(bench.out))
    check(out.memory, work.memory)
    return (work.count / seconds / 1e6,)


def _read_chains(bench: Bench, settings: Settings, count: int) -> tuple[float]:
    """One direct read of a chain's stored size for each call, anywhere in the largest segment."""
    sizes = {path: path.stat().st_size for path in _files(settings, "data")}
    largest, page = max(sizes, key=sizes.__getitem__), mmap.PAGESIZE
    chain_bytes = sum(sizes.values()) * CHAIN_BLOCKS // count // page * page
    places = np.random.default_rng(0).integers(sizes[largest] // chain_bytes, size=CHAINS_A_TURN)
    file, buffers = os.open(largest, os.O_RDONLY | os.O_DIRECT), [bench.out.data[:chain_bytes]]
    seconds = timed(lambda: [os.preadv(file, buffers, at * chain_bytes) for at in places])
    os.close(file)
    return (CHAINS_A_TURN * CHAIN_BLOCKS / seconds / 1e6,)


def _command(settings: Settings, count: int, name: str) -> tuple[float]:
    _start_cold(settings, count)
    return (timed(lambda: command(settings, name)) * 1e3,)


def _use(bench: Bench, settings: Settings, count: int, case: str) -> None:
    """Lookups and gets of chains that are drawn at random."""
    work = _chains(np.random.default_rng(0).integers(count // CHAIN_BLOCKS, size=CHAINS_A_TURN))
    with ExitStack() as stack:
        clients = {
            name: stack.enter_context(closing(opener(settings)))
            for name, opener in bench.openers.items()
        }
        ours = {name: partial(_prefix, client, work) for name, client in clients.items()}
        bench.contest(PREFIX, case, ours, {"a private dict": partial(limits.dict_lookups, work)})
        ours = {name: partial(_get, bench, client, work) for name, client in clients.items()}
        direct = {"one direct pread": partial(_read_chains, bench, settings, count)}
        bench.contest(GET, case, ours, direct)


def run(bench: Bench) -> None:
    counts, held = QUICK_COUNTS if bench.is_quick else COUNTS, 0
    with bench.scratch() as directory:
        settings = Settings(directory, disk=BUDGET_BYTES)
        index = {"the index, read once": partial(_read, bench, settings, "index")}
        whole = {"the store, read once": partial(_read, bench, settings, "index", "data")}
        for count in counts:
            if not bench.wants(FEATURES, case := counted(count, "block")):
                continue
            seconds, held = timed(partial(_grow, bench, settings, held, count)), count
            print(f"{seconds:5.1f} s  filling the store to {case}", file=sys.stderr)
            # The memory of a small index is lost in the noise.
            opening = OPEN if count >= 1_000_000 else OPEN[:1]
            bench.contest(opening, case, {"Python": partial(_open, settings, count)}, index)
            if bench.wants(PREFIX + GET, case):
                _use(bench, settings, count, case)
            for name, features in COMMANDS.items() if count in counts[-2:] else ():
                ours = {"Command": partial(_command, settings, count, name)}
                bench.contest(features, case, ours, whole if name == "verify" else index)
