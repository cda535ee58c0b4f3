"""Measure each recipe's useful samples per second against a plain loop that works like its original script."""

from __future__ import annotations

import random
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks import racing
from runner.runs.store import Store

_NAMES = ("tts", "hunyuan", "pyramid", "multiview", "next_scale")
_MODES = {"eager": (), "compiled": ("train.compile=true",)}
_ratios: dict[str, list[float]] = {mode: [] for mode in _MODES}


def _speed(name: str, folder: Path) -> Iterator[str]:
    import torch

    from benchmarks import shrunk
    from benchmarks.parts import opened_data
    from runner.data.index import Summary
    from runner.data.order import Order

    random.seed(0)
    torch.manual_seed(0)
    path, settings = getattr(shrunk, name)(folder)
    settings += [*racing.ENDLESS, "log.every=1", "unset=sample"]
    original = [sys.executable, "-m", "benchmarks.baselines.originals", name, path, *settings]
    launches = [racing.launch(path, folder, *settings, *extra) for extra in _MODES.values()]
    # Only the TTS script compiles its network. The other four have their eager loop as the baseline of both modes.
    baselines = [original, [*original, *_MODES["compiled"]]] if name == "tts" else [original]
    times = racing.seconds_per_step([*launches, *baselines], warm_up=20, seconds=25)
    our_times, their_times = times[: len(launches)], (times[len(launches)], times[-1])

    attempt = Store(folder / "runs").runs()[0].latest()
    manifest, summary = attempt.spec.manifest, Summary.load(attempt.read("index"))
    samples, batch = opened_data(manifest, folder)[0], manifest.train.global_batch
    order = Order(manifest.data, summary, samples.training, samples.groups, manifest.train, manifest.seed)
    # Samples that are repeated only to fill a bucket's last batch do not count as useful.
    useful = batch - order.padding / order.steps_per_epoch
    for (mode, ratios), ours, theirs in zip(_ratios.items(), our_times, their_times, strict=True):
        ratios.append(ratio := (useful / ours) / (batch / theirs))
        rates = f"{useful / ours:.2f} against {batch / theirs:.2f}"
        yield f"Useful samples per second, {name}, {mode}: {ratio:.2f} ({rates})"
        if len(ratios) == len(_NAMES):
            yield f"Useful samples per second, geometric mean, {mode}: {statistics.geometric_mean(ratios):.2f}"


ROWS: dict[str, Callable[[Path], Iterator[str]]] = {name: partial(_speed, name) for name in _NAMES}
