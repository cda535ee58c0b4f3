"""Unit after unit, and within each from the coarsest stage to the finest."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runner.diffusion.attention import Prompt, Prompts
from runner.diffusion.clips import as_sample, image_pixels, input_image
from runner.diffusion.data import as_typed
from runner.diffusion.encoders.vae import Posterior
from runner.diffusion.sampler import EncodingSampler
from runner.plugin import Assets, GeneratedOutput, Manifest, normal
from runner.recipes.pyramid.config import PyramidObjective, StagedSampler, pyramid_model
from runner.recipes.pyramid.data import ClipEncoder, normalized, unnormalized
from runner.recipes.pyramid.stages import block_noise, down_noise, history, stages, unit_frames, up

_LATER_GUIDANCE, _GUIDANCE_AFTER_IMAGE = 5.0, 4.0


@dataclass(frozen=True)
class Ascent:
    network: Any
    prompts: Prompts
    """The negative one, then the prompt."""
    spec: StagedSampler
    objective: PyramidObjective
    jump_noise: Callable[[torch.Size, int, int], Tensor]
    """Block noise of a shape, for a unit and a stage."""

    def clip(self, noise: Tensor, first: Tensor | None = None) -> Tensor:
        """From full-size noise [1, C, T, h, w] to normalised latents. Without a temporal pyramid all is one unit."""
        if (temporal := self.objective.temporal) is None:
            return self._unit(noise, noise[:, :, :0], 1)
        done = noise[:, :, :0] if first is None else first
        for unit in range(1 + done.shape[2], 1 + temporal.units(noise.shape[2])):
            done = torch.cat([done, self._unit(noise[:, :, unit_frames(unit, temporal.unit_frames)], done, unit)], 2)
        return done

    def _unit(self, noise: Tensor, done: Tensor, unit: int) -> Tensor:
        spec, temporal, pyramid = self.spec, self.objective.temporal, stages(self.objective)
        steps, guidance = (spec.steps, spec.guidance) if unit == 1 else (spec.later_steps, spec.later_guidance)
        if guidance is None:
            guidance = _GUIDANCE_AFTER_IMAGE if spec.image else _LATER_GUIDANCE
        y = down_noise(noise, len(pyramid) - 1)
        for k, stage in enumerate(pyramid):
            if k:
                y = up(y)
                y = stage.alpha * y + stage.beta * self.jump_noise(y.shape, unit, k).to(y.device)
            earlier = history(done, unit, temporal.unit_frames, k, len(pyramid)) if temporal else []
            timesteps, ratios = stage.sampling_grid(steps[k] if isinstance(steps, list) else steps)
            for timestep, (now, following) in zip(timesteps, itertools.pairwise(ratios), strict=True):
                clips = [clip.expand(2, -1, -1, -1, -1) for clip in (*earlier, y)]
                negative, positive = self.network(clips, y.new_full((2,), timestep), self.prompts).float().chunk(2)
                y = y + (following - now) * negative.lerp(positive, guidance)
        return y


class Generator(EncodingSampler[ClipEncoder, tuple[Prompt, Prompt], Prompts]):
    def __init__(self, spec: StagedSampler, manifest: Manifest, assets: Assets, device: torch.device) -> None:
        assert isinstance(manifest.objective, PyramidObjective)
        self._spec, self._model, self._objective = spec, pyramid_model(manifest), manifest.objective
        super().__init__(lambda: ClipEncoder(self._model, manifest.data.buckets, assets, device))
        self._device = device
        # Published weights come without the shape of their training data.
        self._size = spec.size or assets.get("size", self._model.buckets(manifest.data.buckets).all_sizes()[0])
        self._frames = spec.frames or assets.get("frames", self._model.pixel_frames)
        self._first: Posterior | None = None
        if spec.image:
            latents = self._encoder.latents
            picture = latents.shapes.fit(input_image(spec.image), (self._size[0], self._size[1]))
            self._first = latents.codec.encode(image_pixels(picture))

    @torch.no_grad()
    def check(self, prompt: str) -> None:
        """An example has the features of the prompt and of the empty one."""
        known = dict(zip((prompt, ""), self._example or (), strict=False))
        encoder, both = self._encoder.text, (self._spec.negative_prompt, prompt)
        for text in set(both) - known.keys():
            encoder.warn_if_cut(as_typed(text))
            known[text] = Prompt(encoder.context(as_typed(text)), encoder.pooled(as_typed(text)))
        self._checked[prompt] = Prompts.of([known[text] for text in both])

    def generate(self, network: torch.nn.Module, prompt: str, noise_key: tuple[int, ...]) -> GeneratedOutput:
        def jump_noise(shape: torch.Size, unit: int, stage: int) -> Tensor:
            return block_noise(normal(shape, noise_key, unit, stage), self._objective.gamma)

        (channels, space, time), (width, height), first = self._model.vae.geometry, self._size, None
        noise = normal((1, channels, (self._frames - 1) // time + 1, height // space, width // space), noise_key)
        if self._first:
            raw = self._first.mean + self._first.deviation * normal(self._first.mean.shape, noise_key, "first")
            first = normalized(raw[None], self._model).to(self._device)
        prompts = self._checked[prompt].to(self._device)
        latents = Ascent(network, prompts, self._spec, self._objective, jump_noise).clip(noise.to(self._device), first)
        pixels = self._encoder.latents.codec.decode(unnormalized(latents[0].cpu(), self._model))
        return as_sample(pixels, self._spec.fps)
