"""The cross-entropy of a language model, from the logits of a few hundred tokens at a time.

Logits are the largest activation: 8,192 tokens and a vocabulary of 152,000 take 4.6 GiB in float32, and their gradient
as much again. So the network runs with its output head replaced by a stand-in, which keeps the head's input and
records what the architecture does to the logits, such as Gemma's soft cap. The real head and those operations are then
applied to the target tokens alone, in chunks. If the head is frozen, each chunk's gradient is computed at once.
Otherwise its logits are recomputed in the backward pass.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, partialmethod
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from runner.plugin import UserError

_PER_TOKEN = {"mul", "div", "add", "tanh", "sigmoid", "float", "to", "contiguous"}
"""The operations on logits that treat every token alike."""


class _DeferredLogits:
    """Logits that are not computed yet: the head's input, and the operations that follow the head."""

    def __init__(self, hidden: Tensor, operations: tuple[Callable[[Tensor], Tensor], ...] = ()) -> None:
        self.hidden, self.operations = hidden, operations
        self.device, self.dtype = hidden.device, hidden.dtype

    def _then(self, name: str, *arguments: Any, **options: Any) -> _DeferredLogits:
        # A bias has one row, and anything with more would belong to particular tokens.
        per_token = all(math.prod(x.shape[:-1]) == 1 for x in arguments if isinstance(x, Tensor))
        if name not in _PER_TOKEN or not per_token or any(isinstance(x, _DeferredLogits) for x in arguments):
            raise _unsupported(name)
        return _DeferredLogits(self.hidden, (*self.operations, lambda x: getattr(x, name)(*arguments, **options)))

    __mul__ = __rmul__ = partialmethod(_then, "mul")
    __add__ = __radd__ = partialmethod(_then, "add")
    __truediv__ = partialmethod(_then, "div")

    def __getitem__(self, index: Any) -> _DeferredLogits:
        return self._then("indexing")

    def __getattr__(self, name: str) -> Callable[..., _DeferredLogits]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in _PER_TOKEN:
            raise _unsupported(name)
        return partial(self._then, name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if not isinstance(arguments[0], cls):
            raise _unsupported(function.__name__)
        return arguments[0]._then(function.__name__, *arguments[1:], **(options or {}))


def _unsupported(what: str) -> UserError:
    return UserError(
        f"This architecture's logits cannot be computed in chunks ({what}). Set objective.chunk_tokens = 0."
    )


class _StandIn(nn.Module):
    def __init__(self, head: Any) -> None:
        super().__init__()
        # Some architectures read the head's dtype.
        self.weight = head.weight

    def forward(self, hidden: Tensor) -> _DeferredLogits:
        return _DeferredLogits(hidden)


class _EagerGradient(torch.autograd.Function):
    """Computes a loss and its gradient in the forward pass, so that nothing in between is kept or computed twice."""

    @staticmethod
    def forward(ctx: Any, loss_of: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, labels: Tensor) -> Tensor:
        with torch.enable_grad():
            loss = loss_of(leaf := hidden.detach().requires_grad_(), labels)
        ctx.save_for_backward(*torch.autograd.grad(loss, leaf))
        return loss.detach()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[None, Tensor, None]:
        return None, ctx.saved_tensors[0] * factor, None


def _can_differentiate_eagerly(loss_of: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, labels: Tensor) -> bool:
    """Return whether `hidden` alone needs a gradient. In fp16 that must wait for the loss scale, or it underflows."""
    device = hidden.device.type
    if not hidden.requires_grad or (
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is torch.half
    ):
        return False
    return not loss_of(hidden[:0].detach(), labels[:0]).requires_grad


def chunked_cross_entropy(
    network: Any, inputs: dict[str, Any], positions: Tensor, labels: Tensor, chunk_tokens: int, max_targets: int
) -> Tensor:
    """Return the summed cross-entropy of `labels`, which are predicted at these `positions` of the flattened batch.

    `max_targets` is the most labels that any rank can have.
    """
    head = network.get_output_embeddings()
    # The head is nearly always a child, and walking all modules would take milliseconds of each micro-batch.
    modules = chain(network.named_children(), network.named_modules())
    name = next((name for name, module in modules if module is head), None)
    if name is None:
        raise _unsupported("it has no output head")
    network.set_submodule(name, _StandIn(head))
    try:
        logits = network(**inputs).logits
    finally:
        network.set_submodule(name, head)
    if not isinstance(logits, _DeferredLogits):
        raise _unsupported("it does not call its output head")
    hidden = logits.hidden.flatten(0, -2).index_select(0, positions)

    def chunk_loss(project: Callable[[Tensor], Tensor], hidden: Tensor, labels: Tensor) -> Tensor:
        values = project(hidden)
        for operation in logits.operations:
            values = operation(values)
        return F.cross_entropy(values.float(), labels, reduction="sum")

    def total(project: Callable[[Tensor], Tensor], count: int, hidden: Tensor) -> Tensor:
        chunks = list(zip(hidden.tensor_split(count), labels.tensor_split(count), strict=True))
        loss_of = partial(chunk_loss, project)
        if project is not head and _can_differentiate_eagerly(loss_of, hidden, labels):
            return torch.stack([_EagerGradient.apply(loss_of, *chunk) for chunk in chunks]).sum()
        # The last chunk's backward pass comes first, so recomputing it would save no memory.
        sums = [checkpoint(loss_of, *chunk, use_reentrant=False) for chunk in chunks[:-1]]
        return torch.stack([*sums, loss_of(*chunks[-1])]).sum()

    # ZeRO-3 gathers a layer's weights at each call, so all ranks must call each layer equally often.
    # A head with an adapter is several layers, and a plain one computes all its chunks inside a single call.
    if [*head.children(), *head.buffers()]:
        return total(head, math.ceil(max_targets / chunk_tokens), hidden)
    head.forward = partial(total, head.forward, math.ceil(len(labels) / chunk_tokens))
    try:
        return head(hidden)
    finally:
        del head.forward
