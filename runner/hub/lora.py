"""TODO(docstring)."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from fnmatch import fnmatchcase

from torch import nn

LORA_A, LORA_B = ".lora_A.weight", ".lora_B.weight"


def is_adapter(name: str) -> bool:
    return name.endswith((LORA_A, LORA_B))


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def scaled_adapters(network: nn.Module, scale: float) -> AbstractContextManager[None]:
    """Within it, what the adapters add is multiplied by `scale`."""
    if scale == 1:
        return nullcontext()
    from peft.helpers import rescale_adapter_scale

    return rescale_adapter_scale(network, scale)
