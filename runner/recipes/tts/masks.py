"""Masks for span infilling: padding, the span that the model must generate, and conditioning dropout."""

import torch
from torch import Tensor


def length_mask(lengths: Tensor, max_length: int) -> Tensor:
    """Return a boolean mask [B, max_length] that is true on each sample's first `lengths` positions."""
    return torch.arange(max_length, device=lengths.device) < lengths[:, None]


def span_mask(lengths: Tensor, fraction: Tensor, start_uniform: Tensor, frames: int) -> Tensor:
    """Return a boolean mask [B, frames] with one contiguous span in each sample, which never covers padding.

    A sample of length L gets max(1, ⌊fraction·L⌋) frames, or none if it is empty. `start_uniform`, in [0, 1), chooses
    among the possible start positions.
    """
    size = (fraction * lengths).floor().clamp(min=1).minimum(lengths)
    start = (start_uniform * (lengths - size + 1)).floor().minimum(lengths - size)
    return length_mask(start + size, frames) & ~length_mask(start, frames)


def conditioning_dropout(uniform: Tensor, both: float, text: float, speaker: float) -> tuple[Tensor, Tensor]:
    """Return the boolean masks (text dropped, speaker dropped), each [B], for classifier-free guidance.

    `both`, `text` and `speaker` are the probabilities of three exclusive events. They take consecutive intervals of
    [0, 1), and each sample's `uniform` draw falls into at most one of them.
    """
    only_speaker = (uniform >= both + text) & (uniform < both + text + speaker)
    return uniform < both + text, (uniform < both) | only_speaker
