"""Block sizes, with all blocks in one call"""

from functools import partial

from .. import peers, tiers
from ..contest import Bench, size
from ..work import KIB, MIB

RAW_BYTES = 4 * KIB, 32 * KIB, 256 * KIB, 2 * MIB, 64 * MIB
ENCODED_BYTES = 32 * KIB, 2 * MIB


def run(bench: Bench) -> None:
    cases = [(size(it), it, "bytes") for it in RAW_BYTES if it <= bench.data.nbytes]
    cases += [(f"{size(it)}, codec on", it, "bfloat16") for it in ENCODED_BYTES]
    for case, block_bytes, dtype in cases:
        work = bench.work(block_bytes)
        others = {
            "vLLM's file tier": partial(peers.vllm_files, bench, work),
            "LMCache": partial(peers.lmcache, bench, work),
        }
        tiers.dram(bench, case, work, bench.openers, dtype)
        tiers.disk(bench, case, work, bench.openers, dtype, peers=others)
