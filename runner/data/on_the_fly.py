"""The encoders that `data.cache` leaves out, which run during training.

A micro-batch is encoded as one batch, and the stand-in for an unusable row depends only on that row and the step. So
the features do not depend on the rank, on the loader processes or on where the run was resumed.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from runner.data import encoding
from runner.data.encoding import Outcome, Rejection
from runner.data.index import Index
from runner.data.shuffling import generator
from runner.errors import Unreadable, UserError
from runner.plugin import Encoder, Features
from runner.plugin.data import EncodedRow

_MOST_STAND_INS = 1000
_MOST_NAMED = 1000
_MOST_KEPT_BYTES = 256 << 20

LoadedRows = list[dict[str, Any]]
"""For each row, what each `BatchEncoder` made of it."""


class OnTheFly:
    def __init__(
        self, encoders: Mapping[str, Encoder], index: Index, peers: Callable[[int], NDArray[Any]], max_unreadable: int
    ) -> None:
        """`peers` gives the rows that may stand in for one: those of its bucket and source."""
        self.encoders, self._index, self._peers, self._max_unreadable = encoders, index, peers, max_unreadable
        self._batched = {name: encoder for name, encoder in encoders.items() if encoding.is_batched(encoder)}
        self._micro_batch: dict[int, dict[str, EncodedRow]] = {}
        self._alone: dict[int, dict[str, EncodedRow] | Rejection] = {}
        self._kept_bytes = self._samples = 0
        self._rejected: dict[int, bool] = {}
        """Whether each is unreadable, and not only skipped."""
        self._unreadable = 0
        self._truncated: Counter[str] = Counter()

    def load(self, rows: Sequence[int]) -> LoadedRows:
        """The part of the work that a loader process can do."""
        cells = encoding.read_rows(self._index, rows) if self._batched else [{}] * len(rows)
        return [{name: encoding.load(encoder, row) for name, encoder in self._batched.items()} for row in cells]

    @contextlib.contextmanager
    def micro_batch(self, rows: Sequence[int], step: int, loaded: LoadedRows | None = None) -> Iterator[list[int]]:
        """Gives the rows, with stand-ins for the unusable ones. Within the block `features` has theirs."""
        used, found = [], dict[int, dict[str, EncodedRow]]()
        for row, outcome in zip(rows, self._encode(rows, loaded or self.load(rows)), strict=True):
            if isinstance(outcome, Rejection):
                self._report_rejection(row, outcome)
                row, outcome = self._stand_in(row, step, outcome)
            used.append(row)
            found.setdefault(row, outcome)
            self._count_truncation(outcome)
        self._micro_batch, self._alone, self._kept_bytes = found, {}, 0
        try:
            yield used
        finally:
            self._micro_batch = {}

    def features(self, name: str, row: int) -> Features:
        if isinstance(found := self._micro_batch.get(row) or self.outcome(row), Rejection):
            raise UserError(f"{self._index.label(row)} cannot be used ({found}). Remove it, or set data.cache = true.")
        return dict(found[name].features)

    def outcome(self, row: int) -> dict[str, EncodedRow] | Rejection:
        """Of one row encoded by itself, outside training."""
        if row not in self._alone:
            if self._kept_bytes > _MOST_KEPT_BYTES:
                self._alone, self._kept_bytes = {}, 0
            self._alone[row] = found = self._encode([row], self.load([row]))[0]
            if not isinstance(found, Rejection):
                self._kept_bytes += sum(t.nbytes for own in found.values() for t in own.features.values())
        return self._alone[row]

    def summary(self) -> list[str]:
        """What this process has met since it started."""
        lines = [self._truncation_note(message) for message in self._truncated]
        if self._rejected:
            skipped = len(self._rejected) - self._unreadable
            lines.append(f"This process replaced {skipped} skipped rows and {self._unreadable} unreadable ones.")
        return lines

    def _encode(self, rows: Sequence[int], loaded: LoadedRows) -> list[dict[str, EncodedRow] | Rejection]:
        found: list[dict[str, Any]] = [dict(own) for own in loaded]
        good = [place for place, own in enumerate(found) if not _rejection(own)]
        for name, encoder in self._batched.items():
            outcomes = encoding.encode_loaded(encoder, [found[place][name] for place in good])
            for place, outcome in zip(good, outcomes, strict=True):
                found[place][name] = outcome
        if others := [name for name in self.encoders if name not in self._batched]:
            for place, cells in zip(good, encoding.read_rows(self._index, [rows[p] for p in good]), strict=True):
                found[place] |= {name: encoding.encode_row(self.encoders[name], cells) for name in others}
        return [_rejection(own) or {name: _as_cached(outcome) for name, outcome in own.items()} for own in found]

    def _stand_in(self, row: int, step: int, reason: Rejection) -> tuple[int, dict[str, EncodedRow]]:
        peers = self._peers(row)
        first = int(generator("stand-in", step, row).integers(len(peers)))
        for place in itertools.islice(itertools.count(first), min(len(peers), _MOST_STAND_INS)):
            other = int(peers[place % len(peers)])
            if not isinstance(outcome := self._encode([other], self.load([other]))[0], Rejection):
                return other, outcome
            self._report_rejection(other, outcome)
        tried = min(len(peers), _MOST_STAND_INS)
        raise UserError(f"None of {tried} rows in turn can be used. The first is {self._index.label(row)}: {reason}.")

    def _report_rejection(self, row: int, reason: Rejection) -> None:
        if isinstance(reason, UserError):
            raise reason
        if row in self._rejected:
            return
        self._rejected[row] = unreadable = isinstance(reason, Unreadable)
        self._unreadable += unreadable
        line = f"{self._index.label(row)}: {reason}"
        if unreadable and self._unreadable > self._max_unreadable:
            raise UserError(
                f"{line}.\nThat is more unreadable rows than data.max_unreadable = {self._max_unreadable}. "
                "Fix the file or raise that limit, and resume with --allow-change."
            )
        if unreadable or len(self._rejected) <= _MOST_NAMED:
            print(f"{'Left out' if unreadable else 'Skipped'} {line}. Another row takes its place.")
        elif len(self._rejected) % _MOST_NAMED == 0:
            print(self.summary()[-1])

    def _count_truncation(self, found: Mapping[str, EncodedRow]) -> None:
        self._samples += 1
        cut = ((self.encoders[name], own.sample_shape.truncated) for name, own in found.items())
        for message in dict.fromkeys(encoder.truncations[number - 1] for encoder, number in cut if number):
            self._truncated[message] += 1
            # At 1, 10, 100 and so on.
            if str(self._truncated[message]).rstrip("0") == "1":
                print(self._truncation_note(message))

    def _truncation_note(self, message: str) -> str:
        return message.replace("{rows}", f"{self._truncated[message]} of this process's {self._samples} samples") + "."


def _rejection(found: Mapping[str, Any]) -> Rejection | None:
    return next((outcome for outcome in found.values() if isinstance(outcome, Rejection)), None)


def _as_cached(outcome: Outcome) -> EncodedRow:
    """On the host, contiguous, and sharing no memory with the batch."""
    assert not isinstance(outcome, Rejection)
    features, sample_shape = outcome
    return EncodedRow({name: tensor.cpu().contiguous().clone() for name, tensor in features.items()}, sample_shape)
