"""Flow matching (rectified flow) along a straight path, shared by every recipe that trains with it.

A path runs from `start` at time 0 to `end` at time 1, and the network learns its velocity:

    x(time) = (1 - time) * start + time * end
    velocity = dx / dtime = end - start

Published models disagree on which end is noise, and their weights depend on it, so both conventions are supported:

    name of the time   0       1       sampling runs   used by
    `sigma`            data    noise   from 1 to 0     HunyuanVideo, Pyramid Flow
    `t`                noise   data    from 0 to 1     text to speech

They are related by sigma = 1 - t. Functions that take `start`, `end` or `times` work in both. The others come in
pairs, because converting through 1 - t would round differently from the reference implementations.
"""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Literal, TypeVar

import torch
from torch import Tensor

from runner.plugin import Draws

Time = TypeVar("Time", float, Tensor)


def interpolate(start: Tensor, end: Tensor, time: Tensor) -> Tensor:
    """Return (1 - time) * start + time * end, for `start` and `end` of shape [B, ...] and `time` of shape [B]."""
    return torch.lerp(start, end, time.view(-1, *[1] * (start.ndim - 1)))


def velocity_target(start: Tensor, end: Tensor) -> Tensor:
    """Return the regression target: noise - data in the `sigma` convention, data - noise in the `t` convention."""
    return end - start


def shift_sigma(sigma: Time, shift: float) -> Time:
    """Apply the timestep shift of Stable Diffusion 3 to `sigma` (1 is noise): logit(sigma) rises by ln(shift).

    A shift above 1 moves towards noise, and a shift of 1 changes nothing.
    """
    return shift * sigma / (1 + (shift - 1) * sigma)


def shift_t(t: Time, shift: float) -> Time:
    """Apply the same shift as `shift_sigma` to `t` (0 is noise): logit(t) falls by ln(shift)."""
    return t / (1 + (shift - 1) * (1 - t))


def sample_times(draws: Draws, name: str, batch_size: int, density: Literal["uniform", "logit_normal"]) -> Tensor:
    """Draw an independent training time for each sample. Both densities are symmetric, so suit either convention."""
    if density == "uniform":
        return draws.uniform(name)
    return torch.stack(draws.normal(name, [()] * batch_size)).sigmoid()


def stratified_times(batch_size: int, offset: float, rotation: int) -> Tensor:
    """Return one logit-normal training time from each of B equally likely strata, which lowers the loss's variance.

    time_i = sigmoid(Φ⁻¹((((i + rotation) mod B) + offset) / B)), with `offset` drawn uniformly from [0, 1).
    """
    quantiles = ((torch.arange(batch_size, dtype=torch.float64) + rotation) % batch_size + offset) / batch_size
    return torch.special.ndtri(quantiles).sigmoid().float()


def sigma_schedule(steps: int, shift: float) -> list[float]:
    """Return the steps + 1 sampling times from sigma = 1 (noise) to sigma = 0 (data), computed in float32."""
    return shift_sigma(torch.linspace(1, 0, steps + 1), shift).tolist()


def t_schedule(steps: int, shift: float) -> list[float]:
    """Return the steps + 1 sampling times from t = 0 (noise) to t = 1 (data), computed in float64."""
    return [shift_t(step / steps, shift) for step in range(steps + 1)]


def euler_integrate(
    velocity: Callable[[Tensor, float], Tensor],
    x: Tensor,
    times: Iterable[float],
    constrain: Callable[[Tensor, float], Tensor] | None = None,
) -> Tensor:
    """Integrate dx / dtime = velocity(x, time) with Euler steps, from the first of `times` to the last.

    `constrain(x, time)` replaces x before each step. Inpainting uses it to keep the known part of x on its own path.
    """
    for time, next_time in pairwise(times):
        if constrain:
            x = constrain(x, time)
        x = x + (next_time - time) * velocity(x, time)
    return x
