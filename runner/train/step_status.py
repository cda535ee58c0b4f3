"""What the optimizers and the EMA need to know about a step."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class StepStatus:
    """The skip decision, the loss scale and the gradient norms, as scalar tensors on the device."""

    skip: Tensor
    """1 to skip the step, else 0."""
    loss_scale: Tensor
    """The factor by which the gradients are scaled up."""
    gradient_norms: dict[str, Tensor]
    """The norm of each network's unscaled gradients."""

    @cached_property
    def on_host(self) -> StepStatus:
        """A copy on the CPU. It is cached, so a step has at most one host sync for it."""
        skip, loss_scale, *norms = torch.stack([self.skip, self.loss_scale, *self.gradient_norms.values()]).cpu()
        return StepStatus(skip, loss_scale, dict(zip(self.gradient_norms, norms, strict=True)))

    def on_device_of(self, tensor: Tensor) -> StepStatus:
        """Return the status on the same device as `tensor`. Offloaded weights are updated on the CPU."""
        return self if tensor.device == self.skip.device else self.on_host
