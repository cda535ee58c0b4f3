"""A float32 moving average of the main network's trained weights. Each rank averages the pieces that it holds."""

import math

import torch
from torch import Tensor

from runner.models.materialize import MaterializedModel
from runner.plugin.config.manifest import Ema
from runner.train.step_status import StepStatus


class EMA:
    def __init__(self, own: MaterializedModel, live: MaterializedModel, spec: Ema) -> None:
        self._own, self._live, self._spec = own, live, spec
        keys = [key for key, shard in own.parameters.items() if shard.values.numel()]
        self._averaged = [[network.parameters[key].values for key in keys] for network in (own, live)]
        self._has_buffers = bool(own.buffers())

    def decay(self, done: int) -> float:
        return min(self._spec.decay, (1 + done) / (10 + done)) if self._spec.warmup else self._spec.decay

    @torch.no_grad()
    def update(self, done: int, verdict: StepStatus) -> None:
        """The update after `done` earlier steps. A skipped step has weight 0, so the host need not know of it."""
        if (done + 1) % self._spec.every:
            return
        own, live = self._averaged
        if own:
            kept = math.prod(map(self.decay, range(done + 1 - self._spec.every, done + 1)))
            weight = (1 - kept) * (1 - verdict.beside(own[0]).skip)
            _lerp(own, live, weight)
        if self._has_buffers:
            for copy, buffer in zip(self._own.buffers().values(), self._live.buffers().values(), strict=True):
                copy.copy_from(buffer)
        self._own.engine.release()


def _lerp(averages: list[Tensor], live: list[Tensor], weight: Tensor) -> None:
    """average += weight * (live - average), for a weight that is a scalar on the same device."""
    if not weight.is_cuda:
        torch._foreach_lerp_(averages, live, [weight] * len(averages))
        return
    # With such a weight, lerp launches a kernel for each tensor. This SGD step is the same update in a few kernels:
    # average -= lr * (-gradient + weight_decay * average).
    torch._fused_sgd_(
        *(averages, live, []),
        lr=weight,
        weight_decay=1.0,
        maximize=True,
        momentum=0.0,
        dampening=0.0,
        nesterov=False,
        is_first_step=False,
    )
