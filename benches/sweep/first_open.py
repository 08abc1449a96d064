"""Opens the store in DIR with a disk budget of BYTES, in a process that has done nothing else."""

import json
import sys
import time
from pathlib import Path

import rewarm


def private_bytes() -> int:
    status = dict(it.split(":", 1) for it in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) * 1024


if __name__ == "__main__":
    directory, disk = sys.argv[1:]
    before_bytes, start = private_bytes(), time.perf_counter()
    with rewarm.Store(directory, dram=0, disk=disk) as store:
        found = {"seconds": time.perf_counter() - start}
        found["memory_bytes"] = private_bytes() - before_bytes
        print(json.dumps(found | {"blocks": store.stats()["disk"]["blocks"]}))
