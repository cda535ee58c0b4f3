"""FLUX.2 klein."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from runner.diffusion.family import (
    Conditioning,
    Family,
    chat_prompt,
    grid_ids,
    patchify,
    unpatchify,
)
from runner.plugin import Features

_MAX_REFERENCE_AREA = 1024 * 1024
_REFERENCE_SPACING = 10
"""The nth reference has n times this as its position on the rotary embedding's first axis."""


class Flux2Klein(Family):
    """Qwen3 embeddings, and 2 by 2 patches that the VAE's batch norm normalizes. References follow as more tokens."""

    patch = 1
    reference_counts = range(11)

    def encode_prompt(self, pipeline: Any, text: str, references: Sequence[Image.Image], device: Any) -> Features:
        return {"prompt_embeds": pipeline.encode_prompt(text, device=device, max_sequence_length=512)[0][0]}

    def templated(self, pipeline: Any, text: str) -> str:
        return chat_prompt(pipeline.tokenizer, text, enable_thinking=False)

    def encode_pixels(self, pipeline: Any, pixels: Tensor) -> Tensor:
        patches, norm = F.pixel_unshuffle(pipeline.vae.encode(pixels[:, :, 0]).latent_dist.mode(), 2), pipeline.vae.bn
        std = (norm.running_var + self.vae["batch_norm_eps"]).sqrt()
        return (patches - norm.running_mean[:, None, None]) / std[:, None, None]

    def reference_pixels(self, pipeline: Any, image: Image.Image) -> Tensor:
        pipeline.image_processor.check_image_input(image)
        if image.width * image.height > _MAX_REFERENCE_AREA:
            image = pipeline.image_processor._resize_to_target_area(image, _MAX_REFERENCE_AREA)
        width, height = (side - side % self.size_multiple for side in image.size)
        return pipeline.image_processor.preprocess(image, height=height, width=width, resize_mode="crop")

    def predict(self, denoiser: Any, x: Tensor, time: Tensor, given: Conditioning) -> Tensor:
        text, images = given["prompt_embeds"], [x, *given["references"]]
        ids = [
            F.pad(grid_ids(*image.shape[2:], 1, device=x.device), (1, 0), value=_REFERENCE_SPACING * number)
            for number, image in enumerate(images)
        ]
        tokens = denoiser(
            hidden_states=torch.cat([patchify(image, 1) for image in images], 1),
            encoder_hidden_states=text,
            timestep=time,
            img_ids=torch.cat(ids),
            txt_ids=grid_ids(1, 1, 1, text.shape[1], device=x.device),
        )[0]
        return unpatchify(tokens, x, 1)

    @property
    def takes_guidance(self) -> bool:
        return False

    @property
    def spatial_factor(self) -> int:
        return 2 * super().spatial_factor

    def latent_shape(self, width: int, height: int, frames: int) -> tuple[int, ...]:
        channels, *size = super().latent_shape(width, height, frames)
        return 4 * channels, *size
