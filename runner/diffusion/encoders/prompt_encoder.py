"""The interface of prompt encoders, which turn a caption into token embeddings and a pooled embedding.

The token embeddings are called the "context", as in cross-attention. A plugin implements the small `PromptEncoder`
protocol, or subclasses `BatchedPromptEncoder` to encode many captions at once and to report truncation.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

from PIL import Image
from torch import Tensor

OptionalImages = Sequence[Image.Image] | None


class PromptEncoder(Protocol):
    """What `PromptEncoderSpec.build` returns."""

    context_identity: Any
    """JSON that changes whenever `context` would return something else. It is part of the cache key."""
    pooled_identity: Any
    """The same for `pooled`."""

    def context(self, text: str, image: Image.Image | None = None, stride: int = 1) -> Tensor:
        """Return [tokens, width], without padding. A multimodal encoder keeps every `stride`-th of `image`'s tokens."""

    def pooled(self, text: str) -> Tensor:
        """Return one embedding [pooled_width] for the whole caption."""


class BatchedPromptEncoder(ABC):
    """A `PromptEncoder` that encodes many captions at once, and reports which of them it truncates."""

    context_identity: Any
    pooled_identity: Any
    context_limit = pooled_limit = ""
    """Describes the length limit in truncation warnings, such as "model.text.max_tokens = 77"."""

    @abstractmethod
    def context_batch(self, texts: Sequence[str], images: OptionalImages = None, stride: int = 1) -> list[Tensor]:
        """Return each text's token embeddings [tokens, width], without padding."""

    @abstractmethod
    def pooled_batch(self, texts: Sequence[str]) -> list[Tensor]:
        """Return each text's pooled embedding."""

    def context_and_pooled_batch(self, texts: Sequence[str]) -> list[tuple[Tensor, Tensor]]:
        """Return both embeddings of each text. Override this if one forward pass gives both."""
        return list(zip(self.context_batch(texts), self.pooled_batch(texts), strict=True))

    def truncates_context(self, texts: Sequence[str]) -> list[bool]:
        """Return for each text whether it is too long for `context_batch`."""
        return [False] * len(texts)

    def truncates_pooled(self, texts: Sequence[str]) -> list[bool]:
        """Return for each text whether it is too long for `pooled_batch`."""
        return [False] * len(texts)

    def context(self, text: str, image: Image.Image | None = None, stride: int = 1) -> Tensor:
        return self.context_batch([text], None if image is None else [image], stride)[0]

    def pooled(self, text: str) -> Tensor:
        return self.pooled_batch([text])[0]

    def warn_if_truncated(self, prompt: str, *, pooled: bool = True) -> None:
        """Print a warning if a sampler's prompt is too long. `pooled` says whether the model uses that embedding."""
        in_context = self.truncates_context([prompt])[0]
        if in_context or (pooled and self.truncates_pooled([prompt])[0]):
            limit = self.context_limit if in_context else self.pooled_limit
            print(f'Warning: the prompt "{prompt[:40]}…" is cut at {limit}.')


class _LoopingEncoder(BatchedPromptEncoder):
    """Gives a `PromptEncoder` the batched interface by calling it once for each caption."""

    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder = encoder
        self.context_identity, self.pooled_identity = encoder.context_identity, encoder.pooled_identity
        if isinstance(encoder, BatchedPromptEncoder):
            forwarded = ("context_limit", "pooled_limit", "truncates_context", "truncates_pooled")
            vars(self).update({name: getattr(encoder, name) for name in forwarded})

    def context_batch(self, texts: Sequence[str], images: OptionalImages = None, stride: int = 1) -> list[Tensor]:
        if images is None:
            return [self._encoder.context(text) for text in texts]
        return [self._encoder.context(text, image, stride) for text, image in zip(texts, images, strict=True)]

    def pooled_batch(self, texts: Sequence[str]) -> list[Tensor]:
        return [self._encoder.pooled(text) for text in texts]

    def context_and_pooled_batch(self, texts: Sequence[str]) -> list[tuple[Tensor, Tensor]]:
        return [(self._encoder.context(text), self._encoder.pooled(text)) for text in texts]


def as_batched(encoder: PromptEncoder) -> BatchedPromptEncoder:
    """Return any prompt encoder under the batched interface.

    A subclass that overrides `context` or `pooled` is called once for each caption, so that its override is used.
    """
    cls, base = type(encoder), BatchedPromptEncoder
    if isinstance(encoder, base) and cls.context is base.context and cls.pooled is base.pooled:
        return encoder
    return _LoopingEncoder(encoder)
