"""Readies a run's data: on its ranks at a start, and in processes of their own for `prepare` and `check --data`."""

from __future__ import annotations

import gc
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from runner.data.index import Summary
from runner.data.indexing import build_index
from runner.data.interfaces import Assets, Dataset
from runner.data.preparation import Missing, Preparation, describe_missing
from runner.data.samples import Samples
from runner.data.sources.roles import Tally
from runner.errors import RunnerError
from runner.manifest.runspec import RunSpec
from runner.manifest.schema import Manifest
from runner.parallel.world import World, choose_device
from runner.processes import PARENT_VARIABLE, die_with_parent
from runner.storage import Location

_ROWS_WORTH_A_PROCESS = 256


@dataclass(frozen=True)
class Setting:
    manifest: Manifest
    summary: Summary
    assets: Assets
    cache: Location
    scratch: Path

    def preparation(self, device: torch.device) -> Preparation:
        model, data = self.manifest.model, self.manifest.data
        recipe = model.row_encoder(data, self.assets, device)
        return Preparation(data, model.columns(), self.summary, recipe, self.cache, self.scratch)


def open_data(setting: Setting, world: World) -> tuple[Samples, Dataset]:
    """All ranks call this together."""
    preparation = setting.preparation(world.device)
    with world.without_timeout():
        if world.local_rank == 0:
            preparation.fetch_index()
    if (plan := world.from_main(preparation.known_plan)) is None:
        missing = world.from_main(preparation.missing)
        world.say(describe_missing(missing))
        with world.without_timeout():
            preparation.encode(missing, world.rank, world.size)
        plan = world.from_main(preparation.make_plan)
        # A new one has no encoder loaded.
        preparation = setting.preparation(world.device)
        if any(map(len, missing.values())):
            gc.collect()
            torch.cuda.empty_cache()
    with world.without_timeout():
        if world.local_rank == 0 and not preparation.fetch_plan(plan):
            raise RunnerError(f"The data's plan in {setting.cache} is damaged or gone. Starting again rebuilds it.")
    samples, survey = preparation.open(plan)
    dataset = preparation.recipe.dataset(samples, survey)
    world.say("\n".join([*plan.notes, *dataset.notes]))
    return samples, dataset


def prepare(spec: dict[str, Any], cache: str | None, processes: int | None) -> list[list[str]]:
    """For each stage, what its data holds. Without a cache this only checks, and keeps nothing."""
    stages = []
    with tempfile.TemporaryDirectory(prefix="runner-") as scratch:
        folder = Location.of(cache or Path(scratch, "cache"))
        for stage in RunSpec.load(spec).stages():
            manifest = stage.manifest
            summary = build_index(manifest.data, manifest.model.columns(), folder, strict=cache is not None)
            setting = Setting(manifest, summary, {}, folder, Path(scratch))
            preparation = setting.preparation(choose_device("auto"))
            preparation.fetch_index()
            if not (plan := cache and preparation.known_plan()):
                missing = preparation.missing()
                if cache:
                    print(f"{manifest.name}: {describe_missing(missing)}", flush=True)
                _encode_in_parallel(setting, preparation, missing, processes, keep_features=cache is not None)
                plan = preparation.make_plan() if cache else preparation.arrange(Tally.MOST_LISTED)[1]
            stages.append([*plan.notes, *plan.sizes])
    return stages


def _encode_in_parallel(
    setting: Setting, preparation: Preparation, missing: Missing, processes: int | None, *, keep_features: bool
) -> None:
    rows = max(map(len, missing.values()), default=0)
    usual = torch.cuda.device_count() or min(8, len(os.sched_getaffinity(0)), rows // _ROWS_WORTH_A_PROCESS)
    if (workers := min(rows, processes or usual)) <= 1:
        preparation.encode(missing, 0, 1, keep_features=keep_features)
        return
    os.environ[PARENT_VARIABLE] = str(os.getpid())
    stored = {**vars(setting), "manifest": RunSpec(setting.manifest).dump()}
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), die_with_parent) as pool:
        shares = [pool.submit(_encode_share, stored, missing, n, workers, keep_features) for n in range(workers)]
        for share in shares:
            share.result()


def _encode_share(stored: dict[str, Any], missing: Missing, worker: int, workers: int, keep_features: bool) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))
    setting = replace(Setting(**stored), manifest=RunSpec.load(stored["manifest"]).manifest)
    device = choose_device("auto", worker % max(1, torch.cuda.device_count()))
    setting.preparation(device).encode(missing, worker, workers, keep_features=keep_features)
