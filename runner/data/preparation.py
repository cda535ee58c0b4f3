"""From an index to samples: encode what the cache lacks, then choose and arrange the rows.

The result, the *plan*, is cached too. So a start on unchanged data maps a few files, whatever their size.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
from numpy.typing import NDArray

from runner.data import report
from runner.data.cache import sealed
from runner.data.cache.shelf import Shelf, Status, pack
from runner.data.files import Files, IndexedFile
from runner.data.index import Index, Row, Summary
from runner.data.indexing import FOLDER
from runner.data.interfaces import RowEncoder, Survey
from runner.data.progress import Progress
from runner.data.samples import Group, Samples
from runner.data.selection import Verdicts, grouped, split
from runner.data.sources.reading import require_few_unusable
from runner.errors import RunnerError, UserError
from runner.manifest.kinds import Column
from runner.manifest.placement import size_in_bytes
from runner.manifest.sources import SourceSpec
from runner.storage import Location, digest

FORMAT = 1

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
        spec: SourceSpec,
        columns: Mapping[str, Column],
        summary: Summary,
        recipe: RowEncoder,
        cache: Location,
        scratch: Path,
    ) -> None:
        self._spec, self._summary, self.recipe, self._cache, self._scratch = spec, summary, recipe, cache, scratch
        self._media = [role for role, column in columns.items() if column.is_file][:1] or list(columns)
        self._shelves = {name: Shelf(cache, encoder) for name, encoder in recipe.encoders.items()}
        self._plans = cache / "plans"
        choices: list[Any] = [[source.take, source.take_from] for source in spec.sources().values()]
        choices += [[spec.held_out, spec.max_unreadable, spec.buckets.lengths, spec.order.follows_rows]]
        shelves = {name: shelf.folder.name for name, shelf in self._shelves.items()}
        self._memo = (
            self._plans / f"{digest([FORMAT, asdict(summary), choices, shelves, recipe.survey_identity])[:32]}.json"
        )

    def cache_use(self, *, planned: bool) -> dict[str, Any]:
        """The names of what this reads in the cache, for `runner gc`."""
        features = {name: shelf.folder.name for name, shelf in self._shelves.items()}
        return {"features": features, "plan": self._memo.name if planned else None}

    def fetch_index(self) -> None:
        """Once on each node, before anything else."""
        if not sealed.fetch(self._cache / FOLDER, self._summary.file, self._scratch):
            raise RunnerError(f"The data's index in {self._cache} is damaged or gone. Starting again rebuilds it.")

    @cached_property
    def _index(self) -> Index:
        path = sealed.on_disk(self._cache / FOLDER, self._summary.file, self._scratch)
        return Index(path, self._files(self._summary.shard_bytes))

    def _files(self, size: int) -> Files:
        """Remote files of this size in all are fetched whole if they fit, or if the order stays with each a while."""
        room = size_in_bytes(self._spec.local_cache)
        return Files(self._scratch / "shards", room) if size <= room or self._spec.order.follows_shards else Files()

    def known_plan(self) -> Plan | None:
        if not (stored := sealed.remembered(self._memo)):
            return None
        plan = Plan(**stored)
        whole = all(plan.segments[name].items() <= shelf.segments().items() for name, shelf in self._shelves.items())
        return plan if whole and self.fetch_plan(plan) else None

    def fetch_plan(self, plan: Plan) -> bool:
        """Once on each node."""
        return all(sealed.fetch(self._plans, name, self._scratch) for name in plan.files.values())

    def missing(self) -> Missing:
        found = {}
        for name, shelf in self._shelves.items():
            keys, known = self._index.keys(shelf.encoder.reads), shelf.entries()[1]["key"].copy()
            rows = np.flatnonzero(sealed.look_up(known, keys) < 0)
            found[name] = np.sort(rows[np.unique(keys[rows], return_index=True)[1]])
        return found

    def encode(self, missing: Missing, worker: int, workers: int, *, keep_features: bool = True) -> None:
        """This worker's share, which is a stretch of rows so that it reads shards from start to end."""
        everyone = np.unique(np.concatenate([np.empty(0, np.int64), *missing.values()]))
        rows = np.array_split(everyone, workers)[worker]
        if len(everyone) > len(self._index) / 10:
            self._index.files = self._files(0)
        needs = {name: np.isin(rows, own) for name, own in missing.items()}
        keys = {name: self._index.keys(self._shelves[name].encoder.reads, rows) for name in missing}
        progress = Progress(f"Process {worker + 1} of {workers} has encoded", "rows", len(rows))
        try:
            for number, row in enumerate(self._read_ahead(rows)):
                for name, shelf in self._shelves.items():
                    if needs[name][number]:
                        shelf.add(keys[name][number], row, keep_features=keep_features)
                progress.add(1)
        finally:
            for shelf in self._shelves.values():
                shelf.flush()

    def _read_ahead(self, numbers: NDArray[Any]) -> Iterator[Row]:
        with ThreadPoolExecutor(16) as pool:
            for start in range(0, len(numbers), 16):
                rows = [self._index[number] for number in numbers[start : start + 16].tolist()]
                files = (cell for row in rows for cell in row.values() if isinstance(cell, IndexedFile))
                list(pool.map(IndexedFile.read, [f for f in files if f.place[0] == "file" and "://" in f.place[1]]))
                yield from rows

    def arrange(self, most_listed: int = 50) -> tuple[Samples, Plan]:
        """With all entries in the cache. The plan has no files yet."""
        spec, summary, index = self._spec, self._summary, self._index
        segments: dict[str, dict[str, int]] = {}
        names: dict[str, list[str]] = {}
        places: dict[str, NDArray[Any]] = {}
        nothing, verdicts = np.empty(0, np.int64), Verdicts.of(len(index))
        samples = Samples(index, nothing, nothing, [], [], self._shelves, names, places, self._files(0))
        for name, shelf in self._shelves.items():
            segments[name], entries = shelf.entries()
            found = sealed.look_up(entries["key"].copy(), index.keys(shelf.encoder.reads))
            if found.min() < 0:
                raise RunnerError(f"{shelf.folder} lost entries while it was built. Starting again rebuilds them.")
            entries = entries[found]
            names[name], places[name] = list(segments[name]), entries["place"].copy()
            # Other data sets' segments stay out of the plan, so that `runner gc` can free them.
            used = np.bincount(places[name]["segment"], minlength=len(names[name])) > 0
            places[name]["segment"] = (np.cumsum(used) - 1)[places[name]["segment"]]
            names[name] = list(itertools.compress(names[name], used))
            segments[name] = {segment: segments[name][segment] for segment in names[name]}
            verdicts.add(entries, index, lambda row, name=name: (samples.entry(name, row) or b"?").decode())  # type: ignore[misc]

        usable, refusal = verdicts.status == Status.GOOD, None
        try:
            unusable, problems = summary.unusable + verdicts.unreadable, [*summary.problems, *verdicts.problems]
            reasons = summary.filtered | verdicts.skipped
            require_few_unusable(spec, int(usable.sum()), unusable, problems, reasons, most_listed)
        except UserError as error:
            refusal = error
        try:
            training, held_out = split(spec, summary, usable, index.keys(self._media))
        except UserError as error:
            raise refusal or error from None
        keys = index.keys(index.roles)
        in_order = None if spec.order.follows_rows else keys
        samples.training, samples.groups = grouped(training, spec, summary, verdicts.measures, in_order)
        samples.held_out, samples.held_out_groups = grouped(held_out, spec, summary, verdicts.measures, keys)
        sizes = report.sizes(spec, samples, summary, verdicts)
        if refusal:
            raise UserError("\n".join([*sizes, *report.left_out(summary, verdicts), str(refusal)]))
        notes = report.counts(samples, summary, verdicts, most_listed)
        return samples, Plan({}, samples.groups, samples.held_out_groups, segments, None, notes, sizes)

    def make_plan(self) -> Plan:
        samples, plan = self.arrange()
        for name, shelf in self._shelves.items():
            for variant in shelf.encoder.variants(samples.sizes):
                samples.variant(name, variant)
        survey = self.recipe.survey(samples)
        arrays = {"training": samples.training, "held_out": samples.held_out}
        arrays |= {f"places/{name}": places for name, places in samples.places.items()}
        files = {name: sealed.put(self._plans, sealed.npy(array), ".npy") for name, array in arrays.items()}
        files["survey"] = sealed.put(self._plans, pack(survey.tensors), ".safetensors")
        self._memo.write_json(vars(plan) | {"files": files, "facts": survey.facts})
        # As a later start will read it.
        return Plan(**self._memo.read_json())

    def open(self, plan: Plan) -> tuple[Samples, Survey]:
        paths = {name: sealed.on_disk(self._plans, file, self._scratch) for name, file in plan.files.items()}
        survey = Survey(plan.facts, safetensors.torch.load(paths.pop("survey").read_bytes()))
        arrays = {name: np.asarray(np.load(path, mmap_mode="r")) for name, path in paths.items()}
        groups, held_out_groups = (
            [Group(tuple(bucket), *rest) for bucket, *rest in stored] for stored in (plan.groups, plan.held_out_groups)
        )
        segments = {name: list(sizes) for name, sizes in plan.segments.items()}
        places = {name: arrays[f"places/{name}"] for name in self._shelves}
        files = self._files(sum(size for sizes in plan.segments.values() for size in sizes.values()))
        rows = (arrays["training"], arrays["held_out"], groups, held_out_groups)
        return Samples(self._index, *rows, self._shelves, segments, places, files), survey


def describe_missing(missing: Missing) -> str:
    counts = [f"{len(rows)} of {name}" for name, rows in missing.items() if len(rows)]
    return (
        f"Encoding the entries that the cache lacks: {', '.join(counts)}." if counts else "The cache has every entry."
    )
