"""Cameras, the noise schedule, DDIM and FreeInit. Clips are [B, N views, C, F frames, h, w], and frame 0 is clean."""

from __future__ import annotations

import torch
from torch import Tensor

TIMESTEPS = 1000
SIGNAL = (1 - torch.linspace(0.00085, 0.012, TIMESTEPS)).cumprod(0)
"""The share of the variance that is left of the data at each timestep."""

_CUTOFF, _ORDER = 0.25, 4


def cameras(views: int, elevation: float, azimuth: float) -> Tensor:
    """[N, 16]: camera-to-world matrices on the unit sphere, looking at the origin, with z up. Angles are degrees."""
    a = (azimuth + torch.arange(views, dtype=torch.float64) * 360 / views).deg2rad()
    e, zero = torch.full_like(a, elevation).deg2rad(), torch.zeros_like(a)
    right = torch.stack([-a.sin(), a.cos(), zero, zero], 1)
    up = torch.stack([-e.sin() * a.cos(), -e.sin() * a.sin(), e.cos(), zero], 1)
    back = torch.stack([e.cos() * a.cos(), e.cos() * a.sin(), e.sin(), zero], 1)
    return torch.stack([right, up, back, back + torch.eye(4)[3]], 2).flatten(1).float()


def mixed(clean: Tensor, noise: Tensor, signal: Tensor) -> Tensor:
    return signal.sqrt() * clean + (1 - signal).sqrt() * noise


def after_first(first: Tensor, later: Tensor) -> Tensor:
    return torch.cat([first[..., :1, :, :], later], -3)


def target(clean: Tensor, noise: Tensor, signal: Tensor, prediction: str) -> Tensor:
    return noise if prediction == "epsilon" else mixed(noise, -clean, signal)


def sampling_timesteps(steps: int) -> list[int]:
    return [1 + number * (TIMESTEPS // steps) for number in reversed(range(steps))]


def ddim_step(x: Tensor, output: Tensor, timestep: int, steps: int, prediction: str) -> Tensor:
    signal, earlier = SIGNAL[timestep], timestep - TIMESTEPS // steps
    noise = output if prediction == "epsilon" else mixed(output, x, signal)
    clean = (x - (1 - signal).sqrt() * noise) / signal.sqrt()
    return mixed(clean, noise, SIGNAL[earlier]) if earlier >= 0 else clean


def free_init(result: Tensor, first_noise: Tensor, new_noise: Tensor) -> Tensor:
    """The start of a later pass: the low frequencies of the result, noised again, and the high ones of new noise."""
    axes = (-3, -2, -1)
    t, y, x = ((2 * torch.arange(size, device=result.device) / size - 1).square() for size in result.shape[-3:])
    low_pass = 1 / (1 + ((t[:, None, None] + y[:, None] + x) / _CUTOFF**2) ** _ORDER)
    difference = torch.fft.fftn(mixed(result, first_noise, SIGNAL[-1]) - new_noise, dim=axes)
    return new_noise + torch.fft.ifftn(difference * torch.fft.ifftshift(low_pass), dim=axes).real
