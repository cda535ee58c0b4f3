"""Scores a stored checkpoint in one process, for `runner eval`."""

from __future__ import annotations

import math
import tempfile
from pathlib import Path
from typing import Any

from runner.checkpoint.frozen import frozen_weights
from runner.checkpoint.init_weights import chosen_weights
from runner.checkpoint.shard_files import CheckpointReader
from runner.data.index import Summary
from runner.data.order import Order
from runner.distributed.devices import choose_device
from runner.distributed.world import World
from runner.errors import UserError
from runner.hub.assets import RunAssets
from runner.manifest.runspec import RunSpec
from runner.plugin import EMA_NETWORK, MAIN, Manifest, ParallelSpec
from runner.runs.outputs import Output
from runner.runs.run import Run
from runner.storage import Location
from runner.train import auto
from runner.train.data import DataContext, open_data
from runner.train.evaluation import evaluate
from runner.train.kernels import configure_torch, nondeterministic_allowed
from runner.train.loader import Loader
from runner.train.loop import Loop
from runner.train.meter import Meter
from runner.train.model_set import ModelSet
from runner.train.precision import LossScaler, PrecisionPolicy
from runner.train.sample_metrics import SampleEvaluation


def score(
    run: str,
    step: int,
    spec: dict[str, Any],
    summary: dict[str, Any],
    cache: str,
    weights: str,
    all_rows: bool,
    out: str | None = None,
) -> dict[str, Any]:
    """On the spec's held-out rows, or on all of its rows. `out` gets the samples that metrics are computed on."""
    stored = Run(Location.of(run))
    checkpoint, stated = stored.checkpoint(step), RunSpec.load(spec).manifest
    which = chosen_weights(checkpoint, weights)
    world = World(choose_device("cpu" if stated.parallel.device == "cpu" else "auto"))
    formats = PrecisionPolicy.choose(stated.precision, world.device)
    previous = stored.last_written("choices").get("auto_micro_batch")
    manifest = auto.decide(_for_one_process(stated, stored), formats, world, previous)
    configure_torch(manifest)
    with tempfile.TemporaryDirectory(prefix="runner-") as scratch:
        assets = RunAssets(checkpoint.state()["assets"], stored.folder)
        setting = DataContext(manifest, Summary.load(summary), assets, Location.of(cache), Path(scratch))
        with nondeterministic_allowed():
            samples, dataset = open_data(setting, world, for_training=False)
        if all_rows:
            samples.held_out, samples.held_out_groups = samples.training, samples.groups
        if not len(samples.held_out):
            raise UserError(f"None of the held-out rows of {stored.id} is usable. Name other data with --data.")
        order = Order(manifest.data, setting.summary, samples.training, samples.groups, manifest.train, manifest.seed)
        loader = Loader(manifest, manifest.objective.build(manifest), dataset, order, samples, world)
        with nondeterministic_allowed():
            on_samples = SampleEvaluation(loader, assets) if manifest.eval and manifest.eval.metrics else None

        networks = ModelSet(manifest, formats, world)
        networks.place(frozen_weights(stored, checkpoint))
        networks.load(CheckpointReader(checkpoint, "weights"), CheckpointReader(checkpoint, "ema"))
        networks.set_training_mode(False)
        loss_scaler, meter = LossScaler(formats, manifest.train), Meter(world.device)
        loop = Loop(manifest.seed, loader.objective, networks, loader, formats, loss_scaler, world, meter, done=step)
        found = evaluate(loop, use_ema=which == "ema", interrupted=lambda: False) or {}
        if on_samples:
            print(f"Generating and scoring {on_samples.count} samples.", flush=True)
            folder = Output.at(out, stored.cache) if out else None
            found |= on_samples.run(loop, EMA_NETWORK if which == "ema" else MAIN, lambda: False, folder)
    metrics = {key.removeprefix("eval/"): value if math.isfinite(value) else None for key, value in found.items()}
    counts = {"rows": len(samples.held_out), **({"samples": on_samples.count} if on_samples else {})}
    return {"step": step, "weights": which, **counts, "metrics": metrics}


def _for_one_process(manifest: Manifest, run: Run) -> Manifest:
    # An objective may depend on the run's length, which must not follow the data that is scored.
    steps = manifest.train.steps or run.last_written("progress").get("steps")
    manifest = manifest.with_values("train", compile=False, steps=steps)
    return manifest.model_copy(update={"parallel": ParallelSpec.of()})
