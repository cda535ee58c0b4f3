"""Runs an encoder over rows: a `BatchEncoder` in its two stages, and any other row by row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeGuard, TypeVar

import torch

from runner.data.files import IndexedFile
from runner.data.index import Index
from runner.errors import Skipped, Unreadable
from runner.plugin import BatchEncoder, Encoder, Features, LoadedRow, Row, SampleShape

T = TypeVar("T")

Rejection = Skipped | Unreadable
Outcome = tuple[Features, SampleShape] | Rejection


def is_batched(encoder: Encoder) -> TypeGuard[BatchEncoder[Any]]:
    """A subclass that replaces `encode` must not be bypassed."""
    return isinstance(encoder, BatchEncoder) and type(encoder).encode is BatchEncoder.encode


def read_rows(index: Index, numbers: Sequence[int]) -> list[Row]:
    """Remote files of their own are fetched side by side."""
    rows = [index[number] for number in numbers]
    cells = (cell for row in rows for cell in row.values() if isinstance(cell, IndexedFile))
    if remote := [file for file in cells if file.place[0] == "file" and "://" in file.place[1]]:
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(IndexedFile.read, remote))
    return rows


def cells_for(encoder: Encoder, row: Row) -> Row:
    return {role: row[role] for role in encoder.reads if role in row}


def load(encoder: BatchEncoder[T], row: Row) -> LoadedRow[T] | Rejection:
    return _or_rejection(lambda: encoder.load(cells_for(encoder, row)))


def encode_row(encoder: Encoder, row: Row) -> Outcome:
    return _or_rejection(lambda: encoder.encode(cells_for(encoder, row)))


def encode_loaded(encoder: BatchEncoder[T], items: Sequence[LoadedRow[T] | Rejection]) -> list[Outcome]:
    good = [item for item in items if isinstance(item, LoadedRow)]
    size = encoder.batch_size
    outcomes = (o for start in range(0, len(good), size) for o in _encode_batch(encoder, good[start : start + size]))
    return [next(outcomes) if isinstance(item, LoadedRow) else item for item in items]


def _encode_batch(encoder: BatchEncoder[T], batch: Sequence[LoadedRow[T]]) -> Sequence[Outcome]:
    """A batch that holds a bad row, or does not fit the GPU, is split."""
    try:
        found = _or_rejection(lambda: encoder.encode_batch(batch))
        if not isinstance(found, Rejection):
            return [outcome for _, outcome in zip(batch, found, strict=True)]
        if len(batch) == 1:
            return [found]
    except torch.OutOfMemoryError:
        if len(batch) == 1:
            raise
        encoder.batch_size = min(encoder.batch_size, len(batch) // 2)
        print(f"Encoding {len(batch)} rows at once ran out of memory. Going on with {encoder.batch_size}.")
    half = len(batch) // 2
    return [*_encode_batch(encoder, batch[:half]), *_encode_batch(encoder, batch[half:])]


def _or_rejection(work: Callable[[], T]) -> T | Rejection:
    try:
        with torch.no_grad():
            return work()
    except (Skipped, Unreadable) as reason:
        # A traceback would keep the row's data alive.
        return reason.with_traceback(None)
