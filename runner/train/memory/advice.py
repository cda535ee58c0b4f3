"""Settings under which a run that is too large for its GPU would fit."""

from __future__ import annotations

import json
from collections.abc import Iterator

from runner.errors import UserError
from runner.manifest.resolve import amend
from runner.manifest.runspec import RunSpec
from runner.plugin import Manifest
from runner.train.config import AdamW
from runner.train.memory.estimate import Estimator


def settings_that_fit(stage: RunSpec, estimator: Estimator, room: float) -> tuple[list[str], float]:
    """As few as will do, with a large micro-batch, and their peak. If none will, those of the lowest peak."""

    def peak(remedies: list[list[str]]) -> float:
        try:
            return estimator.estimate(
                amend(stage, [setting for remedy in remedies for setting in remedy]).manifest
            ).peak
        except UserError:
            return float("inf")

    train = stage.manifest.train
    sizes = [size for size in train.divisors if size <= train.micro_batch]
    # A recipe may need several rows at a time.
    least = next(size for size in sizes if peak([[f"train.micro_batch={size}"]]) < float("inf"))
    smallest_batch, chosen = [f"train.micro_batch={least}"], list[list[str]]()
    for remedy in _remedies(stage.manifest, smallest_batch):
        if peak(chosen) > room and peak([*chosen, remedy]) < peak(chosen):
            chosen.append(remedy)
    if peak(chosen) <= room:
        for remedy in chosen[-2::-1]:
            rest = [other for other in chosen if other is not remedy]
            # A small micro-batch is slow, so nothing is given up that lets it be larger.
            if (remedy is smallest_batch or smallest_batch not in chosen) and peak(rest) <= room:
                chosen = rest
        if smallest_batch in chosen:
            smallest = peak(chosen)
            chosen.remove(smallest_batch)
            guess = least + int((train.micro_batch - least) * (room - smallest) / (peak(chosen) - smallest))
            smaller = ([f"train.micro_batch={size}"] for size in reversed(sizes) if size <= guess)
            chosen.append(next(size for size in smaller if peak([*chosen, size]) <= room))
    return [setting for remedy in chosen for setting in remedy], peak(chosen)


def _remedies(manifest: Manifest, smallest_batch: list[str]) -> Iterator[list[str]]:
    """Those that leave the result alone come first, but for offloading, which is slow."""
    full_sharding = ["parallel.type=fsdp", *(["parallel.sharding=full"] if manifest.parallel.type == "fsdp" else [])]
    if manifest.parallel.world_size > 1:
        yield full_sharding
    yield ["train.activation_checkpointing=true"]
    yield smallest_batch
    if type(optimizer := manifest.optimizer) is AdamW:
        # A change of type drops the keys that only the former type had.
        defaults = AdamW.of(lr=0)
        kept = [key for key in ("betas", "eps") if getattr(optimizer, key) != getattr(defaults, key)]
        yield ["optimizer.type=adamw8bit", *(f"optimizer.{key}={json.dumps(getattr(optimizer, key))}" for key in kept)]
    yield ["precision.frozen=nf4"]
    yield [*full_sharding, "parallel.offload=true"]
