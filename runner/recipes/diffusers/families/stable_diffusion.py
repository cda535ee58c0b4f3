"""Stable Diffusion 3 and 3.5, and SDXL."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from runner.diffusion.family import (
    Conditioning,
    Family,
    Shapes,
    View,
)
from runner.diffusion.timesteps import DDPMProcess, ForwardProcess
from runner.plugin import Features, UserError


class StableDiffusion3(Family):
    """Embeddings from two CLIP models and T5."""

    token_limits: ClassVar[Mapping[str, int]] = {"tokenizer_3": 256, "tokenizer": 77}

    def encode_prompt(self, pipeline: Any, text: str, references: Sequence[Image.Image], device: Any) -> Features:
        if pipeline.text_encoder_3 is None:
            raise UserError(f"{self.layout.source} has no text_encoder_3. Use a copy of the pipeline that has its T5.")
        tokens, _, pooled, _ = pipeline.encode_prompt(
            text, None, None, device, do_classifier_free_guidance=False, max_sequence_length=256
        )
        return {"prompt_embeds": tokens[0], "pooled_prompt_embeds": pooled[0]}

    def predict(self, denoiser: Any, x: Tensor, time: Tensor, given: Conditioning) -> Tensor:
        timestep = self.scheduler["num_train_timesteps"] * time
        return denoiser(x, given["prompt_embeds"], given["pooled_prompt_embeds"], timestep)[0]

    def prompt_shapes(self) -> Shapes:
        return {
            "prompt_embeds": (sum(self.token_limits.values()), self.config["joint_attention_dim"]),
            "pooled_prompt_embeds": (self.config["pooled_projection_dim"],),
        }


class StableDiffusionXL(Family):
    """A DDPM UNet on two CLIP models' embeddings, which is also told each image's original size and crop."""

    patch, density = 1, "uniform"
    token_limits: ClassVar[Mapping[str, int]] = {"tokenizer_2": 77}
    block_classes = ("BasicTransformerBlock", "ResnetBlock2D")

    def encode_prompt(self, pipeline: Any, text: str, references: Sequence[Image.Image], device: Any) -> Features:
        tokens, _, pooled, _ = pipeline.encode_prompt(text, device=device, do_classifier_free_guidance=False)
        features = {"prompt_embeds": tokens[0], "pooled_prompt_embeds": pooled[0]}
        if not text and pipeline.config.force_zeros_for_empty_prompt:
            return {name: torch.zeros_like(values) for name, values in features.items()}
        return features

    def encode_pixels(self, pipeline: Any, pixels: Tensor) -> Tensor:
        return pipeline.vae.encode(pixels[:, :, 0]).latent_dist.mode() * self.vae["scaling_factor"]

    def encode_condition(self, pipeline: Any, view: View) -> Features:
        (width, height), (left, top) = view.original_size, view.crop_offset
        return {"time_ids": torch.tensor([height, width, top, left, *view.pixels.shape[-2:]], dtype=torch.float32)}

    def predict(self, denoiser: Any, x: Tensor, time: Tensor, given: Conditioning) -> Tensor:
        added = {"text_embeds": given["pooled_prompt_embeds"], "time_ids": given["time_ids"]}
        return denoiser(x, time, given["prompt_embeds"], added_cond_kwargs=added)[0]

    def process(self) -> ForwardProcess:
        if self.vae["latents_mean"] or self.config["time_cond_proj_dim"]:
            raise UserError(f"{self.layout.source} is a distilled or renormalized variant of SDXL. Use the base model.")
        return DDPMProcess(self.scheduler)

    def shift(self, tokens: float) -> float:
        return 1.0

    def prompt_shapes(self) -> Shapes:
        pooled = self.config["projection_class_embeddings_input_dim"] - 6 * self.config["addition_time_embed_dim"]
        return {"prompt_embeds": (77, self.config["cross_attention_dim"]), "pooled_prompt_embeds": (pooled,)}

    def condition_shapes(self, latents: tuple[int, ...]) -> Shapes:
        return {"time_ids": (6,)}
