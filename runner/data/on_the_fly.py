"""Runs the encoders that `data.cache` excludes, during training.

Loader processes decode the rows (`load`), and the rank encodes them (`micro_batch`). Since nothing was encoded in
advance, a row may turn out to be unusable only here. Another row of the same bucket and source then replaces it.

A micro-batch is always encoded as one batch, and the replacement depends only on the unusable row and the step. So the
features do not depend on the rank, on the number of loader processes, or on the step at which the run was resumed.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from runner.data import encoding
from runner.data.encoding import EncodeResult, Rejection
from runner.data.index import Index
from runner.data.messages import pluralize
from runner.data.shuffling import seeded_rng
from runner.errors import Unreadable, UserError
from runner.plugin import Encoder, Features
from runner.plugin.data import EncodedRow

_MAX_REPLACEMENT_TRIES = 1000
_MAX_LOGGED_ROWS = 1000
_MAX_MEMO_BYTES = 256 << 20

LoadedRows = list[dict[str, Any]]
"""For each row, the result of each `BatchEncoder`'s `load`, by the encoder's name."""


class OnTheFly:
    """The uncached encoders of one process, with the features of its current micro-batch."""

    def __init__(
        self, encoders: Mapping[str, Encoder], index: Index, peers: Callable[[int], NDArray[Any]], max_unreadable: int
    ) -> None:
        """`peers(row)` returns the rows that may replace `row`: those of the same bucket and source."""
        self.encoders, self._index, self._peers, self._max_unreadable = encoders, index, peers, max_unreadable
        self._batched = {name: encoder for name, encoder in encoders.items() if encoding.is_batched(encoder)}
        self._micro_batch: dict[int, dict[str, EncodedRow]] = {}
        self._single_rows: dict[int, dict[str, EncodedRow] | Rejection] = {}
        """The results for rows that were encoded singly, outside training."""
        self._memo_bytes = self._sample_count = 0
        self._rejected: dict[int, bool] = {}
        """The rejected rows: True if the row is unreadable, False if it is only skipped."""
        self._unreadable = 0
        self._truncated: Counter[str] = Counter()

    def load(self, rows: Sequence[int]) -> LoadedRows:
        """Decode the rows. This needs no GPU, so a loader process can do it."""
        cells = encoding.read_rows(self._index, rows) if self._batched else [{}] * len(rows)
        return [{name: encoding.load(encoder, row) for name, encoder in self._batched.items()} for row in cells]

    @contextlib.contextmanager
    def micro_batch(self, rows: Sequence[int], step: int, loaded: LoadedRows | None = None) -> Iterator[list[int]]:
        """Encode a micro-batch and yield its row numbers, with unusable rows replaced.

        Inside the block, `features` returns the features of those rows without encoding them again.
        """
        used, encoded_rows = [], dict[int, dict[str, EncodedRow]]()
        for row, result in zip(rows, self._encode(rows, loaded or self.load(rows)), strict=True):
            if isinstance(result, Rejection):
                self._report_rejection(row, result)
                row, result = self._replacement(row, step, result)
            used.append(row)
            encoded_rows.setdefault(row, result)
            self._count_truncation(result)
        self._micro_batch, self._single_rows, self._memo_bytes = encoded_rows, {}, 0
        try:
            yield used
        finally:
            self._micro_batch = {}

    def features(self, name: str, row: int) -> Features:
        """Return an encoder's features for a row. A row outside the current micro-batch is encoded on its own."""
        if isinstance(result := self._micro_batch.get(row) or self.encode_single(row), Rejection):
            raise UserError(f"{self._index.label(row)} cannot be used ({result}). Remove it, or set data.cache = true.")
        return dict(result[name].features)

    def encode_single(self, row: int) -> dict[str, EncodedRow] | Rejection:
        """Encode one row on its own, outside training. Return each encoder's result, or the rejection."""
        if row not in self._single_rows:
            if self._memo_bytes > _MAX_MEMO_BYTES:
                self._single_rows, self._memo_bytes = {}, 0
            self._single_rows[row] = result = self._encode([row], self.load([row]))[0]
            if not isinstance(result, Rejection):
                self._memo_bytes += sum(t.nbytes for encoded in result.values() for t in encoded.features.values())
        return self._single_rows[row]

    def summary(self) -> list[str]:
        """Describe the truncated and replaced rows that this process has seen since it started."""
        lines = [self._truncation_note(message) for message in self._truncated]
        if self._rejected:
            skipped = len(self._rejected) - self._unreadable
            counts = f"{pluralize(skipped, 'skipped row')} and {pluralize(self._unreadable, 'unreadable row')}"
            lines.append(f"This process replaced {counts}.")
        return lines

    def _encode(self, rows: Sequence[int], loaded: LoadedRows) -> list[dict[str, EncodedRow] | Rejection]:
        encoded_rows: list[dict[str, Any]] = [dict(by_encoder) for by_encoder in loaded]
        valid = [position for position, by_encoder in enumerate(encoded_rows) if not _first_rejection(by_encoder)]
        for name, encoder in self._batched.items():
            results = encoding.encode_loaded(encoder, [encoded_rows[position][name] for position in valid])
            for position, result in zip(valid, results, strict=True):
                encoded_rows[position][name] = result
        if others := [name for name in self.encoders if name not in self._batched]:
            for position, cells in zip(valid, encoding.read_rows(self._index, [rows[p] for p in valid]), strict=True):
                encoded_rows[position] |= {name: encoding.encode_row(self.encoders[name], cells) for name in others}
        return [
            _first_rejection(by_encoder) or {name: _as_cached(result) for name, result in by_encoder.items()}
            for by_encoder in encoded_rows
        ]

    def _replacement(self, row: int, step: int, reason: Rejection) -> tuple[int, dict[str, EncodedRow]]:
        """Return the first usable peer of the row and its features, searching from a seeded random position."""
        peers = self._peers(row)
        first = int(seeded_rng("stand-in", step, row).integers(len(peers)))
        for position in itertools.islice(itertools.count(first), min(len(peers), _MAX_REPLACEMENT_TRIES)):
            other = int(peers[position % len(peers)])
            if not isinstance(result := self._encode([other], self.load([other]))[0], Rejection):
                return other, result
            self._report_rejection(other, result)
        tried = min(len(peers), _MAX_REPLACEMENT_TRIES)
        raise UserError(
            f"No usable replacement was found among {pluralize(tried, 'row')} for {self._index.label(row)}: {reason}."
        )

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
        if unreadable or len(self._rejected) <= _MAX_LOGGED_ROWS:
            print(f"{'Left out' if unreadable else 'Skipped'} {line}. Another row replaces it.")
        elif len(self._rejected) % _MAX_LOGGED_ROWS == 0:
            print(self.summary()[-1])

    def _count_truncation(self, by_encoder: Mapping[str, EncodedRow]) -> None:
        self._sample_count += 1
        truncations = ((self.encoders[name], encoded.sample_shape.truncated) for name, encoded in by_encoder.items())
        for message in dict.fromkeys(encoder.truncations[number - 1] for encoder, number in truncations if number):
            self._truncated[message] += 1
            # Print the note when the count reaches 1, 10, 100 and so on.
            if str(self._truncated[message]).rstrip("0") == "1":
                print(self._truncation_note(message))

    def _truncation_note(self, message: str) -> str:
        rows = f"{self._truncated[message]} of this process's {pluralize(self._sample_count, 'sample')}"
        return message.replace("{rows}", rows) + "."


def _first_rejection(by_encoder: Mapping[str, Any]) -> Rejection | None:
    return next((result for result in by_encoder.values() if isinstance(result, Rejection)), None)


def _as_cached(result: EncodeResult) -> EncodedRow:
    """Copy the features into the form that the cache returns: on the CPU, contiguous, and not a view of the batch."""
    assert not isinstance(result, Rejection)
    features, sample_shape = result
    return EncodedRow({name: tensor.cpu().contiguous().clone() for name, tensor in features.items()}, sample_shape)
