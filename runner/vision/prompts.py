"""From a caption to its token features and its pooled vector. Weights are loaded on first use.

A caption is only text: what looks like a tokenizer's special token is spelt out.
"""

from __future__ import annotations

import re
import unicodedata
from functools import cached_property
from typing import Any, Protocol

import torch
from PIL import Image
from torch import Tensor

from runner.data.pretrained import Folder, Pins
from runner.errors import UserError
from runner.train.draws import normal
from runner.vision.codecs import DTYPES
from runner.vision.encoder_specs import LlavaClip, OneEncoder, Published, T5Clip, T5TwoClips, Words

_VERSION = 1


class PromptEncoder(Protocol):
    context_identity: Any
    pooled_identity: Any

    def context(self, text: str, picture: Image.Image | None = None, stride: int = 1) -> Tensor:
        """[tokens, width], without padding. Of a picture's tokens, every `stride`-th is kept."""

    def pooled(self, text: str) -> Tensor: ...


class WordVectors:
    def __init__(self, spec: Words) -> None:
        self._spec = spec
        self.context_identity = self.pooled_identity = [_VERSION, spec.dump()]

    def context(self, text: str, picture: Image.Image | None = None, stride: int = 1) -> Tensor:
        return self._vectors(text, self._spec.width)

    def pooled(self, text: str) -> Tensor:
        vectors = self._vectors(text, self._spec.pooled_width)
        return vectors.sum(0) / len(vectors) ** 0.5

    def _vectors(self, text: str, width: int) -> Tensor:
        words = ["", *re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold())][: self._spec.max_tokens]
        return torch.stack([normal((width,), "word", word) for word in words])


class _Part:
    """A text model and its tokenizer, which are `text_encoderN` and `tokenizerN` unless the spec says."""

    def __init__(self, spec: Published, pins: Pins, device: torch.device, ending: str, kind: str) -> None:
        self._kind, self._dtype, self.device = kind, DTYPES[spec.dtype], device
        weights = getattr(spec, "subfolder", f"text_encoder{ending}")
        tokens = getattr(spec, "tokenizer_subfolder", f"tokenizer{ending}")
        self._weights = pins.folder(spec.pretrained, spec.revision, weights)
        self._tokens = pins.folder(spec.pretrained, spec.revision, tokens, "tokenizer_config.json")
        self.identity = [_VERSION, kind, spec.dtype, self._weights.identity, self._tokens.identity]

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return self._tokens.load(AutoTokenizer)

    @cached_property
    def model(self) -> Any:
        import transformers

        return self._weights.load_model(getattr(transformers, self._kind), self.device, dtype=self._dtype)

    def run(self, text: str, *, masked: bool = False, **tokenizing: Any) -> Any:
        ids = self.tokenizer(text, truncation=True, split_special_tokens=True, return_tensors="pt", **tokenizing)
        mask = ids.attention_mask.to(self.device)
        return self.model(ids.input_ids.to(self.device), attention_mask=mask if masked else None), mask[0].bool()

    def checked(self, features: Tensor, stated: int, key: str) -> Tensor:
        if (found := features.shape[-1]) != stated:
            raise UserError(f"model.text.{key} is {stated}, but {self._weights} gives {found} values. Set it to that.")
        if not features.isfinite().all():
            raise UserError(f"{self._weights} gives values that are not finite. Use another model.text.dtype.")
        return features.cpu()


def _pooled(clips: list[_Part], text: str, width: int) -> Tensor:
    """One CLIP gives its pooled output, and several their projected ones. They get no attention mask."""
    length = min(clips[0].tokenizer.model_max_length, clips[0].model.config.max_position_embeddings)
    outputs = [clip.run(text, padding="max_length", max_length=length)[0] for clip in clips]
    vectors = [output.text_embeds if len(clips) > 1 else output.pooler_output for output in outputs]
    return clips[-1].checked(torch.cat(vectors, 1)[0], width, "pooled_width")


class OneModel:
    """CLIP with its pooled output, or T5 with the mean of all its states, the padding's too."""

    def __init__(self, spec: OneEncoder, pins: Pins, device: torch.device, kind: str) -> None:
        self._spec, self._part = spec, _Part(spec, pins, device, "", kind)
        sizes = [spec.type, spec.width, spec.pooled_width, spec.max_tokens]
        self.context_identity = self.pooled_identity = [self._part.identity, sizes]
        self._last: tuple[str, Tensor, Tensor] | None = None

    def context(self, text: str, picture: Image.Image | None = None, stride: int = 1) -> Tensor:
        return self._part.checked(self._encode(text)[0], self._spec.width, "width")

    def pooled(self, text: str) -> Tensor:
        return self._part.checked(self._encode(text)[1], self._spec.pooled_width, "pooled_width")

    def _encode(self, text: str) -> tuple[Tensor, Tensor]:
        if self._last is None or self._last[0] != text:
            length, padded = self._spec.max_tokens, self._spec.type == "clip_padded"
            if length > (most := getattr(self._part.model.config, "max_position_embeddings", length)):
                raise UserError(f"model.text.max_tokens is {length}, but {self._spec.pretrained} takes {most}.")
            output, mask = self._part.run(text, masked=not padded, padding="max_length", max_length=length)
            states = output.last_hidden_state[0]
            pooled = states.mean(0) if self._spec.type == "t5" else output.pooler_output[0]
            self._last = text, states if padded else states[mask], pooled
        return self._last[1:]


class T5AndClips:
    def __init__(
        self, spec: T5Clip | T5TwoClips, pins: Pins, device: torch.device, t5: str, clips: tuple[str, ...]
    ) -> None:
        kind = "CLIPTextModelWithProjection" if len(clips) > 1 else "CLIPTextModel"
        self._spec, self._t5 = spec, _Part(spec, pins, device, t5, "T5EncoderModel")
        self._clips = [_Part(spec, pins, device, ending, kind) for ending in clips]
        self.context_identity = [self._t5.identity, spec.width, spec.max_tokens]
        self.pooled_identity = [[clip.identity for clip in self._clips], spec.pooled_width]

    def context(self, text: str, picture: Image.Image | None = None, stride: int = 1) -> Tensor:
        hidden = self._t5.run(text, max_length=self._spec.max_tokens)[0].last_hidden_state[0]
        return self._t5.checked(hidden, self._spec.width, "width")

    def pooled(self, text: str) -> Tensor:
        return _pooled(self._clips, text, self._spec.pooled_width)


_PREFIX, _PICTURE = 103, range(5, 581)
"""The chat template's tokens before the caption, and where the picture's stand once its one token is expanded."""
_CLOSING = 5
"""The template's tokens after the caption. All but the last are left out."""


def kept_positions(tokens: int, most: int, stride: int) -> list[int]:
    """Those of LLaVA's outputs that the transformer sees, for a filled template of so many tokens before any cut."""
    first, length = _PREFIX + len(_PICTURE) - 1, min(tokens - _PREFIX, most)
    closing = min(tokens - _PREFIX - _CLOSING, most - (_CLOSING - 1))
    return [*_PICTURE[::stride], *range(first, first + closing), *range(first + closing + _CLOSING - 1, first + length)]


class LlavaAndClip:
    def __init__(self, spec: LlavaClip, pins: Pins, device: torch.device) -> None:
        self._spec = spec
        self._llava = _Part(spec, pins, device, "", "LlavaForConditionalGeneration")
        self._clip = _Part(spec, pins, device, "_2", "CLIPTextModel")
        self._pictures: Folder = pins.folder(
            spec.pretrained, spec.revision, "image_processor", "preprocessor_config.json"
        )
        self.context_identity = [self._llava.identity, self._pictures.identity, spec.width, spec.max_tokens]
        self.pooled_identity = [self._clip.identity, spec.pooled_width]

    @cached_property
    def _processor(self) -> Any:
        from transformers import CLIPImageProcessorPil

        return self._pictures.load(CLIPImageProcessorPil)

    def context(self, text: str, picture: Image.Image | None = None, stride: int = 1) -> Tensor:
        llava, ids, most = self._llava, self._tokens(text), self._spec.max_tokens
        slot = _PICTURE.start
        # No token sees a later one, so padding would change nothing.
        expanded = [*ids[:slot], *[ids[slot]] * len(_PICTURE), *ids[slot + 1 : _PREFIX + most]]
        pixels = self._processor(picture, return_tensors="pt").pixel_values.to(llava.device, llava.model.dtype)
        given = torch.tensor([expanded], device=llava.device)
        hidden = llava.model.model(given, pixel_values=pixels, output_hidden_states=True, use_cache=False).hidden_states
        return llava.checked(hidden[-3][0, kept_positions(len(ids), most, stride)], self._spec.width, "width")

    def pooled(self, text: str) -> Tensor:
        return _pooled([self._clip], text, self._spec.pooled_width)

    def _tokens(self, text: str) -> list[int]:
        from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video_image2video import DEFAULT_PROMPT_TEMPLATE

        tokenizer, slot = self._llava.tokenizer, self._llava.model.config.image_token_id
        before, after = DEFAULT_PROMPT_TEMPLATE["template"].split("{}")
        start, end = tokenizer(before).input_ids, tokenizer(after, add_special_tokens=False).input_ids
        if len(start) < _PREFIX or start[_PICTURE.start] != slot or len(end) != _CLOSING:
            raise UserError(f"The tokenizer of {self._spec.pretrained} is not the one that HunyuanVideo-I2V goes with.")
        caption = tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids
        return [*start, *(token for token in caption if token != slot), *end]
