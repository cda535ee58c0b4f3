"""The encoder that caches a caption's embeddings, and helpers for embeddings that come with the data."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from runner.diffusion.attention import Prompt
from runner.diffusion.encoders.config import PromptEncoderSpec
from runner.diffusion.encoders.prompt_encoder import BatchedPromptEncoder
from runner.plugin import BatchEncoder, Features, LoadedRow, Row, SampleShape, Unreadable

CAPTION_BATCH_SIZE = 256
"""The prompt encoder sorts this many captions by length, and runs its network on smaller batches of them."""
_MAX_PRECOMPUTED_TOKENS = 4096


class CaptionEncoder(BatchEncoder[Any]):
    """Caches a caption's token embeddings (the "context") or its pooled embedding, as the feature "values".

    The variant "empty" holds the same for the empty caption, for caption dropout.
    """

    reads: tuple[str, ...] = ("text",)
    fixed_shape, batch_size = SampleShape(), CAPTION_BATCH_SIZE

    def __init__(self, text: BatchedPromptEncoder, *, pooled: bool = False) -> None:
        self._text, self._pooled = text, pooled
        self.identity = ["pooled", text.pooled_identity] if pooled else ["context", text.context_identity]
        self.truncations = (truncation_message(text.pooled_limit if pooled else text.context_limit),)

    def load(self, row: Row) -> LoadedRow[Any]:
        """Return the caption. A subclass may return a tensor instead, which is then cached as it is."""
        return LoadedRow(row["text"])

    def embed(self, captions: Sequence[str]) -> list[Tensor]:
        """Return the tensor to cache for each caption."""
        return self._text.pooled_batch(captions) if self._pooled else self._text.context_batch(captions)

    def encode_batch(self, batch: Sequence[LoadedRow[Any]]) -> list[tuple[Features, SampleShape]]:
        encoded = {}
        if captions := [*dict.fromkeys(value for value, _ in batch if isinstance(value, str))]:
            truncates = self._text.truncates_pooled if self._pooled else self._text.truncates_context
            for caption, truncated, values in zip(captions, truncates(captions), self.embed(captions), strict=True):
                encoded[caption] = {"values": values}, SampleShape(truncated=truncated)
        return [encoded[value] if isinstance(value, str) else ({"values": value}, SampleShape()) for value, _ in batch]

    def variants(self, sizes: Collection[tuple[int, int]]) -> Mapping[str, Callable[[], Features]]:
        return {"empty": lambda: {"values": self.embed([""])[0]}}


def truncation_message(limit: str) -> str:
    """Return the entry of `Encoder.truncations` for captions that exceed `limit`."""
    return f"The text of {{rows}} is cut at {limit}"


def precomputed_embedding(arrays: Mapping[str, Tensor], name: str, mask: str | None, width: int) -> Tensor:
    """Validate and return the array `name` of a file of precomputed text embeddings.

    With the name of an attention `mask`, it holds token embeddings, and their padding is removed. Without one, it holds
    a pooled embedding.
    """
    try:
        values = arrays[name].squeeze(0)
        values = values[arrays[mask].flatten().bool()] if mask else values
    except (KeyError, IndexError) as error:
        raise Unreadable(f"has text features that lack {name} or a matching attention mask") from error
    if values.ndim != 1 + bool(mask) or values.shape[-1] != width or not len(values):
        raise Unreadable(f"has a {name} of shape {list(values.shape)}, but [model.text] has the width {width}")
    if mask and len(values) > _MAX_PRECOMPUTED_TOKENS:
        raise Unreadable(f"has a {name} of more than {_MAX_PRECOMPUTED_TOKENS} tokens")
    return values


def dummy_prompt(spec: PromptEncoderSpec, extra_tokens: int = 0) -> Prompt:
    """Return an all-zero prompt of the maximum length, for `ModelSpec.largest_sample`."""
    return Prompt(torch.zeros(spec.max_tokens + extra_tokens, spec.width), torch.zeros(spec.pooled_width))
