"""A section as an SVG chart: each case's share of its limit, on a logarithmic axis."""

import math
from xml.etree.ElementTree import Element, SubElement, tostring

from .report import Section
from .results import GAP, Comparison, Row

_WIDTH, _LEFT, _RIGHT, _TOP, _LINE = 860, 320, 830, 70, 24
_TICKS = 0.01, 0.03, 0.1, 0.25, GAP, 1, 2, 4
_OURS = "#d66023", "#1f6fb2", "#2e8b57", "#8a4fb0"
_PEERS = "#333333", "#999999"


def _x(share: float) -> float:
    place = math.log(max(share / _TICKS[0], 1)) / math.log(_TICKS[-1] / _TICKS[0])
    return round(_LEFT + min(place, 1) * (_RIGHT - _LEFT), 1)


def _add(page: Element, tag: str, text: str | None = None, **attributes: object) -> None:
    named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    SubElement(page, tag, named).text = text


def draw(section: Section) -> str:
    lines: dict[str, list[tuple[Row, Comparison]]] = {}
    for row in section.rows:
        if row.limit:
            lines.setdefault(f"{row.feature}, {row.case}", []).append((row, row.limit))
    interfaces = dict.fromkeys(row.interface for row in section.rows)
    peers = dict.fromkeys(peer.name for row in section.rows for peer in row.peers)
    colours = dict(zip(interfaces, _OURS, strict=False)) | dict(zip(peers, _PEERS, strict=False))
    bottom = _TOP + len(lines) * _LINE
    size = {"width": str(_WIDTH), "height": str(bottom + 45)}
    page = Element("svg", size, xmlns="http://www.w3.org/2000/svg", style="font: 13px sans-serif")
    _add(page, "rect", fill="white", **size)
    _add(page, "text", section.title, x=10, y=22, font_weight="bold")
    for at, (name, colour) in enumerate(colours.items()):
        _add(
            page,
            "text",
            f"{'■' if name in peers else '●'} {name}",
            x=10 + 140 * at,
            y=46,
            fill=colour,
        )
    for tick in _TICKS:
        stroke = {GAP: "#cc3333", 1: "black"}.get(tick, "#dddddd")
        _add(page, "line", x1=_x(tick), x2=_x(tick), y1=_TOP - 10, y2=bottom, stroke=stroke)
        _add(page, "text", f"{tick:g}", x=_x(tick), y=bottom + 16, text_anchor="middle")
    _add(page, "text", "Share of the limit: median and range", x=_LEFT, y=bottom + 36)
    for line, (label, marks) in enumerate(lines.items()):
        middle = _TOP + line * _LINE + 4
        _add(page, "text", label, x=10, y=middle + 4)
        for at, (row, limit) in enumerate(marks):
            y, colour = middle + 4 * at - 2 * (len(marks) - 1), colours[row.interface]
            least, most = _x(limit.ratio.least), _x(limit.ratio.most)
            _add(page, "line", x1=least, x2=most, y1=y, y2=y, stroke=colour)
            _add(page, "circle", cx=_x(limit.ratio.median), cy=y, r=3, fill=colour)
        row, limit = marks[0]
        for peer in row.peers:
            x = _x(limit.ratio.median / peer.ratio.median) - 3
            _add(page, "rect", x=x, y=middle - 3, width=6, height=6, fill=colours[peer.name])
    return tostring(page, encoding="unicode")
