"""`[lora]`: the adapters that train in place of the main network's weights."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from runner.plugin.config.spec import BelowOne, LegacyDefault, PositiveFloat, Spec, Trajectory


class Lora(Spec):
    """`[lora]`: adds (alpha / rank) · B · A to linear layers of the main network, and freezes the rest."""

    rank: Annotated[int, Field(ge=1, le=4096)] = 16
    alpha: PositiveFloat | None = None
    """By default equal to the rank."""
    dropout: Trajectory[BelowOne] = 0.0
    targets: list[str] = Field(default_factory=list)
    """Patterns of layer names. If empty, the recipe's default layers, or else all linear layers in the blocks."""
    init: Annotated[Literal["uniform", "gaussian"], LegacyDefault("uniform")] = "uniform"
    """How A is initialized: like a linear layer, or from a normal distribution with std 1 / rank."""

    @property
    def scale(self) -> float:
        """The factor alpha / rank."""
        return (self.alpha or self.rank) / self.rank
