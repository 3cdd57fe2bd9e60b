"""A simulation's result as a bar chart."""

from __future__ import annotations

import html
from typing import Sequence

_LEFT, _BAR, _ROW, _TOP = 130, 420, 26, 44
_COLOURS = {"fleet": "#2563eb", "pooled data": "#059669"}


def bar_chart(title: str, bars: Sequence[tuple[str, float, str]]) -> bytes:
    """An SVG file. Each bar has its name, its value, and that as text."""
    longest = max((abs(value) for _, value, _ in bars), default=0) or 1
    parts = [f'<text x="12" y="26" font-size="15" font-weight="bold">{html.escape(title)}</text>']
    for row, (name, value, text) in enumerate(bars):
        y, width = _TOP + row * _ROW, round(_BAR * abs(value) / longest, 1)
        parts += [
            f'<text x="{_LEFT - 8}" y="{y + 14}" text-anchor="end">{name}</text>',
            f'<rect x="{_LEFT}" y="{y}" width="{width}" height="19" fill="{_COLOURS.get(name, "#94a3b8")}"/>',
            f'<text x="{_LEFT + width + 6}" y="{y + 14}">{text}</text>',
        ]
    size = f'width="{_LEFT + _BAR + 80}" height="{_TOP + len(bars) * _ROW + 10}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    ).encode()
