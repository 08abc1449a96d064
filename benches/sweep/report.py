"""The rows as Markdown and as JSON."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .results import GAP, Comparison, Row, Spread

_HEADING = "Feature", "Case", "Interface", "rewarm", "Limit", "Of the limit", "Against peers"


class Section(NamedTuple):
    name: str
    title: str
    rows: Sequence[Row]
    seconds: float


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _ratio(ratio: Spread) -> str:
    digits = 2 if ratio.median >= 0.1 else 3
    return f"{ratio.median:.{digits}f} ({ratio.least:.{digits}f} to {ratio.most:.{digits}f})"


def _other(other: Comparison) -> str:
    return f"{other.name}: {_number(other.figure.median)}"


def _cells(row: Row) -> list[str]:
    limit, share = (_other(row.limit), _ratio(row.limit.ratio)) if row.limit else ("", "")
    peers = "; ".join(f"{_other(peer)}, ratio {_ratio(peer.ratio)}" for peer in row.peers)
    figure, share = (
        f"{_number(row.figure.median)} {row.unit}",
        f"**{share}**" if row.is_gap else share,
    )
    return [row.feature, row.case, row.interface, figure, limit, share, peers]


def table(section: Section) -> str:
    width = len(_HEADING) - (not any(row.peers for row in section.rows))
    lines = [_HEADING, ["---"] * width, *map(_cells, section.rows)]
    body = "".join(f"| {' | '.join(cells[:width])} |\n" for cells in lines)
    return f"### {section.title}\n\n{body}"


def summary(sections: Sequence[Section], skipped: Mapping[str, str]) -> str:
    rows = [row for section in sections for row in section.rows]
    gaps = sum(row.is_gap for row in rows)
    lines = [f"{gaps} of {len(rows)} rows, in bold, are under {GAP:.0%} of their limit."]
    lines += [f"Skipped {name}: {reason}." for name, reason in skipped.items()]
    return "\n".join(lines) + "\n"


def as_json(sections: Sequence[Section], **facts: object) -> str:
    def described(section: Section) -> dict[str, object]:
        rows = [dataclasses.asdict(row) | {"is_gap": row.is_gap} for row in section.rows]
        return section._asdict() | {"rows": rows}

    return json.dumps(facts | {"sections": list(map(described, sections))}, indent=1)
