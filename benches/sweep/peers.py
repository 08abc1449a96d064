"""Other projects' code, doing the same work. Each is imported when it is first needed."""

import asyncio
import contextlib
import importlib
import os
import threading
from collections.abc import Iterator
from typing import Any

from tools.cli.src.bench.sides import vllm_file_tier

from .contest import Absent, Bench
from .interfaces import Model
from .work import Work, check, timed

# Stores with a file a block are timed on no more than this, since small blocks take them long.
MOST_FILES = 2048
_PATIENCE_SECONDS = 60


def require(module: str) -> Any:
    """Imports a peer, with its usage reports off."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", LMCACHE_TRACK_USAGE="false", DO_NOT_TRACK="1")
    os.environ.setdefault("LMCACHE_LOG_LEVEL", "ERROR")
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Absent(str(error)) from None


def vllm_files(bench: Bench, work: Work) -> tuple[float, float]:
    """The GB/s of a store and a load."""
    require("vllm")
    work = work.head(MOST_FILES)
    out = work.into(bench.out)
    with (
        bench.scratch() as directory,
        vllm_file_tier(str(directory), work.count, work.block_bytes) as (store, load),
    ):
        seconds = timed(lambda: store(work.memory.data)), timed(lambda: load(out.memory.data))
    check(out.memory, work.memory)
    return work.rate(seconds[0]), work.rate(seconds[1])


@contextlib.contextmanager
def _lmcache_disk(bench: Bench, staging: Work) -> Iterator[Any]:
    """LMCache's `LocalDiskBackend` with direct I/O, whose host memory is that of `staging`."""
    disk = require("lmcache.inprocess.v1.storage_backend.local_disk_backend")
    allocators = require("lmcache.v1.memory_allocators.tensor_memory_allocator")
    allocator = allocators.TensorMemoryAllocator(require("torch").from_numpy(staging.memory))
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    with bench.scratch() as directory:
        config = disk.LMCacheEngineConfig.from_defaults(
            local_cpu=False,
            local_disk=str(directory),
            max_local_disk_size=staging.budget_bytes() / 2**30,
            extra_config={"use_odirect": True},
        )
        host = disk.LocalCPUBackend(config, dst_device="cpu", memory_allocator=allocator)
        with contextlib.closing(disk.LocalDiskBackend(config, loop, host, "cpu")) as backend:
            yield backend
    loop.call_soon_threadsafe(loop.stop)


def lmcache(bench: Bench, work: Work) -> tuple[float, float]:
    """The GB/s of a store and a load, from and to its own host memory."""
    key_type, torch = require("lmcache.utils").CacheEngineKey, require("torch")
    work = work.head(MOST_FILES)
    out, written = work.into(bench.out), threading.Semaphore(0)
    keys = [key_type("bench", 1, 0, number, torch.bfloat16) for number in range(work.count)]
    with _lmcache_disk(bench, out) as backend:
        shape = torch.Size([work.block_bytes // 2])
        blocks = [backend.local_cpu_backend.allocate(shape, torch.bfloat16) for _ in keys]
        out.memory[:] = work.memory

        def store() -> None:
            backend.batched_submit_put_task(keys, blocks, None, lambda _: written.release())
            if not all(written.acquire(timeout=_PATIENCE_SECONDS) for _ in keys):
                raise TimeoutError("LMCache did not write every block")

        stored = timed(store)
        while blocks:
            blocks.pop().ref_count_down()
        out.memory[:] = 0
        loaded = timed(lambda: blocks.extend(backend.batched_get_blocking(keys)))
        check(out.memory, work.memory)
        while blocks:
            blocks.pop().ref_count_down()
    return work.rate(stored), work.rate(loaded)


def stat_lookups(bench: Bench, work: Work) -> tuple[float]:
    """The millions of keys a second that a store with a file a block answers."""
    chains = work.head(MOST_FILES).key_lists()
    with bench.scratch() as directory:
        paths = [f"{directory}/{key.hex()}" for chain in chains for key in chain]
        for path in paths:
            open(path, "a").close()
        return (len(paths) / timed(lambda: all(map(os.path.exists, paths))) / 1e6,)


def safetensors(model: Model) -> float:
    """The seconds of a load."""
    safe_open = require("safetensors").safe_open

    def load() -> None:
        with safe_open(model.file, "pt") as file:
            for name, tensor in model.tensors.items():
                tensor.copy_(file.get_tensor(name))

    return timed(load)


def runai(model: Model) -> float:
    """The seconds of a load."""
    streamer_type = require("runai_model_streamer").SafetensorsStreamer

    def load() -> None:
        with streamer_type() as streamer:
            streamer.stream_files([str(model.file)])
            for name, tensor in streamer.get_tensors():
                model.tensors[name].copy_(tensor)

    return timed(load)
