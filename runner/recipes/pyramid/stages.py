"""The spatial pyramid's constants and levels. Stage 0 is the coarsest, and the noise level 1 is pure noise."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from runner.recipes.pyramid.config import PyramidObjective

TABLE = 1000
"""The method's levels and timesteps are entries of a table of this length, so its floors matter."""


class Stage(NamedTuple):
    start: float
    end: float
    """Noise levels."""
    first_timestep: float
    last_timestep: float
    """The network is told these, which are no noise levels."""
    alpha: float
    beta: float
    """The jump into this stage is alpha·up(y) + beta·block noise."""

    def timestep(self, index: Tensor) -> Tensor:
        return self.first_timestep + (self.last_timestep - self.first_timestep) * index / TABLE

    def sampling_grid(self, steps: int) -> tuple[list[float], list[float]]:
        """The timesteps, and the ratios with a final 0."""
        indices = torch.linspace(0, TABLE - 1, steps, dtype=torch.float64)
        return self.timestep(indices).tolist(), [*ratio(indices).tolist(), 0.0]


def ratio(index: Tensor) -> Tensor:
    """How much of a stage's starting point is in the network's input."""
    return 1 - index / TABLE


def stages(spec: PyramidObjective) -> list[Stage]:
    def entry(share: float) -> float:
        level = 1 - min(int(TABLE * share), TABLE - 1) / TABLE
        return spec.shift * level / (1 + (spec.shift - 1) * level)

    raw = [entry(boundary) for boundary in spec.boundaries[:-1]]
    ends = [*raw[1:], 0.0]
    alphas = [1 / (level * math.sqrt(1 + 1 / spec.gamma) + 1 - level) for level in raw]
    starts = [1 - alpha * (1 - level) for alpha, level in zip(alphas, raw, strict=True)]
    passed = [0, *itertools.accumulate(start - end for start, end in zip(starts, ends, strict=True))]
    times = [TABLE * entry(length / passed[-1]) for length in passed]
    return [
        Stage(starts[k], ends[k], times[k], times[k + 1], alphas[k], alphas[k] * raw[k] / math.sqrt(spec.gamma))
        for k in range(len(raw))
    ]


def down(x: Tensor, times: int = 1) -> Tensor:
    """The means of 2 by 2 blocks, in the last two axes."""
    side = 2**times
    return x.unflatten(-1, (-1, side)).unflatten(-3, (-1, side)).mean((-3, -1)) if times else x


def down_noise(noise: Tensor, times: int) -> Tensor:
    """Its variance stays 1."""
    return down(noise, times) * 2**times


def up(x: Tensor) -> Tensor:
    return x.repeat_interleave(2, -1).repeat_interleave(2, -2)


def block_noise(white: Tensor, gamma: float) -> Tensor:
    """Within each 2 by 2 block, variance 1 and covariance -gamma."""
    mean = up(down(white))
    return math.sqrt(1 + gamma) * (white - mean) + math.sqrt(max(0, 1 - 3 * gamma)) * mean


def unit_frames(unit: int, size: int) -> slice:
    """Units count from 1, which is frame 0."""
    return slice(max(0, 1 + (unit - 2) * size), 1 + (unit - 1) * size)


def history(x: Tensor, unit: int, size: int, stage: int, stage_count: int) -> list[Tensor]:
    """The clips before a unit, oldest first, from whole frames [..., T, h, w]. Each step back is a level coarser."""
    separate = range(max(1, unit - max(stage, 1)), unit)
    oldest = [(slice(0, unit_frames(separate.start, size).start), 0)] if separate.start > 1 else []
    parts = [*oldest, *((unit_frames(earlier, size), stage + 1 - (unit - earlier)) for earlier in separate)]
    return [down(x[..., frames, :, :], stage_count - 1 - level) for frames, level in parts]
