"""What `runner check --model` says of a stage."""

from __future__ import annotations

import shlex
from collections import Counter

import torch

from runner.manifest.kinds import MAIN
from runner.manifest.placement import size_in_bytes
from runner.manifest.runspec import RunSpec
from runner.manifest.schema import Manifest
from runner.parallel.sequence import SequenceGroup
from runner.train.interfaces import EMA
from runner.train.memory.advice import settings_that_fit
from runner.train.memory.estimate import Estimator, compute_format
from runner.train.networks.blueprint import Blueprint
from runner.train.optimizer import group_members
from runner.train.precision import Formats
from runner.train.weights.start import of_network

USABLE = 0.9
"""The rest of a GPU goes to CUDA itself, to NCCL and to gaps between tensors."""


def describe(stage: RunSpec) -> list[str]:
    manifest, estimator = stage.manifest, Estimator()
    if manifest.precision.fp8 is True:
        with torch.device("meta"):
            Blueprint(manifest, MAIN, Formats("fp32", True, torch.device("cpu")), SequenceGroup())
    plans = [sizes.blueprint for name, sizes in estimator.trace(manifest).sizes.items() if name != EMA]
    estimate = estimator.estimate(manifest)
    lines = [
        *(line for plan in plans for line in _parameters(manifest, plan)),
        f"memory for each GPU, in {compute_format(manifest)}: {_gib(estimate.peak)} at the peak",
        *(f"  {part}: {_gib(size)}" for part, size in estimate.parts.items() if size),
        *([] if estimate.has_activations else ["  Activations are left out: this model gives no largest sample."]),
    ]
    if (gpu := manifest.resources.gpu_memory) is None:
        return [*lines, "Set resources.gpu_memory to learn whether that fits."]
    room = USABLE * size_in_bytes(gpu)
    verdict = f"resources.gpu_memory = {gpu}, of which {USABLE:.0%} counts as usable"
    if estimate.peak <= room:
        return [*lines, f"That fits {verdict}."]
    settings, peak = settings_that_fit(stage, estimator, room)
    options = shlex.join(part for setting in dict.fromkeys(settings) for part in ("--set", setting))
    if peak <= room:
        return [*lines, f"That exceeds {verdict}.", f"It would fit, in {_gib(peak)}, with: {options}"]
    least = f"The least is {_gib(peak)}, with: {options}" if settings else "No setting lowers it."
    return [*lines, f"That exceeds {verdict}. Use shorter samples, a smaller model or larger GPUs.", least]


def _parameters(manifest: Manifest, plan: Blueprint) -> list[str]:
    buffers = plan.buffers()
    trained = of_network(plan.name, {key: outline for key, outline in plan.changing.items() if key not in buffers})
    if plan.learns:
        group_members(plan.name, trained, manifest.trained_networks()[plan.name].optimizer)
    parts: Counter[str] = Counter()
    for path, outline in (of_network(plan.name, plan.frozen) | trained).items():
        parts[path.partition(".")[0]] += outline.numel()
    count = sum(outline.numel() for outline in trained.values())
    return [
        f"{plan.name}: {parts.total():,} parameters, of which {count:,} train ({100 * count / parts.total():.3g}%)",
        *(f"  {part}: {size:,}" for part, size in parts.items()),
    ]


def _gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
