"""Prompt encoders that take many captions at once, and tell which of them they truncate."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from PIL import Image
from torch import Tensor

if TYPE_CHECKING:
    from runner.diffusion.encoders.text import PromptEncoder

Pictures = Sequence[Image.Image] | None


class BatchedPromptEncoder(ABC):
    context_identity: Any
    pooled_identity: Any
    context_limit = pooled_limit = ""
    """What a long caption is cut at, for messages."""

    @abstractmethod
    def context_batch(self, texts: Sequence[str], pictures: Pictures = None, stride: int = 1) -> list[Tensor]: ...

    @abstractmethod
    def pooled_batch(self, texts: Sequence[str]) -> list[Tensor]: ...

    def both_batch(self, texts: Sequence[str]) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self.context_batch(texts), self.pooled_batch(texts), strict=True))

    def cuts_context(self, texts: Sequence[str]) -> list[bool]:
        return [False] * len(texts)

    def cuts_pooled(self, texts: Sequence[str]) -> list[bool]:
        return [False] * len(texts)

    def context(self, text: str, picture: Image.Image | None = None, stride: int = 1) -> Tensor:
        return self.context_batch([text], None if picture is None else [picture], stride)[0]

    def pooled(self, text: str) -> Tensor:
        return self.pooled_batch([text])[0]

    def warn_if_cut(self, prompt: str, *, pooled: bool = True) -> None:
        """For a sampler's prompt."""
        is_cut = self.cuts_context([prompt])[0]
        if is_cut or (pooled and self.cuts_pooled([prompt])[0]):
            print(
                f'Warning: the prompt "{prompt[:40]}…" is cut at {self.context_limit if is_cut else self.pooled_limit}.'
            )


class _OneByOne(BatchedPromptEncoder):
    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder = encoder
        self.context_identity, self.pooled_identity = encoder.context_identity, encoder.pooled_identity
        if isinstance(encoder, BatchedPromptEncoder):
            told = ("context_limit", "pooled_limit", "cuts_context", "cuts_pooled")
            vars(self).update({name: getattr(encoder, name) for name in told})

    def context_batch(self, texts: Sequence[str], pictures: Pictures = None, stride: int = 1) -> list[Tensor]:
        if pictures is None:
            return [self._encoder.context(text) for text in texts]
        return [self._encoder.context(text, picture, stride) for text, picture in zip(texts, pictures, strict=True)]

    def pooled_batch(self, texts: Sequence[str]) -> list[Tensor]:
        return [self._encoder.pooled(text) for text in texts]

    def both_batch(self, texts: Sequence[str]) -> list[tuple[Tensor, Tensor]]:
        return [(self._encoder.context(text), self._encoder.pooled(text)) for text in texts]


def batched(encoder: PromptEncoder) -> BatchedPromptEncoder:
    """Any prompt encoder under this interface. One with its own `context` or `pooled` is called for each caption."""
    kind, base = type(encoder), BatchedPromptEncoder
    if isinstance(encoder, base) and kind.context is base.context and kind.pooled is base.pooled:
        return encoder
    return _OneByOne(encoder)
