"""Fills the cache. Loader processes decode the next rows while this process runs the encoders on batches."""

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

_MOST_ROWS_IN_A_CHUNK = 16


class CacheBuilder:
    def __init__(
        self,
        index: Index,
        feature_caches: Mapping[str, FeatureCache],
        missing: Mapping[str, NDArray[Any]],
        rows: NDArray[Any],
        *,
        keep_features: bool,
    ) -> None:
        """Of these ascending `rows`, each encoder gets those that are `missing` for it."""
        self._index, self._rows, self._keep_features = index, rows, keep_features
        self._needs = {name: needs for name, own in missing.items() if (needs := np.isin(rows, own)).any()}
        self._feature_caches = {name: feature_caches[name] for name in self._needs}
        self._keys = {
            name: index.keys(feature_cache.encoder.reads, rows) for name, feature_cache in self._feature_caches.items()
        }
        encoders = {name: feature_cache.encoder for name, feature_cache in self._feature_caches.items()}
        self._batched = {name: encoder for name, encoder in encoders.items() if encoding.is_batched(encoder)}
        self._queues: dict[str, list[tuple[int, Any]]] = {name: [] for name in self._batched}
        # A chunk is held decoded, so it is no larger than any batch.
        self._chunk = min([_MOST_ROWS_IN_A_CHUNK, *(encoder.batch_size for encoder in self._batched.values())])
        self._sizes: Counter[str] = Counter()

    def run(self, loaders: int, progress: Progress) -> Counter[str]:
        """Gives each encoder's bytes of features."""
        chunks = range(-(-len(self._rows) // self._chunk))
        try:
            for chunk, loaded in enumerate(prefetched(self._load, chunks, loaders if self._batched else 0)):
                for name, items in loaded.items():
                    self._queues[name] += items
                    while len(self._queues[name]) >= self._batched[name].batch_size:
                        self._encode_queued(name)
                self._encode_row_by_row(self._places(chunk))
                progress.add(len(self._places(chunk)))
            for name, queue in self._queues.items():
                while queue:
                    self._encode_queued(name)
        finally:
            for feature_cache in self._feature_caches.values():
                feature_cache.flush()
        return self._sizes

    def _places(self, chunk: int) -> range:
        return range(chunk * self._chunk, min(len(self._rows), (chunk + 1) * self._chunk))

    def _load(self, chunk: int) -> dict[str, list[tuple[int, Any]]]:
        places = [place for place in self._places(chunk) if any(self._needs[name][place] for name in self._batched)]
        loaded: dict[str, list[tuple[int, Any]]] = {name: [] for name in self._batched}
        for place, row in zip(places, encoding.read_rows(self._index, self._rows[places].tolist()), strict=True):
            for name, encoder in self._batched.items():
                if self._needs[name][place]:
                    item = encoding.load(encoder, row)
                    is_measured = isinstance(item, LoadedRow) and self._only_measures(name)
                    loaded[name].append((place, LoadedRow(None, item.sample_shape) if is_measured else item))  # type: ignore[union-attr]
        return loaded

    def _only_measures(self, name: str) -> bool:
        return not self._feature_caches[name].holds_features and self._batched[name].load_gives_shape

    def _encode_queued(self, name: str) -> None:
        encoder, queue = self._batched[name], self._queues[name]
        places, items = zip(*queue[: encoder.batch_size], strict=True)
        del queue[: len(places)]
        if self._only_measures(name):
            outcomes = [EncodedRow({}, item.sample_shape) if isinstance(item, LoadedRow) else item for item in items]
        else:
            outcomes = encoding.encode_loaded(encoder, items)
        for place, outcome in zip(places, outcomes, strict=True):
            self._add(name, place, outcome)

    def _encode_row_by_row(self, chunk: range) -> None:
        names = [name for name in self._feature_caches if name not in self._batched]
        places = [place for place in chunk if any(self._needs[name][place] for name in names)]
        for place, row in zip(places, encoding.read_rows(self._index, self._rows[places].tolist()), strict=True):
            for name in names:
                if self._needs[name][place]:
                    self._add(name, place, encoding.encode_row(self._feature_caches[name].encoder, row))

    def _add(self, name: str, place: int, outcome: encoding.Outcome) -> None:
        key = self._keys[name][place]
        self._sizes[name] += self._feature_caches[name].add(key, outcome, keep_features=self._keep_features)
