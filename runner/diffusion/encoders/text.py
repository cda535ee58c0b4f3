"""From a caption to its token features and its pooled vector. Weights are loaded on first use.

A caption is only text: what looks like a tokenizer's special token is spelt out.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol

import torch
from PIL import Image
from torch import Tensor

from runner.diffusion.encoders.batching import BatchedPromptEncoder, Pictures
from runner.diffusion.encoders.config import OneEncoder, PretrainedSpec, PromptEncoderSpec, T5Clip, T5TwoClips, Words
from runner.hub.weights import DTYPES
from runner.plugin import PinnedRevisions, UserError, normal

_VERSION = 1
_TOKENS_IN_A_BATCH = (1024, 8192)
"""On a CPU, whose caches a larger batch would overflow, and on a GPU."""


class PromptEncoder(Protocol):
    """One that also takes batches and reports truncation is a `BatchedPromptEncoder`."""

    context_identity: Any
    pooled_identity: Any

    def context(self, text: str, picture: Image.Image | None = None, stride: int = 1) -> Tensor:
        """[tokens, width], without padding. Of a picture's tokens, every `stride`-th is kept."""

    def pooled(self, text: str) -> Tensor: ...


class WordVectors(BatchedPromptEncoder):
    def __init__(self, spec: Words) -> None:
        self._spec = spec
        self.context_identity = self.pooled_identity = [_VERSION, spec.dump()]
        self.context_limit = self.pooled_limit = _at_max_tokens(spec.max_tokens)

    def context_batch(self, texts: Sequence[str], pictures: Pictures = None, stride: int = 1) -> list[Tensor]:
        return [self._vectors(text, self._spec.width) for text in texts]

    def pooled_batch(self, texts: Sequence[str]) -> list[Tensor]:
        each = (self._vectors(text, self._spec.pooled_width) for text in texts)
        return [vectors.sum(0) / len(vectors) ** 0.5 for vectors in each]

    def cuts_context(self, texts: Sequence[str]) -> list[bool]:
        return [len(self._words(text)) > self._spec.max_tokens for text in texts]

    cuts_pooled = cuts_context

    def _words(self, text: str) -> list[str]:
        return ["", *re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold())]

    def _vectors(self, text: str, width: int) -> Tensor:
        return torch.stack([normal((width,), "word", word) for word in self._words(text)[: self._spec.max_tokens]])


class _Part:
    """A text model and its tokenizer, which are `text_encoderN` and `tokenizerN` unless the spec says."""

    def __init__(
        self, spec: PretrainedSpec, revisions: PinnedRevisions, device: torch.device, ending: str, kind: str
    ) -> None:
        self._kind, self._dtype, self.device = kind, DTYPES[spec.dtype], device
        weights = getattr(spec, "subfolder", f"text_encoder{ending}")
        tokens = getattr(spec, "tokenizer_subfolder", f"tokenizer{ending}")
        self._weights = revisions.folder(spec.pretrained, spec.revision, weights)
        self._tokens = revisions.folder(spec.pretrained, spec.revision, tokens, "tokenizer_config.json")
        self.identity = [_VERSION, kind, spec.dtype, self._weights.identity, self._tokens.identity]

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return self._tokens.load(AutoTokenizer)

    @cached_property
    def model(self) -> Any:
        import transformers

        return self._weights.load_model(getattr(transformers, self._kind), self.device, dtype=self._dtype)

    @property
    def length(self) -> int:
        """The most tokens that a CLIP takes."""
        return min(self.tokenizer.model_max_length, self._weights.json().get("max_position_embeddings", 77))

    def longer_than(self, texts: Sequence[str], length: int) -> list[bool]:
        return [len(ids) > length for ids in self._ids(texts, length + 1)]

    def run(
        self, texts: Sequence[str], length: int, pick: Callable[[Any], Sequence[Tensor]], *, padded: bool, masked: bool
    ) -> list[tuple[int, list[Tensor]]]:
        """For each text, its count of tokens and its row of each tensor that `pick` takes from the model's output.

        Texts of about one length are run together. They are `padded` to `length`, or else to their batch's longest.
        """
        ids, found = self._ids(texts, length), dict[int, tuple[int, list[Tensor]]]()
        order = sorted(range(len(ids)), key=lambda number: -len(ids[number]))
        while order:
            width = length if padded else len(ids[order[0]])
            size = max(1, _TOKENS_IN_A_BATCH[self.device.type == "cuda"] // max(1, width))
            batch, order = order[:size], order[size:]
            counts = torch.tensor([len(ids[number]) for number in batch])
            given = [ids[number] + [self.tokenizer.pad_token_id or 0] * (width - len(ids[number])) for number in batch]
            mask = (torch.arange(width) < counts[:, None]).long().to(self.device)
            needs_mask = masked and int(counts.min()) < width
            output = self.model(torch.tensor(given).to(self.device), attention_mask=mask if needs_mask else None)
            picked = [tensor.cpu() for tensor in pick(output)]
            found |= {number: (len(ids[number]), [own[row] for own in picked]) for row, number in enumerate(batch)}
        return [found[number] for number in range(len(ids))]

    def _ids(self, texts: Sequence[str], length: int) -> list[list[int]]:
        return self.tokenizer(list(texts), truncation=True, max_length=length, split_special_tokens=True).input_ids

    def checked(self, features: Tensor, stated: int, key: str) -> Tensor:
        if (found := features.shape[-1]) != stated:
            raise UserError(f"model.text.{key} is {stated}, but {self._weights} gives {found} values. Set it to that.")
        if not features.isfinite().all():
            raise UserError(f"{self._weights} gives values that are not finite. Use another model.text.dtype.")
        return features.cpu()


def _at_max_tokens(length: int) -> str:
    return f"model.text.max_tokens = {length}"


class _PooledByClip(BatchedPromptEncoder):
    """One CLIP gives its pooled output, and several their projected ones. They get no attention mask."""

    _clips: list[_Part]
    _spec: PromptEncoderSpec
    pooled_limit = "the length that CLIP takes, for the pooled vector only"

    def pooled_batch(self, texts: Sequence[str]) -> list[Tensor]:
        def pick(output: Any) -> list[Tensor]:
            return [output.text_embeds if len(self._clips) > 1 else output.pooler_output]

        each = [clip.run(texts, self._clips[0].length, pick, padded=True, masked=False) for clip in self._clips]
        vectors = [torch.cat([vector for _, (vector,) in own]) for own in zip(*each, strict=True)]
        return [self._clips[-1].checked(vector, self._spec.pooled_width, "pooled_width") for vector in vectors]

    def cuts_pooled(self, texts: Sequence[str]) -> list[bool]:
        return self._clips[0].longer_than(texts, self._clips[0].length)


class OneModel(BatchedPromptEncoder):
    """CLIP with its pooled output, or T5 with the mean of all its states, the padding's too."""

    def __init__(self, spec: OneEncoder, revisions: PinnedRevisions, device: torch.device, kind: str) -> None:
        self._spec, self._part = spec, _Part(spec, revisions, device, "", kind)
        sizes = [spec.type, spec.width, spec.pooled_width, spec.max_tokens]
        self.context_identity = self.pooled_identity = [self._part.identity, sizes]
        self.context_limit = self.pooled_limit = _at_max_tokens(spec.max_tokens)

    def context_batch(self, texts: Sequence[str], pictures: Pictures = None, stride: int = 1) -> list[Tensor]:
        return [context for context, _ in self._encode(texts, padded=self._spec.type == "clip_padded")]

    def pooled_batch(self, texts: Sequence[str]) -> list[Tensor]:
        return [pooled for _, pooled in self.both_batch(texts)]

    def both_batch(self, texts: Sequence[str]) -> list[tuple[Tensor, Tensor]]:
        found, width = self._encode(texts, padded=True), self._spec.pooled_width
        return [(context, self._part.checked(pooled, width, "pooled_width")) for context, pooled in found]

    def cuts_context(self, texts: Sequence[str]) -> list[bool]:
        return self._part.longer_than(texts, self._spec.max_tokens)

    cuts_pooled = cuts_context

    def _encode(self, texts: Sequence[str], *, padded: bool) -> list[tuple[Tensor, Tensor]]:
        """The pooled vector is right only if the texts are `padded`."""
        length, masked = self._spec.max_tokens, self._spec.type != "clip_padded"
        if length > (most := getattr(self._part.model.config, "max_position_embeddings", length)):
            raise UserError(f"model.text.max_tokens is {length}, but {self._spec.pretrained} takes {most}.")

        def pick(output: Any) -> list[Tensor]:
            states = output.last_hidden_state
            return [states, states.mean(1) if self._spec.type == "t5" else output.pooler_output]

        return [
            (self._part.checked(states[:count] if masked else states, self._spec.width, "width"), pooled)
            for count, (states, pooled) in self._part.run(texts, length, pick, padded=padded, masked=masked)
        ]


class T5AndClips(_PooledByClip):
    def __init__(
        self,
        spec: T5Clip | T5TwoClips,
        revisions: PinnedRevisions,
        device: torch.device,
        t5: str,
        clips: tuple[str, ...],
    ) -> None:
        kind = "CLIPTextModelWithProjection" if len(clips) > 1 else "CLIPTextModel"
        self._spec, self._t5 = spec, _Part(spec, revisions, device, t5, "T5EncoderModel")
        self._clips = [_Part(spec, revisions, device, ending, kind) for ending in clips]
        self.context_identity = [self._t5.identity, spec.width, spec.max_tokens]
        self.pooled_identity = [[clip.identity for clip in self._clips], spec.pooled_width]
        self.context_limit = _at_max_tokens(spec.max_tokens)

    def context_batch(self, texts: Sequence[str], pictures: Pictures = None, stride: int = 1) -> list[Tensor]:
        spec = self._spec
        found = self._t5.run(texts, spec.max_tokens, lambda out: [out.last_hidden_state], padded=False, masked=True)
        return [self._t5.checked(states[:count], spec.width, "width") for count, (states,) in found]

    def cuts_context(self, texts: Sequence[str]) -> list[bool]:
        return self._t5.longer_than(texts, self._spec.max_tokens)
