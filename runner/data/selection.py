"""Decides, from their entries, which rows train, which are held out, and in which buckets they lie."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.data.cache.features import Status
from runner.data.index import Index, Summary
from runner.data.sources.tally import Tally
from runner.errors import UserError
from runner.plugin import BucketRange, DataSource, Encoder, SampleShape


@dataclass
class Verdicts:
    """All encoders' entries for each row, taken together."""

    status: NDArray[Any]
    sample_shape: dict[str, NDArray[Any]]
    skipped: dict[str, NDArray[Any]] = field(default_factory=dict)
    """The rows, by reason."""
    problems: list[str] = field(default_factory=list)
    truncated: dict[str, NDArray[np.bool_]] = field(default_factory=dict)
    """For each of the encoders' messages, whether it holds of each row."""

    @classmethod
    def of(cls, rows: int) -> Verdicts:
        names = [name for name in SampleShape._fields if name != "truncated"]
        sample_shape = {name: np.zeros(rows, np.float32 if name == "seconds" else np.uint32) for name in names}
        return cls(np.zeros(rows, np.uint8), sample_shape)

    def add(self, entries: NDArray[Any], encoder: Encoder, index: Index, reason: Callable[[int], str]) -> None:
        for name, values in self.sample_shape.items():
            np.maximum(values, entries["measures"][name], out=values)
        for number, message in enumerate(encoder.truncations, 1):
            if "truncated" in entries["measures"].dtype.names:  # type: ignore[operator]
                own = entries["measures"]["truncated"] == number
                self.truncated[message] = own | self.truncated.get(message, False)
        new = np.where(self.status == Status.GOOD, entries["status"], Status.GOOD)
        skipped = np.flatnonzero(new == Status.SKIPPED)
        reasons = entries["place"]["crc"][skipped]
        order = np.argsort(reasons, kind="stable")
        for rows in np.split(skipped[order], np.unique(reasons[order], return_index=True)[1])[1:]:
            text = reason(int(rows[0]))
            self.skipped[text] = np.concatenate([self.skipped.get(text, rows[:0]), rows])
        unreadable = np.flatnonzero(new == Status.UNREADABLE)[: Tally.MOST_LISTED].tolist()
        self.problems += [f"{index.label(row)}: {reason(row)}" for row in unreadable]
        self.status = np.maximum(self.status, new)

    def add_fixed(self, shape: SampleShape) -> None:
        for name, values in self.sample_shape.items():
            np.maximum(values, getattr(shape, name), out=values)

    @property
    def unreadable(self) -> int:
        return int((self.status == Status.UNREADABLE).sum())


def taken(spec: DataSource, summary: Summary, keys: Callable[[], NDArray[Any]]) -> NDArray[np.bool_]:
    """Which rows `take` leaves to be encoded. Reader version 1 encodes all, and takes a share of the usable ones."""
    chosen = np.ones(summary.rows, np.bool_)
    for span in summary.spans if spec.reader_version > 1 else ():
        if (source := spec.sources()[span.table]).take < 1 and not span.validation:
            chosen[span.start : span.stop] = False
            chosen[_take(source, np.arange(span.start, span.stop), keys())] = True
    return chosen


def _take(source: DataSource, rows: NDArray[Any], keys: NDArray[Any]) -> NDArray[Any]:
    if source.take == 1 or not len(rows):
        return rows
    count = max(1, round(source.take * len(rows)))
    return rows[:count] if source.take_from == "start" else rows[_lowest(keys.view(">u8")[1::2][rows], count)]


def split(
    spec: DataSource, summary: Summary, usable: NDArray[np.bool_], keys: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """(training, held out). The keys are hashes of the rows' media, so neither seed, order nor layout moves a row."""
    numbers = keys.view(">u8").reshape(-1, 2)
    training, held_out = [], []
    for span in summary.spans:
        rows, source = np.flatnonzero(usable[span.start : span.stop]) + span.start, spec.sources()[span.table]
        if span.validation:
            held_out.append(rows)
            continue
        if spec.reader_version == 1:
            rows = _take(source, rows, keys)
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
    spec: DataSource,
    summary: Summary,
    sample_shape: Mapping[str, NDArray[Any]],
    keys: NDArray[Any] | None,
) -> tuple[NDArray[Any], list[BucketRange]]:
    """Sorted by bucket and source; within those by `keys`, or else as they were."""
    if not len(rows):
        return rows, []
    if keys is not None:
        rows = rows[np.argsort(keys[rows].view(">u8")[::2].astype(np.uint64))]
    columns = [
        *(sample_shape[name][rows] for name in ("width", "height", "frames")),
        np.searchsorted(sorted(spec.buckets.lengths), sample_shape["length"][rows]).astype(np.uint32),
        np.searchsorted([span.stop for span in summary.spans], rows, "right").astype(np.uint32),
    ]
    order = np.lexsort(columns[::-1])
    table = np.stack([column[order] for column in columns], 1)
    starts = [0, *(np.flatnonzero((table[1:] != table[:-1]).any(1)) + 1).tolist()]
    ends = zip(starts, table[starts].tolist(), [*starts[1:], len(rows)], strict=True)
    return rows[order], [BucketRange(tuple(bucket), source, start, stop) for start, (*bucket, source), stop in ends]
