"""Processes on one store, each of which puts a share and gets another's, in blocks of 256 KiB"""

import multiprocessing
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Barrier

from .. import limits, tiers
from ..contest import Bench, counted
from ..interfaces import PythonClient, Settings
from ..work import KIB, Work, check, memory, touch_dram_pools

COUNTS = 1, 2, 4, 8
BLOCK_BYTES = 256 * KIB
BATCH = 32
_PATIENCE_SECONDS = 120

Span = tuple[float, float]


def _take_part(
    settings: Settings, own: Work, other: Work, barrier: Barrier, spans: "SimpleQueue[list[Span]]"
) -> None:
    def together(step: Callable[[], object]) -> Span:
        barrier.wait()
        start = time.monotonic()
        step()
        span = start, time.monotonic()
        barrier.wait()
        return span

    out = other.into(memory(other.memory.nbytes))
    with closing(PythonClient(settings)) as client:
        touch_dram_pools()
        put = together(lambda: client.put(own) + client.flush())
        get = together(lambda: client.get(out))
    check(out.memory, other.memory)
    spans.put([put, get])


def _share(bench: Bench, tier: str, count: int) -> list[float]:
    """The GB/s of all together, from the first start to the last end."""
    work, context = bench.work(BLOCK_BYTES), multiprocessing.get_context("fork")
    parts = zip(
        work.keys.reshape(count, work.count // count, -1),
        work.memory.reshape(count, -1),
        strict=True,
    )
    shares = [Work(keys, blocks, BATCH) for keys, blocks in parts]
    barrier, spans = context.Barrier(count, timeout=_PATIENCE_SECONDS), context.SimpleQueue()
    with bench.scratch() as directory:
        settings = Settings(directory, **{tier: work.budget_bytes()})
        children = [
            context.Process(target=_take_part, args=(settings, own, shares[at - 1], barrier, spans))
            for at, own in enumerate(shares)
        ]
        for child in children:
            child.start()
        for child in children:
            child.join()
    if any(child.exitcode for child in children):
        raise RuntimeError("a process failed")
    steps = zip(*(spans.get() for _ in children), strict=True)
    return [work.rate(max(end for _, end in step) - min(step)[0]) for step in steps]


def run(bench: Bench) -> None:
    alone = {"one process": partial(_share, bench, "dram", 1)}
    copy = {"plain copy": partial(limits.copy, bench, bench.work(BLOCK_BYTES))}
    for count in COUNTS:
        case = counted(count, "process")
        dram, disk = ({"Python": partial(_share, bench, tier, count)} for tier in ("dram", "disk"))
        bench.contest(tiers.DRAM, case, dram, alone if count > 1 else copy)
        bench.contest(tiers.DISK, case, disk, {"fio": partial(limits.fio, bench)})
