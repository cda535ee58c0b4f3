"""How HunyuanVideo-I2V's transformer is given the first frame and the timestep, in training and in sampling."""

import torch
import torch.nn.functional as F
from torch import Tensor

TIMESTEP_SCALE = 1000
"""The network takes sigma and the embedded guidance scale multiplied by this."""


def with_first_frame(x: Tensor, first_frame: Tensor, *, replace: bool) -> Tensor:
    """Condition the noisy latents `x` [B, C, T, h, w] on the clean `first_frame` [B, C, 1, h, w].

    With `replace` ("token_replace"), it takes the place of frame 0. Otherwise ("latent_concat") it is appended as
    C more channels, with one mask channel. Both are zero in the later frames.
    """
    if replace:
        return torch.cat([first_frame, x[:, :, 1:]], 2)
    with_mask = torch.cat([first_frame, torch.ones_like(first_frame[:, :1])], 1)
    return torch.cat([x, F.pad(with_mask, (0, 0, 0, 0, 0, x.shape[2] - 1))], 1)
