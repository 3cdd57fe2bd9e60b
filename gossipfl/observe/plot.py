"""curves.svg: a plot of the columns of metrics.csv."""

from __future__ import annotations

import html
import math
from pathlib import Path
from typing import Iterator

from gossipfl.observe.metrics import COLUMNS, Points, read_columns
from gossipfl.store.files import write_atomically
from gossipfl.store.folder import CURVES

# Each panel's title, the unit of its axis, and its columns.
_PANELS = (
    ("Loss", 1.0, ("loss", "val_loss")),
    ("Score", 1.0, ("accuracy", "macro_f1", "mAP50", "mAP50-95")),
    ("Samples trained, in thousands", 1e3, ("samples_trained",)),
    ("Peers", 1.0, ("peers",)),
    ("Exchanges", 1.0, ("exchanges",)),
    ("Sent, in MB", 1e6, ("bytes_sent",)),
)
_COLOURS = ("#2563eb", "#d97706", "#059669", "#9333ea")
_WIDTH, _HEIGHT = 460, 270  # of a panel
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 440, 40, 226  # of its plot
_MAX_POINTS = 500


def draw_curves(metrics: Path) -> None:
    """Raises OSError."""
    columns = {
        name: [*each[: -1 : len(each) // _MAX_POINTS + 1], each[-1]]
        for name, each in read_columns(metrics).items()
    }
    others = [(html.escape(name[:40]), 1.0, (name,)) for name in columns if name not in COLUMNS]
    end = max((x for points in columns.values() for x, _ in points), default=0)
    unit, clock = (3600, "hours") if end > 3 * 3600 else (60, "minutes") if end > 300 else (1, "seconds")
    panels: list[str] = []
    for title, scale, names in (*_PANELS[:2], *others, *_PANELS[2:]):
        curves = {
            name: [(x / unit, y / scale) for x, y in columns[name]] for name in names if name in columns
        }
        if curves:
            place = f"translate({len(panels) % 2 * _WIDTH} {len(panels) // 2 * _HEIGHT})"
            panels.append(f'<g transform="{place}">{"".join(_panel(title, curves, end / unit, clock))}</g>')
    width, height = 2 * _WIDTH, math.ceil(len(panels) / 2) * _HEIGHT
    picture = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'height="{height}" font-family="sans-serif" font-size="12" fill="#475569">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(panels) + "\n</svg>\n"
    )
    if panels:
        write_atomically(metrics.with_name(CURVES), picture.encode())


def _panel(title: str, curves: dict[str, Points], end: float, clock: str) -> Iterator[str]:
    values = [y for points in curves.values() for _, y in points]
    whole = all(value.is_integer() for value in values)
    across, up = _ticks(0, end), _ticks(min(0, *values), max(0, *values), least_step=whole)

    def x_of(x: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * x / across[-1], 1)

    def y_of(y: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (y - up[0]) / (up[-1] - up[0]), 1)

    yield f'<text x="{_LEFT}" y="26" font-size="14" font-weight="bold" fill="#0f172a">{title}</text>'
    for y in up:
        yield f'<path d="M{_LEFT} {y_of(y)}H{_RIGHT}" stroke="#e2e8f0"/>'
        yield f'<text x="{_LEFT - 8}" y="{y_of(y) + 4}" text-anchor="end">{y:.6g}</text>'
    for x in across:
        yield f'<text x="{x_of(x)}" y="{_BOTTOM + 17}" text-anchor="middle">{x:.6g}</text>'
    yield f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_BOTTOM + 34}" text-anchor="middle">{clock}</text>'
    legend = ""
    for (name, points), colour in zip(curves.items(), _COLOURS):
        name, path = html.escape(name), " ".join(f"{x_of(x)},{y_of(y)}" for x, y in points)
        yield f'<polyline class="{name}" points="{path}" fill="none" stroke="{colour}" stroke-width="1.8"/>'
        yield f'<circle cx="{x_of(points[-1][0])}" cy="{y_of(points[-1][1])}" r="3" fill="{colour}"/>'
        legend += f'<tspan dx="12" fill="{colour}">{name} {points[-1][1]:.3g}</tspan>'
    if title in ("Loss", "Score"):
        yield f'<text x="{_RIGHT}" y="26" text-anchor="end">{legend}</text>'


def _ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """Round numbers, from at most `low` to at least `high`."""
    high = high if high > low else low + 1
    rough = max((high - low) / 6, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= rough)
    return [step * index for index in range(math.floor(low / step), math.ceil(high / step) + 1)]
