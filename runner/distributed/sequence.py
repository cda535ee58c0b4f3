"""Ulysses sequence parallelism: a group of ranks shares one slot, each with a part of the tokens.

Around attention they trade their parts of the tokens for parts of the heads. Each operation's backward is its exact
transpose, and each rank's loss counts 1 / size. So the gradients need no treatment of their own.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup


@dataclass(frozen=True)
class SequenceGroup:
    """With the defaults every method returns what it is given. Axis 1 holds the tokens, and axis 2 the heads."""

    size: int = 1
    rank: int = 0
    group: ProcessGroup | None = None

    def pad(self, x: Tensor) -> Tensor:
        """Zeros after the last token, until the ranks' parts are equal."""
        missing = -x.shape[1] % self.size
        return F.pad(x, (0, 0) * (x.ndim - 2) + (0, missing)) if missing else x

    def own(self, x: Tensor, axis: int = 1) -> Tensor:
        """This rank's part of an axis that all ranks hold whole."""
        return x if self.size == 1 else x.unflatten(axis, (self.size, -1)).select(axis, self.rank)

    def whole(self, x: Tensor) -> Tensor:
        """[B, T / size, ...] to [B, T, ...]."""
        return x if self.size == 1 else self._trade(x.expand(self.size, *x.shape)).movedim(0, 1).flatten(1, 2)

    def to_heads(self, x: Tensor) -> Tensor:
        """[B, T / size, H, ...] to [B, T, H / size, ...]."""
        return self._swap(x, split=2, join=1)

    def to_tokens(self, x: Tensor) -> Tensor:
        """[B, T, H / size, ...] to [B, T / size, H, ...]."""
        return self._swap(x, split=1, join=2)

    def _swap(self, x: Tensor, split: int, join: int) -> Tensor:
        if self.size == 1:
            return x
        parts = self._trade(x.unflatten(split, (self.size, -1)).movedim(split, 0))
        return parts.movedim(0, join).flatten(join, join + 1)

    def _trade(self, parts: Tensor) -> Tensor:
        return _AllToAll.apply(parts, self.group)


class _AllToAll(torch.autograd.Function):
    """Part i goes to rank i, and rank i's part for this rank takes its place. This is its own transpose."""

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
