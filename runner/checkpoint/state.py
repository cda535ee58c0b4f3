"""The part of a checkpoint that is not tensors."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from runner.hub.assets import Assets


@dataclass(frozen=True, kw_only=True)
class TrainingState:
    """What a resume needs besides the tensors, stored as JSON.

    There is no RNG state and no data position, because both are functions of the seed and the step.
    """

    loss_scaler: dict[str, Any] | None = None
    """`LossScaler.state()`. None at step 0."""
    seen: dict[str, int] | None = None
    """The numbers of "samples" and "tokens" trained on. None at step 0 and in checkpoints of older versions."""
    divergence: list[dict[str, Any]] | None = None
    """`DivergenceDetector.state()`. None at step 0 and in checkpoints of older versions."""
    assets: Assets = field(default_factory=dict)
    """What the dataset needs to encode inputs in the same way later, such as normalization statistics."""
    frozen_identity: str | None = None
    """The identity of the run's stored frozen weights, if it stores any."""
    pretrained_revisions: dict[str, str] | None = None
    """The pinned revisions of the pretrained weights, if frozen weights are read from there."""

    def dump(self) -> dict[str, Any]:
        pretrained = {} if self.pretrained_revisions is None else {"pretrained": self.pretrained_revisions}
        return {
            "guard": self.loss_scaler,
            "seen": self.seen,
            "divergence": self.divergence,
            "assets": self.assets,
            "frozen": self.frozen_identity,
            **pretrained,
        }

    @classmethod
    def load(cls, stored: dict[str, Any]) -> TrainingState:
        return cls(
            loss_scaler=stored["guard"],
            seen=stored.get("seen"),
            divergence=stored.get("divergence"),
            assets=stored["assets"],
            frozen_identity=stored["frozen"],
            pretrained_revisions=stored.get("pretrained"),
        )
