"""What was measured, as rows that compare rewarm with its limit and its peers."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# Rows under this share of their limit are marked.
GAP = 0.5
_LESS_IS_BETTER = ("ms", "bytes a block")

# Each side's figure in each round.
Samples = Mapping[str, Sequence[float]]


class Feature(NamedTuple):
    name: str
    unit: str = "GB/s"


@dataclass(frozen=True)
class Spread:
    median: float
    least: float
    most: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.median(values), min(values), max(values))


@dataclass(frozen=True)
class Comparison:
    name: str
    figure: Spread
    ratio: Spread
    """Round by round. Above 1, rewarm is the better."""


@dataclass(frozen=True)
class Row:
    feature: str
    case: str
    interface: str
    unit: str
    figure: Spread
    limit: Comparison | None
    peers: list[Comparison]

    @property
    def is_gap(self) -> bool:
        return self.limit is not None and self.limit.ratio.median < GAP


def rows(
    feature: Feature, case: str, ours: Samples, limit: Samples, peers: Samples
) -> Iterator[Row]:
    """A row for each of our interfaces. `limit` has one side, or none."""

    def compare(own: Sequence[float], others: Samples) -> Iterator[Comparison]:
        for name, theirs in others.items():
            above, below = (theirs, own) if feature.unit in _LESS_IS_BETTER else (own, theirs)
            ratios = [one / other for one, other in zip(above, below, strict=True)]
            yield Comparison(name, Spread.of(theirs), Spread.of(ratios))

    for interface, own in ours.items():
        against = next(compare(own, limit), None), list(compare(own, peers))
        yield Row(feature.name, case, interface, feature.unit, Spread.of(own), *against)
