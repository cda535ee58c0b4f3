"""Turns an index into training data: fills the feature cache, then splits the rows and sorts them into buckets.

`runner/train/data.py` calls these methods, in this order:

1. `fetch_index`, on each node. If the cache already has a plan for this data and these settings, steps 2 to 4 are
   skipped.
2. `missing` finds the rows whose features are not in the cache.
3. `encode`, on every rank, encodes a share of those rows into the cache.
4. `make_plan`, in one process, looks up each row's entries, drops the rejected rows, splits off the held-out rows,
   sorts the rest into buckets and computes the dataset's statistics. It saves the result in the cache, as a `DataPlan`.
5. `fetch_plan`, on each node, and `open`, on each rank, memory-map the plan's arrays as an `IndexedData`.

So a start on unchanged data only verifies and maps a few files, however large the dataset is.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
from numpy.typing import NDArray

from runner.data import report
from runner.data.cache import content_store
from runner.data.cache.building import CacheBuilder
from runner.data.cache.features import EntryStatus, FeatureCache, serialize_features
from runner.data.encoding import is_batched
from runner.data.files import Files
from runner.data.index import Index, Summary
from runner.data.indexing import INDEX_FOLDER
from runner.data.messages import pluralize
from runner.data.on_the_fly import OnTheFly
from runner.data.prepared import IndexedData
from runner.data.progress import Progress
from runner.data.selection import RowResults, group_rows, split_rows, take_mask
from runner.data.shuffling import seeded_rng
from runner.data.sources.reading import check_usable_rows, wrong_media_hint
from runner.errors import RunnerError, UserError, suggest
from runner.plugin import BucketRange, Column, DataModule, DatasetStats, DataSource, Encoder, SampleShape
from runner.plugin.config.launch import size_in_bytes
from runner.storage import Location, digest

_PLAN_FORMAT = 2
_SIZE_ESTIMATE_ROWS = 64

Missing = dict[str, NDArray[Any]]
"""For each encoder, the rows to encode: one row for each key that its cache lacks."""


@dataclass(frozen=True)
class DataPlan:
    """The cached result of preparing the data. It is stored as JSON with these field names."""

    files: dict[str, str]
    """The files in the cache with the row numbers, the entries' byte ranges and the statistics' tensors."""
    groups: list[Any]
    held_out_groups: list[Any]
    segments: dict[str, dict[str, int]]
    """For each encoder, the cache segments that the rows use, with their sizes."""
    facts: Any
    """The JSON part of the `DatasetStats`."""
    notes: list[str]
    """Lines of the report that count the rows that are used and left out."""
    sizes: list[str]
    """Lines of the report on durations, frame counts and buckets."""


class Preparation:
    """Prepares one dataset for one model's encoders, in the steps that the module's docstring lists."""

    def __init__(
        self,
        spec: DataSource,
        columns: Mapping[str, Column],
        summary: Summary,
        data_module: DataModule,
        cache: Location,
        scratch: Path,
        buckets_by: Collection[str] = (),
    ) -> None:
        self.recipe = data_module
        self._spec, self._columns, self._summary = spec, columns, summary
        self._cache, self._scratch = cache, scratch
        self._file_roles = [role for role, column in columns.items() if column.is_file]
        self._uncached = _uncached_encoders(spec, data_module.encoders)
        self._feature_caches = {
            name: FeatureCache(cache, encoder, spec.reader_version, holds_features=name not in self._uncached)
            for name, encoder in data_module.encoders.items()
        }
        # An uncached encoder needs an entry for each row too, if the row's bucket depends on the shape that it finds.
        self._per_row_caches = {
            name: feature_cache
            for name, feature_cache in self._feature_caches.items()
            if feature_cache.holds_features or self._decides_buckets(feature_cache.encoder, buckets_by)
        }
        if spec.reader_version == 1:
            for encoder in filter(is_batched, data_module.encoders.values()):
                encoder.batch_size = 1
        self._plans = cache / "plans"
        settings: list[Any] = [[source.take, source.take_from] for source in spec.sources().values()]
        settings += [[spec.held_out, spec.max_unreadable, spec.buckets.lengths, spec.order.follows_rows]]
        key = digest([_PLAN_FORMAT, asdict(summary), settings, self._feature_folders(), data_module.stats_identity])
        self._plan_file = self._plans / f"{key[:32]}.json"

    def _feature_folders(self) -> dict[str, str]:
        return {name: feature_cache.folder.name for name, feature_cache in self._feature_caches.items()}

    def _reads_files(self, encoder: Encoder) -> bool:
        return any(role in self._file_roles for role in encoder.reads)

    def _decides_buckets(self, encoder: Encoder, buckets_by: Collection[str]) -> bool:
        by_shape = self._reads_files(encoder) and ("size" in buckets_by or "frames" in buckets_by)
        return encoder.fixed_shape is None and (by_shape or bool(self._spec.buckets.lengths))

    def cache_use(self, *, planned: bool) -> dict[str, Any]:
        """Return the names of the cache's folders and files that this run reads, so that `runner gc` keeps them."""
        return {"features": self._feature_folders(), "plan": self._plan_file.name if planned else None}

    def fetch_index(self) -> None:
        """Download and verify the index. Call this once on each node, before any other method."""
        if not content_store.fetch(self._cache / INDEX_FOLDER, self._summary.file, self._scratch):
            raise RunnerError(f"The data's index in {self._cache} is corrupt or missing. Start again to rebuild it.")

    @cached_property
    def _index(self) -> Index:
        path = content_store.local_path(self._cache / INDEX_FOLDER, self._summary.file, self._scratch)
        return Index(path, self._files(self._summary.shard_bytes), self._spec.reader_version)

    def _files(self, size: int) -> Files:
        """Return a reader for remote shards of this total size.

        Shards are downloaded whole if they all fit in `data.local_cache`, or if the order reads shard after shard.
        Otherwise each sample is its own range request.
        """
        room = size_in_bytes(self._spec.local_cache)
        return Files(self._scratch / "shards", room, by_range=size > room and not self._spec.order.follows_shards)

    def known_plan(self) -> DataPlan | None:
        """Return the cached plan, or None if there is none or if a file that it needs is missing or corrupt."""
        if not (stored := content_store.read_memo(self._plan_file)):
            return None
        plan = DataPlan(**stored)
        complete = all(
            plan.segments[name].items() <= feature_cache.segments().items()
            for name, feature_cache in self._feature_caches.items()
        )
        return plan if complete and self.fetch_plan(plan) else None

    def fetch_plan(self, plan: DataPlan) -> bool:
        """Download and verify the plan's files, and return whether all are valid. Call this once on each node."""
        return all(content_store.fetch(self._plans, name, self._scratch) for name in plan.files.values())

    @cached_property
    def _take_mask(self) -> NDArray[np.bool_]:
        return take_mask(self._spec, self._summary, self._split_keys)

    def _split_keys(self) -> NDArray[Any]:
        """Return the hashes by which `data.take` and `data.held_out` choose rows: of their first file, or all cells."""
        role = next(iter(self._file_roles), None)
        keys = self._index.keys([role] if role else self._index.roles)
        is_unused = role and len(keys) and role not in self._index[0] and (keys == keys[0]).all()
        return self._index.keys(self._index.roles) if is_unused else keys

    def missing(self) -> Missing:
        """Find the rows that have to be encoded, among those that `data.take` selects."""
        missing = {}
        for name, feature_cache in self._per_row_caches.items():
            keys, known = self._index.keys(feature_cache.encoder.reads), feature_cache.entries()[1]["key"].copy()
            rows = np.flatnonzero((content_store.find_keys(known, keys) < 0) & self._take_mask)
            missing[name] = np.sort(rows[np.unique(keys[rows], return_index=True)[1]])
        return missing

    def describe(self, missing: Missing) -> str:
        """Return a message that tells the user what is about to be encoded."""
        cached = [
            f"{len(rows)} of {name}" for name, rows in missing.items() if len(rows) and name not in self._uncached
        ]
        lines = [f"Encoding the entries that the cache lacks: {', '.join(cached)}."] if cached else []
        if shape_rows := max((len(rows) for name, rows in missing.items() if name in self._uncached), default=0):
            lines.append(
                f"Decoding {pluralize(shape_rows, 'row')} once, to assign buckets. This step is skipped if "
                "[data.buckets] has a single size, a single frame count for video, and no lengths."
            )
        return "\n".join(lines) or (
            "Nothing is encoded in advance." if self._uncached else "The cache has every entry."
        )

    def encode(
        self, missing: Missing, worker: int, workers: int, *, keep_features: bool = True, loaders: int = 0
    ) -> Counter[str]:
        """Encode one worker's share of the missing rows. Return the size of each encoder's features in bytes.

        A share is a contiguous range of rows, so that the worker reads its shards from start to end.
        """
        all_rows = np.unique(np.concatenate([np.empty(0, np.int64), *missing.values()]))
        rows = np.array_split(all_rows, workers)[worker]
        if len(all_rows) > len(self._index) / 10:
            # With this many rows to read, downloading whole shards is faster than a request for each row.
            self._index.files = self._files(0)
        builder = CacheBuilder(self._index, self._feature_caches, missing, rows, keep_features=keep_features)
        reads_files = any(
            self._reads_files(self._feature_caches[name].encoder) for name in missing if len(missing[name])
        )
        progress = Progress(f"Process {worker + 1} of {workers} has encoded", "rows", len(rows))
        return builder.run(loaders if reads_files else 0, progress)

    def arrange(self, max_listed: int = 50) -> tuple[IndexedData, DataPlan]:
        """Split the usable rows and sort them into buckets. The cache must have every entry.

        The returned plan is not saved yet, so it has no files. Each list in the report names up to `max_listed` rows.
        """
        spec, summary, index = self._spec, self._summary, self._index
        no_rows, results = np.empty(0, np.int64), RowResults.empty(len(index))
        data = IndexedData(index, no_rows, no_rows, [], [], self._feature_caches, {}, {}, self._files(0))
        segments = {name: self._find_entries(name, data, results) for name in self._feature_caches}

        usable, unusable_error = (results.status == EntryStatus.VALID) & self._take_mask, None
        try:
            unusable, problems = summary.unusable + results.unreadable, [*summary.problems, *results.problems]
            reasons = summary.filtered | {reason: len(rows) for reason, rows in results.skipped.items()}
            hint = wrong_media_hint(reasons, self._columns)
            check_usable_rows(spec, int(usable.sum()), unusable, problems, reasons, max_listed, hint)
        except UserError as error:
            # It is raised below, together with the report on the rows that are usable.
            unusable_error = error
        left_out = report.describe_left_out(index, summary, results, max_listed)
        try:
            training, held_out = split_rows(spec, summary, usable, media_keys := self._split_keys())
        except UserError as error:
            raise UserError("\n".join([*left_out, str(unusable_error or error)])) from None
        keys = index.keys(index.roles)
        sort_keys = None if spec.order.follows_rows else keys
        data.training, data.groups = group_rows(training, spec, summary, results.sample_shape, sort_keys)
        data.held_out, data.held_out_groups = group_rows(held_out, spec, summary, results.sample_shape, keys)
        sizes = report.describe_sizes(spec, data, summary, results)
        if unusable_error:
            raise UserError("\n".join([*sizes, *left_out, str(unusable_error)]))
        notes = report.describe_counts(data, summary, results, media_keys, max_listed)
        if self._uncached:
            notes.append(f"These encoders run during training: {', '.join(self._uncached)}.")
            self._attach_on_the_fly(data, _group_numbers(data))
        return data, DataPlan({}, data.groups, data.held_out_groups, segments, None, notes, sizes)

    def _find_entries(self, name: str, data: IndexedData, results: RowResults) -> dict[str, int]:
        """Look up each row in one encoder's cache, and record its byte range in `data` and its status in `results`.

        Returns the sizes of the segments that the rows use, by name.
        """
        feature_cache = self._feature_caches[name]
        if name not in self._per_row_caches:
            results.add_fixed_shape(feature_cache.encoder.fixed_shape or SampleShape())
            return {}
        segments, entries = feature_cache.entries()
        indices = content_store.find_keys(entries["key"].copy(), self._index.keys(feature_cache.encoder.reads))
        if (indices[self._take_mask] < 0).any():
            raise RunnerError(
                f"{feature_cache.folder} lost entries while it was being built. Start again to rebuild them."
            )
        entries = entries[indices]
        entries[~self._take_mask] = np.zeros((), entries.dtype)
        places = entries["place"].copy()
        # Leave other datasets' segments out of the plan, so that `runner gc` can delete them, and renumber the rest.
        used = np.bincount(places["segment"][self._take_mask], minlength=len(segments)) > 0
        places["segment"] = (np.cumsum(used) - 1).clip(min=0)[places["segment"]]
        data.segments[name], data.places[name] = list(itertools.compress(segments, used)), places
        results.add(entries, feature_cache.encoder, self._index, lambda row: (data.entry(name, row) or b"?").decode())
        return {segment: segments[segment] for segment in data.segments[name]}

    def _attach_on_the_fly(self, data: IndexedData, group_of: NDArray[Any]) -> None:
        groups = _rows_by_group(data)
        encoders = {name: self._feature_caches[name].encoder for name in self._uncached}
        data.on_the_fly = OnTheFly(encoders, self._index, lambda row: groups[group_of[row]], self._spec.max_unreadable)

    def describe_size(self, data: IndexedData, encoded: Mapping[str, int]) -> list[str]:
        """Report the cache's size, given the bytes that were `encoded` by each encoder.

        For an uncached encoder, the size that caching it would add is estimated from a sample of the rows.
        """
        sizes: dict[str, float] = {name: encoded.get(name, 0) for name in self._feature_caches}
        if not data.on_the_fly:
            return report.describe_cache_size(sizes)
        used = np.sort(np.concatenate([data.training, data.held_out]))
        rows = seeded_rng("cache size").choice(used, min(len(used), _SIZE_ESTIMATE_ROWS), replace=False).tolist()
        lines, sizes = [], sizes | dict.fromkeys(self._uncached, 0)
        for row in rows:
            if isinstance(result := data.on_the_fly.encode_single(row), UserError):
                raise result
            if isinstance(result, dict):
                for name, (features, _) in result.items():
                    sizes[name] += len(serialize_features(features)) if features else 0
            else:
                lines.append(f"Training will replace {self._index.label(row)}: {result}.")
        for name in self._uncached:
            sizes[name] *= len(np.unique(self._index.keys(self._feature_caches[name].encoder.reads, used))) / len(rows)
        return [*lines, *report.describe_cache_size(sizes, self._uncached, len(rows))]

    def make_plan(self) -> DataPlan:
        """Build the plan, compute the encoders' variants and the dataset's statistics, and save all in the cache."""
        data, plan = self.arrange()
        for name, feature_cache in self._feature_caches.items():
            for variant in feature_cache.encoder.variants(data.sizes):
                data.variant(name, variant)
        stats = self.recipe.compute_stats(data)
        arrays = {"training": data.training, "held_out": data.held_out}
        arrays |= {f"places/{name}": places for name, places in data.places.items()}
        arrays |= {"group_of": _group_numbers(data)} if self._uncached else {}
        files = {
            name: content_store.put(self._plans, content_store.npy_bytes(array), ".npy")
            for name, array in arrays.items()
        }
        files["survey"] = content_store.put(self._plans, serialize_features(stats.tensors), ".safetensors")
        self._plan_file.write_json(vars(plan) | {"files": files, "facts": stats.facts})
        # Read it back, so that this start sees the same values after JSON conversion as a later one will.
        return DataPlan(**self._plan_file.read_json())

    def open(self, plan: DataPlan) -> tuple[IndexedData, DatasetStats]:
        """Memory-map a plan that has been fetched, and return the data with its statistics."""
        paths = {name: content_store.local_path(self._plans, file, self._scratch) for name, file in plan.files.items()}
        stats = DatasetStats(plan.facts, safetensors.torch.load(paths.pop("survey").read_bytes()))
        arrays = {name: np.asarray(np.load(path, mmap_mode="r")) for name, path in paths.items()}
        groups, held_out_groups = (
            [BucketRange(tuple(bucket), *rest) for bucket, *rest in stored]
            for stored in (plan.groups, plan.held_out_groups)
        )
        segments = {name: list(sizes) for name, sizes in plan.segments.items()}
        places = {name: arrays[f"places/{name}"] for name in self._per_row_caches}
        files = self._files(sum(size for sizes in plan.segments.values() for size in sizes.values()))
        rows = (arrays["training"], arrays["held_out"], groups, held_out_groups)
        data = IndexedData(self._index, *rows, self._feature_caches, segments, places, files)
        if self._uncached:
            self._attach_on_the_fly(data, arrays["group_of"])
        return data, stats


def _uncached_encoders(spec: DataSource, names: Collection[str]) -> list[str]:
    cached = spec.cache if isinstance(spec.cache, list) else list(names) if spec.cache else []
    if unknown := [name for name in cached if name not in names]:
        raise UserError(f'data.cache: this model has no encoder "{unknown[0]}". {suggest(unknown[0], names)}')
    return [name for name in names if name not in cached]


def _rows_by_group(data: IndexedData) -> list[NDArray[Any]]:
    both = ((data.training, data.groups), (data.held_out, data.held_out_groups))
    return [rows[group.start : group.stop] for rows, groups in both for group in groups]


def _group_numbers(data: IndexedData) -> NDArray[Any]:
    """Return, for each row of the index, the position of its group in `_rows_by_group`."""
    numbers = np.zeros(len(data.index), np.uint32)
    for number, rows in enumerate(_rows_by_group(data)):
        numbers[rows] = number
    return numbers
