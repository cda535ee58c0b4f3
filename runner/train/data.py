"""Readies a run's data: on its ranks at a start, and in processes of their own for `prepare` and `check --data`."""

from __future__ import annotations

import gc
import multiprocessing
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from runner.data.index import Summary
from runner.data.indexing import build_index
from runner.data.preparation import Missing, Preparation
from runner.data.prepared import IndexedData
from runner.data.sources.tally import Tally
from runner.distributed.devices import choose_device
from runner.distributed.world import World
from runner.errors import RunnerError
from runner.hub.assets import Assets
from runner.manifest.runspec import RunSpec
from runner.plugin import Dataset, Manifest
from runner.processes import PARENT_VARIABLE, die_with_parent
from runner.storage import Location
from runner.train.kernels import set_process_defaults

T = TypeVar("T")

_ROWS_WORTH_A_PROCESS = 256
_ROWS_WORTH_A_LOADER, _MOST_LOADERS = 8, 8
_MOST_ROWS_IN_A_RANK = 500_000


@dataclass(frozen=True)
class DataContext:
    manifest: Manifest
    summary: Summary
    assets: Assets
    cache: Location
    scratch: Path

    def preparation(self, device: torch.device) -> Preparation:
        model, data = self.manifest.model, self.manifest.data
        recipe = model.data_module(data, self.assets, device)
        return Preparation(data, model.columns(), self.summary, recipe, self.cache, self.scratch, model.buckets_by)

    def loader_processes(self, missing: Missing, device: torch.device, encoding_processes: int) -> int:
        """How many decode for each process that encodes: `data.workers`, or else what the cores allow."""
        rows, cores = max(map(len, missing.values()), default=0) // encoding_processes, len(os.sched_getaffinity(0))
        if device.type == "cuda":
            usual = min(_MOST_LOADERS, cores // torch.cuda.device_count(), rows // _ROWS_WORTH_A_LOADER)
        else:
            usual = int(cores > encoding_processes and rows >= _ROWS_WORTH_A_PROCESS)
        return min(rows, self.manifest.data.workers or usual)


def open_data(
    setting: DataContext,
    world: World,
    record: Callable[[dict[str, Any]], None] | None = None,
    *,
    for_training: bool = True,
) -> tuple[IndexedData, Dataset]:
    """All ranks call this together. `record` is told what they read in the cache: the encoders, then the plan."""
    preparation = setting.preparation(world.device)
    if record:
        record(preparation.cache_use(planned=False))
    with world.without_timeout():
        if world.local_rank == 0:
            preparation.fetch_index()
    if (plan := world.from_main(preparation.known_plan)) is None:
        missing = world.from_main(lambda: _over_all_rows(setting, preparation, Preparation.missing))
        world.say(preparation.describe(missing))
        with world.without_timeout():
            loaders = setting.loader_processes(missing, world.device, world.size)
            preparation.encode(missing, world.rank, world.size, loaders=loaders)
        plan = world.from_main(lambda: _over_all_rows(setting, preparation, Preparation.make_plan))
        # A new one has no encoder loaded.
        preparation = setting.preparation(world.device)
        if any(map(len, missing.values())):
            gc.collect()
            torch.cuda.empty_cache()
    with world.without_timeout():
        if world.local_rank == 0 and not preparation.fetch_plan(plan):
            raise RunnerError(f"The data's plan in {setting.cache} is damaged or gone. Starting again rebuilds it.")
    if record:
        record(preparation.cache_use(planned=True))
    samples, stats = preparation.open(plan)
    dataset = preparation.recipe.dataset(samples, stats)
    # The first note counts the rows for training.
    if notes := [*plan.notes[0 if for_training else 1 :], *dataset.notes]:
        world.say("\n".join(notes))
    return samples, dataset


def prepare(spec: dict[str, Any], cache: str | None, processes: int | None) -> list[list[str]]:
    """For each stage, what its data holds. Without a cache this only checks, and keeps nothing."""
    stages = []
    with tempfile.TemporaryDirectory(prefix="runner-") as scratch:
        for number, stage in enumerate(RunSpec.load(spec).stages()):
            # A check counts the bytes that it encodes, so each stage has a cache of its own.
            manifest, folder = stage.manifest, Location.of(cache or Path(scratch, f"cache-{number}"))
            summary = build_index(manifest.data, manifest.model.columns(), folder, strict=cache is not None)
            setting = DataContext(manifest, summary, {}, folder, Path(scratch))
            preparation = setting.preparation(choose_device("auto"))
            preparation.fetch_index()
            stages.append(_prepared(setting, preparation, processes) if cache else _checked(setting, preparation))
    return stages


def _prepared(setting: DataContext, preparation: Preparation, processes: int | None) -> list[str]:
    if not (plan := preparation.known_plan()):
        missing = preparation.missing()
        print(f"{setting.manifest.name}: {preparation.describe(missing)}", flush=True)
        _encode_in_parallel(setting, preparation, missing, processes, keep_features=True)
        plan = preparation.make_plan()
    return [*plan.notes, *plan.sizes]


def _checked(setting: DataContext, preparation: Preparation) -> list[str]:
    encoded = _encode_in_parallel(setting, preparation, preparation.missing(), None, keep_features=False)
    samples, plan = preparation.arrange(Tally.MOST_LISTED)
    return [*plan.notes, *plan.sizes, *preparation.describe_size(samples, encoded)]


def _encode_in_parallel(
    setting: DataContext, preparation: Preparation, missing: Missing, processes: int | None, *, keep_features: bool
) -> Counter[str]:
    rows = max(map(len, missing.values()), default=0)
    usual = torch.cuda.device_count() or min(8, len(os.sched_getaffinity(0)), rows // _ROWS_WORTH_A_PROCESS)
    workers = max(1, min(rows, processes or usual))
    loaders = setting.loader_processes(missing, choose_device("auto"), workers)
    if workers == 1:
        return preparation.encode(missing, 0, 1, keep_features=keep_features, loaders=loaders)
    shares = (partial(Preparation.encode, missing=missing, worker=n, workers=workers) for n in range(workers))
    work = [partial(share, keep_features=keep_features, loaders=loaders) for share in shares]
    return sum(_in_processes(setting, work), Counter())


def _over_all_rows(setting: DataContext, preparation: Preparation, work: Callable[[Preparation], T]) -> T:
    """This takes memory for each row, which a rank should not have to find beside its model."""
    return work(preparation) if setting.summary.rows <= _MOST_ROWS_IN_A_RANK else _in_processes(setting, [work])[0]


def _in_processes(setting: DataContext, shares: Sequence[Callable[[Preparation], T]]) -> list[T]:
    stored = {**vars(setting), "manifest": RunSpec(setting.manifest).dump()}
    with ProcessPoolExecutor(len(shares), multiprocessing.get_context("spawn"), _follow, (os.getpid(),)) as pool:
        futures = [pool.submit(_do_share, stored, work, number, len(shares)) for number, work in enumerate(shares)]
        return [future.result() for future in futures]


def _follow(parent: int) -> None:
    os.environ[PARENT_VARIABLE] = str(parent)
    die_with_parent()


def _do_share(stored: dict[str, Any], work: Callable[[Preparation], T], number: int, shares: int) -> T:
    set_process_defaults()
    torch.set_num_threads(max(1, torch.get_num_threads() // shares))
    setting = replace(DataContext(**stored), manifest=RunSpec.load(stored["manifest"]).manifest)
    return work(setting.preparation(choose_device("auto", number % max(1, torch.cuda.device_count()))))
