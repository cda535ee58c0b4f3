"""Which number formats a run computes in, and the guard that skips bad steps."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runner.errors import RunnerError, UserError
from runner.hub.weights import DTYPES
from runner.plugin.config.manifest import Precision, Train

_FIRST_SCALE = 2.0**16
_LARGEST_SCALE = 2.0**24
_GROWTH_STEPS = 2000


class Diverged(RunnerError):
    """Training has gone wrong, so the present state is not worth saving."""


@dataclass(frozen=True)
class PrecisionPolicy:
    """`[precision]` with "auto" decided. Weights, gradients and optimiser state are float32 in every case."""

    compute: str
    fp8: bool
    device: torch.device

    @classmethod
    def choose(cls, spec: Precision, device: torch.device) -> PrecisionPolicy:
        capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
        compute = spec.compute
        if compute == "auto":
            compute = "fp32" if capability is None else "bf16" if capability >= (8, 0) else "fp16"
        if compute == "bf16" and capability and capability < (8, 0):
            raise UserError('precision.compute is "bf16", which this GPU lacks. Use "fp16" or "auto".')
        if spec.fp8 is True and capability and capability < (8, 9):
            raise UserError('precision.fp8 needs a GPU of compute capability 8.9 or more. Use false or "auto".')
        fp8 = capability is not None and capability >= (8, 9) if spec.fp8 == "auto" else spec.fp8
        return cls(compute, fp8, device)

    def autocast(self) -> AbstractContextManager[Any]:
        enabled = self.compute != "fp32"
        # Autocast's cache would hand a weight that was cast without gradient to a later pass that needs one.
        dtype = DTYPES[self.compute] if enabled else None
        return torch.autocast(self.device.type, dtype, enabled=enabled, cache_enabled=False)


class LossScaler:
    """Decides on the device whether to skip a step, and keeps fp16's loss scale. The host never waits for it."""

    def __init__(self, formats: PrecisionPolicy, spec: Train) -> None:
        self._scaling, self._spec = formats.compute == "fp16", spec
        self._spikes, self._most_spikes = torch.zeros(2, device=formats.device)
        self.scale, self._good, self._streak, self._longest, self.skipped = torch.zeros(5, device=formats.device)
        self.scale = self.scale + (_FIRST_SCALE if self._scaling else 1.0)

    def judge(self, losses: Tensor, gradient_norms: Tensor) -> Tensor:
        """1 to skip the step, else 0. Its arguments are the same on all ranks, and so is its verdict.

        The first of the losses is the one that is logged as `loss`.
        """
        bad_loss = ~losses.isfinite().all()
        skip = bad_loss | ~gradient_norms.isfinite().all()
        # Overflow is how the loss scale finds its level. It is a fault only when no scale is left to give up.
        fault = bad_loss | (skip & (self.scale <= 1))
        self._streak = (self._streak + fault) * skip
        self._longest = torch.maximum(self._longest, self._streak)
        if self._scaling:
            self._good = (self._good + 1) * ~skip
            grow = self._good >= _GROWTH_STEPS
            self._good = self._good * ~grow
            factor = torch.where(skip & ~bad_loss, 0.5, torch.where(grow, 2.0, 1.0))
            self.scale = (self.scale * factor).clamp(1, _LARGEST_SCALE)
        if self._spec.spike_loss is not None:
            spike = losses[0] >= self._spec.spike_loss
            self._spikes = (self._spikes + 1) * spike
            self._most_spikes = torch.maximum(self._most_spikes, self._spikes)
            skip = skip | spike
        self.skipped = self.skipped + skip
        return skip.float()

    def healthy(self, step: int) -> bool:
        """Whether the last step was no fault. Raises after too many in a row. This waits for the device."""
        if self._longest >= self._spec.max_nonfinite:
            raise Diverged(
                f"The loss or its gradient was not finite in {int(self._longest)} steps in a row, by step {step}. "
                "Those steps were skipped, and the log lists their rows. "
                "Fix bad rows, lower optimizer.lr or change precision.compute; then resume with --allow-change."
            )
        if self._most_spikes >= self._spec.max_spikes:
            raise Diverged(
                f"The loss was at or above train.spike_loss = {self._spec.spike_loss} in {int(self._most_spikes)} "
                f"steps in a row, by step {step}, so nothing was learnt from them. "
                "Resume with a higher train.max_spikes, or with a higher train.spike_loss and --allow-change."
            )
        return not self._streak

    def require_progress(self, steps: int) -> None:
        """At the end of a run. Raises if not one step has changed the weights."""
        if self.skipped >= steps:
            raise Diverged(
                f"All {steps} steps were skipped, so nothing was learnt. The log says why, and lists their rows."
            )

    def state(self) -> dict[str, float | None]:
        return {
            "scale": float(self.scale) if self._scaling else None,
            "good": float(self._good),
            "streak": float(self._streak),
            "skipped": float(self.skipped),
            **({} if self._spec.spike_loss is None else {"spikes": float(self._spikes)}),
        }

    def load(self, state: dict[str, Any]) -> None:
        self._good, self._streak, self.skipped = self.scale.new_tensor(
            [state[k] for k in ("good", "streak", "skipped")]
        )
        self._spikes = self.scale.new_tensor(state.get("spikes", 0.0))
        if self._scaling and state["scale"]:
            self.scale = self.scale.new_tensor(state["scale"])
