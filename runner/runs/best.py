"""Which evaluation was the best, for `checkpoint.best`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from runner.plugin.config.manifest import Checkpoint


@dataclass
class Best:
    spec: Checkpoint
    step: int | None = None
    cost: float = math.inf

    @property
    def value(self) -> float | None:
        return None if self.step is None else self.cost if self.spec.best_is == "lowest" else -self.cost

    def offer(self, step: int, metrics: Mapping[str, Any]) -> bool:
        """Whether this step is the best so far. Of equal ones the earliest stays."""
        value = metrics.get(f"eval/{self.spec.best}", metrics.get(f"eval/loss/{self.spec.best}"))
        if value is not None and (cost := value if self.spec.best_is == "lowest" else -value) < self.cost:
            self.step, self.cost = step, cost
        return self.step == step
