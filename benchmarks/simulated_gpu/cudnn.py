"""Replaces the operators that call cuDNN, which the stub does not cover, with ones that only allocate their results.

torch's own checks, and its choice of cuDNN, come before these.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


def _allocating(infer: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel whose results have the shapes that `infer` gives for meta tensors."""

    def kernel(*arguments: Any, **keywords: Any) -> Any:
        device = arguments[0].device

        def on_meta(x: Tensor) -> Tensor:
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

        def on_device(x: Tensor) -> Tensor:
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

        return tree_map_only(Tensor, on_device, infer(*tree_map_only(Tensor, on_meta, arguments), **keywords))

    return kernel


def _convolution(x: Tensor, weight: Tensor, padding: Any, stride: Any, dilation: Any, groups: int, *_: bool) -> Tensor:
    return aten.convolution(x, weight, None, stride, padding, dilation, False, [0] * len(stride), groups)


def _transposed_convolution(
    x: Tensor, weight: Tensor, padding: Any, output_padding: Any, stride: Any, dilation: Any, groups: int, *_: bool
) -> Tensor:
    return aten.convolution(x, weight, None, stride, padding, dilation, True, output_padding, groups)


@cache
def replace_operators() -> torch.library.Library:
    """The replacements last as long as the result, which the cache keeps."""
    inferences: dict[str, Callable[..., Any]] = {
        "cudnn_convolution": _convolution,
        "cudnn_convolution_transpose": _transposed_convolution,
    }
    attention = "_scaled_dot_product_cudnn_attention"
    inferences |= {name: getattr(aten, name) for name in ("convolution_backward", attention, f"{attention}_backward")}
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for name, infer in inferences.items():
            library.impl(name, _allocating(infer), "CUDA", allow_override=True)
    return library
