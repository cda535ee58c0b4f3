"""8-bit AdamW for a GPU, where the host must not wait to learn whether a step is skipped.

The optimizer kernel of bitsandbytes takes the step count as a host number and cannot skip. So the moments are
dequantized a chunk at a time, stepped by torch's fused AdamW, which can, and quantized again. The state has the same
format as on a CPU.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from runner.distributed.shards import BLOCK, BlockQuantization
from runner.train.adamw import AdamW
from runner.train.adamw8bit import MOMENTS, SMALLEST_CODED, codebook

CHUNK_BLOCKS = 1 << 16
"""A chunk's float32 moments take 128 MiB, unless one tensor is larger."""


class _QuantizedMoment:
    """One moment of all quantized parameters, end to end, so that a few kernels serve many tensors."""

    def __init__(self, blocks: int, device: torch.device, *, signed: bool) -> None:
        self.codes = torch.zeros(blocks, BLOCK, dtype=torch.uint8, device=device)
        self.scales = torch.zeros(blocks, device=device)
        self.codebook = codebook(device, signed=signed).clone()

    def dequantize(self, blocks: slice) -> Tensor:
        codes, scales = self.codes[blocks], self.scales[blocks]
        return torch.ops.bitsandbytes.dequantize_blockwise(codes, scales, self.codebook, BLOCK, torch.float32)

    def quantize(self, blocks: slice, values: Tensor, skip: Tensor) -> None:
        # Quantizing what was dequantized does not give the same codes, so a skipped step keeps the old ones.
        new = torch.ops.bitsandbytes.quantize_blockwise(values, self.codebook, BLOCK)
        for old, own in zip((self.codes[blocks], self.scales[blocks]), new, strict=True):
            torch.where(skip, old, own, out=old)


class GpuAdamW8bit(AdamW):
    @cached_property
    def _blocks(self) -> dict[Tensor, range]:
        """Where each quantized parameter's moments lie."""
        found, start = {}, 0
        for group in self.param_groups:
            for values in group["params"]:
                if values.numel() >= SMALLEST_CODED:
                    found[values] = range(start, start := start + math.ceil(values.numel() / BLOCK))
        return found

    @cached_property
    def _moments(self) -> dict[str, _QuantizedMoment]:
        last, blocks = next(reversed(self._blocks.items()))
        return {key: _QuantizedMoment(blocks.stop, last.device, signed=signed) for key, signed in MOMENTS.items()}

    def first_state(self, values: Tensor) -> dict[str, Any]:
        if values not in self._blocks:
            return super().first_state(values)
        own = self._blocks[values]
        state: dict[str, Any] = {"step": self._counts[values].zero_()}
        for key, moment in self._moments.items():
            state[key] = _shaped_like(values, moment.codes[own.start : own.stop])
            state[f"{key}#coding"] = BlockQuantization(moment.scales[own.start : own.stop].zero_(), moment.codebook)
        return state

    def _update(self, group: dict[str, Any], active: list[Tensor], states: list[dict[str, Any]]) -> None:
        if small := [values for values in active if values not in self._blocks]:
            super()._update(group, small, [self.state[values] for values in small])
        skip = active[0].new_zeros((), dtype=torch.bool) if self.found_inf is None else self.found_inf.bool()
        for chunk in self._chunks([values for values in active if values in self._blocks]):
            self._update_chunk(group, chunk, skip)

    def _chunks(self, active: list[Tensor]) -> Iterator[list[Tensor]]:
        """Runs of neighbours. A parameter without a gradient ends one."""
        chunk: list[Tensor] = []
        for values in active:
            own = self._blocks[values]
            if chunk and (
                own.start != self._blocks[chunk[-1]].stop or own.stop - self._blocks[chunk[0]].start > CHUNK_BLOCKS
            ):
                yield chunk
                chunk = []
            chunk.append(values)
        if chunk:
            yield chunk

    def _update_chunk(self, group: dict[str, Any], chunk: list[Tensor], skip: Tensor) -> None:
        blocks = slice(self._blocks[chunk[0]].start, self._blocks[chunk[-1]].stop)
        dequantized = {key: moment.dequantize(blocks) for key, moment in self._moments.items()}
        states = [{"step": self._counts[values]} for values in chunk]
        paddings = []
        for key, whole in dequantized.items():
            parts = whole.split([len(self._blocks[values]) for values in chunk])
            for values, state, part in zip(chunk, states, parts, strict=True):
                state[key] = _shaped_like(values, part)
                if values.numel() % BLOCK:
                    paddings.append(part.view(-1)[values.numel() :])
        if paddings:
            # A checkpoint does not hold the padding's codes, so they must have no say in their block's scale.
            torch._foreach_zero_(paddings)
        super()._update(group, chunk, states)
        for key, moment in self._moments.items():
            moment.quantize(blocks, dequantized[key], skip)


def _shaped_like(values: Tensor, blocks: Tensor) -> Tensor:
    return blocks.view(-1)[: values.numel()].view_as(values)
