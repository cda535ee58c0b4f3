"""Krea 2."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from runner.diffusion.family import (
    CausalVaeFamily,
    Conditioning,
    Shapes,
    grid_ids,
    patchify,
    unpatchify,
)
from runner.diffusion.pipeline import PipelineLayout
from runner.plugin import Features


class Krea2(CausalVaeFamily):
    """Embeddings from several layers of Qwen3-VL, and Qwen-Image's latents."""

    def __init__(self, layout: PipelineLayout) -> None:
        super().__init__(layout)
        self.patch = layout.index.get("patch_size", 2)

    def encode_prompt(self, pipeline: Any, text: str, references: Sequence[Image.Image], device: Any) -> Features:
        tokens, mask = pipeline.encode_prompt(text, device=device, max_sequence_length=512)
        # The denoiser masks the padding and gives text no positions. With it, a caption would take 30 MB in the cache.
        return {"prompt_embeds": tokens[0][mask[0]]}

    def templated(self, pipeline: Any, text: str) -> str:
        return text + pipeline.prompt_template_encode_suffix

    def predict(self, denoiser: Any, x: Tensor, time: Tensor, given: Conditioning) -> Tensor:
        text = given["prompt_embeds"]
        image_ids = grid_ids(1, x.shape[3] // self.patch, x.shape[4] // self.patch, device=x.device)
        tokens = denoiser(
            hidden_states=patchify(x[:, :, 0], self.patch),
            encoder_hidden_states=text,
            encoder_attention_mask=given.get("prompt_embeds_mask"),
            timestep=time,
            position_ids=F.pad(image_ids, (0, 0, text.shape[1], 0)),
        )[0]
        return unpatchify(tokens, x, self.patch)

    def shift(self, tokens: float) -> float:
        return math.exp(1.15) if self.layout.index.get("is_distilled") else super().shift(tokens)

    def prompt_shapes(self) -> Shapes:
        return {"prompt_embeds": (512, self.config["num_text_layers"], self.config["text_hidden_dim"])}

    def prompt_arguments(self, prompt: Features, negative: Features) -> dict[str, Any]:
        # The pipeline uses the prompt's position ids for the negative prompt too, so both need one length.
        both = [prompt["prompt_embeds"], negative["prompt_embeds"]]
        masks = pad_sequence([tokens.new_ones(len(tokens), dtype=torch.bool) for tokens in both], batch_first=True)
        padded = zip(pad_sequence(both, batch_first=True), masks, strict=True)
        return super().prompt_arguments(*({"prompt_embeds": x, "prompt_embeds_mask": mask} for x, mask in padded))
