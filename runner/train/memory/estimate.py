"""Estimates one device's memory from a trace of a step and the footprint of the run's strategy."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

from runner.models.lora import stored_name
from runner.models.meta_model import network_names
from runner.models.offloading import RESIDENT_BLOCKS
from runner.plugin import EMA_NETWORK, Footprint, Manifest, OptimizerSpec
from runner.storage import digest
from runner.train.memory.trace import NetworkSizes, Snapshot, Trace, trace
from runner.train.optimizer import table_of

_PROBE_SHAPE = (32, 4096)
"""Few rows, because Muon's step multiplies matrices in bf16, which is slow on a CPU."""


@dataclass(frozen=True)
class Estimate:
    """Memory in bytes. The peak can be below the sum of the parts, since activations are freed as gradients appear."""

    parts: dict[str, float]
    peak: float
    has_activations: bool
    offloaded: float = 0
    """The pinned host memory that each rank needs for `train.offload_blocks`."""


def gib(size: float) -> str:
    """Format a number of bytes in GiB or MiB."""
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def compute_dtype(manifest: Manifest) -> str:
    """Return the compute dtype. "auto" follows what the manifest requests, since another machine may train."""
    if manifest.precision.compute != "auto":
        return manifest.precision.compute
    device, resources = manifest.parallel.device, manifest.resources
    asks_for_gpu = resources.gpu_memory or resources.gpus not in (0, "auto")
    return "bf16" if device == "cuda" or (device == "auto" and asks_for_gpu) else "fp32"


class Estimator:
    """Estimates variants of one stage. A trace takes seconds, so it is reused while the relevant settings are equal."""

    def __init__(self) -> None:
        self._traces: dict[str, Trace] = {}

    def trace(self, manifest: Manifest) -> Trace:
        manifest = manifest.parallel.for_compute_dtype(manifest, compute_dtype(manifest))
        if manifest.parallel.device == "cpu":
            manifest = manifest.with_values("train", offload_blocks=0.0)
        gathering = [manifest.parallel.footprint(name, trained=True).gather_dtype for name in network_names(manifest)]
        key = digest([manifest.train.dump(), manifest.precision.dump(), manifest.parallel.sequence, gathering])
        if key not in self._traces:
            self._traces[key] = trace(manifest, compute_dtype(manifest))
        return self._traces[key]

    def estimate(self, manifest: Manifest) -> Estimate:
        traced, trained = self.trace(manifest), manifest.trained_networks()
        accumulates = manifest.train.micro_batches > manifest.parallel.data_size
        parts = dict.fromkeys(("weights", "EMA", "optimizer", "gradients", "gathering", "prefetching"), 0.0)
        gradient_factors: dict[str, float] = {}
        max_transient = offloaded = 0.0
        for name, sizes in traced.sizes.items():
            footprint, trained_bytes = manifest.parallel.footprint(name, trained=name in trained), sum(sizes.trained)
            shares_frozen = name == EMA_NETWORK and footprint.gathers is None
            parts["EMA" if name == EMA_NETWORK else "weights"] += footprint.weights * (
                trained_bytes if shares_frozen else sizes.weights - sum(sizes.offloaded)
            )
            offloaded += sizes.saved_on_host
            if not shares_frozen:
                offloaded += sum(sizes.offloaded)
                parts["prefetching"] += sum(sorted(sizes.offloaded)[-RESIDENT_BLOCKS:])
            persistent, transient = _gathered_bytes(sizes, footprint) if sizes.called else (0, 0)
            parts["gathering"] += persistent
            max_transient = max(max_transient, transient)
            if name in trained:
                state = _state_bytes(trained[name].optimizer, sizes)
                parts["optimizer"] += footprint.optimizer * state + footprint.masters * trained_bytes
                parts["gradients"] += trained_bytes * (
                    footprint.buffers + (footprint.accumulated if accumulates else 0)
                )
                gradient_factors[name] = footprint.gradients
        parts["gathering"] += max_transient

        gradient_bytes = {name: sum(traced.sizes[name].trained) for name in gradient_factors}
        snapshots = traced.snapshots or [Snapshot(0, gradient_bytes)]
        peak = sum(parts.values()) + max(
            snapshot.activations
            + sum(gradient_factors[name] * size for name, size in snapshot.gradients.items() if not accumulates)
            for snapshot in snapshots
        )
        parts["gradients"] += (
            0 if accumulates else sum(gradient_factors[name] * size for name, size in gradient_bytes.items())
        )
        parts["activations"] = max(snapshot.activations for snapshot in snapshots)
        return Estimate(parts, peak, traced.snapshots is not None, offloaded)


def _state_bytes(spec: OptimizerSpec, sizes: NetworkSizes) -> float:
    """Return the size of a network's unsharded optimizer state."""
    meta_model = sizes.meta_model
    trained = {
        p: values for p, values in meta_model.network.named_parameters() if meta_model.key(p) in meta_model.changing
    }
    names = {path: stored_name(path) for path in trained}
    fallback = spec.fallback_parameters(table_of(meta_model.name), meta_model.network, names)
    fallback_bytes = sum(values.nbytes for path, values in trained.items() if names[path] in fallback)
    size = (sum(sizes.trained) - fallback_bytes) * _state_ratio(spec)
    return size + (fallback_bytes and fallback_bytes * _state_ratio(spec, fallback=True))


def _gathered_bytes(sizes: NetworkSizes, footprint: Footprint) -> tuple[float, float]:
    """Return the bytes of unsharded tensors, as a pair.

    The first is held for a whole phase. The second is held briefly, while the next block's weights are gathered and the
    last block's gradients are reduced.
    """
    if footprint.gathers is None:
        return 0, footprint.reduces * sizes.trained_in_block
    if footprint.gathers == "layer":
        return 0, sizes.layer + 2 * sizes.block + footprint.reduces * sizes.trained_in_block
    unsharded = sizes.gathered if footprint.gathers == "network" else sizes.outside_blocks
    return unsharded + sizes.trained_outside_blocks, 2 * sizes.block + footprint.reduces * sizes.trained_in_block


def _state_ratio(spec: OptimizerSpec, **marks: bool) -> float:
    """Return the bytes of optimizer state per byte of weights, measured with a real step on one matrix."""
    # Prodigy keeps no copy of weights that are all zero.
    values = torch.ones(_PROBE_SHAPE)
    values.grad = torch.ones_like(values)
    optimizer = spec.build([{"params": [values], "lr": spec.lr, "weight_decay": 0.0, **marks}])
    optimizer.step()
    return sum(leaf.nbytes for leaf in tree_leaves(optimizer.state[values]) if torch.is_tensor(leaf)) / values.nbytes
