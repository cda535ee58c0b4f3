"""Decides from the rows' cache entries which rows are trained on, which are held out, and which bucket each is in."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.data.cache.features import EntryStatus
from runner.data.index import Index, Summary
from runner.data.messages import pluralize
from runner.data.sources.tally import Tally
from runner.errors import UserError
from runner.plugin import BucketRange, DataSource, Encoder, SampleShape


@dataclass
class RowResults:
    """The status and shape of every row, combined over all encoders.

    A row is valid only if every encoder accepted it. Each field of its shape is the largest that any encoder reported.
    """

    status: NDArray[Any]
    sample_shape: dict[str, NDArray[Any]]
    skipped: dict[str, NDArray[Any]] = field(default_factory=dict)
    """The skipped rows, by reason."""
    problems: list[str] = field(default_factory=list)
    """One message for each unreadable row."""
    truncated: dict[str, NDArray[np.bool_]] = field(default_factory=dict)
    """For each of the encoders' truncation messages, a mask of the rows that it applies to."""

    @classmethod
    def empty(cls, rows: int) -> RowResults:
        names = [name for name in SampleShape._fields if name != "truncated"]
        sample_shape = {name: np.zeros(rows, np.float32 if name == "seconds" else np.uint32) for name in names}
        return cls(np.zeros(rows, np.uint8), sample_shape)

    def add(self, entries: NDArray[Any], encoder: Encoder, index: Index, reason: Callable[[int], str]) -> None:
        """Merge in one encoder's entries, one for each row. `reason(row)` reads why a row was rejected."""
        for name, values in self.sample_shape.items():
            np.maximum(values, entries["measures"][name], out=values)
        for number, message in enumerate(encoder.truncations, 1):
            if "truncated" in entries["measures"].dtype.names:  # type: ignore[operator]
                applies = entries["measures"]["truncated"] == number
                self.truncated[message] = applies | self.truncated.get(message, False)
        new_status = np.where(self.status == EntryStatus.VALID, entries["status"], EntryStatus.VALID)
        skipped = np.flatnonzero(new_status == EntryStatus.SKIPPED)
        # A rejected row's entry holds the reason, so rows with equal CRCs share one and it is read only once.
        reasons = entries["place"]["crc"][skipped]
        order = np.argsort(reasons, kind="stable")
        for rows in np.split(skipped[order], np.unique(reasons[order], return_index=True)[1])[1:]:
            text = reason(int(rows[0]))
            self.skipped[text] = np.concatenate([self.skipped.get(text, rows[:0]), rows])
        unreadable = np.flatnonzero(new_status == EntryStatus.UNREADABLE)[: Tally.MOST_LISTED].tolist()
        self.problems += [f"{index.label(row)}: {reason(row)}" for row in unreadable]
        self.status = np.maximum(self.status, new_status)

    def add_fixed_shape(self, shape: SampleShape) -> None:
        """Merge in the shape of an encoder that gives the same shape for every row."""
        for name, values in self.sample_shape.items():
            np.maximum(values, getattr(shape, name), out=values)

    @property
    def unreadable(self) -> int:
        return int((self.status == EntryStatus.UNREADABLE).sum())


def take_mask(spec: DataSource, summary: Summary, keys: Callable[[], NDArray[Any]]) -> NDArray[np.bool_]:
    """Return a mask of the rows that `data.take` selects for encoding.

    Reader version 1 encodes all rows, and `split_rows` then takes the fraction from the usable ones.
    """
    mask = np.ones(summary.rows, np.bool_)
    for span in summary.spans if spec.reader_version > 1 else ():
        if (source := spec.sources()[span.table]).take < 1 and not span.validation:
            mask[span.start : span.stop] = False
            mask[_take(source, np.arange(span.start, span.stop), keys())] = True
    return mask


def _take(source: DataSource, rows: NDArray[Any], keys: NDArray[Any]) -> NDArray[Any]:
    if source.take == 1 or not len(rows):
        return rows
    count = max(1, round(source.take * len(rows)))
    return rows[:count] if source.take_from == "start" else rows[_lowest(keys.view(">u8")[1::2][rows], count)]


def split_rows(
    spec: DataSource, summary: Summary, usable: NDArray[np.bool_], keys: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the training rows and the held-out rows.

    The split is decided by `keys`, the hashes of the rows' media, so it does not depend on the seed, order or layout.
    """
    hashes = keys.view(">u8").reshape(-1, 2)
    training, held_out = [], []
    for span in summary.spans:
        rows, source = np.flatnonzero(usable[span.start : span.stop]) + span.start, spec.sources()[span.table]
        if span.validation:
            held_out.append(rows)
            continue
        if spec.reader_version == 1:
            rows = _take(source, rows, keys)
        if spec.held_out and len(rows):
            is_held_out = _lowest(hashes[rows, 0], max(1, round(spec.held_out * len(rows))))
            if is_held_out.all():
                available = pluralize(len(rows), "usable row")
                raise UserError(f"data.held_out = {spec.held_out} leaves none of {available} for training.")
            held_out.append(rows[is_held_out])
            rows = rows[~is_held_out]
        if not len(rows):
            raise UserError(f"{span.table}.uri: no row of {source.uri} is usable.")
        training.append(rows)
    return np.concatenate(training), np.concatenate([np.empty(0, np.int64), *held_out])


def _lowest(values: NDArray[Any], count: int) -> NDArray[np.bool_]:
    """Return a mask of the `count` lowest values. Ties are included, so that rows with the same media stay together."""
    return values <= np.partition(values, count - 1)[count - 1]


def group_rows(
    rows: NDArray[Any],
    spec: DataSource,
    summary: Summary,
    sample_shape: Mapping[str, NDArray[Any]],
    keys: NDArray[Any] | None,
) -> tuple[NDArray[Any], list[BucketRange]]:
    """Sort the rows by bucket and source, and return them with the range of each such group.

    Within a group the rows are sorted by `keys`, or keep their order if that is None.
    """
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
