"""The configs of the built-in optimizers and learning-rate schedules."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from runner.plugin import (
    BelowOne,
    ConfigErrors,
    NonNegativeFloat,
    OptimizerSpec,
    PositiveFloat,
    PositiveInt,
    Proportion,
    ScheduleSpec,
    Structural,
)

if TYPE_CHECKING:
    import torch

    from runner.plugin import Manifest

_Betas = Annotated[list[BelowOne], Field(min_length=2, max_length=2)]
_MIN_PRODIGY_LR = 0.1


class AdamW(OptimizerSpec):
    """torch's fused AdamW."""

    elementwise = True

    betas: _Betas = Field(default_factory=lambda: [0.9, 0.999])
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


class Prodigy(OptimizerSpec):
    """Prodigy, from prodigyopt: AdamW with a step size `d` that it estimates while it trains."""

    sharding_conflict = "estimates one step size from all of them"

    lr: NonNegativeFloat = 1.0
    """Multiplies the estimated step size. Keep it at 1."""
    betas: _Betas = Field(default_factory=lambda: [0.9, 0.999])
    """The decay rates of the first and second moments."""
    beta3: BelowOne | None = None
    """The decay rate of the sums behind the estimate. By default the square root of the second beta."""
    eps: PositiveFloat = 1e-8
    """Added to the denominator for numerical stability."""
    d0: Structural[PositiveFloat] = 1e-6
    """The first step size. It can only grow."""
    d_coef: PositiveFloat = 1.0
    """Multiplies the estimate. Tune this instead of `lr`."""
    growth_rate: Annotated[float, Field(gt=1)] | None = None
    """The largest factor by which the step size grows in one step."""
    use_bias_correction: bool = False
    """Applies Adam's bias correction."""
    safeguard_warmup: bool = False
    """Keeps a warmup's low learning rates from inflating the estimate."""
    slice_p: Structural[PositiveInt] = 1
    """Estimates from every n-th element only. 11 nearly halves the optimizer's memory."""

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        from runner.train import prodigy

        keys = ("beta3", "eps", "d0", "d_coef", "use_bias_correction", "safeguard_warmup", "slice_p")
        options = {key: getattr(self, key) for key in keys}
        options |= {"betas": tuple(self.betas), "growth_rate": self.growth_rate or math.inf}
        return prodigy.Prodigy(groups, **options)

    def check_learning_rates(self, manifest: Manifest) -> ConfigErrors:
        if self.lr < _MIN_PRODIGY_LR:
            reason = "Prodigy multiplies it by the step size that it estimates, so it would hardly learn"
            yield "lr", f"found {self.lr:g}, but {reason}. Use 1.0, and lower d_coef for smaller steps."
        if self.lr_batch:
            yield "lr_batch", "scales the learning rate, which Prodigy estimates by itself. Remove it."
        for name, group in self.groups.items():
            if group.lr not in (None, 0, self.lr):
                reason = "Prodigy has one learning rate for all groups"
                yield f"groups.{name}.lr", f"found {group.lr:g}, but {reason}. Remove it, or use 0 to hold the group."

    def check_betas(self, manifest: Manifest) -> ConfigErrors:
        # Without momentum the library keeps other state, which a later change of the betas could not resume from.
        if not self.betas[0]:
            yield "betas", "must start with a value above 0, such as 0.9."


class Muon(OptimizerSpec):
    """torch's Muon for weight matrices, and AdamW for the rest. `lr` and `weight_decay` are on AdamW's scale."""

    sharding_conflict = "orthogonalizes whole matrices"

    momentum: BelowOne = 0.95
    """The decay rate of Muon's momentum."""
    nesterov: bool = True
    """Whether Muon uses Nesterov momentum."""
    ns_steps: Annotated[int, Field(ge=1, lt=100)] = 5
    """The Newton-Schulz iterations that orthogonalize each update."""
    adamw: Structural[list[str]] = Field(default_factory=list)
    """Patterns of matrices that AdamW updates too, such as an output layer. Embeddings and vectors always use it."""
    betas: _Betas = Field(default_factory=lambda: [0.9, 0.999])
    """The decay rates of AdamW's first and second moments."""
    eps: PositiveFloat = 1e-8
    """Added to AdamW's denominator for numerical stability."""

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        from runner.train.muon import MuonWithAdamW

        muon = {"momentum": self.momentum, "nesterov": self.nesterov, "ns_steps": self.ns_steps}
        return MuonWithAdamW(groups, muon, {"betas": tuple(self.betas), "eps": self.eps})

    def fallback_parameters(self, table: str, network: torch.nn.Module, names: Mapping[str, str]) -> Collection[str]:
        from runner.train.muon import adamw_parameters

        return adamw_parameters(table, network, names, self.adamw)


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
