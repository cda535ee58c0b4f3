"""Frozen linear layers that store their weights in fewer bits, and dequantize them for each matmul."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.errors import UserError
from runner.hub.weights import meta_tensor

_BITS = {"bf16": 16, "fp8": 8, "int8": 8, "nf4": 4}
_PER_ROW_FORMATS = {"fp8": (torch.float8_e4m3fn, 448), "int8": (torch.int8, 127)}
"""The formats with one scale per output row: the dtype of the codes, and its largest value."""
_NF4_BLOCK = 64


@dataclass(frozen=True)
class _WeightDescription:
    """Stands in for a quantized layer's weight, for code that only looks at it, such as T5's and peft's LoKr."""

    shape: torch.Size
    device: torch.device
    dtype: torch.dtype = torch.float32

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise UserError('This model computes with a layer\'s weight outside that layer. Use precision.frozen = "fp32".')


class QuantizedLinear(nn.Module):
    """A frozen linear layer whose weight is stored as bf16, fp8, int8 or nf4.

    The parameter `packed` holds the scales followed by the codes, as raw bytes viewed as float32. Every strategy
    therefore shards and gathers it like any other parameter, and none of them casts it.
    """

    def __init__(self, linear: nn.Linear, weight_format: str) -> None:
        super().__init__()
        self.weight_format, self.in_features, self.out_features = weight_format, linear.in_features, linear.out_features
        self._numel = self.in_features * self.out_features
        self._num_scales = {"bf16": 0, "nf4": math.ceil(self._numel / _NF4_BLOCK)}.get(weight_format, self.out_features)
        if weight_format == "nf4":
            import bitsandbytes  # noqa: F401  It registers the operators.
        codes = self._num_scales * _NF4_BLOCK if weight_format == "nf4" else self._numel
        self.packed = nn.Parameter(
            meta_tensor((self._num_scales + math.ceil(codes * _BITS[weight_format] / 32),)), requires_grad=False
        )
        self.bias = linear.bias

    @property
    def weight(self) -> _WeightDescription:
        return _WeightDescription(torch.Size((self.out_features, self.in_features)), self.packed.device)

    def quantize(self, weight: Tensor) -> None:
        """Quantize a float32 weight and store it in this layer."""
        if self.weight_format == "bf16":
            codes, scales = weight.bfloat16(), weight.new_empty(0)
        elif self.weight_format == "nf4":
            blocks = F.pad(weight.flatten(), (0, -self._numel % _NF4_BLOCK)).view(-1, _NF4_BLOCK)
            codes, scales = torch.ops.bitsandbytes.quantize_4bit(blocks, _NF4_BLOCK, "nf4", torch.uint8)
        else:
            dtype, max_value = _PER_ROW_FORMATS[self.weight_format]
            scales = weight.abs().amax(1, keepdim=True) / max_value
            scaled = weight / torch.where(scales > 0, scales, 1)
            codes = (scaled if dtype.is_floating_point else scaled.round()).to(dtype)
        data = torch.cat([part.flatten().view(torch.uint8) for part in (scales, codes) if part.numel()])
        self.packed.data.view(torch.uint8)[: len(data)].copy_(data)

    def dequantize(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the weight that `packed` holds."""
        scales, codes = packed[: self._num_scales], packed[self._num_scales :]
        shape = (self.out_features, self.in_features)
        if self.weight_format == "bf16":
            return codes.view(torch.bfloat16)[: self._numel].view(shape).to(dtype)
        if self.weight_format == "nf4":
            pairs, blocks = codes.view(torch.uint8)[:, None], (self._num_scales, _NF4_BLOCK)
            weight = torch.ops.bitsandbytes.dequantize_4bit(pairs, scales, _NF4_BLOCK, "nf4", blocks, dtype)
            return weight.flatten()[: self._numel].view(shape)
        return (
            codes.view(_PER_ROW_FORMATS[self.weight_format][0])[: self._numel].view(shape).float() * scales[:, None]
        ).to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        y = _QuantizedMatmul.apply(x, self.packed, self)
        return y if self.bias is None else y + self.bias.to(y.dtype)


class _QuantizedMatmul(torch.autograd.Function):
    """Dequantizes again in the backward pass. Plain autograd would keep every dequantized weight until then."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, layer: QuantizedLinear) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.layer = layer
        return F.linear(x, layer.dequantize(packed, x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ ctx.layer.dequantize(*ctx.saved_tensors, gradient.dtype), None, None


def quantize_frozen_layers(
    network: nn.Module, blocks: list[nn.Module], weight_format: str, trained: set[nn.Parameter]
) -> int:
    """Replace the blocks' `nn.Linear` layers whose weight is frozen and not tied, and return their number."""
    seen: set[nn.Parameter] = set()
    excluded = set(trained)
    for _, parameter in network.named_parameters(remove_duplicate=False):
        (excluded if parameter in seen else seen).add(parameter)
    layers = [
        (parent, name, child)
        for block in blocks or [network]
        for parent in block.modules()
        for name, child in parent.named_children()
        if type(child) is nn.Linear and child.weight not in excluded
    ]
    for parent, name, child in layers:
        setattr(parent, name, QuantizedLinear(child, weight_format))
    return len(layers)
