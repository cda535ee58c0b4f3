"""The prepared data as training reads it: any row's cells and features, at a cost independent of the dataset's size."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
from numpy.typing import NDArray

from runner.data.cache.features import FeatureCache
from runner.data.files import Files, IndexedFile
from runner.data.index import Index
from runner.data.on_the_fly import OnTheFly
from runner.plugin import BucketRange, Features, PreparedData
from runner.storage import Location

_MAX_IN_MEMORY_ROWS, _MAX_IN_MEMORY_BYTES = 10_000, 64 << 20


@dataclass
class IndexedData(PreparedData):
    """Reads cells from the index, and features from the cache or the on-the-fly encoders."""

    index: Index
    training: NDArray[Any]
    """The numbers of the training rows, sorted by bucket and source."""
    held_out: NDArray[Any]
    groups: list[BucketRange]
    held_out_groups: list[BucketRange]
    feature_caches: Mapping[str, FeatureCache]
    segments: dict[str, list[str]]
    """For each encoder, the names of the cache segments that `places` refers to by number."""
    places: dict[str, NDArray[Any]]
    """For each encoder, the segment and byte range of every row's entry."""
    files: Files
    """The reader for the cache's segments. The index has its own for the media files."""
    on_the_fly: OnTheFly | None = None
    """The encoders that are not cached, if any."""
    _variants: dict[tuple[str, str], Features] = field(default_factory=dict)

    @property
    def fully_cached(self) -> bool:
        return self.on_the_fly is None

    @property
    def fit_in_memory(self) -> bool:
        few = len(self.index) <= _MAX_IN_MEMORY_ROWS and not self.on_the_fly
        return few and sum(int(places["size"].sum()) for places in self.places.values()) <= _MAX_IN_MEMORY_BYTES

    @contextlib.contextmanager
    def fetching_ahead(self, later: Callable[[], list[int]]) -> Iterator[None]:
        """If the block reads downloaded shards or cache segments, prefetch those of the rows that `later` returns."""
        segment_reads, shard_reads = self.files.fetching_reads, self.index.files.fetching_reads
        yield
        if self.files.fetching_reads > segment_reads:
            rows = later()
            for encoder, places in self.places.items():
                for number in set(places["segment"][rows].tolist()) if self.is_cached(encoder) else ():
                    self.files.fetch_ahead(self._segment_file(encoder, number).uri)
        if self.index.files.fetching_reads > shard_reads:
            cells = [cell for row in later() for cell in self.index[row].values()]
            files = [entry for cell in cells for entry in (cell if isinstance(cell, list) else [cell])]
            for uri in {f.place[1] for f in files if isinstance(f, IndexedFile) and f.place[0] != "file"}:
                self.index.files.fetch_ahead(uri)

    def is_cached(self, encoder: str) -> bool:
        return not (self.on_the_fly and encoder in self.on_the_fly.encoders)

    def why_unusable(self, row: int) -> str | None:
        if self.on_the_fly is None or isinstance(result := self.on_the_fly.encode_single(row), dict):
            return None
        return str(result)

    def features(self, encoder: str, row: int) -> Features:
        if self.on_the_fly and not self.is_cached(encoder):
            return self.on_the_fly.features(encoder, row)
        if (data := self.entry(encoder, row)) is None:
            return self.feature_caches[encoder].encode(self.index[row])[0]
        return safetensors.torch.load(data) if data else {}

    def entry(self, encoder: str, row: int) -> bytes | None:
        """Return the bytes of a row's cache entry, or None if they are corrupt.

        A corrupt entry's segment is discarded, so that the next start rebuilds it.
        """
        number, crc, start, size = self.places[encoder][row].tolist()
        file = self._segment_file(encoder, number)
        with contextlib.suppress(FileNotFoundError):
            if zlib.crc32(data := self.files.read_range(file.uri, start, size)) == crc:
                return data
        print(f"The cache file {file} is corrupt, so {self.index.label(row)} is encoded again.")
        self.feature_caches[encoder].discard(self.segments[encoder][number])
        return None

    def _segment_file(self, encoder: str, segment: int) -> Location:
        return self.feature_caches[encoder].folder / f"{self.segments[encoder][segment]}.bin"

    def variant(self, encoder: str, name: str) -> Features:
        if (encoder, name) not in self._variants:
            self._variants[encoder, name] = self.feature_caches[encoder].variant(name, self.sizes)
        return self._variants[encoder, name]
