"""Training timesteps: the distribution of the noise level, and the forward processes that add that much noise.

The noise level `sigma` runs from 0 (data) to 1 (noise). For a DDPM it is the timestep over the number of timesteps.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from runner.diffusion.flow_matching import interpolate, shift_sigma, velocity_target
from runner.plugin import UserError


@dataclass(frozen=True)
class SigmaDistribution:
    """A uniform or logit-normal distribution, followed by a timestep shift."""

    density: Literal["uniform", "logit_normal"]
    shift: float = 1.0
    logit_mean: float = 0.0
    logit_std: float = 1.0

    def cdf(self, sigma: float) -> float:
        """Return the probability of a noise level below `sigma`."""
        if not 0 < sigma < 1:
            return sigma
        unshifted = shift_sigma(sigma, 1 / self.shift)
        if self.density == "uniform":
            return unshifted
        return NormalDist(self.logit_mean, self.logit_std).cdf(math.log(unshifted / (1 - unshifted)))

    def sample(self, uniform: Tensor, low: float, high: float) -> Tensor:
        """Map uniform numbers to noise levels, with the distribution truncated to the range from `low` to `high`."""
        quantile = self.cdf(low) + uniform.double() * (self.cdf(high) - self.cdf(low))
        if self.density == "logit_normal":
            quantile = (self.logit_mean + self.logit_std * torch.special.ndtri(quantile)).sigmoid()
        return shift_sigma(quantile, self.shift).clamp(low, high).float()


def resolution_shift(scheduler: Mapping[str, Any], tokens: float) -> float:
    """Return FLUX's timestep shift, whose logarithm is linear in the token count, with this scheduler's constants."""
    low, high = scheduler.get("base_image_seq_len", 256), scheduler.get("max_image_seq_len", 4096)
    base, most = scheduler.get("base_shift", 0.5), scheduler.get("max_shift", 1.15)
    mu = base + (most - base) * (tokens - low) / (high - low)
    # Far beyond any image's shift, which only a long video's token count would reach.
    return mu if scheduler.get("time_shift_type") == "linear" else math.exp(min(mu, 10))


class Noised(NamedTuple):
    """A batch with noise added."""

    x: Tensor
    time: Tensor
    """[B]: sigma for flow matching, and the integer timestep for a DDPM."""
    target: Tensor
    """What the denoiser should predict."""


class ForwardProcess(Protocol):
    """Adds noise to clean latents, on the CPU."""

    def __call__(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> Noised: ...


def flow_process(clean: Tensor, noise: Tensor, sigma: Tensor) -> Noised:
    """Rectified flow: x = (1 - sigma) * clean + sigma * noise, and the target is noise - clean."""
    return Noised(interpolate(clean, noise, sigma), sigma, velocity_target(clean, noise))


class DDPMProcess:
    """The variance-preserving process that a DDPM, DDIM or Euler scheduler's config describes."""

    def __init__(self, scheduler: Mapping[str, Any]) -> None:
        from diffusers import DDPMScheduler

        self._prediction = scheduler.get("prediction_type", "epsilon")
        if "beta_schedule" not in scheduler or self._prediction not in ("epsilon", "v_prediction", "sample"):
            name = scheduler.get("_class_name", "scheduler")
            raise UserError(f"This pipeline's {name} does not describe a DDPM noise schedule, so it cannot be trained.")
        keys = ("num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "trained_betas")
        settings = {key: scheduler[key] for key in (*keys, "rescale_betas_zero_snr") if key in scheduler}
        self._scheduler = DDPMScheduler(**settings)

    def __call__(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> Noised:
        count = self._scheduler.config.num_train_timesteps
        timestep = (sigma * count).long().clamp(max=count - 1)
        if self._prediction == "v_prediction":
            target = self._scheduler.get_velocity(clean, noise, timestep)
        else:
            target = noise if self._prediction == "epsilon" else clean
        return Noised(self._scheduler.add_noise(clean, noise, timestep), timestep, target)
