"""The sides of `rewarm bench kv` that run in Python.

Reads the data from standard input and lists what it offers. Then each line names a side, and is
answered with that side's samples. `benches/sweep` imports vLLM's side from here.
"""

import hashlib
import json
import mmap
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

VLLM_THREADS = 16
LOOKUP_KEYS = 1000
LOOKUP_REPEATS = 200

Samples = list[tuple[str, dict[str, float]]]
Move = Callable[[memoryview], object]


def memory(size: int) -> memoryview:
    """Page-aligned memory that has been touched, as an inference engine's is."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    mapping.madvise(mmap.MADV_HUGEPAGE)
    for offset in range(0, size, mmap.PAGESIZE):
        mapping[offset] = 1
    return memoryview(mapping)


def timed(amount: int, work: Callable[[], object]) -> dict[str, float]:
    cpu, start = time.process_time(), time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    return {"amount": amount, "seconds": seconds, "cpu_seconds": time.process_time() - cpu}


def some_keys(count: int) -> list[bytes]:
    return [hashlib.sha256(b"%d" % index).digest() for index in range(count)]


@contextmanager
def vllm_file_tier(directory: str, count: int, block_bytes: int) -> Iterator[tuple[Move, Move]]:
    """vLLM's own store and load, on its 16 threads. It makes no checksum, and does not sync."""
    from vllm.v1.kv_offload.tiering.fs import io

    names = [key.hex() for key in some_keys(count)]
    paths = [f"{directory}/{name[:3]}/{name[3:5]}/{name}.bin" for name in names]
    offsets = list(range(0, count * block_bytes, block_bytes))
    direct = block_bytes % mmap.PAGESIZE == 0 and io.probe_o_direct(directory)

    def spread(function: Callable[..., object], view: memoryview) -> None:
        def share(first: int) -> object:
            own = slice(first, None, VLLM_THREADS)
            return function(paths[own], view, offsets[own], block_bytes, direct)

        list(pool.map(share, range(min(count, VLLM_THREADS))))

    # Its directories are made beforehand, as they exist in a store that has been in use.
    for path in paths:
        os.makedirs(os.path.dirname(path), exist_ok=True)
    with ThreadPoolExecutor(VLLM_THREADS) as pool:
        yield partial(spread, io.batch_store_block), partial(spread, io.batch_load_block)


@dataclass
class Job:
    data: memoryview
    dirs: list[str]
    block_bytes: int
    budget_bytes: int
    dtype: str

    def __post_init__(self) -> None:
        self.count = len(self.data) // self.block_bytes
        self.data = self.data[: self.count * self.block_bytes]

    def open(self, *, dram: int = 0, disk: int = 0) -> tuple[Any, Any]:
        import rewarm

        store = rewarm.Store(self.dirs, hbm=0, dram=dram, disk=disk * len(self.dirs))
        return store, store.namespace("bench", self.dtype)

    def rows(self, view: memoryview) -> Any:
        return view.cast("B", (self.count, self.block_bytes))

    def load(self, into: Move) -> dict[str, float]:
        out = memory(len(self.data))
        sample = timed(len(out), lambda: into(out))
        if hashlib.sha256(out).digest() != hashlib.sha256(self.data).digest():
            raise RuntimeError("a block did not come back")
        return sample

    def disk(self) -> Samples:
        keys = some_keys(self.count)
        store, kv = self.open(disk=self.budget_bytes)
        with store:
            blocks = self.rows(self.data)
            stored = timed(len(self.data), lambda: (kv.put(keys, blocks), store.flush()))
        store, kv = self.open(disk=self.budget_bytes)
        with store:
            loaded = self.load(lambda out: kv.get(keys, self.rows(out)))
        return [("disk_store", stored), ("disk_load", loaded)]

    def dram(self) -> Samples:
        keys = some_keys(self.count)
        store, kv = self.open(dram=self.budget_bytes)
        with store:
            kv.put(keys, self.rows(self.data))
            return [("dram_load", self.load(lambda out: kv.get(keys, self.rows(out))))]

    def vllm(self) -> Samples:
        with vllm_file_tier(self.dirs[0], self.count, self.block_bytes) as (store, load):
            stored = timed(len(self.data), lambda: store(self.data))
            return [("disk_store", stored), ("disk_load", self.load(load))]

    def prefix(self) -> Samples:
        keys = some_keys(100 * LOOKUP_KEYS)
        store, kv = self.open(disk=1 << 30)
        with store:
            kv.put(keys, [b"x"] * len(keys))
        store, kv = self.open(dram=1 << 20, disk=1 << 30)
        with store:
            chain = keys[:LOOKUP_KEYS]
            return lookups(lambda: kv.prefix(chain))

    def stat(self) -> Samples:
        paths = [f"{self.dirs[0]}/{key.hex()}" for key in some_keys(LOOKUP_KEYS)]
        for path in paths:
            open(path, "x").close()
        return lookups(lambda: len([os.stat(path) for path in paths]))


def lookups(count_present: Callable[[], int]) -> Samples:
    start = time.perf_counter()
    found = sum(count_present() for _ in range(LOOKUP_REPEATS))
    return [("lookup", {"amount": found, "seconds": time.perf_counter() - start})]


def main() -> None:
    # Libraries print too, so the replies get the real standard output to themselves.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    data = memory(int(sys.argv[1]))
    sys.stdin.buffer.readinto(data)  # type: ignore[union-attr]
    offered = ["disk", "dram", "prefix", "stat"] if find_spec("rewarm") else []
    print(json.dumps(offered + (["vllm"] if find_spec("vllm") else [])), file=replies)
    for line in sys.stdin.buffer:
        request = json.loads(line)
        command = request.pop("command")
        print(json.dumps(getattr(Job(data, **request), command)()), file=replies)


if __name__ == "__main__":
    main()
