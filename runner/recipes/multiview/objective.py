"""The DDPM loss of the multi-view recipe."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from runner.diffusion.encoders.vae import Posterior
from runner.plugin import MAIN, TOKENS, Draws, LossTerm, LossTerms, MicroBatch, Networks, Objective, PreparedBatch
from runner.recipes.multiview import diffusion
from runner.recipes.multiview.config import Diffusion, MultiViewModel
from runner.recipes.multiview.data import MultiViewClip
from runner.recipes.multiview.model import Conditions


class MultiViewInputs(NamedTuple):
    """A collated micro-batch. Latents are [B, N, C, F, h, w]."""

    latents: Tensor
    noise: Tensor
    """For frames 1 and later."""
    timesteps: Tensor
    alpha_bar: Tensor
    conditions: Conditions


class MultiViewObjective(Objective[MultiViewInputs]):
    """The mean squared error of the prediction in frames 1 and later. All views of a clip share one timestep."""

    def __init__(self, spec: Diffusion, model: MultiViewModel) -> None:
        self._spec, self._model = spec, model
        self.phases: Mapping[str, tuple[str, ...]] = {"denoising": (MAIN,)}

    def calls(self, phase: str) -> set[str]:
        return {MAIN}

    def prepare(
        self, batch: Sequence[MultiViewClip], micro_batch: MicroBatch, draws: Draws
    ) -> PreparedBatch[MultiViewInputs]:
        stride = self._model.stride
        # Each sample takes every `stride`-th frame, from a random start.
        starts = list(zip(batch, _random_integers(draws, "start", stride).tolist(), strict=True))
        mean = torch.stack([clip.mean[:, :, start::stride] for clip, start in starts])
        std = torch.stack([clip.std[:, :, start::stride] for clip, start in starts])
        eps, noise = (torch.stack(draws.normal(name, [mean.shape[1:]] * len(batch))) for name in ("posterior", "noise"))
        drop_text = (draws.uniform("text dropout") < self._spec.drop_text) & micro_batch.training
        conditions = Conditions(
            torch.stack([clip.empty_text if drop else clip.text for clip, drop in zip(batch, drop_text, strict=True)]),
            torch.stack([clip.image_embeddings[:, start] for clip, start in starts]),
            torch.stack([diffusion.cameras(self._model.views, *clip.angles) for clip in batch]),
        )
        timesteps = _random_integers(draws, "timestep", diffusion.TRAIN_TIMESTEPS)
        inputs = MultiViewInputs(
            latents=Posterior(mean, std).sample(eps),
            noise=noise[:, :, :, 1:].contiguous(),
            timesteps=timesteps,
            alpha_bar=diffusion.ALPHA_BAR[timesteps],
            conditions=conditions,
        )
        return PreparedBatch(inputs, {"denoising": len(batch), TOKENS: mean[:, :, 0].numel()})

    def loss(self, phase: str, networks: Networks, inputs: MultiViewInputs, carry: dict[str, Tensor]) -> LossTerms:
        clean, alpha_bar = inputs.latents[:, :, :, 1:], inputs.alpha_bar.view(-1, 1, 1, 1, 1, 1)
        noisy = diffusion.prepend_first_frame(inputs.latents, diffusion.add_noise(clean, inputs.noise, alpha_bar))
        output = networks[MAIN](noisy, inputs.timesteps, inputs.conditions)[:, :, :, 1:].float()
        error = output - diffusion.target(clean, inputs.noise, alpha_bar, self._model.prediction)
        return {"denoising": LossTerm(error.square().flatten(1).mean(1).sum())}


def _random_integers(draws: Draws, name: str, high: int) -> Tensor:
    """Draw one integer in [0, high) for each sample."""
    return (draws.uniform(name).double() * high).long()
