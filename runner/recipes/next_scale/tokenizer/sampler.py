"""TODO(docstring)."""

from __future__ import annotations

import copy

import torch
from torch import Tensor

from runner.diffusion.clips import as_sample, input_image
from runner.plugin import GeneratedOutput, Sampler, UserError
from runner.recipes.next_scale.tokenizer.config import ReconstructionSampler, TokenizerModel
from runner.recipes.next_scale.tokenizer.images import centre_square


class Comparer(Sampler):
    def __init__(self, spec: ReconstructionSampler, model: TokenizerModel, device: torch.device) -> None:
        self._picture = centre_square(input_image(spec.image), model) if spec.image else None
        self._device = device

    def with_cached(self, cached: Tensor) -> Comparer:
        other = copy.copy(self)
        other._picture = cached if self._picture is None else self._picture
        return other

    def check(self, prompt: str) -> None:
        if self._picture is None:
            raise UserError("A tokenizer rebuilds a picture. Give one, as with --input image=photo.png.")

    def generate(self, network: torch.nn.Module, prompt: str, noise_key: tuple[int, ...]) -> GeneratedOutput:
        assert self._picture is not None
        rebuilt = network(self._picture[None].to(self._device))[0][0].cpu()
        return as_sample(torch.cat([self._picture, rebuilt], 2)[:, None], 1, "the picture, then its reconstruction")
