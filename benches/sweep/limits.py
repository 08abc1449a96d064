"""What the machine does with no store in the way."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .contest import Absent, Bench
from .work import MIB, Work, address, check, timed

_READ_BYTES = 8 * MIB
_READ_THREADS = 2


def copy(bench: Bench, work: Work) -> tuple[float, float]:
    """The GB/s of gathering the blocks with `memcpy` on one core, and of scattering them."""
    out = work.into(bench.out)
    plain_copy, loose, loose_out = bench.c_side.plain_copy, work.as_struct(), out.as_struct()
    gather = timed(lambda: plain_copy(loose, address(out.memory), True))
    scatter = timed(lambda: plain_copy(loose_out, address(work.memory), False))
    return work.rate(gather), work.rate(scatter)


def fio(bench: Bench) -> tuple[float, float]:
    """The GB/s of writing and of reading, with the settings of `rewarm bench kv`."""
    if not shutil.which("fio"):
        raise Absent("it is not on PATH")
    line = ["fio", "--output-format=json", "--direct=1", "--ioengine=io_uring", "--iodepth=16"]
    line += ["--bs=2M", "--end_fsync=1", "--group_reporting"]
    for jobs in (1, 2):
        for direction in ("write", "read"):
            line += [f"--name=jobs{jobs}", "--stonewall", f"--rw={direction}", f"--numjobs={jobs}"]
            line += [f"--size={bench.data.nbytes // jobs}"]
    # Buffers on huge pages, as the other sides have, make its requests far cheaper.
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    with bench.scratch() as directory:
        report = json.loads(subprocess.check_output(line, cwd=directory, env=environment))
    write, read = (max(job[it]["bw_bytes"] for job in report["jobs"]) for it in ("write", "read"))
    return write / 1e9, read / 1e9


def direct_calls(bench: Bench, work: Work) -> tuple[float, float]:
    """The GB/s of one direct `pwrite` a call and a last sync, and of one direct `pread` a call."""
    out, step = work.into(bench.out), work.batch * work.block_bytes
    offsets = range(0, work.memory.nbytes, step)
    sources, targets = ([it.memory.data[at : at + step] for at in offsets] for it in (work, out))
    with bench.scratch() as directory:
        file = os.open(directory / "file", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
        os.posix_fallocate(file, 0, work.memory.nbytes)
        write = timed(lambda: [os.pwrite(file, *it) for it in zip(sources, offsets, strict=True)])
        write += timed(lambda: os.fdatasync(file))
        reads = zip(targets, offsets, strict=True)
        read = timed(lambda: [os.preadv(file, [target], at) for target, at in reads])
        os.close(file)
    check(out.memory, work.memory)
    return work.rate(write), work.rate(read)


def read_once(bench: Bench, paths: list[Path]) -> float:
    """The seconds that direct reads of these files take."""
    files = [os.open(path, os.O_RDONLY | os.O_DIRECT) for path in paths]
    pieces = [(it, at) for it in files for at in range(0, os.fstat(it).st_size, _READ_BYTES)]

    def read(thread: int) -> None:
        buffer = bench.out.data[thread * _READ_BYTES :][:_READ_BYTES]
        for file, offset in pieces[thread::_READ_THREADS]:
            os.preadv(file, [buffer], offset)

    with ThreadPoolExecutor(_READ_THREADS) as pool:
        seconds = timed(lambda: list(pool.map(read, range(_READ_THREADS))))
    for file in files:
        os.close(file)
    return seconds


def dict_lookups(work: Work) -> tuple[float]:
    """The millions of keys a second that an index private to one Python process answers."""
    index = {key: None for chain in work.key_lists() for key in chain}

    def prefix(chain: list[bytes]) -> int:
        for at, key in enumerate(chain):
            if key not in index:
                return at
        return len(chain)

    calls = map(prefix, work.key_lists())
    return (work.count / timed(lambda: sum(calls)) / 1e6,)
