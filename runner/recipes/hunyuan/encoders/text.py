"""HunyuanVideo-I2V's prompt encoder: LLaVA reads the image and the caption inside a fixed chat template."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from runner.diffusion.encoders.prompt_encoder import OptionalImages
from runner.diffusion.encoders.text import CLIPPooledEncoder, TextModel, max_tokens_limit
from runner.plugin import PinnedRevisions, UserError
from runner.recipes.hunyuan.encoders.config import LlavaClip

_LLAVA_BATCH_SIZE = 6
_PREFIX_TOKENS = 103
"""The template's tokens before the caption. One of them is the image placeholder."""
_SUFFIX_TOKENS = 5
"""The template's tokens after the caption. Only the last one's embedding is kept."""
_IMAGE_POSITIONS = range(5, 581)
"""Where the image's tokens are once the placeholder is expanded."""


def kept_positions(tokens: int, max_tokens: int, stride: int) -> list[int]:
    """Return the positions of LLaVA's output that the transformer is given.

    They are every `stride`-th image token, the caption, and the template's last token. `tokens` is the length of the
    filled template, before truncation and before the image placeholder is expanded.
    """
    start, length = _PREFIX_TOKENS + len(_IMAGE_POSITIONS) - 1, min(tokens - _PREFIX_TOKENS, max_tokens)
    skipped = _SUFFIX_TOKENS - 1
    caption_end = start + min(tokens - _PREFIX_TOKENS - _SUFFIX_TOKENS, max_tokens - skipped)
    return [*_IMAGE_POSITIONS[::stride], *range(start, caption_end), *range(caption_end + skipped, start + length)]


class LlavaAndCLIPEncoder(CLIPPooledEncoder):
    """Takes the token embeddings from LLaVA's third-to-last hidden states, and the pooled embedding from CLIP."""

    _spec: LlavaClip

    def __init__(self, spec: LlavaClip, revisions: PinnedRevisions, device: torch.device) -> None:
        self._spec = spec
        self._llava = TextModel(spec, revisions, device, "", "LlavaForConditionalGeneration")
        self._clips = [TextModel(spec, revisions, device, "_2", "CLIPTextModel")]
        self._processor_folder = revisions.folder(
            spec.pretrained, spec.revision, "image_processor", "preprocessor_config.json"
        )
        self.context_identity = [self._llava.identity, self._processor_folder.identity, spec.width, spec.max_tokens]
        self.pooled_identity = [self._clips[0].identity, spec.pooled_width]
        self.context_limit = max_tokens_limit(spec.max_tokens)

    @cached_property
    def _processor(self) -> Any:
        from transformers import CLIPImageProcessorPil

        return self._processor_folder.load(CLIPImageProcessorPil)

    def context_batch(self, texts: Sequence[str], images: OptionalImages = None, stride: int = 1) -> list[Tensor]:
        assert images
        batches = (slice(start, start + _LLAVA_BATCH_SIZE) for start in range(0, len(texts), _LLAVA_BATCH_SIZE))
        return [context for batch in batches for context in self._run_llava(texts[batch], images[batch], stride)]

    def truncates_context(self, texts: Sequence[str]) -> list[bool]:
        # The template's suffix counts towards max_tokens too.
        return [len(self._fill_template(text)) - _PREFIX_TOKENS - 1 > self._spec.max_tokens for text in texts]

    def _run_llava(self, texts: Sequence[str], images: Sequence[Image.Image], stride: int) -> list[Tensor]:
        llava, max_tokens, placeholder = self._llava, self._spec.max_tokens, _IMAGE_POSITIONS.start
        filled = [self._fill_template(text) for text in texts]
        expanded = [
            ids[:placeholder]
            + [ids[placeholder]] * len(_IMAGE_POSITIONS)
            + ids[placeholder + 1 : _PREFIX_TOKENS + max_tokens]
            for ids in filled
        ]
        # Attention is causal, so padding on the right needs no mask.
        length = max(map(len, expanded))
        input_ids = torch.tensor([ids + ids[-1:] * (length - len(ids)) for ids in expanded], device=llava.device)
        pixels = self._processor(list(images), return_tensors="pt").pixel_values.to(llava.device, llava.model.dtype)
        output = llava.model.model(input_ids, pixel_values=pixels, output_hidden_states=True, use_cache=False)
        return [
            llava.validated(states[kept_positions(len(ids), max_tokens, stride)], self._spec.width, "width")
            for states, ids in zip(output.hidden_states[-3], filled, strict=True)
        ]

    def _fill_template(self, text: str) -> list[int]:
        """Return the token ids of the chat template with the caption in it."""
        from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video_image2video import DEFAULT_PROMPT_TEMPLATE

        tokenizer, image_token = self._llava.tokenizer, self._llava.model.config.image_token_id
        before, after = DEFAULT_PROMPT_TEMPLATE["template"].split("{}")
        prefix, suffix = tokenizer(before).input_ids, tokenizer(after, add_special_tokens=False).input_ids
        if (
            len(prefix) < _PREFIX_TOKENS
            or prefix[_IMAGE_POSITIONS.start] != image_token
            or len(suffix) != _SUFFIX_TOKENS
        ):
            raise UserError(f"The tokenizer of {self._spec.pretrained} is not the one that HunyuanVideo-I2V uses.")
        caption = tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids
        return [*prefix, *(token for token in caption if token != image_token), *suffix]
