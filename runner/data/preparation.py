"""From an index to samples: encode what the cache lacks, then choose and arrange the rows.

The result, the *plan*, is cached too. So a start on unchanged data maps a few files, whatever their size.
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
from runner.data.cache.features import FeatureCache, Status, pack
from runner.data.encoding import is_batched
from runner.data.files import Files
from runner.data.index import Index, Summary
from runner.data.indexing import FOLDER
from runner.data.on_the_fly import OnTheFly
from runner.data.prepared import IndexedData
from runner.data.progress import Progress
from runner.data.selection import Verdicts, grouped, split, taken
from runner.data.shuffling import generator
from runner.data.sources.reading import other_media_advice, require_few_unusable
from runner.errors import RunnerError, UserError, suggest
from runner.plugin import BucketRange, Column, DataModule, DatasetStats, DataSource, Encoder, SampleShape
from runner.plugin.config.launch import size_in_bytes
from runner.storage import Location, digest

FORMAT = 2
_SAMPLED_ROWS = 64

Missing = dict[str, NDArray[Any]]
"""By encoder, one row for each entry that it lacks."""


@dataclass(frozen=True)
class Plan:
    files: dict[str, str]
    groups: list[Any]
    held_out_groups: list[Any]
    segments: dict[str, dict[str, int]]
    facts: Any
    notes: list[str]
    sizes: list[str]


class Preparation:
    def __init__(
        self,
        spec: DataSource,
        columns: Mapping[str, Column],
        summary: Summary,
        recipe: DataModule,
        cache: Location,
        scratch: Path,
        buckets_by: Collection[str] = (),
    ) -> None:
        self._spec, self._summary, self.recipe, self._cache, self._scratch = spec, summary, recipe, cache, scratch
        self._columns = columns
        self._file_roles = [role for role, column in columns.items() if column.is_file]
        self._media, self._uncached = self._file_roles[:1] or list(columns), _uncached(spec, recipe.encoders)
        self._feature_caches = {
            name: FeatureCache(cache, encoder, spec.reader_version, holds_features=name not in self._uncached)
            for name, encoder in recipe.encoders.items()
        }
        self._with_entries = {
            name: feature_cache
            for name, feature_cache in self._feature_caches.items()
            if feature_cache.holds_features or self._decides_buckets(feature_cache.encoder, buckets_by)
        }
        for encoder in filter(is_batched, recipe.encoders.values()) if spec.reader_version == 1 else ():
            encoder.batch_size = 1
        self._plans = cache / "plans"
        choices: list[Any] = [[source.take, source.take_from] for source in spec.sources().values()]
        choices += [[spec.held_out, spec.max_unreadable, spec.buckets.lengths, spec.order.follows_rows]]
        feature_caches = {name: feature_cache.folder.name for name, feature_cache in self._feature_caches.items()}
        self._memo = (
            self._plans
            / f"{digest([FORMAT, asdict(summary), choices, feature_caches, recipe.stats_identity])[:32]}.json"
        )

    def _reads_files(self, encoder: Encoder) -> bool:
        return any(role in self._file_roles for role in encoder.reads)

    def _decides_buckets(self, encoder: Encoder, buckets_by: Collection[str]) -> bool:
        by_shape = self._reads_files(encoder) and ("size" in buckets_by or "frames" in buckets_by)
        return encoder.fixed_shape is None and (by_shape or bool(self._spec.buckets.lengths))

    def cache_use(self, *, planned: bool) -> dict[str, Any]:
        """The names of what this reads in the cache, for `runner gc`."""
        features = {name: feature_cache.folder.name for name, feature_cache in self._feature_caches.items()}
        return {"features": features, "plan": self._memo.name if planned else None}

    def fetch_index(self) -> None:
        """Once on each node, before anything else."""
        if not content_store.fetch(self._cache / FOLDER, self._summary.file, self._scratch):
            raise RunnerError(f"The data's index in {self._cache} is damaged or gone. Starting again rebuilds it.")

    @cached_property
    def _index(self) -> Index:
        path = content_store.on_disk(self._cache / FOLDER, self._summary.file, self._scratch)
        return Index(path, self._files(self._summary.shard_bytes), self._spec.reader_version)

    def _files(self, size: int) -> Files:
        """Remote files of this size in all are fetched whole if they fit, or if the order stays with each a while."""
        room = size_in_bytes(self._spec.local_cache)
        return Files(self._scratch / "shards", room, by_range=size > room and not self._spec.order.follows_shards)

    def known_plan(self) -> Plan | None:
        if not (stored := content_store.remembered(self._memo)):
            return None
        plan = Plan(**stored)
        whole = all(
            plan.segments[name].items() <= feature_cache.segments().items()
            for name, feature_cache in self._feature_caches.items()
        )
        return plan if whole and self.fetch_plan(plan) else None

    def fetch_plan(self, plan: Plan) -> bool:
        """Once on each node."""
        return all(content_store.fetch(self._plans, name, self._scratch) for name in plan.files.values())

    @cached_property
    def _taken(self) -> NDArray[np.bool_]:
        return taken(self._spec, self._summary, lambda: self._index.keys(self._media))

    def missing(self) -> Missing:
        found = {}
        for name, feature_cache in self._with_entries.items():
            keys, known = self._index.keys(feature_cache.encoder.reads), feature_cache.entries()[1]["key"].copy()
            rows = np.flatnonzero((content_store.look_up(known, keys) < 0) & self._taken)
            found[name] = np.sort(rows[np.unique(keys[rows], return_index=True)[1]])
        return found

    def describe(self, missing: Missing) -> str:
        cached = [
            f"{len(rows)} of {name}" for name, rows in missing.items() if len(rows) and name not in self._uncached
        ]
        lines = [f"Encoding the entries that the cache lacks: {', '.join(cached)}."] if cached else []
        if measured := max((len(rows) for name, rows in missing.items() if name in self._uncached), default=0):
            lines.append(
                f"Decoding {measured} rows once, to find their buckets. Training starts without that where "
                "[data.buckets] has one size, for video one count of frames, and no lengths."
            )
        return "\n".join(lines) or (
            "Nothing is encoded in advance." if self._uncached else "The cache has every entry."
        )

    def encode(
        self, missing: Missing, worker: int, workers: int, *, keep_features: bool = True, loaders: int = 0
    ) -> Counter[str]:
        """This worker's share, which is a range of rows so that it reads shards from start to end.

        Gives each encoder's bytes of features.
        """
        everyone = np.unique(np.concatenate([np.empty(0, np.int64), *missing.values()]))
        rows = np.array_split(everyone, workers)[worker]
        if len(everyone) > len(self._index) / 10:
            self._index.files = self._files(0)
        builder = CacheBuilder(self._index, self._feature_caches, missing, rows, keep_features=keep_features)
        reads_files = any(
            self._reads_files(self._feature_caches[name].encoder) for name, own in missing.items() if len(own)
        )
        progress = Progress(f"Process {worker + 1} of {workers} has encoded", "rows", len(rows))
        return builder.run(loaders if reads_files else 0, progress)

    def arrange(self, most_listed: int = 50) -> tuple[IndexedData, Plan]:
        """With all entries in the cache. The plan has no files yet."""
        spec, summary, index = self._spec, self._summary, self._index
        nothing, verdicts = np.empty(0, np.int64), Verdicts.of(len(index))
        samples = IndexedData(index, nothing, nothing, [], [], self._feature_caches, {}, {}, self._files(0))
        segments = {name: self._look_up(name, samples, verdicts) for name in self._feature_caches}

        usable, refusal = (verdicts.status == Status.GOOD) & self._taken, None
        try:
            unusable, problems = summary.unusable + verdicts.unreadable, [*summary.problems, *verdicts.problems]
            reasons = summary.filtered | {reason: len(rows) for reason, rows in verdicts.skipped.items()}
            advice = other_media_advice(reasons, self._columns)
            require_few_unusable(spec, int(usable.sum()), unusable, problems, reasons, most_listed, advice)
        except UserError as error:
            refusal = error
        left_out = report.left_out(index, summary, verdicts, most_listed)
        try:
            training, held_out = split(spec, summary, usable, media := index.keys(self._media))
        except UserError as error:
            raise UserError("\n".join([*left_out, str(refusal or error)])) from None
        keys = index.keys(index.roles)
        in_order = None if spec.order.follows_rows else keys
        samples.training, samples.groups = grouped(training, spec, summary, verdicts.sample_shape, in_order)
        samples.held_out, samples.held_out_groups = grouped(held_out, spec, summary, verdicts.sample_shape, keys)
        sizes = report.sizes(spec, samples, summary, verdicts)
        if refusal:
            raise UserError("\n".join([*sizes, *left_out, str(refusal)]))
        notes = report.counts(samples, summary, verdicts, media, most_listed)
        if self._uncached:
            notes.append(f"These encoders run during training: {', '.join(self._uncached)}.")
            self._add_uncached(samples, _group_numbers(samples))
        return samples, Plan({}, samples.groups, samples.held_out_groups, segments, None, notes, sizes)

    def _look_up(self, name: str, samples: IndexedData, verdicts: Verdicts) -> dict[str, int]:
        """Adds one encoder's entries to the samples and the verdicts. Gives the sizes of their segments."""
        feature_cache = self._feature_caches[name]
        if name not in self._with_entries:
            verdicts.add_fixed(feature_cache.encoder.fixed_shape or SampleShape())
            return {}
        segments, entries = feature_cache.entries()
        found = content_store.look_up(entries["key"].copy(), self._index.keys(feature_cache.encoder.reads))
        if (found[self._taken] < 0).any():
            raise RunnerError(f"{feature_cache.folder} lost entries while it was built. Starting again rebuilds them.")
        entries = entries[found]
        entries[~self._taken] = np.zeros((), entries.dtype)
        places = entries["place"].copy()
        # Other data sets' segments stay out of the plan, so that `runner gc` can free them.
        used = np.bincount(places["segment"][self._taken], minlength=len(segments)) > 0
        places["segment"] = (np.cumsum(used) - 1).clip(min=0)[places["segment"]]
        samples.segments[name], samples.places[name] = list(itertools.compress(segments, used)), places
        verdicts.add(
            entries, feature_cache.encoder, self._index, lambda row: (samples.entry(name, row) or b"?").decode()
        )
        return {segment: segments[segment] for segment in samples.segments[name]}

    def _add_uncached(self, samples: IndexedData, group_of: NDArray[Any]) -> None:
        groups = _rows_by_group(samples)
        encoders = {name: self._feature_caches[name].encoder for name in self._uncached}
        samples.on_the_fly = OnTheFly(
            encoders, self._index, lambda row: groups[group_of[row]], self._spec.max_unreadable
        )

    def describe_size(self, samples: IndexedData, encoded: Mapping[str, int]) -> list[str]:
        """What the cache takes, given the `encoded` bytes, and what the uncached encoders would add, by some rows."""
        sizes: dict[str, float] = {name: encoded.get(name, 0) for name in self._feature_caches}
        if not samples.on_the_fly:
            return report.cache_size(sizes)
        used = np.sort(np.concatenate([samples.training, samples.held_out]))
        rows = generator("cache size").choice(used, min(len(used), _SAMPLED_ROWS), replace=False).tolist()
        lines, sizes = [], sizes | dict.fromkeys(self._uncached, 0)
        for row in rows:
            if isinstance(found := samples.on_the_fly.outcome(row), UserError):
                raise found
            if isinstance(found, dict):
                sizes |= {name: sizes[name] + len(pack(own.features)) for name, own in found.items() if own.features}
            else:
                lines.append(f"Training will replace {self._index.label(row)}: {found}.")
        for name in self._uncached:
            sizes[name] *= len(np.unique(self._index.keys(self._feature_caches[name].encoder.reads, used))) / len(rows)
        return [*lines, *report.cache_size(sizes, self._uncached, len(rows))]

    def make_plan(self) -> Plan:
        samples, plan = self.arrange()
        for name, feature_cache in self._feature_caches.items():
            for variant in feature_cache.encoder.variants(samples.sizes):
                samples.variant(name, variant)
        stats = self.recipe.compute_stats(samples)
        arrays = {"training": samples.training, "held_out": samples.held_out}
        arrays |= {f"places/{name}": places for name, places in samples.places.items()}
        arrays |= {"group_of": _group_numbers(samples)} if self._uncached else {}
        files = {
            name: content_store.put(self._plans, content_store.npy(array), ".npy") for name, array in arrays.items()
        }
        files["survey"] = content_store.put(self._plans, pack(stats.tensors), ".safetensors")
        self._memo.write_json(vars(plan) | {"files": files, "facts": stats.facts})
        # As a later start will read it.
        return Plan(**self._memo.read_json())

    def open(self, plan: Plan) -> tuple[IndexedData, DatasetStats]:
        paths = {name: content_store.on_disk(self._plans, file, self._scratch) for name, file in plan.files.items()}
        stats = DatasetStats(plan.facts, safetensors.torch.load(paths.pop("survey").read_bytes()))
        arrays = {name: np.asarray(np.load(path, mmap_mode="r")) for name, path in paths.items()}
        groups, held_out_groups = (
            [BucketRange(tuple(bucket), *rest) for bucket, *rest in stored]
            for stored in (plan.groups, plan.held_out_groups)
        )
        segments = {name: list(sizes) for name, sizes in plan.segments.items()}
        places = {name: arrays[f"places/{name}"] for name in self._with_entries}
        files = self._files(sum(size for sizes in plan.segments.values() for size in sizes.values()))
        rows = (arrays["training"], arrays["held_out"], groups, held_out_groups)
        samples = IndexedData(self._index, *rows, self._feature_caches, segments, places, files)
        if self._uncached:
            self._add_uncached(samples, arrays["group_of"])
        return samples, stats


def _uncached(spec: DataSource, names: Collection[str]) -> list[str]:
    cached = spec.cache if isinstance(spec.cache, list) else list(names) if spec.cache else []
    if unknown := [name for name in cached if name not in names]:
        raise UserError(f'data.cache: this model has no encoder "{unknown[0]}". {suggest(unknown[0], names)}')
    return [name for name in names if name not in cached]


def _rows_by_group(samples: IndexedData) -> list[NDArray[Any]]:
    both = ((samples.training, samples.groups), (samples.held_out, samples.held_out_groups))
    return [rows[group.start : group.stop] for rows, groups in both for group in groups]


def _group_numbers(samples: IndexedData) -> NDArray[Any]:
    numbers = np.zeros(len(samples.index), np.uint32)
    for number, rows in enumerate(_rows_by_group(samples)):
        numbers[rows] = number
    return numbers
