"""The math of the multi-view recipe: cameras, the DDPM noise schedule, DDIM and FreeInit.

Clips are [B, N views, C, F frames, h, w]. Frame 0 is the condition, and is never noised.
"""

from __future__ import annotations

import torch
from torch import Tensor

TRAIN_TIMESTEPS = 1000
ALPHA_BAR = (1 - torch.linspace(0.00085, 0.012, TRAIN_TIMESTEPS)).cumprod(0)
"""The cumulative product of 1 - beta at each timestep, for a linear beta schedule."""

_BUTTERWORTH_CUTOFF, _BUTTERWORTH_ORDER = 0.25, 4


def cameras(views: int, elevation: float, azimuth: float) -> Tensor:
    """Return flattened camera-to-world matrices [N, 16], evenly spaced in azimuth. The angles are in degrees.

    The cameras lie on the unit sphere and look at the origin, with z up.
    """
    a = (azimuth + torch.arange(views, dtype=torch.float64) * 360 / views).deg2rad()
    e, zero = torch.full_like(a, elevation).deg2rad(), torch.zeros_like(a)
    right = torch.stack([-a.sin(), a.cos(), zero, zero], 1)
    up = torch.stack([-e.sin() * a.cos(), -e.sin() * a.sin(), e.cos(), zero], 1)
    back = torch.stack([e.cos() * a.cos(), e.cos() * a.sin(), e.sin(), zero], 1)
    return torch.stack([right, up, back, back + torch.eye(4)[3]], 2).flatten(1).float()


def add_noise(clean: Tensor, noise: Tensor, alpha_bar: Tensor) -> Tensor:
    """Return sqrt(alpha_bar) * clean + sqrt(1 - alpha_bar) * noise."""
    return alpha_bar.sqrt() * clean + (1 - alpha_bar).sqrt() * noise


def prepend_first_frame(clip: Tensor, later_frames: Tensor) -> Tensor:
    """Return frame 0 of `clip`, followed by `later_frames`."""
    return torch.cat([clip[..., :1, :, :], later_frames], -3)


def target(clean: Tensor, noise: Tensor, alpha_bar: Tensor, prediction: str) -> Tensor:
    """Return the regression target: the noise, or v = sqrt(alpha_bar) * noise - sqrt(1 - alpha_bar) * clean."""
    return noise if prediction == "epsilon" else add_noise(noise, -clean, alpha_bar)


def sampling_timesteps(steps: int) -> list[int]:
    """Return DDIM's timesteps in descending order, as diffusers' "leading" spacing with `steps_offset=1` does."""
    return [1 + step * (TRAIN_TIMESTEPS // steps) for step in reversed(range(steps))]


def ddim_step(x: Tensor, output: Tensor, timestep: int, steps: int, prediction: str) -> Tensor:
    """Take one deterministic DDIM step from `x`, given the network's `output` at `timestep`."""
    alpha_bar, next_timestep = ALPHA_BAR[timestep], timestep - TRAIN_TIMESTEPS // steps
    # From a v-prediction, eps = sqrt(alpha_bar) * v + sqrt(1 - alpha_bar) * x.
    eps = output if prediction == "epsilon" else add_noise(output, x, alpha_bar)
    clean = (x - (1 - alpha_bar).sqrt() * eps) / alpha_bar.sqrt()
    return add_noise(clean, eps, ALPHA_BAR[next_timestep]) if next_timestep >= 0 else clean


def free_init(result: Tensor, initial_noise: Tensor, new_noise: Tensor) -> Tensor:
    """Return the start of FreeInit's next pass: low frequencies from the renoised result, high ones from new noise."""
    axes = (-3, -2, -1)
    t, y, x = ((2 * torch.arange(size, device=result.device) / size - 1).square() for size in result.shape[-3:])
    low_pass = 1 / (1 + ((t[:, None, None] + y[:, None] + x) / _BUTTERWORTH_CUTOFF**2) ** _BUTTERWORTH_ORDER)
    difference = torch.fft.fftn(add_noise(result, initial_noise, ALPHA_BAR[-1]) - new_noise, dim=axes)
    return new_noise + torch.fft.ifftn(difference * torch.fft.ifftshift(low_pass), dim=axes).real
