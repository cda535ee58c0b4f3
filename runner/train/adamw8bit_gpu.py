"""8-bit AdamW for weights on a GPU, which skips a step without a host sync.

The optimizer kernel of bitsandbytes takes the step count as a Python number and cannot skip a step. So the moments
are dequantized one chunk at a time, updated by torch's fused AdamW, which can skip, and quantized again. The state
has the same format as on the CPU.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from runner.distributed.shards import BLOCK, BlockQuantization
from runner.train.adamw8bit import MIN_QUANTIZED_NUMEL, MOMENT_IS_SIGNED, QuantizedOptimizer, codebook, quantization_key

CHUNK_BLOCKS = 1 << 16
"""Quantization blocks per chunk. A chunk's float32 moments take 128 MiB, unless a single tensor is larger."""


class _QuantizedMoment:
    """One moment of all quantized parameters, concatenated so that a few kernel launches cover many tensors."""

    def __init__(self, blocks: int, device: torch.device, *, signed: bool) -> None:
        self.codes = torch.zeros(blocks, BLOCK, dtype=torch.uint8, device=device)
        self.scales = torch.zeros(blocks, device=device)
        self.codebook = codebook(device, signed=signed).clone()

    def dequantize(self, blocks: slice) -> Tensor:
        codes, scales = self.codes[blocks], self.scales[blocks]
        return torch.ops.bitsandbytes.dequantize_blockwise(codes, scales, self.codebook, BLOCK, torch.float32)

    def quantize(self, blocks: slice, values: Tensor, skip: Tensor) -> None:
        # Dequantizing and quantizing again does not reproduce the codes, so a skipped step keeps the old ones.
        quantized = torch.ops.bitsandbytes.quantize_blockwise(values, self.codebook, BLOCK)
        for old, new in zip((self.codes[blocks], self.scales[blocks]), quantized, strict=True):
            torch.where(skip, old, new, out=old)


class GpuAdamW8bit(QuantizedOptimizer):
    """Like torch's fused optimizers, it divides gradients by `grad_scale` and skips the step if `found_inf` is 1."""

    _step_supports_amp_scaling = True
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    @cached_property
    def _blocks(self) -> dict[Tensor, range]:
        """The blocks that each quantized parameter occupies in the concatenated moments."""
        blocks, start = {}, 0
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.numel() >= MIN_QUANTIZED_NUMEL:
                    blocks[parameter] = range(start, start + math.ceil(parameter.numel() / BLOCK))
                    start = blocks[parameter].stop
        return blocks

    @cached_property
    def _moments(self) -> dict[str, _QuantizedMoment]:
        last, blocks = next(reversed(self._blocks.items()))
        return {
            key: _QuantizedMoment(blocks.stop, last.device, signed=signed) for key, signed in MOMENT_IS_SIGNED.items()
        }

    def initial_state(self, parameter: Tensor) -> dict[str, Any]:
        state: dict[str, Any] = {"step": parameter.new_zeros(())}
        if parameter not in self._blocks:
            return state | {key: torch.zeros_like(parameter) for key in MOMENT_IS_SIGNED}
        blocks = slice(self._blocks[parameter].start, self._blocks[parameter].stop)
        for key, moment in self._moments.items():
            state[key] = _view_like(parameter, moment.codes[blocks])
            state[quantization_key(key)] = BlockQuantization(moment.scales[blocks].zero_(), moment.codebook)
        return state

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            with_grad = [parameter for parameter in group["params"] if parameter.grad is not None]
            if small := [parameter for parameter in with_grad if parameter not in self._blocks]:
                self._fused_adamw(group, small, [self._state_of(parameter) for parameter in small])
            for chunk in self._chunks([parameter for parameter in with_grad if parameter in self._blocks]):
                self._update_chunk(group, chunk)

    def _chunks(self, parameters: list[Tensor]) -> Iterator[list[Tensor]]:
        """Yield runs of parameters whose moments are contiguous. A parameter without a gradient ends a run."""
        chunk: list[Tensor] = []
        for parameter in parameters:
            blocks = self._blocks[parameter]
            if chunk and (
                blocks.start != self._blocks[chunk[-1]].stop
                or blocks.stop - self._blocks[chunk[0]].start > CHUNK_BLOCKS
            ):
                yield chunk
                chunk = []
            chunk.append(parameter)
        if chunk:
            yield chunk

    def _update_chunk(self, group: dict[str, Any], chunk: list[Tensor]) -> None:
        states = [{"step": self._state_of(parameter)["step"]} for parameter in chunk]
        blocks = slice(self._blocks[chunk[0]].start, self._blocks[chunk[-1]].stop)
        dequantized = {key: moment.dequantize(blocks) for key, moment in self._moments.items()}
        paddings = []
        for key, values in dequantized.items():
            parts = values.split([len(self._blocks[parameter]) for parameter in chunk])
            for parameter, state, part in zip(chunk, states, parts, strict=True):
                state[key] = _view_like(parameter, part)
                if parameter.numel() % BLOCK:
                    paddings.append(part.view(-1)[parameter.numel() :])
        if paddings:
            # A checkpoint does not store the padding, so for an exact resume it must not affect its block's scale.
            torch._foreach_zero_(paddings)
        self._fused_adamw(group, chunk, states)
        skip = chunk[0].new_zeros((), dtype=torch.bool) if self.found_inf is None else self.found_inf.bool()
        for key, moment in self._moments.items():
            moment.quantize(blocks, dequantized[key], skip)

    def _fused_adamw(self, group: dict[str, Any], parameters: list[Tensor], states: list[dict[str, Any]]) -> None:
        """Update parameters from float32 moments. This also advances their step counts, unless the step is skipped."""
        adamw(
            params=parameters,
            grads=[parameter.grad for parameter in parameters if parameter.grad is not None],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            grad_scale=self.grad_scale,
            found_inf=self.found_inf,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )


def _view_like(parameter: Tensor, blocks: Tensor) -> Tensor:
    """View whole blocks in the parameter's shape, without the last block's padding."""
    return blocks.view(-1)[: parameter.numel()].view_as(parameter)
