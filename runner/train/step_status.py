"""What the optimizers and the EMA need to know of a step."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class StepStatus:
    """Scalars on the device."""

    skip: Tensor
    """1 to skip the step, else 0."""
    loss_scale: Tensor
    """The gradients are this many times too large."""
    gradient_norms: dict[str, Tensor]
    """Of the unscaled gradients, by network."""

    @cached_property
    def on_host(self) -> StepStatus:
        """Makes the host wait for the device, once however many ask."""
        skip, loss_scale, *norms = torch.stack([self.skip, self.loss_scale, *self.gradient_norms.values()]).cpu()
        return StepStatus(skip, loss_scale, dict(zip(self.gradient_norms, norms, strict=True)))

    def beside(self, tensor: Tensor) -> StepStatus:
        """On the tensor's device. Offloaded weights are stepped on the host."""
        return self if tensor.device == self.skip.device else self.on_host
