"""The part of a tensor that one rank holds. Under every strategy it is a contiguous range of the flattened tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 256
"""How many quantized values share one scale."""


class BlockQuantization(NamedTuple):
    """Blockwise 8-bit quantization: element i decodes to codebook[values[i]] * scales[i // BLOCK]."""

    scales: Tensor
    codebook: Tensor


@dataclass(frozen=True)
class Shard:
    """The elements from `start` to `stop` of a flattened tensor."""

    values: Tensor
    """A view of the rank's own memory. It has the tensor's shape if it covers all of it, and is 1-D otherwise."""
    shape: tuple[int, ...]
    """The shape of the whole tensor."""
    start: int = 0
    quantization: BlockQuantization | None = None

    @classmethod
    def whole(cls, tensor: Tensor) -> Shard:
        """Return a shard that covers all of `tensor`."""
        return cls(tensor.detach(), tuple(tensor.shape))

    @classmethod
    def of(cls, local: Tensor, shape: Sequence[int], start: int) -> Shard:
        """Return the shard that `local` holds of a tensor of this shape, from `start` on, without any padding."""
        size = math.prod(shape)
        flat = local.detach().view(-1)[: max(0, size - start)]
        return cls(flat.view(tuple(shape)) if len(flat) == size else flat, tuple(shape), min(start, size))

    @property
    def stop(self) -> int:
        return self.start + self.values.numel()

    def like(self, values: Tensor) -> Shard:
        """Return a shard with the same shape and range, but other, unquantized values."""
        return replace(self, values=values, quantization=None)

    def decoded(self) -> Shard:
        """Return this shard dequantized, or itself if it is not quantized."""
        if self.quantization is None:
            return self
        scales = self.quantization.scales.repeat_interleave(BLOCK)[: self.values.numel()]
        return self.like(self.quantization.codebook[self.values.int()] * scales.view_as(self.values))

    @torch.no_grad()
    def copy_from(self, other: Shard) -> None:
        """Copy the elements where the two shards overlap. If this shard is quantized, the ranges must be equal."""
        same = (self.start, self.stop) == (other.start, other.stop)
        if self.quantization:
            assert same
            other = other if other.quantization else _quantize(other, self.quantization.codebook.cpu())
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
"""Shards by tensor name."""


def _quantize(shard: Shard, codebook: Tensor) -> Shard:
    size = shard.values.numel()
    blocks = F.pad(shard.values.reshape(-1), (0, -size % BLOCK)).view(-1, BLOCK)
    scales = blocks.abs().amax(1)
    relative = blocks / torch.where(scales > 0, scales, 1)[:, None]
    codes = torch.bucketize(relative, (codebook[1:] + codebook[:-1]) / 2, out_int32=True).view(-1)[:size]
    return replace(shard, values=codes.to(torch.uint8), quantization=BlockQuantization(scales, codebook))
