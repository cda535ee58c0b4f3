"""Evaluates a stored checkpoint in one process, for `runner eval`."""

from __future__ import annotations

import math
import tempfile
from pathlib import Path
from typing import Any

from runner.checkpoint.frozen import frozen_weights
from runner.checkpoint.init_weights import choose_ema_or_live
from runner.checkpoint.load import TrainedWeights
from runner.checkpoint.shard_files import CheckpointReader
from runner.data.index import Summary
from runner.data.order import Order
from runner.distributed.devices import choose_device
from runner.distributed.world import World
from runner.errors import UserError
from runner.hub.assets import RunAssets
from runner.manifest.runspec import RunSpec
from runner.models.helper_adapter import attach_helper
from runner.models.meta_model import build_meta_models
from runner.models.precision import PrecisionPolicy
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
from runner.train.precision import LossScaler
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
    """Evaluate a checkpoint on the spec's held-out rows, or on all of its rows.

    If `out` is given, the generated samples that the metrics are computed on are written there.
    """
    stored = Run(Location.of(run))
    checkpoint, requested = stored.checkpoint(step), RunSpec.load(spec).manifest
    which = choose_ema_or_live(checkpoint, weights)
    world = World(choose_device("cpu" if requested.parallel.device == "cpu" else "auto"))
    precision = PrecisionPolicy.choose(requested.precision, world.device)
    previous = stored.last_written("choices").get("auto_micro_batch")
    manifest = auto.decide(_for_one_process(requested, stored), precision, world, previous)
    configure_torch(manifest)
    with tempfile.TemporaryDirectory(prefix="runner-") as scratch:
        assets = RunAssets(checkpoint.state()["assets"], stored.folder)
        context = DataContext(
            manifest=manifest,
            summary=Summary.load(summary),
            assets=assets,
            cache=Location.of(cache),
            scratch=Path(scratch),
        )
        with nondeterministic_allowed():
            data, dataset = open_data(context, world, for_training=False)
        if all_rows:
            data.held_out, data.held_out_groups = data.training, data.groups
        if not len(data.held_out):
            raise UserError(f"None of the held-out rows of {stored.id} is usable. Name other data with --data.")
        order = Order(manifest.data, context.summary, data.training, data.groups, manifest.train, manifest.seed)
        objective = manifest.objective.build(manifest)
        loader = Loader(manifest=manifest, objective=objective, dataset=dataset, order=order, data=data, world=world)
        with nondeterministic_allowed():
            sample_evaluation = SampleEvaluation(loader, assets) if manifest.eval and manifest.eval.metrics else None

        meta_models, frozen = build_meta_models(manifest, precision, world.sequence), frozen_weights(stored, checkpoint)
        attach_helper(meta_models, frozen)
        networks = ModelSet(manifest=manifest, meta_models=meta_models, frozen_weights=frozen, world=world)
        networks.load(
            TrainedWeights(weights=CheckpointReader(checkpoint, "weights"), ema=CheckpointReader(checkpoint, "ema"))
        )
        networks.set_training_mode(False)
        loop = Loop(
            seed=manifest.seed,
            objective=objective,
            networks=networks,
            loader=loader,
            precision=precision,
            loss_scaler=LossScaler(precision, manifest.train),
            world=world,
            meter=Meter(world.device),
            steps_done=step,
        )
        scores = evaluate(loop, use_ema=which == "ema", interrupted=lambda: False) or {}
        if sample_evaluation:
            print(f"Generating and scoring {sample_evaluation.count} samples.", flush=True)
            folder = Output.at(out, stored.cache) if out else None
            scores |= sample_evaluation.run(loop, EMA_NETWORK if which == "ema" else MAIN, lambda: False, folder)
    metrics = {key.removeprefix("eval/"): value if math.isfinite(value) else None for key, value in scores.items()}
    counts = {"rows": len(data.held_out), **({"samples": sample_evaluation.count} if sample_evaluation else {})}
    return {"step": step, "weights": which, **counts, "metrics": metrics}


def _for_one_process(manifest: Manifest, run: Run) -> Manifest:
    # An objective may depend on the run's number of steps, so fix it, whatever the size of the evaluated data.
    steps = manifest.train.steps or run.last_written("progress").get("steps")
    manifest = manifest.with_values("train", compile=False, steps=steps)
    return manifest.model_copy(update={"parallel": ParallelSpec.of()})
