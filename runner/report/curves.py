"""Turns the logged metrics of runs into downsampled curves, without holding the records in memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from runner.report.charts import Point
from runner.runs.metrics import Record

MAX_POINTS = 400
_NOT_PLOTTED = ("step", "epoch", "samples", "tokens", "steps_per_second")


class _Downsampler:
    """Keeps the lowest and the highest point of each bin of a curve, so that no spike is lost."""

    def __init__(self, length: int) -> None:
        self.points: list[Point] = []
        self._remaining, self._bin_size = length, math.ceil(2 * length / MAX_POINTS)
        self._filled = 0

    def add(self, step: int, value: float) -> None:
        if not self._filled or value < self._lowest[1]:
            self._lowest: Point = (step, value)
        if not self._filled or value >= self._highest[1]:
            self._highest: Point = (step, value)
        self._filled += 1
        if self._filled in (self._bin_size, self._remaining):
            self.points += sorted({self._lowest, self._highest})
            self._remaining, self._filled = self._remaining - self._filled, 0


def series_of(logs: Sequence[Iterable[Record]]) -> dict[str, dict[int, list[Point]]]:
    """Return the points of each metric, by the index of the run. Each log is read twice.

    Skipped steps are omitted if there are none, and so is a loss's only term if it equals the total.
    """
    lengths = [Counter(key for record in log for key, value in record.items() if value is not None) for log in logs]
    series: dict[str, dict[int, list[Point]]] = {key: {} for run in lengths for key in run if key not in _NOT_PLOTTED}
    terms = {total: [key for key in series if key.startswith(f"{total}/")] for total in ("loss", "eval/loss")}
    redundant = {keys[0]: total for total, keys in terms.items() if len(keys) == 1}
    for number, (log, counts) in enumerate(zip(logs, lengths, strict=True)):
        curves = {key: _Downsampler(length) for key, length in counts.items() if key in series}
        for record in log:
            for key, value in record.items():
                if value is not None and key in curves:
                    curves[key].add(record["step"], value)
            redundant = {term: total for term, total in redundant.items() if record.get(term) == record.get(total)}
        for key, curve in curves.items():
            series[key][number] = curve.points
    if not any(count for points in series.get("skipped_steps", {}).values() for _, count in points):
        series.pop("skipped_steps", None)
    return {key: by_run for key, by_run in series.items() if key not in redundant}
