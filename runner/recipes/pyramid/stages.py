"""The spatial and the temporal pyramid, in the `sigma` convention (0 is data, 1 is noise).

The spatial pyramid splits the path from noise to data into stages. Stage 0 is the noisiest and coarsest, and each later
one doubles the resolution. The temporal pyramid generates a clip one "unit" of latent frames at a time, conditioned on
the earlier units at lower resolutions.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from runner.diffusion.flow_matching import shift_sigma
from runner.recipes.pyramid.config import PyramidObjective

TRAIN_TIMESTEPS = 1000
"""The original looks sigmas and timesteps up in tables of this length, so we round down to their entries too."""


class Stage(NamedTuple):
    """One stage of the spatial pyramid: a straight path from `start_sigma` down to `end_sigma`."""

    start_sigma: float
    end_sigma: float
    first_timestep: float
    last_timestep: float
    """The range of the timesteps that the network is conditioned on. They are not proportional to sigma."""
    alpha: float
    beta: float
    """Sampling enters this stage from the previous one's result y by alpha * upsample(y) + beta * block noise."""

    def timestep(self, index: Tensor) -> Tensor:
        """Return the network's timestep for an index in [0, TRAIN_TIMESTEPS) within this stage."""
        return self.first_timestep + (self.last_timestep - self.first_timestep) * index / TRAIN_TIMESTEPS

    def sampling_schedule(self, steps: int) -> tuple[list[float], list[float]]:
        """Return each step's timestep, and each step's `local_sigma` followed by a final 0."""
        indices = torch.linspace(0, TRAIN_TIMESTEPS - 1, steps, dtype=torch.float64)
        return self.timestep(indices).tolist(), [*local_sigma(indices).tolist(), 0.0]


def local_sigma(index: Tensor) -> Tensor:
    """Return the time along a stage's own path: 1 at its noisy start, and 0 at its end."""
    return 1 - index / TRAIN_TIMESTEPS


def build_stages(spec: PyramidObjective) -> list[Stage]:
    """Return the stages, coarsest first."""

    def sigma_at(fraction: float) -> float:
        index = min(int(TRAIN_TIMESTEPS * fraction), TRAIN_TIMESTEPS - 1)
        return shift_sigma(1 - index / TRAIN_TIMESTEPS, spec.shift)

    boundaries = [sigma_at(boundary) for boundary in spec.boundaries[:-1]]
    ends = [*boundaries[1:], 0.0]
    # Entering a stage adds noise, so a stage starts at a higher sigma than the previous one ended at.
    alphas = [1 / (sigma * math.sqrt(1 + 1 / spec.gamma) + 1 - sigma) for sigma in boundaries]
    starts = [1 - alpha * (1 - sigma) for alpha, sigma in zip(alphas, boundaries, strict=True)]
    # The stages share the range of timesteps in proportion to their lengths.
    distances = [0, *itertools.accumulate(start - end for start, end in zip(starts, ends, strict=True))]
    timesteps = [TRAIN_TIMESTEPS * sigma_at(distance / distances[-1]) for distance in distances]
    return [
        Stage(
            start_sigma=starts[k],
            end_sigma=ends[k],
            first_timestep=timesteps[k],
            last_timestep=timesteps[k + 1],
            alpha=alphas[k],
            beta=alphas[k] * boundaries[k] / math.sqrt(spec.gamma),
        )
        for k in range(len(boundaries))
    ]


def downsample(x: Tensor, times: int = 1) -> Tensor:
    """Halve the last two axes this many times, by average pooling."""
    side = 2**times
    return x.unflatten(-1, (-1, side)).unflatten(-3, (-1, side)).mean((-3, -1)) if times else x


def downsample_noise(noise: Tensor, times: int) -> Tensor:
    """Downsample standard normal noise, and rescale it to unit variance."""
    return downsample(noise, times) * 2**times


def upsample(x: Tensor) -> Tensor:
    """Double the last two axes, by nearest-neighbor interpolation."""
    return x.repeat_interleave(2, -1).repeat_interleave(2, -2)


def block_noise(eps: Tensor, gamma: float) -> Tensor:
    """Turn standard normal noise into noise with variance 1 and covariance -gamma within each 2 by 2 block."""
    mean = upsample(downsample(eps))
    return math.sqrt(1 + gamma) * (eps - mean) + math.sqrt(max(0, 1 - 3 * gamma)) * mean


def unit_slice(unit: int, unit_frames: int) -> slice:
    """Return a unit's latent frames. Units count from 1, and unit 1 is frame 0 alone."""
    return slice(max(0, 1 + (unit - 2) * unit_frames), 1 + (unit - 1) * unit_frames)


def history(x: Tensor, unit: int, unit_frames: int, stage: int, stage_count: int) -> list[Tensor]:
    """Return the frames of full-resolution latents [..., T, h, w] that precede `unit`, as clips, oldest first.

    The previous unit has the resolution of `stage`, and each one before it is a stage coarser. The oldest units form
    a single clip at the coarsest resolution.
    """
    recent = range(max(1, unit - max(stage, 1)), unit)
    oldest = [(slice(0, unit_slice(recent.start, unit_frames).start), 0)] if recent.start > 1 else []
    clips = [*oldest, *((unit_slice(earlier, unit_frames), stage + 1 - (unit - earlier)) for earlier in recent)]
    return [downsample(x[..., frames, :, :], stage_count - 1 - clip_stage) for frames, clip_stage in clips]
