"""Tracks the best evaluation result, for `checkpoint.best`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from runner.plugin.config.manifest import Checkpoint


@dataclass
class Best:
    """The step with the best value so far of the metric that `checkpoint.best` names."""

    spec: Checkpoint
    step: int | None = None
    cost: float = math.inf
    """The best value, negated if higher is better, so that a lower cost always wins."""

    @property
    def value(self) -> float | None:
        return None if self.step is None else self.cost if self.spec.best_is == "lowest" else -self.cost

    def update(self, step: int, metrics: Mapping[str, Any]) -> bool:
        """Record the evaluation metrics of a step, and return whether it is the best. The earliest step wins a tie."""
        value = metrics.get(f"eval/{self.spec.best}", metrics.get(f"eval/loss/{self.spec.best}"))
        if value is not None and (cost := value if self.spec.best_is == "lowest" else -value) < self.cost:
            self.step, self.cost = step, cost
        return self.step == step
