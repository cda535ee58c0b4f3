"""The tokenizer's samples, which show how well it reconstructs images."""

from __future__ import annotations

import copy

import torch
from torch import Tensor

from runner.diffusion.clips import as_output, read_input_image
from runner.plugin import GeneratedOutput, Sampler, UserError
from runner.recipes.next_scale.tokenizer.config import ReconstructionSampler, TokenizerModel
from runner.recipes.next_scale.tokenizer.images import centre_square


class TokenizerSampler(Sampler):
    """Writes `sample.image`, or else an image from the dataset, next to its reconstruction."""

    def __init__(self, spec: ReconstructionSampler, model: TokenizerModel, device: torch.device) -> None:
        self._pixels = centre_square(read_input_image(spec.image), model) if spec.image else None
        self._device = device

    def with_cached(self, cached: Tensor) -> TokenizerSampler:
        other = copy.copy(self)
        other._pixels = cached if self._pixels is None else self._pixels
        return other

    def check(self, prompt: str) -> None:
        if self._pixels is None:
            raise UserError("A tokenizer reconstructs an image. Give one, as with --input image=photo.png.")

    def generate(self, network: torch.nn.Module, prompt: str, noise_key: tuple[int, ...]) -> GeneratedOutput:
        assert self._pixels is not None
        reconstruction = network(self._pixels[None].to(self._device))[0][0].cpu()
        return as_output(
            torch.cat([self._pixels, reconstruction], 2)[:, None], 1, "the picture, then its reconstruction"
        )
