"""One device's memory: a trace of the step, under the footprint of the run's strategy."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

from runner.models.meta_model import network_names
from runner.plugin import EMA_NETWORK, Footprint, Manifest, OptimizerSpec
from runner.storage import digest
from runner.train.memory.trace import Moment, Sizes, Trace, trace

_PROBE = 1 << 18


@dataclass(frozen=True)
class Estimate:
    """In bytes. The peak is below the sum where activations go as gradients come."""

    parts: dict[str, float]
    peak: float
    has_activations: bool


def gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def compute_format(manifest: Manifest) -> str:
    """This machine need not be the one that trains, so "auto" is decided by what the manifest asks for."""
    if manifest.precision.compute != "auto":
        return manifest.precision.compute
    device, resources = manifest.parallel.device, manifest.resources
    asks_for_gpu = resources.gpu_memory or resources.gpus not in (0, "auto")
    return "bf16" if device == "cuda" or (device == "auto" and asks_for_gpu) else "fp32"


class Estimator:
    """For variants of one stage. Tracing takes seconds, so it is repeated only for settings that bear on it."""

    def __init__(self) -> None:
        self._traces: dict[str, Trace] = {}

    def trace(self, manifest: Manifest) -> Trace:
        manifest = manifest.parallel.for_compute_dtype(manifest, compute_format(manifest))
        gathering = [manifest.parallel.footprint(name, trained=True).gather_dtype for name in network_names(manifest)]
        key = digest([manifest.train.dump(), manifest.precision.dump(), manifest.parallel.sequence, gathering])
        if key not in self._traces:
            self._traces[key] = trace(manifest, compute_format(manifest))
        return self._traces[key]

    def estimate(self, manifest: Manifest) -> Estimate:
        traced, trained = self.trace(manifest), manifest.trained_networks()
        accumulates = manifest.train.micro_batches > manifest.parallel.data_size
        parts = dict.fromkeys(("weights", "EMA", "optimiser", "gradients", "gathering"), 0.0)
        growing: dict[str, float] = {}
        passing = 0.0
        for name, sizes in traced.sizes.items():
            footprint, changing = manifest.parallel.footprint(name, trained=name in trained), sum(sizes.changing)
            borrows = name == EMA_NETWORK and footprint.gathers is None
            parts["EMA" if name == EMA_NETWORK else "weights"] += footprint.weights * (
                changing if borrows else sizes.weights
            )
            kept, briefly = _gathering(sizes, footprint) if sizes.called else (0, 0)
            parts["gathering"] += kept
            passing = max(passing, briefly)
            if name in trained:
                state = footprint.optimizer * _state_ratio(trained[name].optimizer)
                parts["optimiser"] += changing * (state + footprint.masters)
                parts["gradients"] += changing * (footprint.buffers + (footprint.accumulated if accumulates else 0))
                growing[name] = footprint.gradients
        parts["gathering"] += passing

        finished = {name: sum(traced.sizes[name].changing) for name in growing}
        moments = traced.moments or [Moment(0, finished)]
        peak = sum(parts.values()) + max(
            moment.activations + sum(growing[name] * size for name, size in moment.gradients.items() if not accumulates)
            for moment in moments
        )
        parts["gradients"] += 0 if accumulates else sum(growing[name] * size for name, size in finished.items())
        parts["activations"] = max(moment.activations for moment in moments)
        return Estimate(parts, peak, traced.moments is not None)


def _gathering(sizes: Sizes, footprint: Footprint) -> tuple[float, float]:
    """What is whole for all of a phase, and what is for a moment, while the next weights arrive and gradients leave."""
    if footprint.gathers is None:
        return 0, footprint.reduces * sizes.trained_in_block
    if footprint.gathers == "layer":
        return 0, sizes.layer + 2 * sizes.block + footprint.reduces * sizes.trained_in_block
    whole = sizes.gathered if footprint.gathers == "network" else sizes.outside_blocks
    return whole + sizes.trained_outside_blocks, 2 * sizes.block + footprint.reduces * sizes.trained_in_block


def _state_ratio(spec: OptimizerSpec) -> float:
    """The bytes of state for a byte of weights, from one real step on one matrix."""
    values = torch.zeros(_PROBE).view(512, -1)
    values.grad = torch.ones_like(values)
    optimizer = spec.build([{"params": [values], "lr": spec.lr, "weight_decay": 0.0}])
    optimizer.step()
    return sum(leaf.nbytes for leaf in tree_leaves(optimizer.state[values]) if torch.is_tensor(leaf)) / values.nbytes
