"""Makes CPU autocast, under which the memory trace runs, use float32 for the same operators as CUDA autocast."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten

_FLOAT32 = (
    *(aten.group_norm.default, aten.layer_norm.default, aten.softmax.int, aten.log_softmax.int),
    *(aten.upsample_nearest2d.default, aten.upsample_nearest3d.default, aten.upsample_bilinear2d.default),
    *(aten.exp.default, aten.log.default, aten.rsqrt.default, aten.pow.Tensor_Scalar, aten.softplus.default),
)
"""The operators with large outputs that CUDA autocast runs in float32 and CPU autocast does not."""


@contextlib.contextmanager
def cuda_autocast_rules() -> Iterator[None]:
    """Register CUDA's rules with the dispatcher, so that they also apply inside activation checkpointing."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for operator in _FLOAT32:
            library.impl(operator, partial(_in_float32, operator), "AutocastCPU")
        library.impl(aten.rms_norm.default, _rms_norm, "AutocastCPU")
        yield


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """Substitute layer norm, which saves only its input like CUDA's fused RMS norm. The CPU's version saves more."""
    return _in_float32(aten.layer_norm.default, x, shape, weight).to(x.dtype)


def _in_float32(operator: Any, *arguments: Any, **keywords: Any) -> Any:
    with torch.autocast("cpu", enabled=False):
        return operator(*tree_map_only(Tensor, _to_float32, arguments), **keywords)


def _to_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
