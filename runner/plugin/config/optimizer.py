"""TODO(docstring)."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from runner.plugin.config.spec import (
    Component,
    LegacyDefault,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Proportion,
    Spec,
)

if TYPE_CHECKING:
    import torch


class ParamGroup(Spec):
    """Parameters with a rate or decay of their own."""

    match: Annotated[list[str], Field(min_length=1)]
    """Patterns of parameter names; `*` stands for any text. Each must match, and groups must not overlap."""
    lr: NonNegativeFloat | None = None
    weight_decay: NonNegativeFloat | None = None


class OptimizerSpec(Component):
    kind: ClassVar[str] = "optimizer"
    default_type = "adamw"
    elementwise: ClassVar[bool] = False
    """Whether it can step any part of a tensor by itself, as sharding needs."""

    lr: NonNegativeFloat
    lr_batch: Annotated[PositiveInt | None, LegacyDefault(None)] = None
    """The global batch that the rates are meant for. They are scaled in proportion to the run's."""
    weight_decay: NonNegativeFloat = 0.0
    final_weight_decay: Annotated[NonNegativeFloat | None, LegacyDefault(None)] = None
    """The decay goes to this along a cosine, but in groups that have their own."""
    clip_norm: PositiveFloat | None = None
    """Clips this network's gradient norm."""
    groups: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")], ParamGroup] = Field(default_factory=dict)

    @abstractmethod
    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer: ...

    def scaled(self, global_batch: int) -> Self:
        if self.lr_batch is None:
            return self
        factor = global_batch / self.lr_batch
        groups = {name: g.model_copy(update={"lr": g.lr and g.lr * factor}) for name, g in self.groups.items()}
        return self.model_copy(update={"lr": self.lr * factor, "lr_batch": None, "groups": groups})

    def scheduled_decay(self, done: int, total: int) -> float | None:
        if (end := self.final_weight_decay) is None:
            return None
        return end + (self.weight_decay - end) * (1 + math.cos(math.pi * done / max(1, total - 1))) / 2


class ScheduleSpec(Component):
    kind: ClassVar[str] = "schedule"
    default_type = "constant"

    warmup_steps: NonNegativeInt = 0
    warmup: Annotated[Literal["linear", "inclusive", "logarithmic"], LegacyDefault("linear")] = "linear"
    """After n of W steps it has risen by n / W; if inclusive by n / (W - 1); if logarithmic by ln n / ln W."""
    initial_factor: Annotated[Proportion, LegacyDefault(0.0)] = 0.0
    """Of the rate, in the warm-up's first step."""

    def factor(self, done: int, total: int) -> float:
        """What multiplies the rates in the step that follows `done` of `total` steps."""
        steps = self.warmup_steps
        if done >= steps:
            return self.decay((done - steps) / max(1, total - steps))
        return self.rise(done, steps)

    def rise(self, done: int, steps: int) -> float:
        """The factor within a warm-up of so many steps."""
        if self.warmup == "logarithmic":
            risen = math.log(max(done, 1)) / math.log(max(steps, 2))
        else:
            risen = done / (steps if self.warmup == "linear" else max(1, steps - 1))
        return self.initial_factor + (1 - self.initial_factor) * risen

    @abstractmethod
    def decay(self, progress: float) -> float:
        """The factor after the warm-up, as `progress` runs from 0 to 1."""
