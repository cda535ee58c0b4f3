"""The report that `runner check --model` prints for a stage."""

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
from runner.models.precision import PrecisionPolicy
from runner.plugin import EMA_NETWORK, MAIN, Manifest
from runner.plugin.config.launch import size_in_bytes
from runner.train.memory.advice import settings_that_fit
from runner.train.memory.estimate import Estimator, compute_dtype, gib
from runner.train.memory.fitting import USABLE_FRACTION, DoesNotFit, fit_to_memory
from runner.train.optimizer import group_members


def describe(stage: RunSpec) -> list[str]:
    """Return the report's lines: parameter counts, the memory estimate, and settings that would make it fit."""
    estimator = Estimator()
    manifest, decisions = _resolve_auto(stage.manifest, estimator)
    if manifest.precision.fp8 is True:
        # The trace does not use FP8, so check here that some layer qualifies for it.
        with torch.device("meta"):
            MetaModel(manifest, MAIN, PrecisionPolicy("fp32", True, torch.device("cpu")), SequenceGroup())
    meta_models = [sizes.meta_model for name, sizes in estimator.trace(manifest).sizes.items() if name != EMA_NETWORK]
    estimate = estimator.estimate(manifest)
    lines = [
        *(line for meta_model in meta_models for line in _describe_parameters(manifest, meta_model)),
        *decisions,
        f"memory for each GPU, in {compute_dtype(manifest)}: {gib(estimate.peak)} at the peak",
        *(f"  {part}: {gib(size)}" for part, size in estimate.parts.items() if size),
        *(
            []
            if estimate.has_activations
            else ["  Activations are left out: this model does not implement largest_sample()."]
        ),
        *_describe_host_memory(manifest, estimate.offloaded),
    ]
    if (gpu := manifest.resources.gpu_memory) is None:
        return [*lines, "Set resources.gpu_memory to learn whether that fits."]
    budget = USABLE_FRACTION * size_in_bytes(gpu)
    limit = f"resources.gpu_memory = {gpu}, of which {USABLE_FRACTION:.0%} counts as usable"
    if estimate.peak <= budget:
        return [*lines, f"That fits {limit}."]
    settings, peak = settings_that_fit(RunSpec(manifest), estimator, budget)
    options = shlex.join(part for setting in dict.fromkeys(settings) for part in ("--set", setting))
    if peak <= budget:
        return [*lines, f"That exceeds {limit}.", f"It would fit, in {gib(peak)}, with: {options}"]
    best = f"The lowest peak is {gib(peak)}, with: {options}" if settings else "No setting lowers it."
    return [*lines, f"That exceeds {limit}. Use shorter samples, a smaller model or larger GPUs.", best]


def _describe_host_memory(manifest: Manifest, offloaded: float) -> list[str]:
    if not offloaded:
        return []
    on_node, limit = offloaded * manifest.parallel.processes_per_node, manifest.resources.memory
    lines = [f"host memory for the offloaded blocks: {gib(offloaded)} for each GPU, {gib(on_node)} on each node"]
    if limit and on_node > size_in_bytes(limit):
        lines.append(f"  That exceeds resources.memory = {limit}. Raise it, or lower train.offload_blocks.")
    return lines


def _resolve_auto(manifest: Manifest, estimator: Estimator) -> tuple[Manifest, list[str]]:
    """Return the manifest as "auto" resolves it for `resources.gpu_memory`, and lines that report the choice."""
    gpu, is_auto = manifest.resources.gpu_memory, manifest.train.micro_batch_is_auto
    if gpu:
        with contextlib.suppress(DoesNotFit):
            manifest = fit_to_memory(manifest, size_in_bytes(gpu), estimator=estimator)
            return manifest, [f"train.micro_batch would be {manifest.train.micro_batch}."] * is_auto
    if not is_auto:
        return manifest, []
    smallest = micro_batch_sizes(manifest)[0]
    return manifest.with_values("train", micro_batch=smallest), [f"With the smallest train.micro_batch, {smallest}:"]


def _describe_parameters(manifest: Manifest, meta_model: MetaModel) -> list[str]:
    buffers = meta_model.buffers()
    trained = of_network(
        meta_model.name, {key: meta for key, meta in meta_model.changing.items() if key not in buffers}
    )
    if meta_model.is_trained:
        group_members(meta_model.name, trained, manifest.trained_networks()[meta_model.name].optimizer)
    parts: Counter[str] = Counter()
    for path, meta in (of_network(meta_model.name, meta_model.frozen) | trained).items():
        parts[path.partition(".")[0]] += meta.numel()
    count, total = sum(meta.numel() for meta in trained.values()), parts.total()
    return [
        f"{meta_model.name}: {total:,} parameters, of which {count:,} train ({100 * count / total:.3g}%)",
        *(f"  {part}: {size:,}" for part, size in parts.items()),
    ]
