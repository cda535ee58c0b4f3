"""Decides, from their entries, which rows train, which are held out, and in which buckets they lie."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.data.cache.shelf import Status
from runner.data.index import Index, Summary
from runner.data.interfaces import Measures
from runner.data.samples import Group
from runner.data.sources.roles import Tally
from runner.errors import UserError
from runner.manifest.sources import SourceSpec


@dataclass
class Verdicts:
    """All encoders' entries for each row, taken together."""

    status: NDArray[Any]
    measures: dict[str, NDArray[Any]]
    skipped: Counter[str]
    problems: list[str]

    @classmethod
    def of(cls, rows: int) -> Verdicts:
        measures = {name: np.zeros(rows, np.float32 if name == "seconds" else np.uint32) for name in Measures._fields}
        return cls(np.zeros(rows, np.uint8), measures, Counter(), [])

    def add(self, entries: NDArray[Any], index: Index, reason: Callable[[int], str]) -> None:
        for name, values in self.measures.items():
            np.maximum(values, entries["measures"][name], out=values)
        new = np.where(self.status == Status.GOOD, entries["status"], Status.GOOD)
        skipped = np.flatnonzero(new == Status.SKIPPED)
        _, firsts, counts = np.unique(entries["place"]["crc"][skipped], return_index=True, return_counts=True)
        self.skipped.update({reason(int(skipped[first])): int(n) for first, n in zip(firsts, counts, strict=True)})
        unreadable = np.flatnonzero(new == Status.UNREADABLE)[: Tally.MOST_LISTED].tolist()
        self.problems += [f"{index.label(row)}: {reason(row)}" for row in unreadable]
        self.status = np.maximum(self.status, new)

    @property
    def unreadable(self) -> int:
        return int((self.status == Status.UNREADABLE).sum())


def split(
    spec: SourceSpec, summary: Summary, usable: NDArray[np.bool_], keys: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """(training, held out). The keys are hashes of the rows' media, so neither seed, order nor layout moves a row."""
    numbers = keys.view(">u8").reshape(-1, 2)
    training, held_out = [], []
    for span in summary.spans:
        rows, source = np.flatnonzero(usable[span.start : span.stop]) + span.start, spec.sources()[span.table]
        if span.validation:
            held_out.append(rows)
            continue
        if source.take < 1 and len(rows):
            count = max(1, round(source.take * len(rows)))
            rows = rows[:count] if source.take_from == "start" else rows[_lowest(numbers[rows, 1], count)]
        if spec.held_out and len(rows):
            aside = _lowest(numbers[rows, 0], max(1, round(spec.held_out * len(rows))))
            if aside.all():
                raise UserError(f"data.held_out = {spec.held_out} leaves none of {len(rows)} usable rows for training.")
            held_out.append(rows[aside])
            rows = rows[~aside]
        if not len(rows):
            raise UserError(f"{span.table}.uri: no row of {source.uri} is usable.")
        training.append(rows)
    return np.concatenate(training), np.concatenate([np.empty(0, np.int64), *held_out])


def _lowest(values: NDArray[Any], count: int) -> NDArray[np.bool_]:
    """Rows with the same media stay together, so there may be a few more."""
    return values <= np.partition(values, count - 1)[count - 1]


def grouped(
    rows: NDArray[Any],
    spec: SourceSpec,
    summary: Summary,
    measures: Mapping[str, NDArray[Any]],
    keys: NDArray[Any] | None,
) -> tuple[NDArray[Any], list[Group]]:
    """Sorted by bucket and source; within those by `keys`, or else as they were."""
    if not len(rows):
        return rows, []
    if keys is not None:
        rows = rows[np.argsort(keys[rows].view(">u8")[::2].astype(np.uint64))]
    columns = [
        *(measures[name][rows] for name in ("width", "height", "frames")),
        np.searchsorted(sorted(spec.buckets.lengths), measures["length"][rows]).astype(np.uint32),
        np.searchsorted([span.stop for span in summary.spans], rows, "right").astype(np.uint32),
    ]
    order = np.lexsort(columns[::-1])
    table = np.stack([column[order] for column in columns], 1)
    starts = [0, *(np.flatnonzero((table[1:] != table[:-1]).any(1)) + 1).tolist()]
    ends = zip(starts, table[starts].tolist(), [*starts[1:], len(rows)], strict=True)
    return rows[order], [Group(tuple(bucket), source, start, stop) for start, (*bucket, source), stop in ends]
