"""Fits the "auto" settings to a device's memory: the micro-batch size, and how often FSDP reduces gradients."""

from __future__ import annotations

import bisect

from runner.errors import UserError
from runner.manifest.validate import micro_batch_sizes
from runner.parallel.config import FSDP
from runner.plugin import Manifest
from runner.train.memory.estimate import Estimator, gib

USABLE_FRACTION = 0.9
"""The rest of a GPU's memory goes to the CUDA context, to NCCL and to fragmentation."""
_USABLE_FRACTION_FOR_DEFERRING = 0.8
"""Reducing once per step only saves traffic, so it also leaves a margin for the estimate's error."""


class DoesNotFit(UserError):
    """Not even the smallest micro-batch fits."""


def fit_to_memory(
    manifest: Manifest, memory: int, previous: int | None = None, estimator: Estimator | None = None
) -> Manifest:
    """Return the manifest with both settings resolved for devices with `memory` bytes."""
    estimator = estimator or Estimator()
    if manifest.train.micro_batch_is_auto:
        manifest = manifest.with_values("train", micro_batch=_micro_batch(manifest, memory, previous, estimator))
    if isinstance(manifest.parallel, FSDP) and manifest.parallel.reduce_every == "auto":
        deferring = manifest.with_values("parallel", reduce_every="step")
        saves_traffic = manifest.train.micro_batches > manifest.parallel.data_size and manifest.parallel.world_size > 1
        if saves_traffic and not manifest.parallel.offload and _surely_fits(deferring, memory, estimator):
            return deferring
    return manifest


def _micro_batch(manifest: Manifest, memory: int, previous: int | None, estimator: Estimator) -> int:
    def peak(size: int) -> float:
        return estimator.estimate(manifest.with_values("train", micro_batch=size)).peak

    sizes, budget = micro_batch_sizes(manifest), USABLE_FRACTION * memory
    # Random draws that a micro-batch makes jointly depend on its size, so an exact resume needs the previous size.
    for size in (previous, sizes[-1]):
        if size in sizes and peak(size) <= budget:
            return size
    if fitting := bisect.bisect_right(sizes, budget, key=peak):
        return sizes[fitting - 1]
    raise DoesNotFit(
        f'train.micro_batch is "auto", but even {sizes[0]} needs {gib(peak(sizes[0]))}, and {gib(budget)} is usable. '
        "runner check --model, with resources.gpu_memory set, names settings that would fit."
    )


def _surely_fits(manifest: Manifest, memory: int, estimator: Estimator) -> bool:
    if not manifest.model.has_largest_sample:
        return False
    try:
        estimate = estimator.estimate(manifest)
    except Exception as error:  # A plugin's objective may do something that fake tensors do not support.
        print(f"FSDP reduces after every micro-batch, since this model's memory cannot be estimated: {error!r}")
        return False
    return estimate.has_activations and estimate.peak <= _USABLE_FRACTION_FOR_DEFERRING * memory
