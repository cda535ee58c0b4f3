"""Replace the operators that call cuDNN, which the stub does not cover, with ones that only allocate their outputs.

torch still checks the arguments and decides whether to use cuDNN, because it does both before it calls these.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

aten = torch.ops.aten


def _allocating(infer: Callable[..., Any]) -> Callable[..., Any]:
    """Return a kernel that allocates uninitialized outputs like those that `infer` returns for meta tensors."""
    # Inference takes far longer than a real launch, and would count as host time.
    inferred: dict[Any, Any] = {}

    def kernel(*arguments: Any, **keywords: Any) -> Any:
        if (key := tuple(map(_signature, (*arguments, *keywords.items())))) not in inferred:
            on_meta = [_empty_like(x, torch.device("meta")) for x in arguments]
            inferred[key] = infer(*on_meta, **keywords)
        outputs, device = inferred[key], arguments[0].device
        if isinstance(outputs, Tensor):
            return _empty_like(outputs, device)
        return tuple(_empty_like(x, device) for x in outputs)

    return kernel


def _signature(x: Any) -> Any:
    return (x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else tuple(x) if isinstance(x, list) else x


def _empty_like(x: Any, device: torch.device) -> Any:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device) if isinstance(x, Tensor) else x


def _in_cudnn_layout(output: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Return the output as channels-last if either operand is, which torch's meta kernel leaves out."""
    layouts = {suggest_memory_format(x), suggest_memory_format(weight)} - {torch.contiguous_format}
    return torch.empty_like(output, memory_format=layouts.pop()) if layouts else output


def _convolution(x: Tensor, weight: Tensor, padding: Any, stride: Any, dilation: Any, groups: int, *_: bool) -> Tensor:
    output = aten.convolution(x, weight, None, stride, padding, dilation, False, [0] * len(stride), groups)
    return _in_cudnn_layout(output, x, weight)


def _transposed_convolution(
    x: Tensor, weight: Tensor, padding: Any, output_padding: Any, stride: Any, dilation: Any, groups: int, *_: bool
) -> Tensor:
    output = aten.convolution(x, weight, None, stride, padding, dilation, True, output_padding, groups)
    return _in_cudnn_layout(output, x, weight)


@cache
def replace_operators() -> torch.library.Library:
    """Register the replacements. They last as long as the returned library, which `@cache` keeps alive."""
    shape_functions: dict[str, Callable[..., Any]] = {
        "cudnn_convolution": _convolution,
        "cudnn_convolution_transpose": _transposed_convolution,
    }
    attention = "_scaled_dot_product_cudnn_attention"
    shape_functions |= {
        name: getattr(aten, name) for name in ("convolution_backward", attention, f"{attention}_backward")
    }
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for name, infer in shape_functions.items():
            library.impl(name, _allocating(infer), "CUDA", allow_override=True)
    return library
