"""A timeline as text and as an SVG picture, from each rank's events."""

import itertools
from collections.abc import Sequence

from fntrainer.transforms.schedules.actions import Action, Event

_Rows = Sequence[Sequence[Event]]

# For each kind, a light fill, and a dark one for every second stage of a rank.
_FILLS = {
    "F": ("#a9cdf0", "#2563a8"),
    "B": ("#b3e0b0", "#2e7d3a"),
    "I": ("#f9d59a", "#b3620a"),
    "W": ("#dcc6ee", "#74449c"),
}
_LEGEND = {"F": "F forward", "B": "B backward", "I": "I input grad", "W": "W weight grad"}
_MARGIN, _LEFT, _ROW, _UNIT, _WIDEST = 8, 64, 30, 20, 20_000  # Pixels.


def as_text(rows: _Rows, summary: str) -> str:
    """A line for each rank. Dashes continue an action, and dots are idle time."""
    events = [event for row in rows for event in row]
    width = 1 + max(len(str(part)) for event in events for part in event.action.parts)
    unit = _shortest(rows)
    # Long stretches are shortened, so that very unequal costs still fit on a screen.
    times = sorted({time for event in events for time in (event.start, event.end)})
    cells = (min(4, max(1, round((b - a) / unit))) for a, b in itertools.pairwise(times))
    column = dict(zip(times, itertools.accumulate(cells, initial=0), strict=True))
    lines = []
    for rank, row in enumerate(rows):
        line = ""
        for event in row:
            line += ".".ljust(width) * (column[event.start] - len(line) // width)
            label = "&".join(map(str, event.action.parts))
            line += label.ljust(column[event.end] * width - len(line) - 1, "-") + " "
        lines.append(f"rank {rank:<{len(str(len(rows) - 1))}}  {line}".rstrip())
    return "\n".join([*lines, summary])


def as_svg(rows: _Rows, summary: str) -> str:
    """A bar for each action, numbered by microbatch. A pair's halves lie one above the other."""
    duration = max(row[-1].end for row in rows) or 1
    scale = min(_UNIT / _shortest(rows), _WIDEST / duration)
    shapes = []
    for rank, row in enumerate(rows):
        top = _MARGIN + rank * _ROW
        stages = sorted({part.stage for event in row for part in event.action.parts})
        shapes.append(_text(_MARGIN, top + _ROW / 2, f"rank {rank}"))
        shapes.append(_box(_LEFT, top, duration * scale, _ROW, "#eeeeee", "idle"))
        for event in row:
            left, length = _LEFT + event.start * scale, (event.end - event.start) * scale
            height = _ROW / len(event.action.parts)
            for i, part in enumerate(event.action.parts):
                dark = stages.index(part.stage) % 2 == 1
                shapes.append(_bar(part, left, top + i * height, length, height, dark))
    baseline = _MARGIN + len(rows) * _ROW + 16
    for i, (kind, name) in enumerate(_LEGEND.items()):
        left = _LEFT + 120 * i
        shapes.append(_box(left, baseline - 6, 12, 12, _FILLS[kind][0], name))
        shapes.append(_text(left + 16, baseline, name))
    shapes.append(_text(_LEFT, baseline + 20, summary))
    width, height = round(_LEFT + max(duration * scale, 480) + _MARGIN), baseline + 32
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11">'
        f'<rect width="{width}" height="{height}" fill="white"/>{"".join(shapes)}</svg>'
    )


def _shortest(rows: _Rows) -> float:
    return min((e.end - e.start for row in rows for e in row if e.end > e.start), default=1)


def _bar(action: Action, x: float, y: float, width: float, height: float, dark: bool) -> str:
    box = _box(x, y, width, height, _FILLS[action.kind][dark], str(action))
    label = str(action.microbatch)
    if width < 6 * len(label):
        return box
    return box + _text(x + width / 2, y + height / 2, label, "middle", "white" if dark else "black")


def _box(x: float, y: float, width: float, height: float, fill: str, tooltip: str) -> str:
    return (
        f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" fill="{fill}" '
        f'stroke="white"><title>{tooltip}</title></rect>'
    )


def _text(x: float, middle: float, text: str, anchor: str = "start", fill: str = "black") -> str:
    return (
        f'<text x="{x:g}" y="{middle + 4:g}" text-anchor="{anchor}" fill="{fill}" '
        f'pointer-events="none">{text}</text>'
    )
