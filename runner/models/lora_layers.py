"""peft's LoRA layers, with a forward pass that moves less memory. Importing this module imports peft."""

from __future__ import annotations

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn


class _ScaledAtLowRank:
    """Scales A's small output in place of B's large one, and leaves the input's dtype to autocast where that is on."""

    def forward(self: Any, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if arguments or options or self.disable_adapters or self.merged or self.active_adapters != ["default"]:
            return super().forward(x, *arguments, **options)  # type: ignore[misc]
        down, scale = self.lora_A["default"], self.scaling["default"]
        cast = x if torch.is_autocast_enabled(x.device.type) else x.to(down.weight.dtype)
        low_rank = down(self.lora_dropout["default"](cast))
        update = self.lora_B["default"](low_rank if scale == 1 else low_rank * scale)
        # Activation checkpointing recomputes only until the last tensor is saved, and a matmul saves its inputs before
        # it runs. So where this layer ends a block, its large matmul is not repeated if it comes last.
        result = self.base_layer(x)
        return (result + update).to(result.dtype)


class Linear(_ScaledAtLowRank, lora.Linear):  # type: ignore[misc]
    """A linear layer with a LoRA."""


class Conv2d(_ScaledAtLowRank, lora.Conv2d):  # type: ignore[misc]
    """A two-dimensional convolution with a LoRA."""


def use_faster_forward(layer: nn.Module) -> None:
    """Give one of peft's plain LoRA layers this module's forward pass, if there is one for its class."""
    faster: dict[type, Any] = {lora.Linear: Linear, lora.Conv2d: Conv2d}
    layer.__class__ = faster.get(type(layer), type(layer))
