"""Ulysses sequence parallelism: a group of ranks shares one micro-batch, and each holds a shard of the tokens.

Before attention an all-to-all turns token shards into head shards, and after it another turns them back. Each
operation's backward is its exact transpose, and each rank's loss is weighted by 1 / size, so the gradients need no
special handling.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup


@dataclass(frozen=True)
class SequenceGroup:
    """The ranks that share a micro-batch, and the collectives between them.

    Tensors have tokens on axis 1 and heads on axis 2. With the default size of 1, every method returns its input.
    """

    size: int = 1
    rank: int = 0
    group: ProcessGroup | None = None

    def pad(self, x: Tensor) -> Tensor:
        """Append zeros along the token axis until its length is a multiple of the group's size."""
        missing = -x.shape[1] % self.size
        return F.pad(x, (0, 0) * (x.ndim - 2) + (0, missing)) if missing else x

    def own(self, x: Tensor, axis: int = 1) -> Tensor:
        """Return this rank's shard of `x` along `axis`. Every rank must hold all of `x`."""
        return x if self.size == 1 else x.unflatten(axis, (self.size, -1)).select(axis, self.rank)

    def whole(self, x: Tensor) -> Tensor:
        """All-gather the token shards: [B, T / size, ...] to [B, T, ...]."""
        return x if self.size == 1 else self._exchange(x.expand(self.size, *x.shape)).movedim(0, 1).flatten(1, 2)

    def to_heads(self, x: Tensor) -> Tensor:
        """Reshard from tokens to heads: [B, T / size, H, ...] to [B, T, H / size, ...]."""
        return self._swap(x, split=2, join=1)

    def to_tokens(self, x: Tensor) -> Tensor:
        """Reshard from heads to tokens: [B, T, H / size, ...] to [B, T / size, H, ...]."""
        return self._swap(x, split=1, join=2)

    def _swap(self, x: Tensor, split: int, join: int) -> Tensor:
        if self.size == 1:
            return x
        parts = self._exchange(x.unflatten(split, (self.size, -1)).movedim(split, 0))
        return parts.movedim(0, join).flatten(join, join + 1)

    def _exchange(self, parts: Tensor) -> Tensor:
        return _AllToAll.apply(parts, self.group)


class _AllToAll(torch.autograd.Function):
    """Sends `parts[i]` to rank i, and replaces it with rank i's part for this rank. The backward is the same call."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, parts: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group  # type: ignore[attr-defined]
        return _all_to_all(parts, group)

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_to_all(gradient, ctx.group), None  # type: ignore[attr-defined]


def _all_to_all(parts: Tensor, group: ProcessGroup) -> Tensor:
    from torch.distributed._functional_collectives import all_to_all_single, wait_tensor

    return wait_tensor(all_to_all_single(parts.contiguous(), None, None, group))
