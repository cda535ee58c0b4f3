"""PyTorch's fused attention for packed and right-padded batches, as an attention implementation of transformers.

In a packed batch, the embeddings, norms and linear layers see one row without padding. Only for attention are the
queries, keys and values unpacked, into one right-padded row for each sample. So no sample can attend to another, no
mask over the whole packed row is built, and the causal kernels apply. On a CPU, where a call costs next to nothing,
each sample gets a call of its own and no padding.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from runner.plugin import UserError

IMPLEMENTATION = "runner_sdpa"


class Packing(NamedTuple):
    """Where the samples lie in a packed row."""

    unpack: Tensor
    """[samples, longest]: the packed position of each sample's tokens. Padding repeats the sample's last token."""
    pack: Tensor
    """[tokens]: each packed token's position in the flattened padded batch."""
    positions: Tensor
    """[1, tokens]: each token's position in its own sample."""

    @classmethod
    def of(cls, lengths: Sequence[int]) -> Packing:
        sizes, steps = torch.tensor(lengths)[:, None], torch.arange(max(lengths))
        is_token = steps < sizes
        unpack = sizes.cumsum(0) - sizes + steps.minimum(sizes - 1)
        return cls(unpack, is_token.flatten().nonzero()[:, 0], steps.expand_as(is_token)[is_token][None])


class _PackedMask(NamedTuple):
    """Travels to the attention layers in the mask's place, so that activation checkpointing keeps it too."""

    packing: Packing
    mask: Tensor | None


@dataclass
class _Batch:
    packing: Packing | None
    has_mask: bool = False


_batch: ContextVar[_Batch | None] = ContextVar("batch", default=None)


@contextmanager
def training_batch(packing: Packing | None) -> Iterator[None]:
    """Describe the batch to the masks that the network builds in this block. Without packing it is right-padded."""
    token = _batch.set(batch := _Batch(packing))
    try:
        yield
    finally:
        _batch.reset(token)
    if packing and not batch.has_mask:
        raise UserError(
            "This architecture builds its own attention mask, so it cannot pack. Set model.packing = false."
        )


def _mask(**options: Any) -> Tensor | _PackedMask | None:
    """Build a mask without reading the padding on the host, as transformers does to see whether it needs one."""
    if (batch := _batch.get()) is None:
        return sdpa_mask(**options)
    if options.get("allow_is_bidirectional_skip") is not None:
        return sdpa_mask(**options | {"allow_is_bidirectional_skip": options["attention_mask"] is None})
    # Causal attention already hides the padding on the right.
    options["attention_mask"] = None
    if batch.packing is None:
        return sdpa_mask(**options)
    longest = batch.packing.unpack.shape[1]
    batch.has_mask = True
    # For text, every sample has the same pattern. Its rule may index tensors that have the packed batch's one row.
    mask = sdpa_mask(**options | {"batch_size": 1, "q_length": longest, "kv_length": longest})
    return _PackedMask(batch.packing, mask)


def attends_separately(query: Tensor) -> bool:
    """Return whether each sample gets its own call. The fake tensors of a memory estimate have no lengths to read."""
    return query.device.type == "cpu" and not torch.compiler.is_compiling() and type(query) is Tensor


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Attend over [batch, heads, tokens, head size], and return [batch, tokens, heads, head size]."""
    if not isinstance(attention_mask, _PackedMask):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    packing, mask = attention_mask
    if attends_separately(query):
        lengths = (packing.unpack[:, -1] - packing.unpack[:, 0] + 1).tolist()
        # Splitting in the memory's own order lets the backward pass join the gradients without another copy.
        samples = zip(*(x.transpose(1, 2).split(lengths, 1) for x in (query, key, value)), strict=True)
        masks = (None if mask is None else mask[..., :length, :length] for length in lengths)
        outputs = [
            sdpa_attention_forward(module, *(x.transpose(1, 2) for x in sample), own_mask, **options)[0]
            for sample, own_mask in zip(samples, masks, strict=True)
        ]
        return torch.cat(outputs, 1), None
    unpacked = (
        x[0].transpose(0, 1).index_select(0, packing.unpack.flatten()).unflatten(0, packing.unpack.shape)
        for x in (query, key, value)
    )
    output, _ = sdpa_attention_forward(module, *(x.transpose(1, 2) for x in unpacked), mask, **options)
    return output.flatten(0, 1).index_select(0, packing.pack)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
