"""Multi-scale residual quantisation, in float32. Each scale codes what the coarser ones left of a feature map."""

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


@cache
def convolution_of(scale: int, scales: int) -> int:
    """Ties occur, and the published weights go with how exactly this rounds."""
    return int(np.abs(np.linspace(1 / 12, 11 / 12, CONVOLUTIONS) - scale / (scales - 1)).argmin())


@dataclass(frozen=True)
class Quantizer:
    scales: Sequence[int]
    book: Tensor
    convolve: Callable[[int, Tensor], Tensor]

    def blank(self, batch: int) -> Tensor:
        return self.book.new_zeros(batch, self.book.shape[1], self.scales[-1], self.scales[-1])

    def seen_at(self, scale: int, features: Tensor) -> Tensor:
        """[B, side², Cv]."""
        return F.adaptive_avg_pool2d(features, self.scales[scale]).flatten(2).mT

    def added(self, so_far: Tensor, scale: int, tokens: Tensor) -> Tensor:
        with torch.autocast(so_far.device.type, enabled=False):
            codes = F.embedding(tokens, self.book).mT.unflatten(2, (self.scales[scale], -1))
            if scale < len(self.scales) - 1:
                codes = _enlarged(codes, so_far.shape[2])
            return so_far + (codes + self.convolve(convolution_of(scale, len(self.scales)), codes)) / 2

    def quantized(self, features: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For each scale, its tokens and the features as they are rebuilt so far."""
        so_far = self.blank(len(features))
        for scale in range(len(self.scales)):
            with torch.no_grad(), torch.autocast(features.device.type, enabled=False):
                left = self.seen_at(scale, features - so_far)
                tokens = (self.book.square().sum(1) - 2 * left @ self.book.T).argmin(2)
            so_far = self.added(so_far, scale, tokens)
            yield tokens, so_far

    def tokens(self, features: Tensor) -> Tensor:
        return torch.cat([tokens for tokens, _ in self.quantized(features)], 1)

    def teacher_input(self, tokens: Tensor, scales: int) -> Tensor:
        """[B, L - 1, Cv] for the first so many scales: what each is shown of the ones before it."""
        so_far = self.blank(len(tokens))
        inputs = [self.seen_at(0, so_far)[:, :0]]
        for scale, own in enumerate(tokens.split([side**2 for side in self.scales], 1)[: scales - 1]):
            so_far = self.added(so_far, scale, own)
            inputs.append(self.seen_at(scale + 1, so_far))
        return torch.cat(inputs, 1)

    def straight_through(self, features: Tensor, commitment: float) -> tuple[Tensor, Tensor, Tensor]:
        """The rebuilt features, whose gradient goes to `features`; the tokens; and each sample's loss."""
        tokens, rebuilt = zip(*self.quantized(features), strict=True)
        each = torch.stack(rebuilt)
        errors = commitment * (each.detach() - features).square() + (each - features.detach()).square()
        return features + (rebuilt[-1] - features).detach(), torch.cat(tokens, 1), errors.mean((0, 2, 3, 4))


class Codes(NamedTuple):
    """A frozen quantiser's few weights, which travel with each batch so that only tokens need be cached."""

    book: Tensor
    weights: Tensor
    biases: Tensor

    def quantizer(self, scales: Sequence[int]) -> Quantizer:
        return Quantizer(scales, self.book, lambda n, x: F.conv2d(x, self.weights[n], self.biases[n], padding=1))


def _enlarged(codes: Tensor, side: int) -> Tensor:
    if codes.is_cuda and codes.requires_grad and torch.are_deterministic_algorithms_enabled():
        # In torch 2.11 bicubic's backward has no deterministic CUDA kernel.
        return enlarged_by_products(codes, side)
    return F.interpolate(codes, (side, side), mode="bicubic")


def enlarged_by_products(codes: Tensor, side: int) -> Tensor:
    eye = torch.eye(codes.shape[2], device=codes.device)[None, None]
    weights = F.interpolate(eye, (side, codes.shape[2]), mode="bicubic")[0, 0]
    return weights @ codes @ weights.T
