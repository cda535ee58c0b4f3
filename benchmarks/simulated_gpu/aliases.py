"""CPU tensors that alias the simulated device's memory, which is really host memory."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_CPU = torch.device("cpu")


def leaves(value: Any) -> list[Any]:
    """Flatten nested lists and tuples. This runs for every operation, and torch's pytree is several times slower."""
    if not isinstance(value, list | tuple):
        return [value]
    found: list[Any] = []
    for part in value:
        found += leaves(part) if isinstance(part, list | tuple) else (part,)
    return found


def on_host(value: Any) -> Any:
    """Convert an operator's argument for the CPU kernel. A CUDA tensor becomes a CPU tensor with the same memory."""
    if isinstance(value, list | tuple):
        return [on_host(part) for part in value]
    if isinstance(value, torch.device) and value.type == "cuda":
        return _CPU
    if isinstance(value, torch.Generator):
        return None
    if not isinstance(value, Tensor) or not value.is_cuda:
        return value
    memory = value.untyped_storage()
    if value.numel() and not memory.nbytes():
        raise RuntimeError("A kernel reads a tensor whose memory was freed.")
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), _CPU, memory.nbytes())
    alias = torch.empty(0, dtype=value.dtype).set_(storage, value.storage_offset(), value.shape, value.stride())
    return alias.conj() if value.is_conj() else alias
