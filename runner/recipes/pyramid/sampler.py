"""Pyramid Flow's sampling: autoregressive over units of frames, and within each from coarse stages to fine ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runner.diffusion.attention import Prompt, Prompts
from runner.diffusion.clips import as_output, image_pixels, read_input_image
from runner.diffusion.encoders.vae import Posterior
from runner.diffusion.flow_matching import euler_integrate
from runner.diffusion.sampler import EncodingSampler, encode_prompt
from runner.plugin import Assets, GeneratedOutput, Manifest, normal
from runner.recipes.pyramid.config import PyramidObjective, StagedSampler, pyramid_model
from runner.recipes.pyramid.data import PyramidDataModule, denormalize_latents, normalize_latents
from runner.recipes.pyramid.stages import (
    Stage,
    block_noise,
    build_stages,
    downsample_noise,
    history,
    unit_slice,
    upsample,
)

_DEFAULT_LATER_GUIDANCE = 5.0
_DEFAULT_LATER_GUIDANCE_WITH_IMAGE = 4.0


@dataclass(frozen=True)
class PyramidDenoiser:
    """The sampling loop, from noise to normalized latents."""

    network: Any
    prompts: Prompts
    """A batch of two: the negative prompt, then the prompt."""
    spec: StagedSampler
    objective: PyramidObjective
    transition_noise: Callable[[torch.Size, int, int], Tensor]
    """Given a shape, a unit and a stage, returns the block noise that is added on entering that stage."""

    def denoise(self, noise: Tensor, first_frame: Tensor | None = None) -> Tensor:
        """Turn full-resolution noise [1, C, T, h, w] into latents. Without a temporal pyramid, the clip is one unit."""
        if (temporal := self.objective.temporal) is None:
            return self._denoise_unit(noise, noise[:, :, :0], 1)
        generated = noise[:, :, :0] if first_frame is None else first_frame
        for unit in range(1 + generated.shape[2], 1 + temporal.units(noise.shape[2])):
            unit_noise = noise[:, :, unit_slice(unit, temporal.unit_frames)]
            generated = torch.cat([generated, self._denoise_unit(unit_noise, generated, unit)], 2)
        return generated

    def _denoise_unit(self, noise: Tensor, generated: Tensor, unit: int) -> Tensor:
        spec, temporal, stages = self.spec, self.objective.temporal, build_stages(self.objective)
        steps, guidance = (spec.steps, spec.guidance) if unit == 1 else (spec.later_steps, spec.later_guidance)
        if guidance is None:
            guidance = _DEFAULT_LATER_GUIDANCE_WITH_IMAGE if spec.image else _DEFAULT_LATER_GUIDANCE
        x = downsample_noise(noise, len(stages) - 1)
        for k, stage in enumerate(stages):
            if k:
                x = upsample(x)
                x = stage.alpha * x + stage.beta * self.transition_noise(x.shape, unit, k).to(x.device)
            earlier = history(generated, unit, temporal.unit_frames, k, len(stages)) if temporal else []
            x = self._denoise_stage(x, earlier, stage, steps[k] if isinstance(steps, list) else steps, guidance)
        return x

    def _denoise_stage(self, start: Tensor, earlier: list[Tensor], stage: Stage, steps: int, guidance: float) -> Tensor:
        timesteps, sigmas = stage.sampling_schedule(steps)
        timestep_at = dict(zip(sigmas[:-1], timesteps, strict=True))

        def velocity(x: Tensor, sigma: float) -> Tensor:
            clips = [clip.expand(2, -1, -1, -1, -1) for clip in (*earlier, x)]
            output = self.network(clips, x.new_full((2,), timestep_at[sigma]), self.prompts)
            negative, positive = output.float().chunk(2)
            # Classifier-free guidance: negative + guidance * (positive - negative).
            return negative.lerp(positive, guidance)

        return euler_integrate(velocity, start, sigmas)


class PyramidFlowSampler(EncodingSampler[PyramidDataModule, tuple[Prompt, Prompt], Prompts]):
    """Generates an image or a video from a prompt, and optionally from a first frame."""

    def __init__(self, spec: StagedSampler, manifest: Manifest, assets: Assets, device: torch.device) -> None:
        assert isinstance(manifest.objective, PyramidObjective)
        self._spec, self._model, self._objective = spec, pyramid_model(manifest), manifest.objective
        super().__init__(lambda: PyramidDataModule(self._model, manifest.data.buckets, assets, device))
        self._device = device
        # Published weights have no assets that record the shape of their training data.
        self._size = spec.size or assets.get("size", self._model.buckets(manifest.data.buckets).all_sizes()[0])
        self._frames = spec.frames or assets.get("frames", self._model.pixel_frames)
        self._first_frame: Posterior | None = None
        if spec.image:
            latents = self._data_module.latents
            image = latents.reader.resize_and_crop(read_input_image(spec.image), (self._size[0], self._size[1]))
            self._first_frame = latents.codec.encode(image_pixels(image))

    @torch.no_grad()
    def check(self, prompt: str) -> None:
        # An example from the dataset brings the embeddings of its caption and of the empty caption.
        encoded = dict(zip((prompt, ""), self._cached or (), strict=False))
        texts = (self._spec.negative_prompt, prompt)
        for text in set(texts) - encoded.keys():
            encoded[text] = encode_prompt(self._data_module.text, text)
        self._conditioning[prompt] = Prompts.of([encoded[text] for text in texts])

    def generate(self, network: torch.nn.Module, prompt: str, noise_key: tuple[int, ...]) -> GeneratedOutput:
        def transition_noise(shape: torch.Size, unit: int, stage: int) -> Tensor:
            return block_noise(normal(shape, noise_key, unit, stage), self._objective.gamma)

        vae, first_frame = self._model.vae, None
        width, height = (side // vae.spatial_factor for side in self._size)
        noise = normal((1, vae.num_latent_channels, vae.latent_frames(self._frames), height, width), noise_key)
        if self._first_frame:
            sampled = self._first_frame.sample(normal(self._first_frame.mean.shape, noise_key, "first"))
            first_frame = normalize_latents(sampled[None], self._model).to(self._device)
        prompts = self._conditioning[prompt].to(self._device)
        denoiser = PyramidDenoiser(network, prompts, self._spec, self._objective, transition_noise)
        latents = denoiser.denoise(noise.to(self._device), first_frame)
        pixels = self._data_module.latents.codec.decode(denormalize_latents(latents[0].cpu(), self._model))
        return as_output(pixels, self._spec.fps)
