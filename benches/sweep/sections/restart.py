"""The first token of a stored prompt after vLLM has restarted, on a CPU"""

import sys
from argparse import Namespace
from pathlib import Path

from .. import peers, results
from ..contest import Bench
from ..results import Feature

FIRST_TOKEN = Feature("first token", "ms")
CASE = "4,096 tokens"


def run(bench: Bench) -> None:
    if not bench.wants([FIRST_TOKEN], CASE):
        return
    peers.require("vllm")
    sys.path.append(str(Path(__file__).parents[2]))
    import vllm_restore

    # A restart takes far longer than a restore, so each round is another prompt after the same one.
    options = Namespace(prompts=bench.rounds, rounds=1, warm=False, no_dram=False)
    with bench.scratch() as directory:
        found = vllm_restore.compare(directory, options)
    bench.rows += results.rows(
        FIRST_TOKEN,
        CASE,
        {"vLLM": found["rewarm: restore, ms"]},
        {"a hit in vLLM's memory": found["rewarm: hit in memory, ms"]},
        {"vLLM's file offloading": found["files: restore, ms"]},
    )
