"""The mathematics of span infilling by flow matching. Time runs from t = 0 (noise) to t = 1 (data)."""

from typing import TypeVar

import torch
from torch import Tensor

Time = TypeVar("Time", float, Tensor)


def frame_mask(lengths: Tensor, frames: int) -> Tensor:
    return torch.arange(frames, device=lengths.device) < lengths[:, None]


def stratified_times(rows: int, offset: float, shift: int) -> Tensor:
    """t_i = sigmoid(Φ⁻¹((((i + shift) mod B) + offset) / B)): one logit-normal draw in each of B strata."""
    quantiles = ((torch.arange(rows, dtype=torch.float64) + shift) % rows + offset) / rows
    return torch.special.ndtri(quantiles).sigmoid().float()


def toward_noise(t: Time, shift: float) -> Time:
    """The timestep shift of Stable Diffusion 3: logit(t) falls by ln(shift). A shift of 1 returns t exactly."""
    return t / (1 + (shift - 1) * (1 - t))


def span_mask(lengths: Tensor, fraction: Tensor, start_uniform: Tensor, frames: int) -> Tensor:
    """[B, T], true on n = max(1, ⌊fraction·L⌋) consecutive real frames of each row, and on none of an empty one."""
    size = (fraction * lengths).floor().clamp(min=1).minimum(lengths)
    start = (start_uniform * (lengths - size + 1)).floor().minimum(lengths - size)
    return frame_mask(start + size, frames) & ~frame_mask(start, frames)


def dropped(r: Tensor, both: float, text: float, speaker: float) -> tuple[Tensor, Tensor]:
    """(text dropped, speaker dropped), with the three probabilities laid end to end along r ~ U[0, 1)."""
    return r < both + text, (r < both) | ((r >= both + text) & (r < both + text + speaker))


def on_path(noise: Tensor, data: Tensor, t: Tensor, valid: Tensor) -> Tensor:
    """m·((1 - t)·noise + t·data)."""
    return torch.lerp(noise, data, t[:, None, None]) * valid[..., None]


def squared_error(prediction: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """The mean over the last axis, summed where the mask holds."""
    return ((prediction - target).square().mean(-1) * mask).sum()


def least_squares(scores: Tensor, label: float, valid: Tensor) -> Tensor:
    return ((scores - label).square() * valid).sum()
