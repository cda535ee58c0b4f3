"""Searches for settings under which a run that is too large for its GPU would fit."""

from __future__ import annotations

import json
from collections.abc import Iterator

from runner.errors import UserError
from runner.manifest.resolve import amend
from runner.manifest.runspec import RunSpec
from runner.plugin import Manifest
from runner.train.config import AdamW
from runner.train.memory.estimate import Estimator


def settings_that_fit(stage: RunSpec, estimator: Estimator, budget: float) -> tuple[list[str], float]:
    """Return `--set` settings that bring the peak within `budget` bytes, and the resulting peak.

    It looks for few settings and a large micro-batch. If nothing fits, it returns the settings with the lowest peak.
    """

    def peak(remedies: list[list[str]]) -> float:
        try:
            return estimator.estimate(
                amend(stage, [setting for remedy in remedies for setting in remedy]).manifest
            ).peak
        except UserError:
            return float("inf")

    train = stage.manifest.train
    sizes = [size for size in train.divisors if size <= train.micro_batch]
    # A recipe may require a minimum micro-batch size.
    min_size = next(size for size in sizes if peak([[f"train.micro_batch={size}"]]) < float("inf"))
    smallest_batch, chosen = [f"train.micro_batch={min_size}"], list[list[str]]()
    for remedy in _remedies(stage.manifest, smallest_batch):
        if peak(chosen) > budget and peak([*chosen, remedy]) < peak(chosen):
            chosen.append(remedy)
    if peak(chosen) <= budget:
        for remedy in chosen[-2::-1]:
            rest = [other for other in chosen if other is not remedy]
            # Drop the remedies that are not needed. A small micro-batch is slow, so keep those that allow a larger one.
            if (remedy is smallest_batch or smallest_batch not in chosen) and peak(rest) <= budget:
                chosen = rest
        if smallest_batch in chosen:
            peak_at_min_size = peak(chosen)
            chosen.remove(smallest_batch)
            guess = min_size + int(
                (train.micro_batch - min_size) * (budget - peak_at_min_size) / (peak(chosen) - peak_at_min_size)
            )
            smaller = ([f"train.micro_batch={size}"] for size in reversed(sizes) if size <= guess)
            chosen.append(next(size for size in smaller if peak([*chosen, size]) <= budget))
    return [setting for remedy in chosen for setting in remedy], peak(chosen)


def _remedies(manifest: Manifest, smallest_batch: list[str]) -> Iterator[list[str]]:
    """Yield remedies in order of preference: first those that do not change results, and slow offloading last."""
    full_sharding = ["parallel.type=fsdp", *(["parallel.sharding=full"] if manifest.parallel.type == "fsdp" else [])]
    if manifest.parallel.world_size > 1:
        yield full_sharding
    yield ["train.activation_checkpointing=true"]
    yield smallest_batch
    if type(optimizer := manifest.optimizer) is AdamW:
        # Changing the optimizer's type resets its type-specific keys, so repeat those that the manifest sets.
        defaults = AdamW.of(lr=0)
        customized = [key for key in ("betas", "eps") if getattr(optimizer, key) != getattr(defaults, key)]
        yield [
            "optimizer.type=adamw8bit",
            *(f"optimizer.{key}={json.dumps(getattr(optimizer, key))}" for key in customized),
        ]
    yield ["precision.frozen=nf4"]
    yield ["train.offload_blocks=1"]
    yield ["train.offload_activations=true"]
    yield [*full_sharding, "parallel.offload=true"]
