"""The Conformer critic (discriminator), which gives one score for every four frames of the generator's hidden states.

Padding is masked out of every convolution and group norm, so a sample's scores do not depend on the rest of its batch.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.recipes.tts.config import CriticSpec
from runner.recipes.tts.layers import SelfAttention, feed_forward
from runner.recipes.tts.masks import length_mask


def _conv1d(in_channels: int, out_channels: int, kernel: int, dilation: int = 1, groups: int = 1) -> nn.Conv1d:
    return nn.Conv1d(
        in_channels, out_channels, kernel, padding=dilation * (kernel // 2), dilation=dilation, groups=groups
    )


class MaskedGroupNorm(nn.GroupNorm):
    """Group norm whose mean and variance ignore padding."""

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override]
        """Normalize x [B, C, T] over the frames where mask [B, 1, T] is 1. The result is zero on padding."""
        groups, weights = x.float().unflatten(1, (self.num_groups, -1)), mask[:, None]
        mean_weights = weights / (weights.sum(-1, keepdim=True) * groups.shape[2])
        centered = groups - (groups * mean_weights).sum((2, 3), keepdim=True)
        normalized = centered * torch.rsqrt((centered.square() * mean_weights).sum((2, 3), keepdim=True) + self.eps)
        return torch.addcmul(self.bias[:, None], normalized.flatten(1, 2), self.weight[:, None]) * mask


class ResidualUnit(nn.Module):
    """A residual block of a dilated and an ordinary convolution, on [B, C, T]."""

    def __init__(self, width: int, dilation: int, dropout: float) -> None:
        super().__init__()
        self.dilated = _conv1d(width, width, 3, dilation)
        self.norm = MaskedGroupNorm(8, width)
        self.plain = _conv1d(width, width, 3)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        y = self.dropout(self.norm(self.dilated(x).relu(), mask))
        return x + self.dropout(self.plain(y).relu()) * mask


class DownsampleBlock(nn.Module):
    """Three residual units with dilations 1, 3 and 9, then average pooling from [B, C, T] to [B, C, T // 2]."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.units = nn.ModuleList(ResidualUnit(width, 3**j, dropout) for j in range(3))
        self.norm = MaskedGroupNorm(1, width)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        for unit in self.units:
            x = unit(x, mask)
        # Pooling returns a view, and FSDP warns when a wrapped module returns one.
        return F.avg_pool1d(self.norm(x, mask), 2).clone()


class ConformerLayer(nn.Module):
    """A Conformer block on [B, T, width]: half an MLP step, self-attention, convolution, and another half MLP step."""

    def __init__(self, width: int, heads: int, kernel: int) -> None:
        super().__init__()
        self.first_mlp, self.second_mlp = feed_forward(width, 2 * width), feed_forward(width, 2 * width)
        self.attention_norm, self.convolution_norm, self.final_norm = (nn.LayerNorm(width) for _ in range(3))
        self.attention = SelfAttention(width, heads)
        self.expand, self.project = nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.depthwise = _conv1d(width, width, kernel, groups=width)
        self.depthwise_norm = MaskedGroupNorm(1, width)

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        mask = valid[:, None].float()
        x = x + 0.5 * self.first_mlp(x)
        x = x + self.attention(self.attention_norm(x), valid)
        y = F.glu(self.expand(self.convolution_norm(x))).transpose(1, 2) * mask
        x = x + self.project(F.silu(self.depthwise_norm(self.depthwise(y), mask)).transpose(1, 2))
        return self.final_norm(x + 0.5 * self.second_mlp(x))


class Critic(nn.Module):
    """Downsamples the hidden states by four, and scores each remaining position with Conformer layers."""

    def __init__(self, in_features: int, spec: CriticSpec) -> None:
        super().__init__()
        self.input = _conv1d(in_features, spec.width, 3)
        # The attribute's name is part of the checkpoint format.
        self.halvings = nn.ModuleList(DownsampleBlock(spec.width, spec.dropout) for _ in range(2))
        kernels = [spec.kernel // 2] + [spec.kernel] * (spec.layers - 1)
        self.layers = nn.ModuleList(ConformerLayer(spec.width, spec.heads, kernel) for kernel in kernels)
        self.score = nn.Linear(spec.width, 1)

    def forward(self, features: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Return float32 scores [B, T // 4], and a boolean mask of those that are not padding.

        `features` is [B, T, blocks·width]: the hidden states of all generator blocks, concatenated. `valid` is [B, T].
        """
        lengths = valid.sum(1)
        x = F.pad(features.transpose(1, 2), (0, max(0, 4 - features.shape[1])))
        mask = length_mask(lengths, x.shape[-1])[:, None].float()
        x = self.input(x * mask)
        for downsample in self.halvings:
            x = downsample(x * mask, mask)
            lengths = (lengths // 2).clamp(min=1)
            mask = length_mask(lengths, x.shape[-1])[:, None].float()
        x, valid = (x * mask).transpose(1, 2), mask[:, 0].bool()
        for layer in self.layers:
            x = layer(x, valid)
        return self.score(x)[..., 0].float(), valid


def score_count(lengths: Tensor) -> Tensor:
    """Return how many of the critic's scores are not padding, for samples of these lengths."""
    return (lengths // 4).clamp(min=1)
