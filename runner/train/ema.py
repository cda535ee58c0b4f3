"""An exponential moving average (EMA) of the main network's trained weights, in float32."""

import math

import torch
from torch import Tensor

from runner.models.materialize import MaterializedModel
from runner.plugin.config.manifest import Ema
from runner.train.step_status import StepStatus


class EMA:
    """Each rank averages the shards that it holds. Buffers are copied, not averaged."""

    def __init__(self, ema: MaterializedModel, live: MaterializedModel, spec: Ema) -> None:
        self._ema, self._live, self._spec = ema, live, spec
        keys = [key for key, shard in ema.parameters.items() if shard.values.numel()]
        self._ema_shards = [ema.parameters[key].values for key in keys]
        self._live_shards = [live.parameters[key].values for key in keys]
        self._has_buffers = bool(ema.buffers())

    def decay(self, steps_done: int) -> float:
        return min(self._spec.decay, (1 + steps_done) / (10 + steps_done)) if self._spec.warmup else self._spec.decay

    @torch.no_grad()
    def update(self, steps_done: int, status: StepStatus) -> None:
        """Update the average in the step that follows `steps_done` completed ones.

        A skipped step gets a weight of 0, so no host sync is needed. With `ema.every`, the decays of all steps since
        the last update are multiplied.
        """
        if (steps_done + 1) % self._spec.every:
            return
        if self._ema_shards:
            decay = math.prod(map(self.decay, range(steps_done + 1 - self._spec.every, steps_done + 1)))
            weight = (1 - decay) * (1 - status.on_device_of(self._ema_shards[0]).skip)
            _lerp(self._ema_shards, self._live_shards, weight)
        if self._has_buffers:
            for copy, buffer in zip(self._ema.buffers().values(), self._live.buffers().values(), strict=True):
                copy.copy_from(buffer)
        self._ema.engine.release()


def _lerp(averages: list[Tensor], live: list[Tensor], weight: Tensor) -> None:
    """Compute `average += weight * (live - average)` in place. `weight` is a scalar on the same device."""
    if not weight.is_cuda:
        torch._foreach_lerp_(averages, live, [weight] * len(averages))
        return
    # With a tensor as its weight, lerp launches one kernel per tensor. This fused SGD step is the same update in a few
    # kernels: average -= lr * (-live + weight_decay * average).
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
