"""Rectified flow, where the level 1 is noise and 0 is data:  x_s = (1 - s)·x + s·noise,  velocity = noise - x."""

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

TIME_SCALE = 1000


def shifted(level: Tensor, shift: float) -> Tensor:
    return shift * level / (1 + (shift - 1) * level)


def network_input(x: Tensor, still: Tensor, *, replace: bool) -> Tensor:
    """`x` is [B, C, T, h, w], and `still` is one frame."""
    if replace:
        return torch.cat([still, x[:, :, 1:]], 2)
    marked = torch.cat([still, torch.ones_like(still[:, :1])], 1)
    return torch.cat([x, F.pad(marked, (0, 0, 0, 0, 0, x.shape[2] - 1))], 1)


def sampling_levels(steps: int, shift: float) -> Tensor:
    return shifted(torch.linspace(1, 0, steps + 1), shift)


def integrate(velocity: Callable[[Tensor, float], Tensor], x: Tensor, levels: list[float]) -> Tensor:
    for level, following in itertools.pairwise(levels):
        x = x + (following - level) * velocity(x, level).float()
    return x
