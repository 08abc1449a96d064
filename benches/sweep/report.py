"""The rows as Markdown and as JSON."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .results import GAP, Row, Spread


class Section(NamedTuple):
    name: str
    title: str
    rows: Sequence[Row]
    seconds: float


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _ratio(ratio: Spread) -> str:
    return f"{ratio.median:.{2 if ratio.median >= 0.1 else 3}f}×"  # noqa: RUF001


def _ours(row: Row) -> str:
    text = _number(row.figure.median) + (f", {_ratio(row.limit.ratio)}" if row.limit else "")
    return f"**{text}**" if row.is_gap else text


def _cells(rows: Sequence[Row]) -> dict[str, str]:
    """One case's line. Its peers are compared with Python, which they are called from."""
    first = next((row for row in rows if row.interface == "Python"), rows[0])
    cells = {"Feature": f"{first.feature}, {first.unit}", "Case": first.case}
    cells |= {row.interface: _ours(row) for row in rows}
    if first.limit:
        cells["Limit"] = f"{_number(first.limit.figure.median)} ({first.limit.name})"
    return cells | {
        peer.name: f"{_number(peer.figure.median)}, {_ratio(peer.ratio)}" for peer in first.peers
    }


def table(section: Section) -> str:
    cases: dict[tuple[str, str], list[Row]] = {}
    for row in section.rows:
        cases.setdefault((row.feature, row.case), []).append(row)
    lines = list(map(_cells, cases.values()))
    interfaces = (row.interface for row in section.rows)
    named = ["Feature", "Case", *interfaces, *(name for line in lines for name in line)]
    heading = list(dict.fromkeys(named))
    body = ([line.get(name, "") for name in heading] for line in lines)
    text = "".join(f"| {' | '.join(it)} |\n" for it in (heading, ["---"] * len(heading), *body))
    return f"### {section.title}\n\n{text}"


def summary(sections: Sequence[Section], skipped: Mapping[str, str]) -> str:
    rows = [row for section in sections for row in section.rows]
    gaps = sum(row.is_gap for row in rows)
    lines = [f"{gaps} of {len(rows)} figures, in bold, are under {GAP:.0%} of their limit."]
    lines += [f"Skipped {name}: {reason}." for name, reason in skipped.items()]
    return "\n".join(lines) + "\n"


def as_json(sections: Sequence[Section], **facts: object) -> str:
    def described(section: Section) -> dict[str, object]:
        rows = [dataclasses.asdict(row) | {"is_gap": row.is_gap} for row in section.rows]
        return section._asdict() | {"rows": rows}

    return json.dumps(facts | {"sections": list(map(described, sections))}, indent=1)
