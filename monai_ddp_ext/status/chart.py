"""One curve as an SVG picture."""

import math
from collections.abc import Sequence
from html import escape

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 480, 250, 52, 14, 12, 38


def chart(title: str, points: Sequence[Sequence[float]], epochs: float, resumes: Sequence[float]) -> str:
    """The horizontal axis runs from 0 to `epochs`. Each of `resumes` gets a dashed line."""
    values = [value for _, value in points]
    ticks = _ticks(min(values), max(values))
    low, high, epochs = ticks[0], ticks[-1], max(epochs, points[-1][0], 1)

    def x(epoch: float) -> str:
        return f"{_LEFT + epoch / epochs * (_WIDTH - _LEFT - _RIGHT):.1f}"

    def y(value: float) -> str:
        return f"{_TOP + (high - value) / (high - low) * (_HEIGHT - _TOP - _BOTTOM):.1f}"

    parts = [f'<path class="grid" d="M{x(0)} {y(tick)}H{x(epochs)}"/>' for tick in ticks]
    parts += [f'<text x="{_LEFT - 6}" y="{y(tick)}" dy="4" text-anchor="end">{tick:.5g}</text>' for tick in ticks]
    whole = (tick for tick in _ticks(0, epochs) if tick <= epochs and tick == int(tick))
    parts += [f'<text x="{x(tick)}" y="{_HEIGHT - 21}" text-anchor="middle">{tick:.0f}</text>' for tick in whole]
    label = "Epoch" + " (dashed: went on from a checkpoint)" * bool(resumes)
    parts.append(f'<text x="{x(epochs / 2)}" y="{_HEIGHT - 3}" text-anchor="middle">{label}</text>')
    parts += [f'<path class="resume" d="M{x(epoch)} {y(high)}V{y(low)}"/>' for epoch in resumes]
    parts.append(f'<polyline points="{" ".join(f"{x(epoch)},{y(value)}" for epoch, value in points)}"/>')
    parts += [f'<circle cx="{x(epoch)}" cy="{y(value)}" r="2.5"/>' for epoch, value in points if len(points) <= 40]
    picture = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    return f"<section><h2>{escape(title)}</h2>{picture}</section>"


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that enclose the range."""
    span = (high - low) or abs(high) or 1
    unit = 10.0 ** math.floor(math.log10(span / 5))
    step = next(each * unit for each in (1, 2, 5, 10) if span / (each * unit) <= 5)
    first = math.floor(low / step)
    return [round(number * step, 12) for number in range(first, max(math.ceil(high / step), first + 1) + 1)]
