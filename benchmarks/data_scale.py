"""Measures indexing, preparation and seeking at millions of rows: python -m benchmarks.data_scale 1000000 10000000

The data is a CSV for the TTS recipe, with stored latents. Each row is a different pair out of about √n clips and √n
texts, so the per-row data has its full size while encoding stays short. Each figure is measured in a new process.
"""

from __future__ import annotations

import argparse
import math
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.full_size import in_new_process
from benchmarks.racing import TTS
from benchmarks.rows import peak_rss
from runner.data.index import Summary
from runner.data.indexing import build_index
from runner.data.order import Order
from runner.distributed.world import World
from runner.manifest.resolve import resolve
from runner.plugin import Manifest
from runner.storage import Location
from runner.train.data import DataContext, open_data
from runner.train.loader import Loader

ORDERS = {
    "shuffle": [],
    "window": ["data.order.type=window"],
    "curriculum": ["data.order.type=curriculum"],
    "shuffle in 4 buckets": ["data.buckets.lengths=[8, 12, 16]"],
}
STEPS_FOR_MEMORY = 100


def write_data(folder: Path, rows: int) -> None:
    side, generator = math.isqrt(rows - 1) + 1, np.random.default_rng(0)
    for clip in range(side):
        np.save(folder / f"{clip}.npy", generator.standard_normal((5 + clip % 16, 8), np.float32))
    with (folder / "metadata.csv").open("w") as table:
        table.write("latents,text\n")
        table.writelines(f"{row % side}.npy,this is the sentence number {row // side}\n" for row in range(rows))


def manifest_for(folder: Path, order: str) -> Manifest:
    settings = [f"data.uri={folder}", 'model.codec={type="precomputed", dim=8, frame_rate=10}', *ORDERS[order]]
    settings += ["train.steps=2000000", "train.global_batch=256", "train.micro_batch=64", "data.held_out=0.001"]
    return resolve(TTS, settings).manifest


def index(folder: Path) -> tuple[Summary, float]:
    """Build the index. Return its summary and the CPU seconds, which other load on the machine hardly affects."""
    manifest, began = manifest_for(folder, "shuffle"), time.process_time()
    summary = build_index(manifest.data, manifest.model.columns(), Location.of(folder / "cache"))
    return summary, time.process_time() - began


def start(folder: Path, summary: Summary, name: str, step: int | None) -> float:
    """Open the data as a rank does, and return the seconds from then until this step's batch is ready.

    If `step` is None, return the peak memory in GB of the helper process that prepared the data instead.
    """
    manifest, world = manifest_for(folder, name), World(torch.device("cpu"))
    data, dataset = open_data(DataContext(manifest, summary, {}, Location.of(folder / "cache"), folder), world)
    if step is None:
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    objective, began = manifest.objective.build(manifest), time.monotonic()
    order = Order(manifest.data, summary, data.training, data.groups, manifest.train, manifest.seed)
    loader = Loader(manifest, objective, dataset, order, data, world)
    loader[step - 1]
    seconds = time.monotonic() - began
    for later in range(step, step + STEPS_FOR_MEMORY):
        loader[later]
    return seconds


def _measured(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float, float]:
    torch.set_num_threads(1)
    sys.stdout = sys.stderr
    baseline, began = peak_rss(os.getpid()), time.monotonic()
    return work(*arguments), time.monotonic() - began, (peak_rss(os.getpid()) - baseline) / 1e9


def measured(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float, float]:
    """Run `work` in a new process. Return its result, the seconds, and the peak resident GB above the baseline.

    The memory includes mapped files.
    """
    return in_new_process(_measured, work, *arguments)


def report_starts(folder: Path, summary: Summary) -> None:
    for order in ORDERS:
        helper, seconds, memory = measured(start, folder, summary, order, None)
        (first, _, early), (late, _, later) = (measured(start, folder, summary, order, step) for step in (1, 10**6))
        print(
            f"  {order}: a first start {seconds:.1f} s, {memory:.2f} GB and a helper of {helper:.2f} GB; "
            f"then step 1 in {first:.2f} s and step 1,000,000 in {late:.2f} s, {max(early, later):.2f} GB",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", type=int, default=[10**6, 10**7])
    for rows in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as name:
            write_data(folder := Path(name), rows)
            (summary, seconds), _, memory = measured(index, folder)
            print(f"{rows:,} rows: indexing {seconds:.1f} CPU s, {memory:.2f} GB", flush=True)
            report_starts(folder, summary)


if __name__ == "__main__":
    main()
