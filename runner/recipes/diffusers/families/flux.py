"""FLUX.1."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from PIL import Image
from torch import Tensor

from runner.diffusion.family import (
    Conditioning,
    Family,
    Shapes,
    grid_ids,
    patchify,
    unpatchify,
)
from runner.plugin import Features


class Flux(Family):
    """T5 and pooled CLIP embeddings, and 2 by 2 patches as tokens."""

    token_limits: ClassVar[Mapping[str, int]] = {"tokenizer_2": 512, "tokenizer": 77}

    def encode_prompt(self, pipeline: Any, text: str, references: Sequence[Image.Image], device: Any) -> Features:
        tokens, pooled, _ = pipeline.encode_prompt(text, device=device, max_sequence_length=512)
        return {"prompt_embeds": tokens[0], "pooled_prompt_embeds": pooled[0]}

    def predict(self, denoiser: Any, x: Tensor, time: Tensor, given: Conditioning) -> Tensor:
        text = given["prompt_embeds"]
        tokens = denoiser(
            hidden_states=patchify(x),
            encoder_hidden_states=text,
            pooled_projections=given["pooled_prompt_embeds"],
            timestep=time,
            guidance=given["guidance"],
            img_ids=grid_ids(1, x.shape[2] // 2, x.shape[3] // 2, device=x.device),
            txt_ids=x.new_zeros(text.shape[1], 3),
        )[0]
        return unpatchify(tokens, x)

    def prompt_shapes(self) -> Shapes:
        return super().prompt_shapes() | {"pooled_prompt_embeds": (self.config["pooled_projection_dim"],)}

    @property
    def takes_negative_prompt(self) -> bool:
        return False
