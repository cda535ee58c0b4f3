"""Decides the settings that are "auto" and depend on the device. The rest of a worker sees only the results."""

from __future__ import annotations

import os
from typing import Any

import psutil
import torch

from runner.distributed.world import World
from runner.errors import UserError
from runner.parallel.config import FSDP
from runner.plugin import Manifest
from runner.plugin.config.launch import size_in_bytes
from runner.train.precision import PrecisionPolicy


def decide(manifest: Manifest, formats: PrecisionPolicy, world: World, previous: int | None = None) -> Manifest:
    """All ranks call this together. `previous` is the micro-batch that "auto" chose at the run's last start."""
    manifest = manifest.with_values("precision", compute=formats.compute, fp8=formats.fp8)
    manifest = manifest.with_values("train", attention=_attention(manifest, world.device))
    manifest = manifest.parallel.for_compute_dtype(manifest, formats.compute)
    if manifest.train.micro_batch_is_auto or _may_defer_reduction(manifest):
        # Importing the estimator takes a second.
        from runner.train.memory.fitting import fitted

        memory = min(world.gather(_device_memory(manifest, world)))
        tables = world.from_main(lambda: _decided_values(fitted(manifest, memory, previous)))
        for table, values in tables.items():
            manifest = manifest.with_values(table, **values)
    return manifest


def choices(manifest: Manifest, world: World) -> dict[str, Any]:
    """What a start prints and records, from a decided manifest."""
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
        raise UserError('train.attention is "cudnn", which this GPU lacks. Use "auto".')
    # Where torch itself would prefer cuDNN.
    suits_cudnn = capability >= (9, 0) and manifest.precision.compute != "fp32" and not train.deterministic
    # torch's own switch, with which runs asked for cuDNN before there was a setting.
    if suits_cudnn and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") == "0":
        return "cudnn"
    if train.attention == "auto":
        return manifest.model.default_attention if suits_cudnn else "flash"
    return train.attention


def _may_defer_reduction(manifest: Manifest) -> bool:
    return isinstance(manifest.parallel, FSDP) and manifest.parallel.reduce_every == "auto"


def _device_memory(manifest: Manifest, world: World) -> int:
    """The bytes that one rank has, or fewer if `[resources]` says so."""
    resources = manifest.resources
    if world.device.type == "cuda":
        found = [torch.cuda.get_device_properties(world.device).total_memory]
    else:
        of_node = [psutil.virtual_memory().total, *([size_in_bytes(resources.memory)] if resources.memory else [])]
        found = [size // world.local_size for size in of_node]
    return min([*found, *([size_in_bytes(resources.gpu_memory)] if resources.gpu_memory else [])])
