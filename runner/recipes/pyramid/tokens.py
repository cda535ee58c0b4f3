"""Converts latent clips [B, C, T, h, w] to one sequence of patches, oldest first, with the noisy clip last."""

from collections.abc import Sequence

import torch
from torch import Tensor

from runner.recipes.pyramid.config import PATCH


def grid(clip: Tensor) -> tuple[int, int, int]:
    """Return the clip's size in patches: (frames, rows, columns)."""
    return clip.shape[2], clip.shape[3] // PATCH, clip.shape[4] // PATCH


def patchify(clip: Tensor) -> Tensor:
    """Convert [B, C, T, h, w] to [B, tokens, PATCH²·C]. Channels vary fastest, unlike in diffusers' Flux pipeline."""
    split = clip.unflatten(4, (-1, PATCH)).unflatten(3, (-1, PATCH))
    return split.permute(0, 2, 3, 5, 4, 6, 1).flatten(4).flatten(1, 3)


def unpatchify(tokens: Tensor, shape: tuple[int, int, int]) -> Tensor:
    """Convert [B, tokens, PATCH²·C] back to [B, C, T, h, w]. `shape` is the clip's size in patches."""
    split = tokens.unflatten(2, (PATCH, PATCH, -1)).unflatten(1, shape)
    return split.permute(0, 6, 1, 2, 4, 3, 5).flatten(5).flatten(3, 4)


def positions(clips: Sequence[Tensor]) -> Tensor:
    """Return each token's (time, row, column), as [tokens, 3].

    Rows and columns are measured on the noisy clip's grid. A patch of a lower-resolution clip is placed at its center.
    """
    per_clip, time, (_, *finest) = [], 0, grid(clips[-1])
    for clip in clips:
        frames, *sides = grid(clip)
        axes = [torch.arange(time, time + frames, dtype=torch.float32, device=clip.device)]
        axes += [(torch.arange(m, device=clip.device) + 0.5) * n / m - 0.5 for m, n in zip(sides, finest, strict=True)]
        per_clip.append(torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).flatten(0, 2))
        time += frames
    return torch.cat(per_clip)
