"""torch's activation checkpointing, for blocks that are called with keyword arguments too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint


def checkpointed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `forward`, and recompute its activations in the backward pass.

    torch looks only at positional tensors, both to find the GPU whose random state it must restore, and to save the
    inputs through the hooks that `train.offload_activations` sets. So keyword tensors are passed positionally.
    """
    names = [name for name, value in kwargs.items() if isinstance(value, Tensor)]
    # `call` lives until the backward pass, and so must not refer to the tensors.
    others, count = {name: value for name, value in kwargs.items() if name not in names}, len(args)

    def call(*inputs: Any) -> Any:
        return forward(*inputs[:count], **dict(zip(names, inputs[count:], strict=True)), **others)

    return checkpoint(call, *args, *(kwargs[name] for name in names), use_reentrant=False)
