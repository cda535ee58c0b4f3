"""Loss scaling for fp16, and the decision to skip a step whose loss or gradients are bad."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from runner.errors import RunnerError
from runner.models.precision import PrecisionPolicy
from runner.plugin.config.manifest import Train

_FIRST_SCALE = 2.0**16
_MAX_SCALE = 2.0**24
_GROWTH_INTERVAL = 2000


class Diverged(RunnerError):
    """Training has diverged, so the current state is not worth saving."""


class LossScaler:
    """Decides whether to skip each step, and adjusts the loss scale in fp16. In other dtypes the scale is 1.

    All counters are tensors on the device, so `update` needs no host sync. `state` restores those of a checkpoint.
    """

    def __init__(self, precision: PrecisionPolicy, spec: Train, state: dict[str, Any] | None = None) -> None:
        self._scaling, self._spec = precision.compute == "fp16", spec
        stored = state or {}

        def scalar(value: float) -> Tensor:
            return torch.full((), value, dtype=torch.float32, device=precision.device)

        self.scale = scalar((stored.get("scale") or _FIRST_SCALE) if self._scaling else 1)
        self.skipped = scalar(stored.get("skipped", 0))
        self._good_steps = scalar(stored.get("good", 0))
        self._nonfinite_streak, self._longest_nonfinite_streak = scalar(stored.get("streak", 0)), scalar(0)
        self._spike_streak, self._longest_spike_streak = scalar(stored.get("spikes", 0)), scalar(0)

    def update(self, losses: Tensor, gradient_norms: Tensor) -> Tensor:
        """Update the scale and the counters, and return 1 if the step must be skipped, else 0.

        The arguments are the same on all ranks, so the result is too. `losses[0]` is the one logged as `loss`.
        """
        bad_loss = ~losses.isfinite().all()
        skip = bad_loss | ~gradient_norms.isfinite().all()
        # Gradient overflow is normal while the loss scale settles. It is a fault only once the scale is down to 1.
        fault = bad_loss | (skip & (self.scale <= 1))
        self._nonfinite_streak = (self._nonfinite_streak + fault) * skip
        self._longest_nonfinite_streak = torch.maximum(self._longest_nonfinite_streak, self._nonfinite_streak)
        if self._scaling:
            self._good_steps = (self._good_steps + 1) * ~skip
            grow = self._good_steps >= _GROWTH_INTERVAL
            self._good_steps = self._good_steps * ~grow
            factor = torch.where(skip & ~bad_loss, 0.5, torch.where(grow, 2.0, 1.0))
            self.scale = (self.scale * factor).clamp(1, _MAX_SCALE)
        if self._spec.spike_loss is not None:
            spike = losses[0] >= self._spec.spike_loss
            self._spike_streak = (self._spike_streak + 1) * spike
            self._longest_spike_streak = torch.maximum(self._longest_spike_streak, self._spike_streak)
            skip = skip | spike
        self.skipped = self.skipped + skip
        return skip.float()

    def check_health(self, step: int) -> bool:
        """Return False during a streak of non-finite steps, and raise Diverged after too many bad steps in a row.

        This causes a host sync.
        """
        if self._longest_nonfinite_streak >= self._spec.max_nonfinite:
            raise Diverged(
                f"The loss or its gradient was not finite in {int(self._longest_nonfinite_streak)} steps in a row, "
                f"by step {step}. Those steps were skipped, and the log lists their rows. "
                "Fix bad rows, lower optimizer.lr or change precision.compute; then resume with --allow-change."
            )
        if self._longest_spike_streak >= self._spec.max_spikes:
            raise Diverged(
                f"The loss was at or above train.spike_loss = {self._spec.spike_loss} in "
                f"{int(self._longest_spike_streak)} steps in a row, by step {step}, so those steps were skipped. "
                "Resume with a higher train.max_spikes, or with a higher train.spike_loss and --allow-change."
            )
        return not self._nonfinite_streak

    def require_progress(self, steps: int) -> None:
        """Raise Diverged if every one of the run's `steps` steps was skipped."""
        if self.skipped >= steps:
            raise Diverged(
                f"All {steps} steps were skipped, so nothing was learned. The log says why, and lists their rows."
            )

    def state(self) -> dict[str, float | None]:
        """Return what a checkpoint stores."""
        return {
            "scale": float(self.scale) if self._scaling else None,
            "good": float(self._good_steps),
            "streak": float(self._nonfinite_streak),
            "skipped": float(self.skipped),
            **({} if self._spec.spike_loss is None else {"spikes": float(self._spike_streak)}),
        }
