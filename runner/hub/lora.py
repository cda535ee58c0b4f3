"""Helpers for LoRA, DoRA and LoKr adapters: recognizing their tensors by name, merging them, and scaling them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

LORA_A, LORA_B = ".lora_A.weight", ".lora_B.weight"
"""The name suffixes of a LoRA adapter's down projection (A) and up projection (B).

For a convolution, A has the layer's kernel and B has a kernel of size 1.
"""
DORA_MAGNITUDE = ".lora_magnitude_vector.weight"
"""The suffix of DoRA's norm for each output channel. Its shape is [out], or [1, out, 1, ...] for a convolution."""
LOKR_W1, LOKR_W2, LOKR_W2_A, LOKR_W2_B = ".lokr_w1", ".lokr_w2", ".lokr_w2_a", ".lokr_w2_b"
"""The suffixes of LoKr's factors. The update is scale * kron(w1, w2), where w2 is either stored or w2_a @ w2_b."""
ADAPTER_SUFFIXES = (LORA_A, LORA_B, DORA_MAGNITUDE, LOKR_W1, LOKR_W2, LOKR_W2_A, LOKR_W2_B)


def is_adapter(name: str) -> bool:
    """Return whether `name` is the name of a LoRA, DoRA or LoKr tensor."""
    return name.endswith(ADAPTER_SUFFIXES)


def adapters_by_layer(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Group the adapters' tensors by their layer's name, and then by suffix. Other tensors are left out."""
    layers: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        for suffix in filter(name.endswith, ADAPTER_SUFFIXES):
            layers.setdefault(name.removesuffix(suffix), {})[suffix] = tensor
    return layers


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Return whether `name` matches any of the case-sensitive glob patterns. `*` also matches dots."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def merge_into(weight: Tensor, adapter: Mapping[str, Tensor], scale: float) -> None:
    """Change a layer's weight in place, so that it computes what it did with the adapter, given by suffix."""
    rows = weight.view(len(weight), -1)
    if LOKR_W1 in adapter:
        w1 = adapter[LOKR_W1]
        w2 = adapter[LOKR_W2] if LOKR_W2 in adapter else adapter[LOKR_W2_A] @ adapter[LOKR_W2_B]
        rows.add_(torch.kron(w1, w2.flatten(1)), alpha=scale)
        return
    rows.addmm_(adapter[LORA_B].flatten(1), adapter[LORA_A].flatten(1), alpha=scale)
    if DORA_MAGNITUDE in adapter:
        rows.mul_(adapter[DORA_MAGNITUDE].view(-1, 1) / rows.norm(dim=1, keepdim=True))


@contextmanager
def scaled_adapters(network: nn.Module, scale: float) -> Iterator[None]:
    """Multiply the change that the network's adapters make to each layer's output by `scale`. 0 is the base model."""
    with ExitStack() as restore:
        layers: Iterable[Any] = network.modules() if scale != 1 else ()
        for layer in layers:
            if magnitudes := getattr(layer, "lora_magnitude_vector", None):
                # DoRA renormalizes the weight, so peft's own scaling would not give the base model at 0.
                restore.enter_context(magnitudes["default"].register_forward_hook(partial(_scale_output, scale)))
            elif hasattr(layer, "lora_A") or hasattr(layer, "lokr_w1"):
                restore.callback(setattr, layer, "scaling", layer.scaling)
                layer.scaling = {name: value * scale for name, value in layer.scaling.items()}
        yield


def _scale_output(scale: float, module: nn.Module, arguments: Any, output: Tensor) -> Tensor:
    return output * scale
