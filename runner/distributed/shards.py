"""What a rank holds of a tensor. Under every strategy that is one stretch of the flattened tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 256


class BlockQuantization(NamedTuple):
    """For values that are bytes: value i stands for codebook[values[i]] * scales[i // BLOCK]."""

    scales: Tensor
    codebook: Tensor


@dataclass(frozen=True)
class Shard:
    values: Tensor
    """Shares memory with what the rank computes on. In the tensor's shape if it is all of it, else flat."""
    shape: tuple[int, ...]
    """Of the whole tensor."""
    start: int = 0
    quantization: BlockQuantization | None = None

    @classmethod
    def whole(cls, tensor: Tensor) -> Shard:
        return cls(tensor.detach(), tuple(tensor.shape))

    @classmethod
    def of(cls, local: Tensor, shape: Sequence[int], start: int) -> Shard:
        """`local` may end in padding."""
        size = math.prod(shape)
        flat = local.detach().view(-1)[: max(0, size - start)]
        return cls(flat.view(tuple(shape)) if len(flat) == size else flat, tuple(shape), min(start, size))

    @property
    def stop(self) -> int:
        return self.start + self.values.numel()

    def like(self, values: Tensor) -> Shard:
        """The same stretch of another tensor of this shape."""
        return replace(self, values=values, quantization=None)

    def decoded(self) -> Shard:
        if self.quantization is None:
            return self
        scales = self.quantization.scales.repeat_interleave(BLOCK)[: self.values.numel()]
        return self.like(self.quantization.codebook[self.values.int()] * scales.view_as(self.values))

    @torch.no_grad()
    def copy_from(self, other: Shard) -> None:
        """Copy what the two have in common. A coded piece takes only its very own stretch."""
        same = (self.start, self.stop) == (other.start, other.stop)
        if self.quantization:
            assert same
            other = other if other.quantization else _coded(other, self.quantization.codebook.cpu())
            for own, theirs in zip(self.quantization, other.quantization or (), strict=True):
                own.copy_(theirs)
        else:
            other = other.decoded()
        if same:
            self.values.copy_(other.values.reshape(self.values.shape))
        elif (start := max(self.start, other.start)) < (stop := min(self.stop, other.stop)):
            theirs = other.values.reshape(-1)[start - other.start : stop - other.start]
            self.values.view(-1)[start - self.start : stop - self.start].copy_(theirs)


Shards = dict[str, Shard]


def _coded(shard: Shard, codebook: Tensor) -> Shard:
    size = shard.values.numel()
    blocks = F.pad(shard.values.reshape(-1), (0, -size % BLOCK)).view(-1, BLOCK)
    scales = blocks.abs().amax(1)
    relative = blocks / torch.where(scales > 0, scales, 1)[:, None]
    codes = torch.bucketize(relative, (codebook[1:] + codebook[:-1]) / 2, out_int32=True).view(-1)[:size]
    return replace(shard, values=codes.to(torch.uint8), quantization=BlockQuantization(scales, codebook))
