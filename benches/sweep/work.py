"""The bytes and keys that every side moves, and the state of the machine before a turn."""

import ctypes
import mmap
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

KIB, MIB = 1 << 10, 1 << 20
KEY_BYTES = 32
_MADV_POPULATE_WRITE, _MADV_COLLAPSE = 23, 25
_libc = ctypes.CDLL(None, use_errno=True)

Bytes = NDArray[np.uint8]


def timed(work: Callable[[], object]) -> float:
    """The seconds that `work` takes."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def address(array: Bytes) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)


def memory(size_bytes: int) -> Bytes:
    """Page-aligned memory that has been touched, as an inference engine's is."""
    mapping = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    mapping.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(mapping, np.uint8)
    array[:: mmap.PAGESIZE] = 1
    return array


def bfloat16_values(size_bytes: int) -> Bytes:
    """Values with a normal distribution's exponents. Their other bits never repeat."""
    random, data = np.random.default_rng(0), memory(size_bytes)
    normal = random.standard_normal(MIB // 2, np.float32).view(np.uint32)
    exponents = (normal >> 16).astype(np.uint16) & 0x7F80
    for row in data.view(np.uint16).reshape(-1, len(exponents)):
        row[:] = random.bit_generator.random_raw(MIB // 8).view(np.uint16) & 0x807F | exponents
    return data


def keys(numbers: Iterable[int] | NDArray[np.int64]) -> Bytes:
    """A row of `KEY_BYTES` for each number."""
    column = np.asarray(numbers, np.uint64)[:, None]
    return (column * np.uint64(0x9E3779B97F4A7C15) + np.arange(4, dtype=np.uint64)).view(np.uint8)


def check(loaded: Bytes, stored: Bytes) -> None:
    size = ctypes.c_size_t(stored.nbytes)
    if loaded.nbytes != stored.nbytes or _libc.memcmp(address(loaded), address(stored), size):
        raise RuntimeError("the bytes that were loaded are not those that were stored")


@dataclass(frozen=True)
class Work:
    """Blocks, `batch` to a call. As in a paged KV cache, `memory` holds every block's first
    fragment, then every block's second, and so on."""

    keys: Bytes
    memory: Bytes
    batch: int
    fragments: int = 1

    @property
    def count(self) -> int:
        return len(self.keys)

    @property
    def block_bytes(self) -> int:
        return self.memory.nbytes // self.count

    def calls(self) -> list[slice]:
        return [slice(first, first + self.batch) for first in range(0, self.count, self.batch)]

    def key_lists(self) -> list[list[bytes]]:
        """Each call's keys, as Python takes them."""
        every = self.keys.view(f"V{KEY_BYTES}").ravel().tolist()
        return [every[call] for call in self.calls()]

    def head(self, most_blocks: int) -> "Work":
        size_bytes = most_blocks * self.block_bytes
        return replace(self, keys=self.keys[:most_blocks], memory=self.memory[:size_bytes])

    def into(self, out: Bytes) -> "Work":
        """The same blocks, with the start of `out` cleared to receive them."""
        out[: self.memory.nbytes] = 0
        return replace(self, memory=out[: self.memory.nbytes])

    def as_struct(self) -> ctypes.Array[ctypes.c_size_t]:
        """The `work` of the sides in `ffi/benches`."""
        shape = self.count, self.batch, self.block_bytes, self.fragments
        return (ctypes.c_size_t * 6)(self.keys.ctypes.data, self.memory.ctypes.data, *shape)

    def budget_bytes(self) -> int:
        """A budget that holds it all."""
        return (self.memory.nbytes + self.count * KIB) * 9 // 8 + 64 * MIB

    def rate(self, seconds: float) -> float:
        """In GB/s."""
        return self.memory.nbytes / seconds / 1e9


def touch_dram_pools() -> None:
    """Faults in this process's DRAM tiers on huge pages, as long use would have."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "/SYSV" in line:
            start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
            for page in range(start, end - 2 * MIB, 2 * MIB):
                _advise(page, 1, _MADV_POPULATE_WRITE)
                _advise(page, 2 * MIB, _MADV_COLLAPSE)
            _advise(start, end - start, _MADV_POPULATE_WRITE)


def _advise(start: int, size_bytes: int, advice: int) -> None:
    _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size_bytes), advice)


def start_cold(files: Iterable[Path], needs_bytes: int) -> None:
    """Drops `files` from the page cache. Then uses memory and frees it, so that a hypervisor that
    takes free pages back has backed what the next turn allocates."""
    for path in files:
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    memory(needs_bytes)


def sync_file_system(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    _libc.syncfs(descriptor)
    os.close(descriptor)
