"""Decides which checkpoints are kept in addition to the `checkpoint.keep` latest ones."""

from __future__ import annotations

from collections.abc import Collection

from runner.plugin.config.manifest import Checkpoint
from runner.runs.divergence import last_before


def protected_steps(spec: Checkpoint, saved: Collection[int], best: int | None, blow_ups: Collection[int]) -> set[int]:
    """Return the saved steps that pruning must keep: the best, the milestones, and the last before each blow-up."""
    wanted = {best, *(last_before(step, saved) for step in blow_ups if spec.keep_before_divergence)}
    return {step for step in saved if step in wanted or spec.keep == "all" or spec.is_milestone(step)}
