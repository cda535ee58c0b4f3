"""The Conformer critic: one score for every four frames of the generator's hidden states.

Convolutions and group norms never see padding, so a row's scores do not depend on its batch-mates.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.recipes.tts.config import CriticSpec
from runner.recipes.tts.flow import frame_mask
from runner.recipes.tts.layers import SelfAttention, feed_forward


def _convolution(inputs: int, outputs: int, kernel: int, dilation: int = 1, groups: int = 1) -> nn.Conv1d:
    return nn.Conv1d(inputs, outputs, kernel, padding=dilation * (kernel // 2), dilation=dilation, groups=groups)


class MaskedGroupNorm(nn.GroupNorm):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override]
        """x is [B, C, T] and mask [B, 1, T]. The result is zero on padding."""
        groups, weights = x.float().unflatten(1, (self.num_groups, -1)), mask[:, None]
        share = weights / (weights.sum(-1, keepdim=True) * groups.shape[2])
        centred = groups - (groups * share).sum((2, 3), keepdim=True)
        normal = centred * torch.rsqrt((centred.square() * share).sum((2, 3), keepdim=True) + self.eps)
        return torch.addcmul(self.bias[:, None], normal.flatten(1, 2), self.weight[:, None]) * mask


class ResidualUnit(nn.Module):
    def __init__(self, width: int, dilation: int, dropout: float) -> None:
        super().__init__()
        self.dilated = _convolution(width, width, 3, dilation)
        self.norm = MaskedGroupNorm(8, width)
        self.plain = _convolution(width, width, 3)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        y = self.dropout(self.norm(self.dilated(x).relu(), mask))
        return x + self.dropout(self.plain(y).relu()) * mask


class Halving(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.units = nn.ModuleList(ResidualUnit(width, 3**j, dropout) for j in range(3))
        self.norm = MaskedGroupNorm(1, width)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        for unit in self.units:
            x = unit(x, mask)
        # The pooling gives a view, which FSDP warns of.
        return F.avg_pool1d(self.norm(x, mask), 2).clone()


class ConformerLayer(nn.Module):
    def __init__(self, width: int, heads: int, kernel: int) -> None:
        super().__init__()
        self.first_mlp, self.second_mlp = feed_forward(width, 2 * width), feed_forward(width, 2 * width)
        self.attention_norm, self.convolution_norm, self.final_norm = (nn.LayerNorm(width) for _ in range(3))
        self.attention = SelfAttention(width, heads)
        self.expand, self.project = nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.depthwise = _convolution(width, width, kernel, groups=width)
        self.depthwise_norm = MaskedGroupNorm(1, width)

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        mask = valid[:, None].float()
        x = x + 0.5 * self.first_mlp(x)
        x = x + self.attention(self.attention_norm(x), valid)
        y = F.glu(self.expand(self.convolution_norm(x))).transpose(1, 2) * mask
        x = x + self.project(F.silu(self.depthwise_norm(self.depthwise(y), mask)).transpose(1, 2))
        return self.final_norm(x + 0.5 * self.second_mlp(x))


class Critic(nn.Module):
    def __init__(self, features: int, spec: CriticSpec) -> None:
        super().__init__()
        self.input = _convolution(features, spec.width, 3)
        self.halvings = nn.ModuleList(Halving(spec.width, spec.dropout) for _ in range(2))
        kernels = [spec.kernel // 2] + [spec.kernel] * (spec.layers - 1)
        self.layers = nn.ModuleList(ConformerLayer(spec.width, spec.heads, kernel) for kernel in kernels)
        self.score = nn.Linear(spec.width, 1)

    def forward(self, features: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """[B, T, K·d] to float32 scores [B, T // 4], with the mask of the real ones."""
        lengths = valid.sum(1)
        x = F.pad(features.transpose(1, 2), (0, max(0, 4 - features.shape[1])))
        mask = frame_mask(lengths, x.shape[-1])[:, None].float()
        x = self.input(x * mask)
        for halving in self.halvings:
            x = halving(x * mask, mask)
            lengths = (lengths // 2).clamp(min=1)
            mask = frame_mask(lengths, x.shape[-1])[:, None].float()
        x, valid = (x * mask).transpose(1, 2), mask[:, 0].bool()
        for layer in self.layers:
            x = layer(x, valid)
        return self.score(x)[..., 0].float(), valid


def score_count(lengths: Tensor) -> Tensor:
    """How many real scores `Critic` gives for rows of these lengths."""
    return (lengths // 4).clamp(min=1)
