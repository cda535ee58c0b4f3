"""The base class for samplers that condition on frozen encoders."""

from __future__ import annotations

import copy
import unicodedata
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from PIL import Image

from runner.diffusion.attention import Prompt
from runner.diffusion.encoders.prompt_encoder import BatchedPromptEncoder
from runner.plugin import DataModule, Sampler

Module = TypeVar("Module", bound=DataModule)
Cached = TypeVar("Cached")
Conditioning = TypeVar("Conditioning")


class EncodingSampler(Sampler, Generic[Module, Cached, Conditioning]):
    """A sampler that encodes its prompts once, so that the frozen encoders can be freed before training.

    A subclass's `check` fills `_conditioning[prompt]`, from `_cached` if the prompt is an example from the dataset, and
    otherwise with the encoders of `_data_module`. Its `generate` then needs only the decoder.
    """

    _spec: Any

    def __init__(self, build_data_module: Callable[[], Module]) -> None:
        self._build_data_module = build_data_module
        # Copies of this sampler share the list, so that `unload` frees the weights for all of them.
        self._shared = [build_data_module()]
        self._cached: Cached | None = None
        self._conditioning: dict[str, Conditioning] = {}

    @property
    def _data_module(self) -> Module:
        return self._shared[0]

    def with_cached(self, cached: Cached) -> Self:
        other = copy.copy(self)
        other._cached, other._conditioning = cached, {}
        return other

    def with_inputs(self, inputs: dict[str, Any]) -> Self:
        other = copy.copy(self)
        other._spec, other._conditioning = self._spec.model_copy(update=inputs), {}
        return other

    def unload(self) -> None:
        # Encoders load their weights on first use, so a new data module holds none.
        self._shared[0] = self._build_data_module()


def normalize_prompt(prompt: str) -> str:
    """Apply the whitespace and Unicode normalization that the data's captions get when they are read."""
    return unicodedata.normalize("NFC", prompt.replace("\xa0", " ").strip())


def encode_prompt(
    encoder: BatchedPromptEncoder, prompt: str, image: Image.Image | None = None, stride: int = 1
) -> Prompt:
    """Encode a user's prompt as a caption would be, and warn if it is truncated."""
    text = normalize_prompt(prompt)
    encoder.warn_if_truncated(text)
    return Prompt(encoder.context(text, image, stride), encoder.pooled(text))
