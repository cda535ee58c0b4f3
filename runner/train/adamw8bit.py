"""AdamW with both moments quantized to 8 bits: the base class, and the optimizer for weights on the CPU.

The optimizer class of bitsandbytes does not expose how its state is quantized, which a checkpoint needs for
resharding, so its kernels are called directly. `adamw8bit_gpu` has the optimizer for weights on a GPU.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from functools import cache
from typing import Any

import torch
from torch import Tensor

from runner.distributed.shards import BLOCK, BlockQuantization

MIN_QUANTIZED_NUMEL = 4096
"""Smaller tensors, such as biases and norm weights, keep float32 moments."""
MOMENT_IS_SIGNED = {"exp_avg": True, "exp_avg_sq": False}


def quantization_key(moment: str) -> str:
    """Return the key under which a parameter's optimizer state holds the `BlockQuantization` of a moment."""
    return f"{moment}#quantization"


@cache
def codebook(device: torch.device, *, signed: bool) -> Tensor:
    """Return the 256 values that the 8-bit codes stand for."""
    from bitsandbytes.functional import create_dynamic_map

    return create_dynamic_map(signed=signed).to(device, non_blocking=True)


class QuantizedOptimizer(torch.optim.Optimizer, ABC):
    """An optimizer with quantized state. It allocates that state itself, also for a checkpoint to be loaded into."""

    @abstractmethod
    def initial_state(self, parameter: Tensor) -> dict[str, Any]:
        """Return a parameter's state before its first step."""

    def _state_of(self, parameter: Tensor) -> dict[str, Any]:
        if not self.state.get(parameter):
            self.state[parameter] = self.initial_state(parameter)
        return self.state[parameter]


class AdamW8bit(QuantizedOptimizer):
    """8-bit AdamW for weights on the CPU. Its results equal those of `bitsandbytes.optim.AdamW8bit`."""

    def initial_state(self, parameter: Tensor) -> dict[str, Any]:
        state: dict[str, Any] = {"step": torch.zeros(())}
        quantized = parameter.numel() >= MIN_QUANTIZED_NUMEL
        for key, signed in MOMENT_IS_SIGNED.items():
            state[key] = torch.zeros_like(parameter, dtype=torch.uint8 if quantized else None)
            if quantized:
                scales = parameter.new_zeros(math.ceil(parameter.numel() / BLOCK))
                table = codebook(parameter.device, signed=signed).clone()
                state[quantization_key(key)] = BlockQuantization(scales, table)
        return state

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad.contiguous(), group)

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        from bitsandbytes.functional import optimizer_update_8bit_blockwise, optimizer_update_32bit

        state = self._state_of(parameter)
        state["step"] += 1
        arguments = {
            "g": gradient,
            "p": parameter,
            "state1": state["exp_avg"],
            "state2": state["exp_avg_sq"],
            "beta1": group["betas"][0],
            "beta2": group["betas"][1],
            "beta3": 0.0,
            "alpha": 0.0,
            "step": int(state["step"]),
            **{key: group[key] for key in ("lr", "eps", "weight_decay")},
        }
        if first := state.get(quantization_key("exp_avg")):
            second = state[quantization_key("exp_avg_sq")]
            codebooks = {"qmap1": first.codebook, "qmap2": second.codebook}
            optimizer_update_8bit_blockwise(
                "adam", absmax1=first.scales, absmax2=second.scales, **codebooks, **arguments
            )
        else:
            optimizer_update_32bit("adam", **arguments)
