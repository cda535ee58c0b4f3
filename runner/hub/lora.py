"""Helpers for LoRA adapters: recognizing their tensors by name, and scaling them for sampling."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from fnmatch import fnmatchcase

from torch import nn

LORA_A, LORA_B = ".lora_A.weight", ".lora_B.weight"
"""The name suffixes of a LoRA adapter's down projection (A) and up projection (B)."""


def is_adapter(name: str) -> bool:
    """Return whether `name` is the name of a LoRA A or B matrix."""
    return name.endswith((LORA_A, LORA_B))


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Return whether `name` matches any of the case-sensitive glob patterns. `*` also matches dots."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def scaled_adapters(network: nn.Module, scale: float) -> AbstractContextManager[None]:
    """Return a context manager that multiplies the output of the network's LoRA adapters by `scale`."""
    if scale == 1:
        return nullcontext()
    from peft.helpers import rescale_adapter_scale

    return rescale_adapter_scale(network, scale)
