"""A float32 moving average of the main network's weights."""

import copy

import torch
from torch import Tensor, nn

from runner.manifest.schema import Ema


class Average:
    def __init__(self, network: nn.Module, spec: Ema) -> None:
        self.module = copy.deepcopy(network).float().requires_grad_(False).eval()
        self._spec = spec
        self.follow(network)

    def follow(self, network: nn.Module) -> None:
        """Pair tensors by name. Call it again after anything that replaces the network's layers."""
        live = network.state_dict(keep_vars=True)
        own = self.module.state_dict(keep_vars=True)
        averaged = [name for name, _ in self.module.named_parameters() if live[name].requires_grad]
        copied = [name for name, _ in self.module.named_buffers() if name in own]
        self._averaged = [own[name] for name in averaged], [live[name] for name in averaged]
        self._copied = [own[name] for name in copied], [live[name] for name in copied]

    def decay(self, done: int) -> float:
        return min(self._spec.decay, (1 + done) / (10 + done)) if self._spec.warmup else self._spec.decay

    @torch.no_grad()
    def update(self, done: int, skip: Tensor) -> None:
        """The update after `done` earlier steps. A skipped step has weight 0, so the host need not know of it."""
        weight = (1 - self.decay(done)) * (1 - skip)
        own, live = self._averaged
        torch._foreach_lerp_(own, live, [weight] * len(own))
        if self._copied[0]:
            torch._foreach_copy_(*self._copied)
