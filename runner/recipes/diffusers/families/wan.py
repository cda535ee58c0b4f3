"""Wan 2.1 and 2.2, from text and from an image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from runner.diffusion.clips import first_image
from runner.diffusion.family import (
    CausalVaeFamily,
    Conditioning,
    Shapes,
    View,
)
from runner.diffusion.pipeline import PipelineLayout
from runner.plugin import Features, UserError


class Wan(CausalVaeFamily):
    """UMT5 embeddings whose zero padding is attended to, and video latents."""

    resolution, frames = 632, 81

    def __init__(self, layout: PipelineLayout) -> None:
        super().__init__(layout)
        self.patch, self.per_token_time = self.config["patch_size"][1], bool(layout.index.get("expand_timesteps"))
        if self.per_token_time:
            self.resolution, self.frame_rate = 950, 24.0
        channels = self.vae["z_dim"]
        if self.takes_first_frame and not self.per_token_time:
            channels = 2 * channels + self.temporal_factor
        if self.config["in_channels"] != channels:
            raise UserError(
                f"A {layout.class_name} gives its transformer {channels} channels, but that of {layout.source} takes "
                f"{self.config['in_channels']}. Except for the 5 B model, Wan has separate weights for image to video."
            )

    def encode_prompt(self, pipeline: Any, text: str, references: Sequence[Image.Image], device: Any) -> Features:
        # `encode_prompt` would pad to 226 tokens, but `__call__` pads to 512.
        tokens, _ = pipeline.encode_prompt(
            text, do_classifier_free_guidance=False, max_sequence_length=512, device=device
        )
        return {"prompt_embeds": tokens[0]}

    def predict(self, denoiser: Any, x: Tensor, time: Tensor, given: Conditioning) -> Tensor:
        return denoiser(x, self.scheduler["num_train_timesteps"] * time, given["prompt_embeds"])[0]

    def prompt_shapes(self) -> Shapes:
        return {"prompt_embeds": (512, self.config["text_dim"])}


class WanImageToVideo(Wan):
    """The first frame comes as extra channels, and for 2.1 also from CLIP. The 5 B model has it in place of frame 0."""

    takes_first_frame = True

    def encode_condition(self, pipeline: Any, view: View) -> Features:
        first, frames = view.pixels[:, :, :1], view.pixels.shape[2]
        if self.per_token_time:
            return {"first_frame": self.encode_pixels(pipeline, first)[0]}
        features = {"first_frame": self.encode_pixels(pipeline, F.pad(first, (0, 0, 0, 0, 0, frames - 1)))[0]}
        if self.config["image_dim"]:
            features["image_embeds"] = pipeline.encode_image(first_image(first[0].float().cpu()), first.device)[0]
        return features

    def predict(self, denoiser: Any, x: Tensor, time: Tensor, given: Conditioning) -> Tensor:
        timestep, first_frame = self.scheduler["num_train_timesteps"] * time, given["first_frame"]
        batch, _, frames, height, width = x.shape
        if self.per_token_time:
            x, tokens = torch.cat([first_frame, x[:, :, 1:]], 2), height * width // self.patch**2
            timestep = F.pad(timestep[:, None].expand(-1, (frames - 1) * tokens), (tokens, 0))
        else:
            is_given = F.pad(x.new_ones(batch, self.temporal_factor, 1, height, width), (0, 0, 0, 0, 0, frames - 1))
            x = torch.cat([x, is_given, first_frame], 1)
        return denoiser(x, timestep, given["prompt_embeds"], given.get("image_embeds"))[0]

    def scored(self, error: Tensor) -> Tensor:
        return error[:, :, 1:] if self.per_token_time else error

    def condition_shapes(self, latents: tuple[int, ...]) -> Shapes:
        if self.per_token_time:
            return {"first_frame": (latents[0], 1, *latents[2:])}
        clip: Shapes = {"image_embeds": (257, self.config["image_dim"])} if self.config["image_dim"] else {}
        return {"first_frame": latents} | clip
