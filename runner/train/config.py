"""The built-in optimisers, schedules and exporters."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from runner.plugin import BelowOne, OptimizerSpec, PositiveFloat, Proportion, ScheduleSpec

if TYPE_CHECKING:
    import torch


class AdamW(OptimizerSpec):
    elementwise = True

    betas: Annotated[list[BelowOne], Field(min_length=2, max_length=2)] = Field(default_factory=lambda: [0.9, 0.999])
    eps: PositiveFloat = 1e-8

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        from runner.train import adamw

        return adamw.AdamW(groups, {"betas": self.betas, "eps": self.eps})


class AdamW8bit(AdamW):
    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        from runner.train import adamw8bit, adamw8bit_gpu

        first = groups[0]["params"][0]
        on_gpu = (first[1] if isinstance(first, tuple) else first).is_cuda
        kind = adamw8bit_gpu.GpuAdamW8bit if on_gpu else adamw8bit.AdamW8bit
        return kind(groups, {"betas": self.betas, "eps": self.eps})


class Constant(ScheduleSpec):
    def decay(self, progress: float) -> float:
        return 1.0


class Cosine(ScheduleSpec):
    final_factor: Proportion = 0.0
    """Of the rate, at the end."""

    def decay(self, progress: float) -> float:
        return self.final_factor + (1 - self.final_factor) * (1 + math.cos(math.pi * progress)) / 2


class Linear(ScheduleSpec):
    final_factor: Proportion = 0.0
    """Of the rate, at the end."""

    def decay(self, progress: float) -> float:
        return self.final_factor + (1 - self.final_factor) * (1 - progress)
