"""CPU implementations of CUDA operators that the CPU backend lacks or computes in a different dtype.

The caller casts the results to the dtypes that CUDA would return.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

# These run in float32: 16-bit matmuls are slow on many CPUs, and CUDA keeps normalization statistics in float32.
_IN_FLOAT32 = {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward", "avg_pool3d"}
_IN_FLOAT32 |= {f"native_{kind}_norm{direction}" for kind in ("layer", "group") for direction in ("", "_backward")}


def compute(operator: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    """Compute an operator on CPU tensors, using its replacement from `REPLACED` if it has one."""
    name = operator.overloadpacket.__name__
    if name in REPLACED or (name in _IN_FLOAT32 and not operator._schema.is_mutable):
        arguments = [_upcast(argument) for argument in arguments]
    if "attention" in name and name in REPLACED:
        keywords = dict(zip((argument.name for argument in operator._schema.arguments), arguments)) | keywords  # noqa: B905
        arguments = []
    return REPLACED.get(name, operator)(*arguments, **keywords)


def _upcast(x: Any) -> Any:
    return x.float() if isinstance(x, Tensor) and x.is_floating_point() and x.itemsize < 4 else x


def _attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> tuple[Tensor, ...]:
    return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, **_attention_options(**options))[:1]


def _attention_backward(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> tuple[Tensor, ...]:
    gradient = options["grad_out_"] if "grad_out_" in options else options["grad_out"]
    cpu_options = _attention_options(**options)
    # Each CUDA kernel saves the log-sum-exp in its own layout, so recompute it with the CPU's forward kernel.
    forward = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, **cpu_options)
    gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        gradient, query, key, value, *forward, **cpu_options
    )
    if not options.get("grad_input_mask", [False])[-1]:
        return gradients
    # The CPU's kernel gives no gradient for a learned bias, such as T5's.
    scores = query @ key.mT * (cpu_options["scale"] or query.shape[-1] ** -0.5) + cpu_options["attn_mask"]
    return *gradients, scores.softmax(-1) * (gradient @ value.mT - (gradient * forward[0]).sum(-1, keepdim=True))


def _attention_options(
    attn_bias: Tensor | None = None, dropout_p: float = 0, is_causal: bool = False, scale: float | None = None, **_: Any
) -> dict[str, Any]:
    return {"attn_mask": attn_bias, "dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> tuple[Tensor, Tensor]:
    mean_square = x.square().mean([*range(-len(shape), 0)], keepdim=True)
    rstd = torch.rsqrt(mean_square + (eps or torch.finfo(torch.float32).eps))
    return x * rstd * (1 if weight is None else weight), rstd


def _rms_norm_backward(
    gradient: Tensor, x: Tensor, shape: list[int], rstd: Tensor, weight: Tensor | None, output_mask: list[bool]
) -> tuple[Tensor, Tensor]:
    normalized, scaled = x * rstd, gradient * (1 if weight is None else weight)
    projection = (scaled * normalized).mean([*range(-len(shape), 0)], keepdim=True)
    return rstd * (scaled - normalized * projection), (gradient * normalized).reshape(-1, *shape).sum(0)


def _scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None = None, *_: Any) -> Tensor:
    return (a * scale_a) @ (b * scale_b) + (0 if bias is None else bias)


_ATTENTION = [f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")]
REPLACED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_ATTENTION, _attention),
    **{f"{name}_backward": _attention_backward for name in _ATTENTION},
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "_scaled_mm": _scaled_mm,
    "_softmax": lambda x, axis, _: x.softmax(axis),
    "_log_softmax": lambda x, axis, _: x.log_softmax(axis),
    "_softmax_backward_data": lambda g, y, axis, _: aten._softmax_backward_data(g, y, axis, g.dtype),
    "_log_softmax_backward_data": lambda g, y, axis, _: aten._log_softmax_backward_data(g, y, axis, g.dtype),
}
