"""Small layers shared by the generator, the text encoder and the critic."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPS = 1e-6


def rms(x: Tensor) -> Tensor:
    """Return x / sqrt(mean(x²) + eps) over the last dimension, in float32."""
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS)


class RMSNorm(nn.Module):
    """RMS normalization in float32. The gain may have several dimensions, such as one vector for each head."""

    def __init__(self, *gain_shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(gain_shape))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return rms(x) * self.weight


class SelfAttention(nn.Module):
    """Bidirectional multi-head self-attention with a key padding mask."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, visible: Tensor) -> Tensor:
        """Attend over x [B, T, width]. `visible` is a boolean mask [B, T] that is false on padding."""
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=visible[:, None, None])
        return self.out(attended.transpose(1, 2).flatten(2))


def reset_parameters(network: nn.Module, name: str) -> None:
    """Apply PyTorch's default initialization to the submodule `name`, if it has one."""
    if reset := getattr(network.get_submodule(name), "reset_parameters", None):
        reset()


def feed_forward(width: int, hidden_width: int) -> nn.Module:
    """Return a pre-norm MLP with one hidden layer."""
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden_width), nn.SiLU(), nn.Linear(hidden_width, width))


def sinusoids(positions: Tensor, size: int) -> Tensor:
    """Return sinusoidal embeddings [..., size]: the cosines, then the sines, of position * 10000^(-j / (size / 2))."""
    angles = positions[..., None].float() * frequencies(size // 2, positions.device)
    return torch.cat([angles.cos(), angles.sin()], -1)


def frequencies(count: int, device: torch.device) -> Tensor:
    """Return 10000^(-j / count) for each j below `count`, for sinusoidal and rotary embeddings."""
    return 10000 ** (-torch.arange(count, device=device, dtype=torch.float32) / count)
