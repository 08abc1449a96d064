"""What Python and C add to Rust, in short turns on a full tier, with fragments of 32 KiB"""

import itertools
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from .. import tiers
from ..contest import Bench, counted
from ..interfaces import Client, Settings
from ..work import KIB, MIB, Bytes, Work, check, keys

FRAGMENT_BYTES = 32 * KIB
TURN_BYTES = 8 * MIB
BUDGET_BYTES = 64 * MIB
TURNS_A_ROUND = 30
# The tier, blocks a call, and fragments a block.
CASES = ("dram", 1, 1), ("dram", 256, 1), ("dram", 4, 64), ("disk", 256, 1), ("disk", 4, 64)


class _Side:
    """A store that is full, so that every put evicts."""

    def __init__(self, client: Client, work: Work, out: Bytes) -> None:
        self._client, self._work, self._out = client, work, out
        self._firsts = itertools.count(0, work.count)
        for _ in range(BUDGET_BYTES // TURN_BYTES + 1):
            self.put()

    def put(self) -> tuple[float]:
        """Puts new blocks, with no flush."""
        first = next(self._firsts)
        self._work = replace(self._work, keys=keys(range(first, first + self._work.count)))
        return (self._work.rate(self._client.put(self._work)),)

    def get(self) -> tuple[float]:
        """Gets the blocks that were put last."""
        seconds = self._client.get(out := self._work.into(self._out))
        check(out.memory, self._work.memory)
        return (out.rate(seconds),)


def run(bench: Bench) -> None:
    for tier, batch, fragments in CASES:
        features = tiers.DRAM if tier == "dram" else tiers.DISK
        case = f"{counted(batch, 'block')} of {counted(fragments, 'fragment')}"
        if not bench.wants(features, case):
            continue
        block_bytes = fragments * FRAGMENT_BYTES
        work = bench.work(block_bytes, batch, fragments).head(TURN_BYTES // block_bytes)
        with ExitStack() as stack:
            sides = {}
            for name, opener in bench.openers.items():
                settings = Settings(stack.enter_context(bench.scratch()), **{tier: BUDGET_BYTES})
                client = stack.enter_context(closing(opener(settings)))
                sides[name] = _Side(client, work, bench.out)
            # All puts come first, since a full tier declines new blocks once its own have hit.
            for feature, turn in zip(features, (_Side.put, _Side.get), strict=True):
                ours = {name: partial(turn, side) for name, side in sides.items()}
                rust = {"Rust": ours.pop("Rust")} if "Rust" in ours else {}
                bench.contest([feature], case, ours, rust, rounds=bench.rounds * TURNS_A_ROUND)
