"""The built-in prompt encoders: random word embeddings, CLIP, T5, and T5 with CLIP. Weights load on first use.

A caption is always plain text: something that looks like a special token, such as "</s>", is tokenized literally.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from runner.diffusion.encoders.config import (
    PretrainedSpec,
    PromptEncoderSpec,
    SingleModelSpec,
    T5Clip,
    T5TwoClips,
    Words,
)
from runner.diffusion.encoders.prompt_encoder import BatchedPromptEncoder, OptionalImages
from runner.hub.weights import DTYPES
from runner.plugin import PinnedRevisions, UserError, normal

_CACHE_VERSION = 1
_CPU_BATCH_TOKENS = 1024
"""A larger batch would overflow the CPU's caches."""
_GPU_BATCH_TOKENS = 8192


def max_tokens_limit(max_tokens: int) -> str:
    """Describe the length limit for a truncation warning."""
    return f"model.text.max_tokens = {max_tokens}"


class RandomWordEncoder(BatchedPromptEncoder):
    """Gives each word a fixed random embedding. The pooled embedding is their sum, scaled to unit variance."""

    def __init__(self, spec: Words) -> None:
        self._spec = spec
        self.context_identity = self.pooled_identity = [_CACHE_VERSION, spec.dump()]
        self.context_limit = self.pooled_limit = max_tokens_limit(spec.max_tokens)

    def context_batch(self, texts: Sequence[str], images: OptionalImages = None, stride: int = 1) -> list[Tensor]:
        return [self._embed(text, self._spec.width) for text in texts]

    def pooled_batch(self, texts: Sequence[str]) -> list[Tensor]:
        per_text = (self._embed(text, self._spec.pooled_width) for text in texts)
        return [embeddings.sum(0) / len(embeddings) ** 0.5 for embeddings in per_text]

    def truncates_context(self, texts: Sequence[str]) -> list[bool]:
        return [len(self._words(text)) > self._spec.max_tokens for text in texts]

    truncates_pooled = truncates_context

    def _words(self, text: str) -> list[str]:
        # The empty word is a start token, so that the empty caption has a token too.
        return ["", *re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold())]

    def _embed(self, text: str, width: int) -> Tensor:
        return torch.stack([normal((width,), "word", word) for word in self._words(text)[: self._spec.max_tokens]])


class TextModel:
    """A transformers text model with its tokenizer.

    They are read from the subfolders `text_encoder{suffix}` and `tokenizer{suffix}`, unless the spec names others.
    """

    def __init__(
        self, spec: PretrainedSpec, revisions: PinnedRevisions, device: torch.device, suffix: str, class_name: str
    ) -> None:
        self._class_name, self._dtype, self.device = class_name, DTYPES[spec.dtype], device
        subfolder = getattr(spec, "subfolder", f"text_encoder{suffix}")
        tokenizer_subfolder = getattr(spec, "tokenizer_subfolder", f"tokenizer{suffix}")
        self._folder = revisions.folder(spec.pretrained, spec.revision, subfolder)
        self._tokenizer_folder = revisions.folder(
            spec.pretrained, spec.revision, tokenizer_subfolder, "tokenizer_config.json"
        )
        self.identity = [_CACHE_VERSION, class_name, spec.dtype, self._folder.identity, self._tokenizer_folder.identity]

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return self._tokenizer_folder.load(AutoTokenizer)

    @cached_property
    def model(self) -> Any:
        import transformers

        return self._folder.load_model(getattr(transformers, self._class_name), self.device, dtype=self._dtype)

    @property
    def max_length(self) -> int:
        """The maximum number of tokens, for a CLIP model."""
        return min(self.tokenizer.model_max_length, self._folder.json().get("max_position_embeddings", 77))

    def longer_than(self, texts: Sequence[str], length: int) -> list[bool]:
        """Return for each text whether it has more than `length` tokens."""
        return [len(ids) > length for ids in self._tokenize(texts, length + 1)]

    def run(
        self,
        texts: Sequence[str],
        length: int,
        select: Callable[[Any], Sequence[Tensor]],
        *,
        padded: bool,
        masked: bool,
    ) -> list[tuple[int, list[Tensor]]]:
        """Return each text's token count, and its row of each tensor that `select` takes from the model's output.

        Texts are truncated to `length` tokens and batched by similar length. With `padded` they are padded to `length`,
        and otherwise to the longest in their batch. With `masked` the model is given an attention mask.
        """
        ids, results = self._tokenize(texts, length), dict[int, tuple[int, list[Tensor]]]()
        batch_tokens = _GPU_BATCH_TOKENS if self.device.type == "cuda" else _CPU_BATCH_TOKENS
        pending = sorted(range(len(ids)), key=lambda index: -len(ids[index]))
        while pending:
            padded_length = length if padded else len(ids[pending[0]])
            batch_size = max(1, batch_tokens // max(1, padded_length))
            batch, pending = pending[:batch_size], pending[batch_size:]
            counts, padding = torch.tensor([len(ids[index]) for index in batch]), [self.tokenizer.pad_token_id or 0]
            input_ids = torch.tensor([ids[index] + padding * (padded_length - len(ids[index])) for index in batch])
            mask = (torch.arange(padded_length) < counts[:, None]).long().to(self.device)
            needs_mask = masked and int(counts.min()) < padded_length
            output = self.model(input_ids.to(self.device), attention_mask=mask if needs_mask else None)
            selected = [tensor.cpu() for tensor in select(output)]
            for row, index in enumerate(batch):
                results[index] = len(ids[index]), [tensor[row] for tensor in selected]
        return [results[index] for index in range(len(ids))]

    def validated(self, embeddings: Tensor, width: int, key: str) -> Tensor:
        """Return the embeddings on the CPU, after checking that they are finite and as wide as `model.text.{key}`."""
        if (found := embeddings.shape[-1]) != width:
            raise UserError(f"model.text.{key} is {width}, but {self._folder} gives {found} values. Set it to that.")
        if not embeddings.isfinite().all():
            raise UserError(f"{self._folder} gives values that are not finite. Use another model.text.dtype.")
        return embeddings.cpu()

    def _tokenize(self, texts: Sequence[str], length: int) -> list[list[int]]:
        return self.tokenizer(list(texts), truncation=True, max_length=length, split_special_tokens=True).input_ids


class CLIPPooledEncoder(BatchedPromptEncoder):
    """Base class for encoders whose pooled embedding comes from CLIP, which is run without an attention mask.

    A single CLIP model gives its `pooler_output`. Several give their projected `text_embeds`, concatenated.
    """

    _clips: list[TextModel]
    _spec: PromptEncoderSpec
    pooled_limit = "the length that CLIP takes, for the pooled vector only"

    def pooled_batch(self, texts: Sequence[str]) -> list[Tensor]:
        def select(output: Any) -> list[Tensor]:
            return [output.text_embeds if len(self._clips) > 1 else output.pooler_output]

        length = self._clips[0].max_length
        per_model = [clip.run(texts, length, select, padded=True, masked=False) for clip in self._clips]
        pooled = [torch.cat([part for _, (part,) in per_text]) for per_text in zip(*per_model, strict=True)]
        return [self._clips[-1].validated(embedding, self._spec.pooled_width, "pooled_width") for embedding in pooled]

    def truncates_pooled(self, texts: Sequence[str]) -> list[bool]:
        return self._clips[0].longer_than(texts, self._clips[0].max_length)


class SingleModelEncoder(BatchedPromptEncoder):
    """Takes both embeddings from one model. CLIP has a pooled output; T5's is the mean of all states, with padding."""

    def __init__(
        self, spec: SingleModelSpec, revisions: PinnedRevisions, device: torch.device, class_name: str
    ) -> None:
        self._spec, self._part = spec, TextModel(spec, revisions, device, "", class_name)
        sizes = [spec.type, spec.width, spec.pooled_width, spec.max_tokens]
        self.context_identity = self.pooled_identity = [self._part.identity, sizes]
        self.context_limit = self.pooled_limit = max_tokens_limit(spec.max_tokens)

    def context_batch(self, texts: Sequence[str], images: OptionalImages = None, stride: int = 1) -> list[Tensor]:
        return [context for context, _ in self._encode(texts, padded=self._spec.type == "clip_padded")]

    def pooled_batch(self, texts: Sequence[str]) -> list[Tensor]:
        return [pooled for _, pooled in self.context_and_pooled_batch(texts)]

    def context_and_pooled_batch(self, texts: Sequence[str]) -> list[tuple[Tensor, Tensor]]:
        encoded, width = self._encode(texts, padded=True), self._spec.pooled_width
        return [(context, self._part.validated(pooled, width, "pooled_width")) for context, pooled in encoded]

    def truncates_context(self, texts: Sequence[str]) -> list[bool]:
        return self._part.longer_than(texts, self._spec.max_tokens)

    truncates_pooled = truncates_context

    def _encode(self, texts: Sequence[str], *, padded: bool) -> list[tuple[Tensor, Tensor]]:
        """Return each text's context and pooled embedding. The latter is valid only if the texts are `padded`."""
        length, masked = self._spec.max_tokens, self._spec.type != "clip_padded"
        if length > (limit := getattr(self._part.model.config, "max_position_embeddings", length)):
            raise UserError(f"model.text.max_tokens is {length}, but {self._spec.pretrained} takes at most {limit}.")

        def select(output: Any) -> list[Tensor]:
            states = output.last_hidden_state
            return [states, states.mean(1) if self._spec.type == "t5" else output.pooler_output]

        return [
            (self._part.validated(states[:count] if masked else states, self._spec.width, "width"), pooled)
            for count, (states, pooled) in self._part.run(texts, length, select, padded=padded, masked=masked)
        ]


class T5AndCLIPEncoder(CLIPPooledEncoder):
    """Takes the token embeddings from T5, and the pooled embedding from one or two CLIP models."""

    def __init__(
        self,
        spec: T5Clip | T5TwoClips,
        revisions: PinnedRevisions,
        device: torch.device,
        t5_suffix: str,
        clip_suffixes: tuple[str, ...],
    ) -> None:
        clip_class = "CLIPTextModelWithProjection" if len(clip_suffixes) > 1 else "CLIPTextModel"
        self._spec, self._t5 = spec, TextModel(spec, revisions, device, t5_suffix, "T5EncoderModel")
        self._clips = [TextModel(spec, revisions, device, suffix, clip_class) for suffix in clip_suffixes]
        self.context_identity = [self._t5.identity, spec.width, spec.max_tokens]
        self.pooled_identity = [[clip.identity for clip in self._clips], spec.pooled_width]
        self.context_limit = max_tokens_limit(spec.max_tokens)

    def context_batch(self, texts: Sequence[str], images: OptionalImages = None, stride: int = 1) -> list[Tensor]:
        spec = self._spec
        results = self._t5.run(texts, spec.max_tokens, lambda out: [out.last_hidden_state], padded=False, masked=True)
        return [self._t5.validated(states[:count], spec.width, "width") for count, (states,) in results]

    def truncates_context(self, texts: Sequence[str]) -> list[bool]:
        return self._t5.longer_than(texts, self._spec.max_tokens)
