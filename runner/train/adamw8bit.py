"""AdamW with both moments in 8 bits, for weights on the host, on the kernels of bitsandbytes.

That library's own optimizer class hides its state's coding. See eight_bit_gpu.py for weights on a GPU.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from runner.distributed.shards import BLOCK, BlockQuantization
from runner.train.adamw import AdamW

SMALLEST_CODED = 4096
"""Smaller tensors, such as biases and gains, keep float32 moments."""
MOMENTS = {"exp_avg": True, "exp_avg_sq": False}
"""Whether each is signed."""


@cache
def codebook(device: torch.device, *, signed: bool) -> Tensor:
    from bitsandbytes.functional import create_dynamic_map

    return create_dynamic_map(signed=signed).to(device, non_blocking=True)


class AdamW8bit(AdamW):
    _step_supports_amp_scaling = False

    def first_state(self, values: Tensor) -> dict[str, Any]:
        state: dict[str, Any] = {"step": torch.zeros(())}
        coded = values.numel() >= SMALLEST_CODED
        for key, signed in MOMENTS.items():
            state[key] = torch.zeros_like(values, dtype=torch.uint8 if coded else None)
            if coded:
                scales = values.new_zeros(math.ceil(values.numel() / BLOCK))
                state[f"{key}#coding"] = BlockQuantization(scales, codebook(values.device, signed=signed).clone())
        return state

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for values in group["params"]:
                if values.grad is not None:
                    self._update_one(values, values.grad.contiguous(), group)

    def _update_one(self, values: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        from bitsandbytes.functional import optimizer_update_8bit_blockwise, optimizer_update_32bit

        state = self._state_of(values)
        state["step"] += 1
        arguments = {
            "g": gradient,
            "p": values,
            "state1": state["exp_avg"],
            "state2": state["exp_avg_sq"],
            "beta1": group["betas"][0],
            "beta2": group["betas"][1],
            "beta3": 0.0,
            "alpha": 0.0,
            "step": int(state["step"]),
            **{key: group[key] for key in ("lr", "eps", "weight_decay")},
        }
        if first := state.get("exp_avg#coding"):
            second = state["exp_avg_sq#coding"]
            codebooks = {"qmap1": first.codebook, "qmap2": second.codebook}
            optimizer_update_8bit_blockwise(
                "adam", absmax1=first.scales, absmax2=second.scales, **codebooks, **arguments
            )
        else:
            optimizer_update_32bit("adam", **arguments)
