"""Frozen linear layers that keep their weights in fewer bits, and unpack them for each product."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.hub.weights import meta_tensor

_BITS = {"bf16": 16, "fp8": 8, "int8": 8, "nf4": 4}
_SCALED_ROWS = {"fp8": (torch.float8_e4m3fn, 448), "int8": (torch.int8, 127)}
_NF4_BLOCK = 64


class QuantizedLinear(nn.Module):
    """`packed` holds the weight's scales and then its codes, as bytes that only pass for float32.

    So every strategy shards and gathers it like any other parameter, and none casts it.
    """

    def __init__(self, linear: nn.Linear, form: str) -> None:
        super().__init__()
        self.form, self.in_features, self.out_features = form, linear.in_features, linear.out_features
        self._size = self.in_features * self.out_features
        self._scales = {"bf16": 0, "nf4": math.ceil(self._size / _NF4_BLOCK)}.get(form, self.out_features)
        if form == "nf4":
            import bitsandbytes  # noqa: F401  It registers the operators.
        codes = self._scales * _NF4_BLOCK if form == "nf4" else self._size
        self.packed = nn.Parameter(
            meta_tensor((self._scales + math.ceil(codes * _BITS[form] / 32),)), requires_grad=False
        )
        self.bias = linear.bias

    def pack(self, weight: Tensor) -> None:
        if self.form == "bf16":
            codes, scales = weight.bfloat16(), weight.new_empty(0)
        elif self.form == "nf4":
            blocks = F.pad(weight.flatten(), (0, -self._size % _NF4_BLOCK)).view(-1, _NF4_BLOCK)
            codes, scales = torch.ops.bitsandbytes.quantize_4bit(blocks, _NF4_BLOCK, "nf4", torch.uint8)
        else:
            dtype, largest = _SCALED_ROWS[self.form]
            scales = weight.abs().amax(1, keepdim=True) / largest
            scaled = weight / torch.where(scales > 0, scales, 1)
            codes = (scaled if dtype.is_floating_point else scaled.round()).to(dtype)
        both = torch.cat([part.flatten().view(torch.uint8) for part in (scales, codes) if part.numel()])
        self.packed.data.view(torch.uint8)[: len(both)].copy_(both)

    def unpack(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        scales, codes = packed[: self._scales], packed[self._scales :]
        shape = (self.out_features, self.in_features)
        if self.form == "bf16":
            return codes.view(torch.bfloat16)[: self._size].view(shape).to(dtype)
        if self.form == "nf4":
            pairs, blocks = codes.view(torch.uint8)[:, None], (self._scales, _NF4_BLOCK)
            weight = torch.ops.bitsandbytes.dequantize_4bit(pairs, scales, _NF4_BLOCK, "nf4", blocks, dtype)
            return weight.flatten()[: self._size].view(shape)
        return (codes.view(_SCALED_ROWS[self.form][0])[: self._size].view(shape).float() * scales[:, None]).to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        y = _Product.apply(x, self.packed, self)
        return y if self.bias is None else y + self.bias.to(y.dtype)


class _Product(torch.autograd.Function):
    """Left to itself, autograd would keep every unpacked weight until the backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, layer: QuantizedLinear) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.layer = layer
        return F.linear(x, layer.unpack(packed, x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ ctx.layer.unpack(*ctx.saved_tensors, gradient.dtype), None, None


def quantize_frozen_layers(network: nn.Module, blocks: list[nn.Module], form: str, trained: set[nn.Parameter]) -> int:
    """Replace the plain linear layers in blocks whose weight is frozen and not tied. Gives how many."""
    seen: set[nn.Parameter] = set()
    kept = set(trained)
    for _, parameter in network.named_parameters(remove_duplicate=False):
        (kept if parameter in seen else seen).add(parameter)
    places = [
        (parent, name, child)
        for block in blocks or [network]
        for parent in block.modules()
        for name, child in parent.named_children()
        if type(child) is nn.Linear and child.weight not in kept
    ]
    for parent, name, child in places:
        setattr(parent, name, QuantizedLinear(child, form))
    return len(places)
