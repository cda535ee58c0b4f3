"""Euler steps from noise to a clip that starts with the given picture."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.diffusion.attention import Prompt, Prompts
from runner.diffusion.clips import as_sample, input_image
from runner.diffusion.data import as_typed
from runner.diffusion.sampler import EncodingSampler
from runner.hub.lora import scaled_adapters
from runner.plugin import Assets, GeneratedOutput, Manifest, UserError, normal
from runner.recipes.hunyuan import flow
from runner.recipes.hunyuan.config import EulerSampler, hunyuan_model
from runner.recipes.hunyuan.data import BLACK, ClipEncoder, HunyuanClip

_STABILITY = 0.001


class Given(NamedTuple):
    still: Tensor
    frames: int
    """Latent ones."""
    prompt: Prompt
    negative: Prompt | None


def animate(network: Any, noise: Tensor, given: Given, spec: EulerSampler, *, replace: bool) -> Tensor:
    """From noise [1, C, T, h, w] to scaled latents."""
    still = given.still[None].to(noise.device)
    branches = [(spec.true_guidance, given.prompt), (1 - spec.true_guidance, given.negative)]
    weighted = [(weight, Prompts.of([prompt]).to(noise.device)) for weight, prompt in branches if prompt]
    guidance = noise.new_full((1,), flow.TIME_SCALE * spec.guidance)

    def velocity(x: Tensor, level: float) -> Any:
        x, timestep = flow.network_input(x, still, replace=replace), noise.new_full((1,), flow.TIME_SCALE * level)
        return sum(weight * network(x, timestep, prompts, guidance).float() for weight, prompts in weighted)

    start = noise.lerp(still, _STABILITY) if spec.stability else noise
    end = flow.integrate(velocity, start, flow.sampling_levels(spec.steps, spec.shift).tolist())
    return flow.network_input(end, still, replace=True) if replace else end


class Animator(EncodingSampler[ClipEncoder, HunyuanClip, Given]):
    def __init__(self, spec: EulerSampler, manifest: Manifest, assets: Assets, device: torch.device) -> None:
        self._spec, self._model, self._device = spec, hunyuan_model(manifest), device
        self._usual_frames = assets.get("frames", self._model.pixel_frames)
        super().__init__(lambda: ClipEncoder(self._model, manifest.data.buckets, assets, device))

    def with_cached(self, cached: HunyuanClip) -> Animator:
        if self._spec.size and not self._spec.image:
            raise UserError("sample.width needs sample.image. A first frame from the data keeps its own size.")
        return self if self._spec.image else super().with_cached(cached)

    @torch.no_grad()
    def check(self, prompt: str) -> None:
        spec, encoder, example = self._spec, self._encoder, self._example
        stride, time = self._model.picture_stride, self._model.vae.geometry[2]

        def encoded(text: str, picture: Any) -> Prompt:
            encoder.text.warn_if_cut(as_typed(text))
            return Prompt(encoder.text.context(as_typed(text), picture, stride), encoder.text.pooled(as_typed(text)))

        if example:
            still, own = example.still.mean, example.prompts[False, False]
        elif spec.image:
            picture = encoder.latents.shapes.fit(input_image(spec.image), spec.size)
            still, own = encoder.latents.still(picture).mean, encoded(prompt, picture)
        else:
            raise UserError("This model animates a picture. Give one, as with --input image=first.png.")
        negative = None
        if spec.true_guidance != 1:
            from_cache = example.prompts[True, True] if example and not spec.negative_prompt else None
            negative = from_cache or encoded(spec.negative_prompt, BLACK)
        frames = ((spec.frames or self._usual_frames) - 1) // time + 1
        self._checked[prompt] = Given(still, frames, own, negative)

    def generate(self, network: torch.nn.Module, prompt: str, noise_key: tuple[int, ...]) -> GeneratedOutput:
        given, codec = self._checked[prompt], self._encoder.latents.codec
        channels, _, height, width = given.still.shape
        noise = normal((1, channels, given.frames, height, width), noise_key).to(self._device)
        with scaled_adapters(network, self._spec.lora_scale):
            latents = animate(network, noise, given, self._spec, replace=self._model.replaces_tokens)
        note = "first frame from the data" if self._example else ""
        return as_sample(codec.decode(latents[0].cpu() / codec.scale), self._spec.fps, note)
