"""Resolves the "auto" settings that depend on the device. The rest of a worker sees only the resolved values."""

from __future__ import annotations

import os
from typing import Any

import psutil
import torch

from runner.distributed.world import World
from runner.errors import UserError
from runner.models.precision import PrecisionPolicy
from runner.parallel.config import FSDP
from runner.plugin import Manifest
from runner.plugin.config.launch import size_in_bytes


def decide(manifest: Manifest, precision: PrecisionPolicy, world: World, previous: int | None = None) -> Manifest:
    """Return the manifest with "auto" resolved. All ranks call this together.

    `previous` is the micro-batch size that "auto" chose at the run's last start.
    """
    manifest = manifest.with_values("precision", compute=precision.compute, fp8=precision.fp8)
    manifest = manifest.with_values("train", attention=_attention(manifest, world.device))
    if manifest.train.offload_blocks and world.device.type != "cuda":
        world.say("train.offload_blocks does nothing on a CPU, where all weights are in host memory.")
        manifest = manifest.with_values("train", offload_blocks=0.0, offload_activations=False)
    manifest = manifest.parallel.for_compute_dtype(manifest, precision.compute)
    if manifest.train.micro_batch_is_auto or _may_defer_reduction(manifest):
        # Importing the estimator takes a second.
        from runner.train.memory.fitting import fit_to_memory

        memory = min(world.gather(_device_memory(manifest, world)))
        tables = world.from_main(lambda: _decided_values(fit_to_memory(manifest, memory, previous)))
        for table, values in tables.items():
            manifest = manifest.with_values(table, **values)
    return manifest


def choices(manifest: Manifest, world: World) -> dict[str, Any]:
    """Return the settings of a resolved manifest that a start prints and records."""
    on_gpu, parallel = world.device.type == "cuda", manifest.parallel
    return {
        "device": torch.cuda.get_device_name(world.device) if on_gpu else "cpu",
        "processes": world.size,
        "threads": torch.get_num_threads(),
        "compute": manifest.precision.compute,
        "fp8": manifest.precision.fp8,
        "optimizer": manifest.optimizer.type,
        "strategy": parallel.type,
        "micro_batch": manifest.train.micro_batch,
        **({"tf32": manifest.precision.uses_tf32, "attention": manifest.train.attention} if on_gpu else {}),
        **(
            {"gather_dtype": parallel.gather_dtype, "reduce_every": "step" if parallel.defers else "micro_batch"}
            if isinstance(parallel, FSDP)
            else {}
        ),
    }


def _decided_values(manifest: Manifest) -> dict[str, dict[str, Any]]:
    parallel = {"reduce_every": manifest.parallel.reduce_every} if isinstance(manifest.parallel, FSDP) else {}
    return {"train": {"micro_batch": manifest.train.micro_batch}, "parallel": parallel}


def _attention(manifest: Manifest, device: torch.device) -> str:
    train = manifest.train
    if device.type != "cuda":
        return "flash"
    capability = torch.cuda.get_device_capability(device)
    if train.attention == "cudnn" and capability < (8, 0):
        raise UserError('train.attention is "cudnn", which this GPU does not support. Use "auto".')
    # The conditions under which torch itself would prefer cuDNN.
    suits_cudnn = capability >= (9, 0) and manifest.precision.compute != "fp32" and not train.deterministic
    # torch's own switch for cuDNN attention, which existing jobs may set instead of train.attention.
    if suits_cudnn and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") == "0":
        return "cudnn"
    if train.attention == "auto":
        return manifest.model.default_attention if suits_cudnn else "flash"
    return train.attention


def _may_defer_reduction(manifest: Manifest) -> bool:
    return isinstance(manifest.parallel, FSDP) and manifest.parallel.reduce_every == "auto"


def _device_memory(manifest: Manifest, world: World) -> int:
    """Return the bytes of memory available to one rank, capped by `[resources]`."""
    resources = manifest.resources
    if world.device.type == "cuda":
        sizes = [torch.cuda.get_device_properties(world.device).total_memory]
    else:
        node_sizes = [psutil.virtual_memory().total, *([size_in_bytes(resources.memory)] if resources.memory else [])]
        sizes = [size // world.local_size for size in node_sizes]
    return min([*sizes, *([size_in_bytes(resources.gpu_memory)] if resources.gpu_memory else [])])
