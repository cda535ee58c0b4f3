"""The configs of the built-in optimizers and learning-rate schedules."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from runner.plugin import BelowOne, OptimizerSpec, PositiveFloat, Proportion, ScheduleSpec

if TYPE_CHECKING:
    import torch


class AdamW(OptimizerSpec):
    """torch's fused AdamW."""

    elementwise = True

    betas: Annotated[list[BelowOne], Field(min_length=2, max_length=2)] = Field(default_factory=lambda: [0.9, 0.999])
    """The decay rates of the first and second moments."""
    eps: PositiveFloat = 1e-8
    """Added to the denominator for numerical stability."""

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        import torch

        # The fused kernel can skip a step on the device, without a host sync. See runner.train.optimizer.
        return torch.optim.AdamW(groups, betas=(self.betas[0], self.betas[1]), eps=self.eps, fused=True)


class AdamW8bit(AdamW):
    """AdamW with both moments quantized to 8 bits, using bitsandbytes. Its state takes a quarter of the memory."""

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        from runner.train import adamw8bit, adamw8bit_gpu

        first = groups[0]["params"][0]
        on_gpu = (first[1] if isinstance(first, tuple) else first).is_cuda
        optimizer_class = adamw8bit_gpu.GpuAdamW8bit if on_gpu else adamw8bit.AdamW8bit
        return optimizer_class(groups, {"betas": self.betas, "eps": self.eps})


class Constant(ScheduleSpec):
    """Keeps the learning rate constant after the warmup."""

    def decay(self, progress: float) -> float:
        return 1.0


class Cosine(ScheduleSpec):
    """Cosine-anneals the learning rate after the warmup."""

    final_factor: Proportion = 0.0
    """The learning rate at the end, as a fraction of its peak."""

    def decay(self, progress: float) -> float:
        return self.final_factor + (1 - self.final_factor) * (1 + math.cos(math.pi * progress)) / 2


class Linear(ScheduleSpec):
    """Lowers the learning rate linearly after the warmup."""

    final_factor: Proportion = 0.0
    """The learning rate at the end, as a fraction of its peak."""

    def decay(self, progress: float) -> float:
        return self.final_factor + (1 - self.final_factor) * (1 - progress)
