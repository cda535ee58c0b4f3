"""Reads a run's logged metrics from the journals of its attempts, in memory that does not grow with the run.

A journal line is either the metrics of one step or a start mark. A start mark discards whatever was logged before it
for later steps. Consecutive lines of one step, such as its training and evaluation metrics, make up one record.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

from runner.runs.attempt import Attempt
from runner.runs.journal import Chunk, chunks_of, read_chunks

START_MARK = "starts_after"
"""The key of the line that is written whenever training starts or resumes. Its value is a step."""
_ENCODED_MARK = json.dumps(START_MARK).encode()
_RECENT_RECORDS = 1000

Record = dict[str, Any]


@dataclass(frozen=True)
class LatestValues:
    """The latest value of each metric that occurs in the last part of a run."""

    records: list[Record]
    """The records that have a metric which no later one has, last first."""
    complete: bool
    """Whether that part is the whole run."""

    def settles(self, key: str | None) -> bool:
        """Return whether this has the latest value of `key`, or shows that there is none."""
        return self.complete or key is None or any(key in record for record in self.records)


class MetricLog:
    """One record for each logged step of a run. Iterating yields them in step order.

    Lines that a live run adds after the first pass are left out, so that all passes see the same records.
    """

    def __init__(self, attempts: Sequence[Attempt]) -> None:
        self._attempts = attempts
        self._listed: dict[int, list[Chunk]] = {}

    def __iter__(self) -> Iterator[Record]:
        chunks = [chunk for attempt in self._attempts for chunk in self._chunks(attempt)]
        limited = zip(read_chunks(chunks), self._limits, strict=True)
        lines = (line for text, limit in limited for line in reversed(_kept(text, limit)[0]))
        for _, of_step in itertools.groupby(lines, itemgetter("step")):
            record: Record = {}
            for line in itertools.dropwhile(lambda line: not self._opens_record(line), of_step):
                record |= line
            if record:
                yield record

    def up_to(self, step: int) -> Iterator[Record]:
        """Yield the records from the first one to that of `step`."""
        return itertools.takewhile(lambda record: record["step"] <= step, self)

    def backward(self, steps: Collection[int] | None = None) -> Iterator[Record]:
        """Yield the records from last to first, or only those of `steps`. The journals are read only as needed."""
        for step, of_step in itertools.groupby(self._kept_lines_backward(steps), itemgetter("step")):
            record: Record = {}
            merged: Record = {}
            for line in of_step:
                merged = line | merged
                record = merged if self._opens_record(line) else record
            if record and (steps is None or step in steps):
                yield record

    def latest_values(self, key: str | None) -> LatestValues:
        """Read backward until `key` occurs. Without a key, read the last `_RECENT_RECORDS` records."""
        records, seen = list[Record](), set[str]()
        for count, record in enumerate(self.backward(), 1):
            if not record.keys() <= seen:
                records.append(record)
                seen |= record.keys()
            if key in seen or (key is None and count == _RECENT_RECORDS):
                return LatestValues(records, complete=False)
        return LatestValues(records, complete=True)

    def last_training_line(self, up_to: int) -> Record:
        """Return the training metrics that were written last for a step up to `up_to`, or an empty dict."""
        lines = (line for text in self._texts_backward() for line in reversed(_parse(text)))
        return next((line for line in lines if "loss" in line and line["step"] <= up_to), {}) if up_to else {}

    def _opens_record(self, line: Record) -> bool:
        """Return whether a line counts on its own. An evaluation only adds to the training metrics of its step."""
        return "loss" in line or self._attempts[0].is_script

    @cached_property
    def _limits(self) -> list[float]:
        """For each chunk, the last step that the start marks in all later chunks leave in place."""
        limits, limit = [], math.inf
        for text in self._texts_backward():
            limits.append(limit)
            limit = _kept(text, limit)[1] if _ENCODED_MARK in text else limit
        return limits[::-1]

    def _kept_lines_backward(self, steps: Collection[int] | None) -> Iterator[Record]:
        limit = math.inf
        for text in self._texts_backward():
            if steps is None or _ENCODED_MARK in text or _spans_any(text, steps):
                lines, limit = _kept(text, limit)
                yield from lines

    def _texts_backward(self) -> Iterator[bytes]:
        for attempt in reversed(self._attempts):
            yield from read_chunks(self._chunks(attempt)[::-1])

    def _chunks(self, attempt: Attempt) -> list[Chunk]:
        if attempt.number not in self._listed:
            self._listed[attempt.number] = chunks_of(attempt.folder / "metrics")
        return self._listed[attempt.number]


def _parse(text: bytes) -> list[Record]:
    # Parsing all lines as one array takes half the time.
    return json.loads(b"[" + b",".join(text.splitlines()) + b"]")


def _kept(text: bytes, limit: float) -> tuple[list[Record], float]:
    """Return the lines that no later start mark discards, last first, and the limit for the text before this one.

    `limit` is the lowest start mark after this text.
    """
    kept = []
    for line in reversed(_parse(text)):
        if START_MARK in line:
            limit = min(limit, line[START_MARK])
        elif line["step"] <= limit:
            kept.append(line)
    return kept, limit


def _spans_any(text: bytes, steps: Iterable[int]) -> bool:
    """Return whether one of `steps` lies between the first and the last line of a text that has no start mark."""
    if not (lines := text.splitlines()):
        return False
    first, last = (json.loads(line)["step"] for line in (lines[0], lines[-1]))
    return any(first <= step <= last for step in steps)
