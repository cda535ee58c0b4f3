"""Multi-view sampling: DDIM from each view's first frame to a clip, with classifier-free guidance and FreeInit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from runner.diffusion.clips import as_frames, as_output, read_input_image
from runner.diffusion.encoders.vae import Posterior
from runner.diffusion.sampler import EncodingSampler, normalize_prompt
from runner.plugin import Assets, GeneratedOutput, Location, UserError, as_tensor, normal, write_gif
from runner.recipes.multiview import diffusion
from runner.recipes.multiview.config import DdimSampler, MultiViewModel
from runner.recipes.multiview.data import MultiViewClip, MultiViewDataModule
from runner.recipes.multiview.model import Conditions

_DEFAULT_ELEVATION, _DEFAULT_AZIMUTH = 15.0, 0.0


def denoise(
    network: Any,
    first_frames: Tensor,
    conditions: Conditions,
    noise_for_pass: Callable[[int], Tensor],
    spec: DdimSampler,
    prediction: str,
) -> Tensor:
    """Return the latents [N, C, F, h, w] of a clip that starts with `first_frames` [N, C, 1, h, w].

    `conditions` is a batch of the prompt's conditions, followed by the unconditional ones if guidance is on.
    """

    def run_ddim(x: Tensor) -> Tensor:
        for timestep in diffusion.sampling_timesteps(spec.steps):
            clips = diffusion.prepend_first_frame(first_frames, x).expand(len(conditions.text), -1, -1, -1, -1, -1)
            timesteps = torch.full((len(clips),), timestep, device=x.device)
            output = network(clips, timesteps, conditions)[:, :, :, 1:].float()
            conditional, unconditional = output[0], output[-1]
            guided = unconditional + spec.guidance * (conditional - unconditional)
            x = diffusion.ddim_step(x, guided, timestep, spec.steps, prediction)
        return x

    result = run_ddim(initial_noise := noise_for_pass(0))
    for number in range(1, spec.passes):
        result = run_ddim(diffusion.free_init(result, initial_noise, noise_for_pass(number)))
    return diffusion.prepend_first_frame(first_frames, result)


class MultiViewSampler(EncodingSampler[MultiViewDataModule, MultiViewClip, MultiViewClip]):
    """Animates the images in `sample.stills`, or else an example's first frames. It writes the views side by side."""

    def __init__(self, spec: DdimSampler, model: MultiViewModel, assets: Assets, device: torch.device) -> None:
        super().__init__(lambda: MultiViewDataModule(model, assets, device))
        self._spec, self._model, self._device = spec, model, device

    def with_cached(self, cached: MultiViewClip) -> MultiViewSampler:
        return self if self._spec.stills else super().with_cached(cached)

    @torch.no_grad()
    def check(self, prompt: str) -> None:
        self._conditioning[prompt] = self._cached or self._encode_inputs(prompt)

    def _encode_inputs(self, prompt: str) -> MultiViewClip:
        """Encode the user's images and prompt as a clip of one frame."""
        spec, module = self._spec, self._data_module
        if spec.stills is None:
            raise UserError("This model animates one image for each view. Give them, as with --input stills=FOLDER.")
        names = (f"{spec.name}_{view}.png" if spec.name else f"{view}.png" for view in range(self._model.views))
        images = (module.views.resize(read_input_image((Location.of(spec.stills) / name).uri)) for name in names)
        mean, std, embeddings = module.views.features([as_tensor(image)[None] for image in images], starts=1).values()
        prompt = normalize_prompt(prompt)
        module.text.warn_if_truncated(prompt, pooled=False)
        text, empty_text = (module.captions.embed([caption])[0].float() for caption in (prompt, ""))
        angles = (_DEFAULT_ELEVATION, _DEFAULT_AZIMUTH)
        return MultiViewClip(mean, std.expand_as(mean), embeddings, angles, text, empty_text)

    def generate(self, network: torch.nn.Module, prompt: str, noise_key: tuple[int, ...]) -> GeneratedOutput:
        spec, model, clip, vae = self._spec, self._model, self._conditioning[prompt], self._data_module.views.codec
        posterior = Posterior(clip.mean[:, :, :1], clip.std[:, :, :1])
        first_frames = posterior.sample(normal(posterior.mean.shape, noise_key, "posterior")).to(self._device)
        elevation = clip.angles[0] if spec.elevation is None else spec.elevation
        azimuth = clip.angles[1] if spec.azimuth is None else spec.azimuth
        cameras, embeddings = diffusion.cameras(model.views, elevation, azimuth), clip.image_embeddings[:, 0]
        branches = [(clip.text, embeddings, cameras)]
        if spec.guidance > 1:
            branches.append((clip.empty_text, torch.zeros_like(embeddings), cameras))
        conditions = Conditions(*(torch.stack(field).to(self._device) for field in zip(*branches, strict=True)))

        def noise_for_pass(number: int) -> Tensor:
            return normal((*first_frames.shape[:2], model.frames - 1, *model.grid), noise_key, number).to(self._device)

        views = denoise(network, first_frames, conditions, noise_for_pass, spec, model.prediction)
        side_by_side = torch.cat([vae.decode(view.cpu() / vae.scale) for view in views], -1)
        note = f"{'stills from the data, ' if self._cached else ''}elevation {elevation:g}, azimuth {azimuth:g}"
        if spec.format == "gif":
            return GeneratedOutput(".gif", write_gif(as_frames(side_by_side), spec.fps), note)
        return as_output(side_by_side, spec.fps, note)
