"""Encodes a run's data into the feature cache and opens it.

At the start of a run the ranks do this. `runner prepare` and `runner check --data` use processes of their own.
"""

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

_MIN_ROWS_PER_PROCESS = 256
_MIN_ROWS_PER_LOADER, _MAX_LOADERS = 8, 8
_MOST_ROWS_IN_A_RANK = 500_000


@dataclass(frozen=True)
class DataContext:
    """What is needed to prepare one stage's data, on any device or in another process."""

    manifest: Manifest
    summary: Summary
    assets: Assets
    cache: Location
    scratch: Path

    def preparation(self, device: torch.device) -> Preparation:
        model, data = self.manifest.model, self.manifest.data
        data_module = model.data_module(data, self.assets, device)
        return Preparation(data, model.columns(), self.summary, data_module, self.cache, self.scratch, model.buckets_by)

    def loader_processes(self, missing: Missing, device: torch.device, encoding_processes: int) -> int:
        """Return how many processes decode files for each encoding process: `data.workers`, or what the cores allow."""
        rows, cores = max(map(len, missing.values()), default=0) // encoding_processes, len(os.sched_getaffinity(0))
        if device.type == "cuda":
            default = min(_MAX_LOADERS, cores // torch.cuda.device_count(), rows // _MIN_ROWS_PER_LOADER)
        else:
            default = int(cores > encoding_processes and rows >= _MIN_ROWS_PER_PROCESS)
        return min(rows, self.manifest.data.workers or default)


def open_data(
    context: DataContext,
    world: World,
    record: Callable[[dict[str, Any]], None] | None = None,
    *,
    for_training: bool = True,
) -> tuple[IndexedData, Dataset]:
    """Encode the rows that the cache lacks, and return the prepared data and the recipe's dataset.

    All ranks call this together. `record` is told which cache entries the run uses: first the encoders' features, then
    also the plan.
    """
    preparation = context.preparation(world.device)
    if record:
        record(preparation.cache_use(planned=False))
    with world.without_timeout():
        if world.local_rank == 0:
            preparation.fetch_index()
    if (plan := world.from_main(preparation.known_plan)) is None:
        missing = world.from_main(lambda: _over_all_rows(context, preparation, Preparation.missing))
        world.say(preparation.describe(missing))
        with world.without_timeout():
            loaders = context.loader_processes(missing, world.device, world.size)
            preparation.encode(missing, world.rank, world.size, loaders=loaders)
        plan = world.from_main(lambda: _over_all_rows(context, preparation, Preparation.make_plan))
        # Replace the preparation with one that has no encoder loaded, to free the device's memory.
        preparation = context.preparation(world.device)
        if any(map(len, missing.values())):
            gc.collect()
            torch.cuda.empty_cache()
    with world.without_timeout():
        if world.local_rank == 0 and not preparation.fetch_plan(plan):
            raise RunnerError(f"The data's plan in {context.cache} is corrupt or missing. Starting again rebuilds it.")
    if record:
        record(preparation.cache_use(planned=True))
    data, stats = preparation.open(plan)
    dataset = preparation.recipe.dataset(data, stats)
    # The first note gives the number of training rows.
    if notes := [*plan.notes[0 if for_training else 1 :], *dataset.notes]:
        world.say("\n".join(notes))
    return data, dataset


def prepare(spec: dict[str, Any], cache: str | None, processes: int | None) -> list[list[str]]:
    """Fill the feature cache for every stage, and return lines that describe each stage's data.

    Without a cache, this only checks the data and keeps nothing.
    """
    stages = []
    with tempfile.TemporaryDirectory(prefix="runner-") as scratch:
        for number, stage in enumerate(RunSpec.load(spec).stages()):
            # A check measures the bytes that it encodes, so each stage gets an empty cache of its own.
            manifest, folder = stage.manifest, Location.of(cache or Path(scratch, f"cache-{number}"))
            summary = build_index(manifest.data, manifest.model.columns(), folder, strict=cache is not None)
            context = DataContext(manifest, summary, {}, folder, Path(scratch))
            preparation = context.preparation(choose_device("auto"))
            preparation.fetch_index()
            stages.append(
                _prepare_stage(context, preparation, processes) if cache else _check_stage(context, preparation)
            )
    return stages


def _prepare_stage(context: DataContext, preparation: Preparation, processes: int | None) -> list[str]:
    if not (plan := preparation.known_plan()):
        missing = preparation.missing()
        print(f"{context.manifest.name}: {preparation.describe(missing)}", flush=True)
        _encode_in_parallel(context, preparation, missing, processes, keep_features=True)
        plan = preparation.make_plan()
    return [*plan.notes, *plan.sizes]


def _check_stage(context: DataContext, preparation: Preparation) -> list[str]:
    encoded = _encode_in_parallel(context, preparation, preparation.missing(), None, keep_features=False)
    data, plan = preparation.arrange(Tally.MOST_LISTED)
    return [*plan.notes, *plan.sizes, *preparation.describe_size(data, encoded)]


def _encode_in_parallel(
    context: DataContext, preparation: Preparation, missing: Missing, processes: int | None, *, keep_features: bool
) -> Counter[str]:
    rows = max(map(len, missing.values()), default=0)
    default = torch.cuda.device_count() or min(8, len(os.sched_getaffinity(0)), rows // _MIN_ROWS_PER_PROCESS)
    workers = max(1, min(rows, processes or default))
    loaders = context.loader_processes(missing, choose_device("auto"), workers)
    if workers == 1:
        return preparation.encode(missing, 0, 1, keep_features=keep_features, loaders=loaders)
    encode = partial(Preparation.encode, missing=missing, workers=workers, keep_features=keep_features, loaders=loaders)
    return sum(_in_processes(context, [partial(encode, worker=n) for n in range(workers)]), Counter())


def _over_all_rows(context: DataContext, preparation: Preparation, job: Callable[[Preparation], T]) -> T:
    """Run a job whose memory grows with the number of rows.

    For a large dataset it runs in a separate process, so that the rank's memory stays free for the model.
    """
    return job(preparation) if context.summary.rows <= _MOST_ROWS_IN_A_RANK else _in_processes(context, [job])[0]


def _in_processes(context: DataContext, jobs: Sequence[Callable[[Preparation], T]]) -> list[T]:
    """Run each job in a spawned process, and return their results."""
    stored = {**vars(context), "manifest": RunSpec(context.manifest).dump()}
    with ProcessPoolExecutor(
        len(jobs), multiprocessing.get_context("spawn"), _exit_with_parent, (os.getpid(),)
    ) as pool:
        futures = [pool.submit(_run_job, stored, job, number, len(jobs)) for number, job in enumerate(jobs)]
        return [future.result() for future in futures]


def _exit_with_parent(parent: int) -> None:
    os.environ[PARENT_VARIABLE] = str(parent)
    die_with_parent()


def _run_job(stored: dict[str, Any], job: Callable[[Preparation], T], number: int, processes: int) -> T:
    set_process_defaults()
    torch.set_num_threads(max(1, torch.get_num_threads() // processes))
    context = replace(DataContext(**stored), manifest=RunSpec.load(stored["manifest"]).manifest)
    return job(context.preparation(choose_device("auto", number % max(1, torch.cuda.device_count()))))
