"""Unconditional DDPM UNets, which work on pixels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from PIL import Image
from torch import Tensor

from runner.diffusion.family import (
    Conditioning,
    Family,
    Shapes,
)
from runner.diffusion.pipeline import PipelineLayout
from runner.diffusion.timesteps import DDPMProcess, ForwardProcess
from runner.plugin import Features, UserError


class DDPM(Family):
    """No text and no VAE, and one size."""

    patch, density, takes_text = 1, "uniform", False
    block_classes = ("ResnetBlock2D", "Attention")

    def __init__(self, layout: PipelineLayout) -> None:
        super().__init__(layout)
        # Without a VAE, nothing else in the cache key tells gray latents from colored ones.
        if (channels := self.config["in_channels"]) != 3:
            self.identity.append(channels)

    def encode_prompt(self, pipeline: Any, text: str, references: Sequence[Image.Image], device: Any) -> Features:
        return {}

    def encode_pixels(self, pipeline: Any, pixels: Tensor) -> Tensor:
        if (channels := self.config["in_channels"]) not in (1, 3):
            raise UserError(f"The UNet of {self.layout.source} takes {channels} channels, so it is not for images.")
        image = pixels[:, :, 0]
        return image if channels == 3 else (image * image.new_tensor([0.299, 0.587, 0.114])[:, None, None]).sum(1, True)

    def predict(self, denoiser: Any, x: Tensor, time: Tensor, given: Conditioning) -> Tensor:
        # A model that learned its variance predicts that in further channels.
        return denoiser(x, time)[0][:, : x.shape[1]]

    def process(self) -> ForwardProcess:
        return DDPMProcess(self.scheduler)

    def shift(self, tokens: float) -> float:
        return 1.0

    @property
    def fixed_size(self) -> tuple[int, int]:
        size = self.config["sample_size"]
        return (size, size) if isinstance(size, int) else (size[1], size[0])

    @property
    def spatial_factor(self) -> int:
        return 1

    def latent_shape(self, width: int, height: int, frames: int) -> tuple[int, ...]:
        return self.config["in_channels"], height, width

    def prompt_shapes(self) -> Shapes:
        return {}
