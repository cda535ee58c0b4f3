"""Computes the coordinates of line charts, which page.html draws as SVG."""

from __future__ import annotations

import math
from typing import NamedTuple

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 360, 190, 52, 14, 8, 22

Point = tuple[float, float]


class Chart(NamedTuple):
    """A line chart in SVG coordinates. Each tick is a position and a label."""

    title: str
    lines: dict[int, list[Point]]
    """The points of each run's line, by the run's index."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(title: str, series: dict[int, list[Point]]) -> Chart:
    """Lay out one (step, value) series per run. Losses and norms that span a wide range get a log scale."""
    steps, values = zip(*(point for points in series.values() for point in points), strict=True)
    logarithmic = ("loss" in title or "norm" in title) and 0 < 30 * min(values) < max(values)
    scaled = math.log10 if logarithmic else float
    low, high = scaled(min(values)), scaled(max(values))
    margin = 0.05 * (high - low) if high - low > 1e-6 * abs(high) else 0.1 * abs(high) or 1

    def x(step: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * step / max(steps), 1)

    def y(value: float) -> float:
        return round(TOP + (HEIGHT - TOP - BOTTOM) * (high + margin - value) / (high - low + 2 * margin), 1)

    ticks = _tick_values(low - margin, high + margin, 1 if logarithmic else 0)
    return Chart(
        f"{title} (log scale)" if logarithmic else title,
        {number: [(x(step), y(scaled(value))) for step, value in points] for number, points in series.items()},
        [(x(step), _label(step)) for step in _tick_values(0, max(steps), 1)],
        [(y(tick), _label(10**tick if logarithmic else tick)) for tick in ticks],
    )


def _tick_values(low: float, high: float, min_spacing: float) -> list[float]:
    """Return about five round values between `low` and `high`, at least `min_spacing` apart."""
    rough = (high - low) / 5
    unit = 10 ** math.floor(math.log10(rough))
    spacing = max(min_spacing, next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough))
    return [spacing * n for n in range(math.ceil(low / spacing), math.floor(high / spacing) + 1)]


def _label(value: float) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.4g}{letter}"
    return f"{value:.4g}"
