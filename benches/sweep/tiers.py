"""The contest that several sections hold: put some blocks into one tier, and get them back."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial

from . import limits
from .contest import Bench, Sides
from .interfaces import Client, Opener, Settings
from .results import Feature
from .work import Work, check, touch_dram_pools

WARM_UP_BLOCKS = 4
DRAM = Feature("put to DRAM"), Feature("get from DRAM")
DISK = Feature("put to disk"), Feature("get from disk")


def _budget_bytes(work: Work) -> int:
    return work.budget_bytes() + WARM_UP_BLOCKS * work.block_bytes


def _warm_up(client: Client, work: Work) -> None:
    """Puts a few blocks under other keys, so that the opener has touched its buffers."""
    few = work.head(WARM_UP_BLOCKS)
    client.put(replace(few, keys=~few.keys, batch=few.count))
    client.flush()


def _through_dram(bench: Bench, work: Work, dtype: str, opener: Opener) -> tuple[float, float]:
    with bench.scratch() as directory:
        settings = Settings(directory, dram=_budget_bytes(work), dtype=dtype)
        with closing(opener(settings)) as client:
            touch_dram_pools()
            out = work.into(bench.out)
            _warm_up(client, work)
            put, get = client.put(work), client.get(out)
    check(out.memory, work.memory)
    return work.rate(put), work.rate(get)


def _through_disk(bench: Bench, work: Work, dtype: str, opener: Opener) -> tuple[float, float]:
    """Puts until all is flushed, then gets through a new opener, which has nothing in memory."""
    with bench.scratch() as directory:
        settings = Settings(directory, disk=_budget_bytes(work), dtype=dtype)
        with closing(opener(settings)) as client:
            _warm_up(client, work)
            put = client.put(work) + client.flush()
        with closing(opener(settings)) as client:
            get = client.get(out := work.into(bench.out))
    check(out.memory, work.memory)
    return work.rate(put), work.rate(get)


def dram(
    bench: Bench, case: str, work: Work, openers: Mapping[str, Opener], dtype: str = "bytes"
) -> None:
    ours = {name: partial(_through_dram, bench, work, dtype, it) for name, it in openers.items()}
    bench.contest(DRAM, case, ours, {"plain copy": partial(limits.copy, bench, work)})


def disk(
    bench: Bench,
    case: str,
    work: Work,
    openers: Mapping[str, Opener],
    dtype: str = "bytes",
    limit: Sides | None = None,
    peers: Sides | None = None,
) -> None:
    ours = {name: partial(_through_disk, bench, work, dtype, it) for name, it in openers.items()}
    bench.contest(DISK, case, ours, limit or {"fio": partial(limits.fio, bench)}, peers)
