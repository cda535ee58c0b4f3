"""`[optimizer]` and `[schedule]`."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Collection, Mapping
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
    """A parameter group with its own learning rate or weight decay."""

    match: Annotated[list[str], Field(min_length=1)]
    """Patterns of parameter names, in which `*` matches any text. Each must match, and groups must not overlap."""
    lr: NonNegativeFloat | None = None
    weight_decay: NonNegativeFloat | None = None


class OptimizerSpec(Component):
    """Base class of `[optimizer]`."""

    kind: ClassVar[str] = "optimizer"
    default_type = "adamw"
    elementwise: ClassVar[bool] = False
    """Whether each element is updated independently of the others. Only then can the optimizer state be sharded."""
    sharding_conflict: ClassVar[str] = "needs them whole"
    """If not `elementwise`: why it cannot be given shards of tensors. It follows the optimizer's name in a message."""

    lr: NonNegativeFloat
    lr_batch: Annotated[PositiveInt | None, LegacyDefault(None)] = None
    """The global batch that the learning rates were tuned for. They are scaled linearly to the run's."""
    weight_decay: NonNegativeFloat = 0.0
    final_weight_decay: Annotated[NonNegativeFloat | None, LegacyDefault(None)] = None
    """Cosine-anneals weight decay to this value, except in groups that set their own."""
    clip_norm: PositiveFloat | None = None
    """Clips this network's gradient norm to this value."""
    groups: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")], ParamGroup] = Field(default_factory=dict)

    @abstractmethod
    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """Build the torch optimizer. Each parameter group has its `lr` and `weight_decay` set."""

    def fallback_parameters(self, table: str, network: torch.nn.Module, names: Mapping[str, str]) -> Collection[str]:
        """Name the parameters that need another update rule. `build` gets them in groups with `fallback` set to True.

        `names` maps each trained parameter's name in the network to the one that patterns match, which is returned.
        `table` is this table's key, for messages.
        """
        return ()

    def scaled(self, global_batch: int) -> Self:
        """Return a copy whose learning rates are scaled from `lr_batch` to this global batch."""
        if self.lr_batch is None:
            return self
        factor = global_batch / self.lr_batch
        groups = {name: g.model_copy(update={"lr": g.lr and g.lr * factor}) for name, g in self.groups.items()}
        return self.model_copy(update={"lr": self.lr * factor, "lr_batch": None, "groups": groups})

    def scheduled_decay(self, done: int, total: int) -> float | None:
        """Return the weight decay after `done` of `total` steps, or None if it is constant."""
        if (end := self.final_weight_decay) is None:
            return None
        return end + (self.weight_decay - end) * (1 + math.cos(math.pi * done / max(1, total - 1))) / 2


class ScheduleSpec(Component):
    """Base class of `[schedule]`: a warmup, then the subclass's `decay`."""

    kind: ClassVar[str] = "schedule"
    default_type = "constant"

    warmup_steps: NonNegativeInt = 0
    warmup: Annotated[Literal["linear", "inclusive", "logarithmic"], LegacyDefault("linear")] = "linear"
    """Progress after n of W warmup steps: linear is n / W, inclusive n / (W - 1), logarithmic ln n / ln W."""
    initial_factor: Annotated[Proportion, LegacyDefault(0.0)] = 0.0
    """The learning rate of the first warmup step, as a fraction of `lr`."""

    def factor(self, done: int, total: int) -> float:
        """Return the learning rate multiplier of the step that follows `done` of `total` steps."""
        steps = self.warmup_steps
        if done >= steps:
            return self.decay((done - steps) / max(1, total - steps))
        return self.rise(done, steps)

    def rise(self, done: int, steps: int) -> float:
        """Return the multiplier after `done` steps of a warmup that has `steps`."""
        if self.warmup == "logarithmic":
            progress = math.log(max(done, 1)) / math.log(max(steps, 2))
        else:
            progress = done / (steps if self.warmup == "linear" else max(1, steps - 1))
        return self.initial_factor + (1 - self.initial_factor) * progress

    @abstractmethod
    def decay(self, progress: float) -> float:
        """Return the multiplier after the warmup, as `progress` runs from 0 to 1."""
