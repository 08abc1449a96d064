"""Blocks a call, of 32 KiB each"""

from functools import partial

from .. import limits, tiers
from ..contest import Bench, counted
from ..work import KIB

BLOCK_BYTES = 32 * KIB
BATCHES = 1, 10, 100, 1000, 10_000
# Calls that each wait for the disk cannot keep it as busy as fio does, unless they are this large.
LEAST_FOR_FIO = 1000
MOST_DISK_CALLS = 1000


def run(bench: Bench) -> None:
    for batch in (it for it in BATCHES if it * BLOCK_BYTES <= bench.data.nbytes):
        case, work = counted(batch, "block"), bench.work(BLOCK_BYTES, batch)
        tiers.dram(bench, case, work, bench.openers)
        work = work.head(batch * MOST_DISK_CALLS)
        direct = {"one direct pwrite or pread": partial(limits.direct_calls, bench, work)}
        tiers.disk(
            bench, case, work, bench.openers, limit=direct if batch < LEAST_FOR_FIO else None
        )
