"""Runs the sides of one case in turn, round after round."""

import contextlib
import ctypes
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import results
from .interfaces import Opener
from .results import Feature, Row
from .work import KIB, MIB, Bytes, Work, keys, sync_file_system

# One side's turn, which gives a figure for each feature of its contest.
Turn = Callable[[], Sequence[float]]
Sides = Mapping[str, Turn]


class Absent(Exception):
    """A peer or a tool is not installed."""


def size(size_bytes: int) -> str:
    return f"{size_bytes // MIB} MiB" if size_bytes >= MIB else f"{size_bytes // KIB} KiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


@dataclass
class Bench:
    """What the sections share, and the rows that they have made."""

    root: Path
    data: Bytes
    out: Bytes
    openers: Mapping[str, Opener]
    c_side: ctypes.CDLL
    rounds: int
    cases: re.Pattern[str]
    has_peers: bool
    is_quick: bool
    rows: list[Row] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def work(self, block_bytes: int, batch: int | None = None, fragments: int = 1) -> Work:
        """As much of the data as makes whole calls. Without `batch`, one call takes it all."""
        count = self.data.nbytes // block_bytes
        count -= count % (batch or 1)
        memory = self.data[: count * block_bytes]
        return Work(keys(range(count)), memory, batch or count, fragments)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty directory. Its space is freed before the next turn begins."""
        with tempfile.TemporaryDirectory(dir=self.root) as directory:
            yield Path(directory)
        sync_file_system(self.root)

    def wants(self, features: Sequence[Feature], case: str) -> bool:
        return any(self.cases.search(f"{feature.name}, {case}") for feature in features)

    def contest(
        self,
        features: Sequence[Feature],
        case: str,
        ours: Sides,
        limit: Sides,
        peers: Sides | None = None,
        rounds: int | None = None,
    ) -> None:
        if not self.wants(features, case):
            return
        began_at = time.monotonic()
        groups = ours, limit, peers if peers and self.has_peers else {}
        sides = [side for group in groups for side in group.items()]
        samples: dict[str, list[Sequence[float]]] = {}
        for first in range(rounds or self.rounds):
            # No side always comes first, or always follows the same one.
            order = sides[first % len(sides) :] + sides[: first % len(sides)]
            for name, turn in order[:: -1 if first % 2 and len(sides) > 2 else 1]:
                try:
                    if name not in self.skipped:
                        figures = turn()
                        samples.setdefault(name, []).append(figures)
                except Absent as reason:
                    self.skipped[name] = str(reason)
        for at, feature in enumerate(features):
            columns = (
                {name: [it[at] for it in samples[name]] for name in group if name in samples}
                for group in groups
            )
            self.rows += results.rows(feature, case, *columns)
        seconds = time.monotonic() - began_at
        print(f"{seconds:5.1f} s  {features[0].name}, {case}", file=sys.stderr)
