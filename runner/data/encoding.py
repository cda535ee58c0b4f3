"""Runs an encoder over rows: a `BatchEncoder` in its two stages, and any other encoder row by row.

When an encoder raises `Skipped` or `Unreadable`, the exception is returned as that row's result, so that one bad row
does not stop the others.
"""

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
EncodeResult = tuple[Features, SampleShape] | Rejection


def is_batched(encoder: Encoder) -> TypeGuard[BatchEncoder[Any]]:
    """Whether the encoder can be run in two stages. A subclass that overrides `encode` must not be bypassed."""
    return isinstance(encoder, BatchEncoder) and type(encoder).encode is BatchEncoder.encode


def read_rows(index: Index, numbers: Sequence[int]) -> list[Row]:
    """Return these rows of the index, after downloading their standalone remote files in parallel."""
    rows = [index[number] for number in numbers]
    cells = (cell for row in rows for cell in row.values() if isinstance(cell, IndexedFile))
    if remote := [file for file in cells if file.place[0] == "file" and "://" in file.place[1]]:
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(IndexedFile.read, remote))
    return rows


def cells_for(encoder: Encoder, row: Row) -> Row:
    """Return only the cells that the encoder declares in `reads`."""
    return {role: row[role] for role in encoder.reads if role in row}


def load(encoder: BatchEncoder[T], row: Row) -> LoadedRow[T] | Rejection:
    """Run the first stage of a `BatchEncoder`, which decodes the row."""
    return _catch_rejection(lambda: encoder.load(cells_for(encoder, row)))


def encode_row(encoder: Encoder, row: Row) -> EncodeResult:
    return _catch_rejection(lambda: encoder.encode(cells_for(encoder, row)))


def encode_loaded(encoder: BatchEncoder[T], items: Sequence[LoadedRow[T] | Rejection]) -> list[EncodeResult]:
    """Encode decoded rows in batches, and return one result for each item. Rejections are passed through."""
    valid = [item for item in items if isinstance(item, LoadedRow)]
    size = encoder.batch_size
    batches = (valid[start : start + size] for start in range(0, len(valid), size))
    results = (result for batch in batches for result in _encode_batch(encoder, batch))
    return [next(results) if isinstance(item, LoadedRow) else item for item in items]


def _encode_batch(encoder: BatchEncoder[T], batch: Sequence[LoadedRow[T]]) -> Sequence[EncodeResult]:
    """Encode one batch, halving it recursively if it holds a bad row or runs out of GPU memory."""
    try:
        encoded = _catch_rejection(lambda: encoder.encode_batch(batch))
        if not isinstance(encoded, Rejection):
            return [result for _, result in zip(batch, encoded, strict=True)]
        if len(batch) == 1:
            return [encoded]
    except torch.OutOfMemoryError:
        if len(batch) == 1:
            raise
        encoder.batch_size = min(encoder.batch_size, len(batch) // 2)
        print(f"Encoding {len(batch)} rows at once ran out of memory. Continuing with batches of {encoder.batch_size}.")
    half = len(batch) // 2
    return [*_encode_batch(encoder, batch[:half]), *_encode_batch(encoder, batch[half:])]


def _catch_rejection(work: Callable[[], T]) -> T | Rejection:
    try:
        with torch.no_grad():
            return work()
    except (Skipped, Unreadable) as reason:
        # A traceback would keep the row's data alive.
        return reason.with_traceback(None)
