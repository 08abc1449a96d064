"""Keys a lookup, all present on disk"""

from contextlib import closing
from dataclasses import replace
from functools import partial

from .. import limits, peers
from ..contest import Bench, counted
from ..interfaces import Opener, PythonClient, Settings
from ..results import Feature
from ..work import MIB, Work, keys

PREFIX = (Feature("prefix", "M keys/s"),)
BATCHES = 1, 10, 100, 1000, 10_000
KEYS = 50_000
BLOCK_BYTES = 64


def _look_up(settings: Settings, work: Work, opener: Opener) -> tuple[float]:
    with closing(opener(settings)) as client:
        return (work.count / client.prefix(work) / 1e6,)


def run(bench: Bench) -> None:
    stored = Work(keys(range(KEYS)), bench.data[: KEYS * BLOCK_BYTES], batch=1000)
    with bench.scratch() as directory:
        settings = Settings(directory, disk=stored.budget_bytes())
        with closing(PythonClient(settings)) as client:
            client.put(stored)
        # As after a restart, each key is first sought in DRAM in vain.
        settings = settings._replace(dram=16 * MIB)
        for batch in BATCHES:
            work = replace(stored, batch=batch)
            bench.contest(
                PREFIX,
                counted(batch, "key"),
                {name: partial(_look_up, settings, work, it) for name, it in bench.openers.items()},
                {"a private dict": partial(limits.dict_lookups, work)},
                {"a file a block": partial(peers.stat_lookups, bench, work)},
            )
