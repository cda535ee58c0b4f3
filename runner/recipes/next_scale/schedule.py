"""`[schedule]` with type = "var"."""

from __future__ import annotations

import math
from typing import Annotated

from pydantic import Field

from runner.manifest.kinds import ScheduleSpec
from runner.manifest.spec import BelowOne, Share

_FLAT_START = {"lin": 0.15, "lin0": 0.05, "lin00": 0.0, "exp": 0.15}


class VarSchedule(ScheduleSpec):
    """VAR's schedules, by their names there. The last step has the final rate."""

    curve: Annotated[str, Field(pattern=r"^(cos|exp|lin|lin0|lin00|lin0\.0*[1-9]\d*)$")] = "lin0"
    warmup_share: BelowOne = 0.02
    """Of the run's steps, unless `warmup_steps` is given."""
    initial_factor: Share = 0.005
    final_factor: Annotated[float, Field(gt=0, le=1)] = 0.01

    def factor(self, done: int, total: int) -> float:
        steps = self.warmup_steps or round(self.warmup_share * total)
        if done < steps:
            return self.rise(done, steps)
        return self.decay(min(1, (done - steps) / max(1, total - 1 - steps)))

    def decay(self, progress: float) -> float:
        end = self.final_factor
        if self.curve == "cos":
            return end + (1 - end) * (1 + math.cos(math.pi * progress)) / 2
        if self.curve in _FLAT_START:
            left = min(1, (1 - progress) / (1 - _FLAT_START[self.curve]))
            return end ** (1 - left) if self.curve == "exp" else end + (1 - end) * left
        knee = float(self.curve.removeprefix("lin"))
        fallen = progress / 2 if progress < knee else 1 - (1 - knee / 2) * (1 - progress) / (1 - knee)
        return 1 - (1 - end) * fallen
