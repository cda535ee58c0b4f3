"""DDIM from one still for each view to a clip, with guidance and FreeInit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from runner.diffusion.clips import as_frames, image_pixels, input_image
from runner.diffusion.data import as_typed
from runner.diffusion.sampler import EncodingSampler
from runner.plugin import Assets, GeneratedOutput, Location, UserError, normal, write_gif
from runner.recipes.multiview import diffusion
from runner.recipes.multiview.config import DdimSampler, MultiViewModel
from runner.recipes.multiview.data import ClipEncoder, MultiViewClip, side_by_side
from runner.recipes.multiview.model import Conditions

_USUAL_ANGLES = (15.0, 0.0)


def animate(
    network: Any, first: Tensor, given: Conditions, noise: Callable[[int], Tensor], spec: DdimSampler, prediction: str
) -> Tensor:
    """`first` is [N, C, 1, h, w]. `given` has the prompt's clip, and under guidance then the unconditional one."""

    def denoise(x: Tensor) -> Tensor:
        for timestep in diffusion.sampling_timesteps(spec.steps):
            clips = diffusion.after_first(first, x).expand(len(given.text), -1, -1, -1, -1, -1)
            output = network(clips, torch.full((len(clips),), timestep, device=x.device), given)[:, :, :, 1:].float()
            guided = output[-1] + spec.guidance * (output[0] - output[-1])
            x = diffusion.ddim_step(x, guided, timestep, spec.steps, prediction)
        return x

    result = denoise(start := noise(0))
    for number in range(1, spec.passes):
        result = denoise(diffusion.free_init(result, start, noise(number)))
    return diffusion.after_first(first, result)


class Animator(EncodingSampler[ClipEncoder, MultiViewClip, MultiViewClip]):
    def __init__(self, spec: DdimSampler, model: MultiViewModel, assets: Assets, device: torch.device) -> None:
        super().__init__(lambda: ClipEncoder(model, assets, device))
        self._spec, self._model, self._device = spec, model, device

    def with_cached(self, cached: MultiViewClip) -> Animator:
        return self if self._spec.stills else super().with_cached(cached)

    @torch.no_grad()
    def check(self, prompt: str) -> None:
        self._checked[prompt] = self._example or self._from_stills(prompt)

    def _from_stills(self, prompt: str) -> MultiViewClip:
        spec, encoder = self._spec, self._encoder
        if spec.stills is None:
            raise UserError("This model animates one still for each view. Give them, as with --input stills=FOLDER.")
        names = (f"{spec.name}_{view}.png" if spec.name else f"{view}.png" for view in range(self._model.views))
        stills = (encoder.views.fit(input_image((Location.of(spec.stills) / name).uri)) for name in names)
        mean, deviation, pictures = encoder.views.features(list(map(image_pixels, stills)), starts=1).values()
        encoder.text.warn_if_cut(as_typed(prompt), pooled=False)
        text, empty = (encoder.context(caption).float() for caption in (as_typed(prompt), ""))
        return MultiViewClip(mean, deviation.expand_as(mean), pictures, _USUAL_ANGLES, text, empty)

    def generate(self, network: torch.nn.Module, prompt: str, noise_key: tuple[int, ...]) -> GeneratedOutput:
        spec, model, clip, codec = self._spec, self._model, self._checked[prompt], self._encoder.views.codec
        mean, halves = clip.mean[:, :, :1], 1 + (spec.guidance > 1)
        first = (mean + clip.deviation[:, :, :1] * normal(mean.shape, noise_key, "posterior")).to(self._device)
        elevation, azimuth = (
            b if a is None else a for a, b in zip((spec.elevation, spec.azimuth), clip.angles, strict=True)
        )
        cameras, pictures = diffusion.cameras(model.views, elevation, azimuth), clip.pictures[:, 0]
        both = ([clip.text, clip.empty], [pictures, torch.zeros_like(pictures)], [cameras, cameras])
        given = Conditions(*(torch.stack(pair[:halves]).to(self._device) for pair in both))
        shape = (*mean.shape[:2], model.frames - 1, *model.grid)
        views = animate(
            network, first, given, lambda n: normal(shape, noise_key, n).to(self._device), spec, model.prediction
        )
        note = f"{'stills from the data, ' if self._example else ''}elevation {elevation:g}, azimuth {azimuth:g}"
        pixels = [codec.decode(view.cpu() / codec.scale) for view in views]
        if spec.format == "gif":
            return GeneratedOutput(".gif", write_gif(as_frames(torch.cat(pixels, -1)), spec.fps), note)
        return side_by_side(pixels, spec.fps, note)
