"""Fills the feature cache with the entries that it lacks.

Rows are handled in small chunks. Loader processes decode the next chunks (`BatchEncoder.load`) while this process
queues the decoded rows for each encoder, encodes every full batch and adds the results to the encoder's `FeatureCache`.
An encoder that is not a `BatchEncoder` runs row by row in this process.

In this module a position is an index into the rows that this process encodes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.data import encoding
from runner.data.cache.features import FeatureCache
from runner.data.index import Index
from runner.data.prefetch import prefetched
from runner.data.progress import Progress
from runner.plugin import LoadedRow
from runner.plugin.data import EncodedRow

_MAX_CHUNK_ROWS = 16


class CacheBuilder:
    """Encodes one process's share of the rows that are missing from the cache."""

    def __init__(
        self,
        index: Index,
        feature_caches: Mapping[str, FeatureCache],
        missing: Mapping[str, NDArray[Any]],
        rows: NDArray[Any],
        *,
        keep_features: bool,
    ) -> None:
        """`rows` must be sorted. Each encoder is run on those of them that are `missing` for it."""
        self._index, self._rows, self._keep_features = index, rows, keep_features
        self._needs = {name: mask for name, absent in missing.items() if (mask := np.isin(rows, absent)).any()}
        self._feature_caches = {name: feature_caches[name] for name in self._needs}
        self._keys = {
            name: index.keys(feature_cache.encoder.reads, rows) for name, feature_cache in self._feature_caches.items()
        }
        encoders = {name: feature_cache.encoder for name, feature_cache in self._feature_caches.items()}
        self._batched = {name: encoder for name, encoder in encoders.items() if encoding.is_batched(encoder)}
        self._queues: dict[str, list[tuple[int, Any]]] = {name: [] for name in self._batched}
        # A decoded chunk is held in memory, so it is no larger than the smallest batch.
        self._chunk_size = min([_MAX_CHUNK_ROWS, *(encoder.batch_size for encoder in self._batched.values())])
        self._feature_bytes: Counter[str] = Counter()

    def run(self, loaders: int, progress: Progress) -> Counter[str]:
        """Encode the rows, decoding in `loaders` processes. Return the size of each encoder's features in bytes."""
        chunks = range(-(-len(self._rows) // self._chunk_size))
        try:
            for chunk, loaded in enumerate(prefetched(self._load, chunks, loaders if self._batched else 0)):
                for name, items in loaded.items():
                    self._queues[name] += items
                    while len(self._queues[name]) >= self._batched[name].batch_size:
                        self._encode_queued(name)
                self._encode_row_by_row(self._positions(chunk))
                progress.add(len(self._positions(chunk)))
            for name, queue in self._queues.items():
                while queue:
                    self._encode_queued(name)
        finally:
            for feature_cache in self._feature_caches.values():
                feature_cache.flush()
        return self._feature_bytes

    def _positions(self, chunk: int) -> range:
        return range(chunk * self._chunk_size, min(len(self._rows), (chunk + 1) * self._chunk_size))

    def _load(self, chunk: int) -> dict[str, list[tuple[int, Any]]]:
        """Decode a chunk, and return the (position, decoded row) pairs for each batched encoder."""
        positions = [
            position
            for position in self._positions(chunk)
            if any(self._needs[name][position] for name in self._batched)
        ]
        loaded: dict[str, list[tuple[int, Any]]] = {name: [] for name in self._batched}
        for position, row in zip(
            positions, encoding.read_rows(self._index, self._rows[positions].tolist()), strict=True
        ):
            for name, encoder in self._batched.items():
                if self._needs[name][position]:
                    item = encoding.load(encoder, row)
                    if isinstance(item, LoadedRow) and self._needs_shape_only(name):
                        item = LoadedRow(None, item.sample_shape)
                    loaded[name].append((position, item))
        return loaded

    def _needs_shape_only(self, name: str) -> bool:
        """Whether the encoder is uncached and `load` gives its rows' shapes, so that its network need not run."""
        return not self._feature_caches[name].holds_features and self._batched[name].load_gives_shape

    def _encode_queued(self, name: str) -> None:
        encoder, queue = self._batched[name], self._queues[name]
        positions, items = zip(*queue[: encoder.batch_size], strict=True)
        del queue[: len(positions)]
        if self._needs_shape_only(name):
            results = [EncodedRow({}, item.sample_shape) if isinstance(item, LoadedRow) else item for item in items]
        else:
            results = encoding.encode_loaded(encoder, items)
        for position, result in zip(positions, results, strict=True):
            self._add(name, position, result)

    def _encode_row_by_row(self, chunk: range) -> None:
        names = [name for name in self._feature_caches if name not in self._batched]
        positions = [position for position in chunk if any(self._needs[name][position] for name in names)]
        for position, row in zip(
            positions, encoding.read_rows(self._index, self._rows[positions].tolist()), strict=True
        ):
            for name in names:
                if self._needs[name][position]:
                    self._add(name, position, encoding.encode_row(self._feature_caches[name].encoder, row))

    def _add(self, name: str, position: int, result: encoding.EncodeResult) -> None:
        key = self._keys[name][position]
        self._feature_bytes[name] += self._feature_caches[name].add(key, result, keep_features=self._keep_features)
