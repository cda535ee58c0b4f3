"""Multi-scale residual vector quantization, in float32.

Each scale quantizes the residual that the coarser scales left of a feature map [B, C, h, w]. A scale is a square map of
side x side tokens, and L is the number of tokens of all scales together.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

CONVOLUTIONS = 4
"""The number of convolutions that refine the upsampled codes. Neighboring scales share one."""


@cache
def convolution_index(scale: int, scales: int) -> int:
    """Return the index of the convolution that a scale uses, out of `scales` scales.

    Some scales lie exactly between two convolutions. The published weights depend on how this expression rounds there.
    """
    return int(np.abs(np.linspace(1 / 12, 11 / 12, CONVOLUTIONS) - scale / (scales - 1)).argmin())


@dataclass(frozen=True)
class Quantizer:
    """Converts between feature maps and multi-scale tokens. It owns no parameters."""

    scales: Sequence[int]
    """The side of each scale's token map, coarsest first."""
    codebook: Tensor
    """[vocabulary, C]."""
    convolve: Callable[[int, Tensor], Tensor]
    """Applies the convolution with the given index."""

    def blank(self, batch_size: int) -> Tensor:
        """Return the all-zero feature map [B, C, h, w] from which a reconstruction starts."""
        return self.codebook.new_zeros(batch_size, self.codebook.shape[1], self.scales[-1], self.scales[-1])

    def seen_at(self, scale: int, features: Tensor) -> Tensor:
        """Average-pool a feature map to a scale's resolution, and flatten it to [B, side², C]."""
        return F.adaptive_avg_pool2d(features, self.scales[scale]).flatten(2).mT

    def added(self, reconstruction: Tensor, scale: int, tokens: Tensor) -> Tensor:
        """Return the reconstruction plus one scale's tokens [B, side²], which are embedded, upsampled and refined."""
        with torch.autocast(reconstruction.device.type, enabled=False):
            codes = F.embedding(tokens, self.codebook).mT.unflatten(2, (self.scales[scale], -1))
            if scale < len(self.scales) - 1:
                codes = _upsample(codes, reconstruction.shape[2])
            return reconstruction + (codes + self.convolve(convolution_index(scale, len(self.scales)), codes)) / 2

    def quantized(self, features: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield, for each scale, its tokens [B, side²] and the reconstruction up to and including it."""
        reconstruction = self.blank(len(features))
        for scale in range(len(self.scales)):
            with torch.no_grad(), torch.autocast(features.device.type, enabled=False):
                residual = self.seen_at(scale, features - reconstruction)
                tokens = (self.codebook.square().sum(1) - 2 * residual @ self.codebook.T).argmin(2)
            reconstruction = self.added(reconstruction, scale, tokens)
            yield tokens, reconstruction

    def tokens(self, features: Tensor) -> Tensor:
        """Return the tokens of all scales, [B, L]."""
        return torch.cat([tokens for tokens, _ in self.quantized(features)], 1)

    def teacher_input(self, tokens: Tensor, scales: int) -> Tensor:
        """Return the transformer's teacher-forcing inputs for the first `scales` scales, [B, their tokens - 1, C].

        Each scale's input is the reconstruction from the coarser scales, pooled to its resolution. The first scale has
        none.
        """
        reconstruction = self.blank(len(tokens))
        inputs = [self.seen_at(0, reconstruction)[:, :0]]
        for scale, scale_tokens in enumerate(tokens.split([side**2 for side in self.scales], 1)[: scales - 1]):
            reconstruction = self.added(reconstruction, scale, scale_tokens)
            inputs.append(self.seen_at(scale + 1, reconstruction))
        return torch.cat(inputs, 1)

    def straight_through(self, features: Tensor, commitment: float) -> tuple[Tensor, Tensor, Tensor]:
        """Return the quantized features with a straight-through gradient, the tokens [B, L], and the VQ loss [B]."""
        tokens, reconstructions = zip(*self.quantized(features), strict=True)
        stacked = torch.stack(reconstructions)
        errors = commitment * (stacked.detach() - features).square() + (stacked - features.detach()).square()
        return features + (reconstructions[-1] - features).detach(), torch.cat(tokens, 1), errors.mean((0, 2, 3, 4))


class QuantizerWeights(NamedTuple):
    """The weights of a frozen quantizer. They are small and go with each batch, so a row's cache holds only tokens.

    `book` is the codebook; `weights` and `biases` are the convolutions'. The feature cache stores these field names.
    """

    book: Tensor
    weights: Tensor
    biases: Tensor

    def quantizer(self, scales: Sequence[int]) -> Quantizer:
        """Return a quantizer that uses these weights."""
        return Quantizer(scales, self.book, lambda n, x: F.conv2d(x, self.weights[n], self.biases[n], padding=1))


def _upsample(codes: Tensor, side: int) -> Tensor:
    if codes.is_cuda and codes.requires_grad and torch.are_deterministic_algorithms_enabled():
        # In torch 2.11 bicubic's backward has no deterministic CUDA kernel.
        return upsample_by_matmul(codes, side)
    return F.interpolate(codes, (side, side), mode="bicubic")


def upsample_by_matmul(codes: Tensor, side: int) -> Tensor:
    """Upsample bicubically with two matrix products, whose backward pass is deterministic on CUDA."""
    eye = torch.eye(codes.shape[2], device=codes.device)[None, None]
    weights = F.interpolate(eye, (side, codes.shape[2]), mode="bicubic")[0, 0]
    return weights @ codes @ weights.T
