"""What `runner check --model` says of a stage."""

from __future__ import annotations

import contextlib
import shlex
from collections import Counter

import torch

from runner.checkpoint.init_weights import of_network
from runner.distributed.sequence import SequenceGroup
from runner.manifest.runspec import RunSpec
from runner.manifest.validate import micro_batch_sizes
from runner.models.meta_model import MetaModel
from runner.plugin import EMA_NETWORK, MAIN, Manifest
from runner.plugin.config.launch import size_in_bytes
from runner.train.memory.advice import settings_that_fit
from runner.train.memory.estimate import Estimator, compute_format, gib
from runner.train.memory.fitting import USABLE, DoesNotFit, fitted
from runner.train.optimizer import group_members
from runner.train.precision import PrecisionPolicy


def describe(stage: RunSpec) -> list[str]:
    estimator = Estimator()
    manifest, decisions = _decided(stage.manifest, estimator)
    if manifest.precision.fp8 is True:
        with torch.device("meta"):
            MetaModel(manifest, MAIN, PrecisionPolicy("fp32", True, torch.device("cpu")), SequenceGroup())
    plans = [sizes.meta_model for name, sizes in estimator.trace(manifest).sizes.items() if name != EMA_NETWORK]
    estimate = estimator.estimate(manifest)
    lines = [
        *(line for plan in plans for line in _parameters(manifest, plan)),
        *decisions,
        f"memory for each GPU, in {compute_format(manifest)}: {gib(estimate.peak)} at the peak",
        *(f"  {part}: {gib(size)}" for part, size in estimate.parts.items() if size),
        *([] if estimate.has_activations else ["  Activations are left out: this model gives no largest sample."]),
    ]
    if (gpu := manifest.resources.gpu_memory) is None:
        return [*lines, "Set resources.gpu_memory to learn whether that fits."]
    room = USABLE * size_in_bytes(gpu)
    verdict = f"resources.gpu_memory = {gpu}, of which {USABLE:.0%} counts as usable"
    if estimate.peak <= room:
        return [*lines, f"That fits {verdict}."]
    settings, peak = settings_that_fit(RunSpec(manifest), estimator, room)
    options = shlex.join(part for setting in dict.fromkeys(settings) for part in ("--set", setting))
    if peak <= room:
        return [*lines, f"That exceeds {verdict}.", f"It would fit, in {gib(peak)}, with: {options}"]
    least = f"The least is {gib(peak)}, with: {options}" if settings else "No setting lowers it."
    return [*lines, f"That exceeds {verdict}. Use shorter samples, a smaller model or larger GPUs.", least]


def _decided(manifest: Manifest, estimator: Estimator) -> tuple[Manifest, list[str]]:
    """With what "auto" would choose on a GPU of `resources.gpu_memory`, and lines that say so."""
    gpu, is_auto = manifest.resources.gpu_memory, manifest.train.micro_batch_is_auto
    if gpu:
        with contextlib.suppress(DoesNotFit):
            manifest = fitted(manifest, size_in_bytes(gpu), estimator=estimator)
            return manifest, [f"train.micro_batch would be {manifest.train.micro_batch}."] * is_auto
    if not is_auto:
        return manifest, []
    smallest = micro_batch_sizes(manifest)[0]
    return manifest.with_values("train", micro_batch=smallest), [f"With the smallest train.micro_batch, {smallest}:"]


def _parameters(manifest: Manifest, plan: MetaModel) -> list[str]:
    buffers = plan.buffers()
    trained = of_network(plan.name, {key: meta for key, meta in plan.changing.items() if key not in buffers})
    if plan.learns:
        group_members(plan.name, trained, manifest.trained_networks()[plan.name].optimizer)
    parts: Counter[str] = Counter()
    for path, meta in (of_network(plan.name, plan.frozen) | trained).items():
        parts[path.partition(".")[0]] += meta.numel()
    count = sum(meta.numel() for meta in trained.values())
    return [
        f"{plan.name}: {parts.total():,} parameters, of which {count:,} train ({100 * count / parts.total():.3g}%)",
        *(f"  {part}: {size:,}" for part, size in parts.items()),
    ]
