"""Image-to-video sampling: Euler steps from noise to a clip that starts with the given image."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.diffusion import flow_matching
from runner.diffusion.attention import Prompt, Prompts
from runner.diffusion.clips import as_output, read_input_image
from runner.diffusion.sampler import EncodingSampler, encode_prompt
from runner.hub.lora import scaled_adapters
from runner.plugin import Assets, GeneratedOutput, Manifest, UserError, normal
from runner.recipes.hunyuan.conditioning import TIMESTEP_SCALE, with_first_frame
from runner.recipes.hunyuan.config import EulerSampler, hunyuan_model
from runner.recipes.hunyuan.data import BLACK_IMAGE, HunyuanClip, HunyuanDataModule

_STABILITY_IMAGE_WEIGHT = 0.001


class HunyuanConditioning(NamedTuple):
    """Everything that one generation is conditioned on."""

    first_frame: Tensor
    """Scaled latents [C, 1, h, w]."""
    latent_frames: int
    prompt: Prompt
    negative_prompt: Prompt | None
    """None without classifier-free guidance."""


def denoise(
    network: Any, noise: Tensor, conditioning: HunyuanConditioning, spec: EulerSampler, *, replace: bool
) -> Tensor:
    """Integrate the flow from `noise` [1, C, T, h, w] to scaled latents."""
    first_frame = conditioning.first_frame[None].to(noise.device)
    # Classifier-free guidance: v = g * v_prompt + (1 - g) * v_negative.
    weighted = [(spec.true_guidance, conditioning.prompt), (1 - spec.true_guidance, conditioning.negative_prompt)]
    branches = [(weight, Prompts.of([prompt]).to(noise.device)) for weight, prompt in weighted if prompt]
    embedded_guidance = noise.new_full((1,), TIMESTEP_SCALE * spec.guidance)

    def velocity(x: Tensor, sigma: float) -> Any:
        x, timestep = with_first_frame(x, first_frame, replace=replace), noise.new_full((1,), TIMESTEP_SCALE * sigma)
        return sum(weight * network(x, timestep, prompts, embedded_guidance).float() for weight, prompts in branches)

    start = noise.lerp(first_frame, _STABILITY_IMAGE_WEIGHT) if spec.stability else noise
    latents = flow_matching.euler_integrate(velocity, start, flow_matching.sigma_schedule(spec.steps, spec.shift))
    return with_first_frame(latents, first_frame, replace=True) if replace else latents


class ImageToVideoSampler(EncodingSampler[HunyuanDataModule, HunyuanClip, HunyuanConditioning]):
    """Animates `sample.image`, or else the first frame of an example from the dataset."""

    def __init__(self, spec: EulerSampler, manifest: Manifest, assets: Assets, device: torch.device) -> None:
        self._spec, self._model, self._device = spec, hunyuan_model(manifest), device
        self._default_frames = assets.get("frames", self._model.pixel_frames)
        super().__init__(lambda: HunyuanDataModule(self._model, manifest.data.buckets, assets, device))

    def with_cached(self, cached: HunyuanClip) -> ImageToVideoSampler:
        if self._spec.size and not self._spec.image:
            raise UserError("sample.width needs sample.image. A first frame from the data keeps its own size.")
        return self if self._spec.image else super().with_cached(cached)

    @torch.no_grad()
    def check(self, prompt: str) -> None:
        spec, cached, stride = self._spec, self._cached, self._model.image_token_stride
        latents, text = self._data_module.latents, self._data_module.text
        if cached:
            first_frame, positive = cached.first_frame.mean, cached.prompts[False, False]
        elif spec.image:
            image = latents.reader.resize_and_crop(read_input_image(spec.image), spec.size)
            first_frame, positive = latents.still(image).mean, encode_prompt(text, prompt, image, stride)
        else:
            raise UserError("This model animates an image. Give one, as with --input image=first.png.")
        if spec.true_guidance == 1:
            negative = None
        elif cached and not spec.negative_prompt:
            negative = cached.prompts[True, True]
        else:
            negative = encode_prompt(text, spec.negative_prompt, BLACK_IMAGE, stride)
        latent_frames = self._model.vae.latent_frames(spec.frames or self._default_frames)
        self._conditioning[prompt] = HunyuanConditioning(first_frame, latent_frames, positive, negative)

    def generate(self, network: torch.nn.Module, prompt: str, noise_key: tuple[int, ...]) -> GeneratedOutput:
        conditioning, vae = self._conditioning[prompt], self._data_module.latents.codec
        channels, _, height, width = conditioning.first_frame.shape
        noise = normal((1, channels, conditioning.latent_frames, height, width), noise_key).to(self._device)
        with scaled_adapters(network, self._spec.lora_scale):
            latents = denoise(network, noise, conditioning, self._spec, replace=self._model.replaces_tokens)
        note = "first frame from the data" if self._cached else ""
        return as_output(vae.decode(latents[0].cpu() / vae.scale), self._spec.fps, note)
