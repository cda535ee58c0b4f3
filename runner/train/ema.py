"""A float32 moving average of the main network's trained weights. Each rank averages the pieces that it holds."""

import math

import torch
from torch import Tensor

from runner.manifest.schema import Ema
from runner.train.networks.placed import Placed


class Average:
    def __init__(self, own: Placed, live: Placed, spec: Ema) -> None:
        self._own, self._live, self._spec = own, live, spec
        keys = [key for key, piece in own.parameters.items() if piece.values.numel()]
        self._averaged = [[network.parameters[key].values for key in keys] for network in (own, live)]
        self._has_buffers = bool(own.buffers())

    def decay(self, done: int) -> float:
        return min(self._spec.decay, (1 + done) / (10 + done)) if self._spec.warmup else self._spec.decay

    @torch.no_grad()
    def update(self, done: int, skip: Tensor) -> None:
        """The update after `done` earlier steps. A skipped step has weight 0, so the host need not know of it."""
        if (done + 1) % self._spec.every:
            return
        own, live = self._averaged
        if own:
            kept = math.prod(map(self.decay, range(done + 1 - self._spec.every, done + 1)))
            weight = ((1 - kept) * (1 - skip)).to(own[0].device)
            torch._foreach_lerp_(own, live, [weight] * len(own))
        if self._has_buffers:
            for copy, buffer in zip(self._own.buffers().values(), self._live.buffers().values(), strict=True):
                copy.take(buffer)
        self._own.engine.release()
