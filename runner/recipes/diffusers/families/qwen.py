"""Qwen-Image, and its two pipelines for editing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from runner.diffusion.family import (
    CausalVaeFamily,
    Conditioning,
    Shapes,
    patchify,
    unpatchify,
)
from runner.plugin import Features


class QwenImage(CausalVaeFamily):
    """Qwen2.5-VL embeddings without padding, and 2 by 2 patches as tokens. References follow as more tokens."""

    guidance_argument = "true_cfg_scale"

    def encode_prompt(self, pipeline: Any, text: str, references: Sequence[Image.Image], device: Any) -> Features:
        # `encode_prompt` would keep 1024 tokens, but `__call__` keeps 512.
        return {"prompt_embeds": pipeline.encode_prompt(text, device=device, max_sequence_length=512)[0][0]}

    def templated(self, pipeline: Any, text: str) -> str:
        return text + pipeline.prompt_template_encode.partition("{}")[2]

    def predict(self, denoiser: Any, x: Tensor, time: Tensor, given: Conditioning) -> Tensor:
        images = [image[:, :, 0] for image in (x, *given["references"])]
        tokens = denoiser(
            hidden_states=torch.cat([patchify(image) for image in images], 1),
            encoder_hidden_states=given["prompt_embeds"],
            encoder_hidden_states_mask=given.get("prompt_embeds_mask"),
            timestep=time,
            guidance=given["guidance"],
            img_shapes=[[(1, image.shape[2] // 2, image.shape[3] // 2) for image in images]] * len(x),
        )[0]
        return unpatchify(tokens, x)


class QwenImageEditPlus(QwenImage):
    """The text encoder sees small copies of the references, and the denoiser large ones. No caption is truncated."""

    token_limits: ClassVar[Mapping[str, int]] = {}
    reference_counts = range(1, 11)
    prompt_reads_references = True
    prompt_image_area, reference_area = 384 * 384, 1024 * 1024

    def encode_prompt(self, pipeline: Any, text: str, references: Sequence[Image.Image], device: Any) -> Features:
        images = [self._resized(pipeline, image, self.prompt_image_area) for image in references]
        return {"prompt_embeds": pipeline.encode_prompt(text, image=images, device=device)[0][0]}

    def reference_pixels(self, pipeline: Any, image: Image.Image) -> Tensor:
        return pipeline.image_processor.preprocess(self._resized(pipeline, image, self.reference_area))

    def prompt_shapes(self) -> Shapes:
        # The vision tower makes one token of 28 by 28 pixels.
        return {"prompt_embeds": (512 + self.prompt_image_area // 28**2, self.config["joint_attention_dim"])}

    def _resized(self, pipeline: Any, image: Image.Image, area: int) -> Image.Image:
        from diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus import calculate_dimensions

        width, height = calculate_dimensions(area, image.width / image.height)
        return pipeline.image_processor.resize(image, height, width)


class QwenImageEdit(QwenImageEditPlus):
    """The first editing model, which takes one reference and shows it to the text encoder at full size."""

    reference_counts = range(1, 2)
    prompt_image_area = 1024 * 1024
