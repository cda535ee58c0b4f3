"""The geometry of a line chart. The template draws it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 360, 190, 52, 14, 8, 22
MOST_POINTS = 400

Point = tuple[float, float]


class Chart(NamedTuple):
    title: str
    lines: dict[int, list[Point]]
    """By the run's number, in the picture's coordinates."""
    across: list[tuple[float, str]]
    up: list[tuple[float, str]]


def chart(title: str, series: dict[int, list[Point]]) -> Chart:
    """A curve of losses or norms that spans a wide range gets a logarithmic axis."""
    series = {number: _thinned(points) for number, points in series.items() if points}
    steps, values = zip(*(point for points in series.values() for point in points), strict=True)
    logarithmic = ("loss" in title or "norm" in title) and 0 < 30 * min(values) < max(values)
    scaled = math.log10 if logarithmic else float
    low, high = scaled(min(values)), scaled(max(values))
    margin = 0.05 * (high - low) if high - low > 1e-6 * abs(high) else 0.1 * abs(high) or 1

    def x(step: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * step / max(steps), 1)

    def y(value: float) -> float:
        return round(TOP + (HEIGHT - TOP - BOTTOM) * (high + margin - value) / (high - low + 2 * margin), 1)

    marks = _round_numbers(low - margin, high + margin, 1 if logarithmic else 0)
    return Chart(
        f"{title} (log scale)" if logarithmic else title,
        {number: [(x(step), y(scaled(value))) for step, value in points] for number, points in series.items()},
        [(x(step), _label(step)) for step in _round_numbers(0, max(steps), 1)],
        [(y(mark), _label(10**mark if logarithmic else mark)) for mark in marks],
    )


def _thinned(points: Sequence[Point]) -> list[Point]:
    """Each stretch gives its lowest and its highest point, so that no spike is lost."""
    size = math.ceil(2 * len(points) / MOST_POINTS)
    stretches = (sorted(points[at : at + size], key=lambda point: point[1]) for at in range(0, len(points), size))
    return [point for stretch in stretches for point in sorted({stretch[0], stretch[-1]})]


def _round_numbers(low: float, high: float, finest: float) -> list[float]:
    rough = (high - low) / 5
    unit = 10 ** math.floor(math.log10(rough))
    spacing = max(finest, next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough))
    return [spacing * n for n in range(math.ceil(low / spacing), math.floor(high / spacing) + 1)]


def _label(value: float) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.4g}{letter}"
    return f"{value:.4g}"
