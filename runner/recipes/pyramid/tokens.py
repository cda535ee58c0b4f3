"""Clips [B, C, T, h, w] as one sequence of patches, oldest first, with the noisy clip last."""

from collections.abc import Sequence

import torch
from torch import Tensor

from runner.recipes.pyramid.config import PATCH


def grid(clip: Tensor) -> tuple[int, int, int]:
    return clip.shape[2], clip.shape[3] // PATCH, clip.shape[4] // PATCH


def patches(clip: Tensor) -> Tensor:
    """Within a patch the channel runs fastest, unlike in diffusers' Flux pipeline."""
    split = clip.unflatten(4, (-1, PATCH)).unflatten(3, (-1, PATCH))
    return split.permute(0, 2, 3, 5, 4, 6, 1).flatten(4).flatten(1, 3)


def unpatched(tokens: Tensor, shape: tuple[int, int, int]) -> Tensor:
    split = tokens.unflatten(2, (PATCH, PATCH, -1)).unflatten(1, shape)
    return split.permute(0, 6, 1, 2, 4, 3, 5).flatten(5).flatten(3, 4)


def positions(clips: Sequence[Tensor]) -> Tensor:
    """[tokens, 3]: time, row and column. A coarser clip's patches stand at their centres on the noisy clip's grid."""
    found, time, (_, *finest) = [], 0, grid(clips[-1])
    for clip in clips:
        frames, *sides = grid(clip)
        axes = [torch.arange(time, time + frames, dtype=torch.float32, device=clip.device)]
        axes += [(torch.arange(m, device=clip.device) + 0.5) * n / m - 0.5 for m, n in zip(sides, finest, strict=True)]
        found.append(torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).flatten(0, 2))
        time += frames
    return torch.cat(found)
