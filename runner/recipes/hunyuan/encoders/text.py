"""TODO(docstring)."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from runner.diffusion.encoders.batching import Pictures
from runner.diffusion.encoders.text import (
    _at_max_tokens,
    _Part,
    _PooledByClip,
)
from runner.plugin import PinnedRevisions, PretrainedFolder, UserError
from runner.recipes.hunyuan.encoders.config import LlavaClip

_LLAVA_BATCH = 6


_PREFIX, _PICTURE = 103, range(5, 581)
"""The chat template's tokens before the caption, and where the picture's stand once its one token is expanded."""
_CLOSING = 5
"""The template's tokens after the caption. All but the last are left out."""


def kept_positions(tokens: int, most: int, stride: int) -> list[int]:
    """Those of LLaVA's outputs that the transformer sees, for a filled template of so many tokens before any cut."""
    first, length = _PREFIX + len(_PICTURE) - 1, min(tokens - _PREFIX, most)
    closing = min(tokens - _PREFIX - _CLOSING, most - (_CLOSING - 1))
    return [*_PICTURE[::stride], *range(first, first + closing), *range(first + closing + _CLOSING - 1, first + length)]


class LlavaAndClip(_PooledByClip):
    _spec: LlavaClip

    def __init__(self, spec: LlavaClip, revisions: PinnedRevisions, device: torch.device) -> None:
        self._spec = spec
        self._llava = _Part(spec, revisions, device, "", "LlavaForConditionalGeneration")
        self._clips = [_Part(spec, revisions, device, "_2", "CLIPTextModel")]
        self._pictures: PretrainedFolder = revisions.folder(
            spec.pretrained, spec.revision, "image_processor", "preprocessor_config.json"
        )
        self.context_identity = [self._llava.identity, self._pictures.identity, spec.width, spec.max_tokens]
        self.pooled_identity = [self._clips[0].identity, spec.pooled_width]
        self.context_limit = _at_max_tokens(spec.max_tokens)

    @cached_property
    def _processor(self) -> Any:
        from transformers import CLIPImageProcessorPil

        return self._pictures.load(CLIPImageProcessorPil)

    def context_batch(self, texts: Sequence[str], pictures: Pictures = None, stride: int = 1) -> list[Tensor]:
        assert pictures
        parts = (slice(start, start + _LLAVA_BATCH) for start in range(0, len(texts), _LLAVA_BATCH))
        return [context for part in parts for context in self._contexts(texts[part], pictures[part], stride)]

    def cuts_context(self, texts: Sequence[str]) -> list[bool]:
        # The template's closing tokens come out of the same budget.
        return [len(self._tokens(text)) - _PREFIX - 1 > self._spec.max_tokens for text in texts]

    def _contexts(self, texts: Sequence[str], pictures: Sequence[Image.Image], stride: int) -> list[Tensor]:
        llava, most, micro_batch = self._llava, self._spec.max_tokens, _PICTURE.start
        tokens = [self._tokens(text) for text in texts]
        expanded = [
            [*ids[:micro_batch], *[ids[micro_batch]] * len(_PICTURE), *ids[micro_batch + 1 : _PREFIX + most]]
            for ids in tokens
        ]
        # No token sees a later one, so the padding needs no mask.
        width = max(map(len, expanded))
        given = torch.tensor([ids + ids[-1:] * (width - len(ids)) for ids in expanded], device=llava.device)
        pixels = self._processor(list(pictures), return_tensors="pt").pixel_values.to(llava.device, llava.model.dtype)
        hidden = llava.model.model(given, pixel_values=pixels, output_hidden_states=True, use_cache=False).hidden_states
        kept = (states[kept_positions(len(ids), most, stride)] for states, ids in zip(hidden[-3], tokens, strict=True))
        return [llava.checked(states, self._spec.width, "width") for states in kept]

    def _tokens(self, text: str) -> list[int]:
        from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video_image2video import DEFAULT_PROMPT_TEMPLATE

        tokenizer, micro_batch = self._llava.tokenizer, self._llava.model.config.image_token_id
        before, after = DEFAULT_PROMPT_TEMPLATE["template"].split("{}")
        start, end = tokenizer(before).input_ids, tokenizer(after, add_special_tokens=False).input_ids
        if len(start) < _PREFIX or start[_PICTURE.start] != micro_batch or len(end) != _CLOSING:
            raise UserError(f"The tokenizer of {self._spec.pretrained} is not the one that HunyuanVideo-I2V goes with.")
        caption = tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids
        return [*start, *(token for token in caption if token != micro_batch), *end]
