"""The mean squared error of the prediction in frames 1 and later. A clip's views share one timestep."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from runner.plugin import MAIN, TOKENS, Draws, LossTerm, LossTerms, MicroBatch, Networks, Objective, PreparedBatch
from runner.recipes.multiview import diffusion
from runner.recipes.multiview.config import Diffusion, MultiViewModel
from runner.recipes.multiview.data import MultiViewClip
from runner.recipes.multiview.model import Conditions


class Inputs(NamedTuple):
    latents: Tensor
    noise: Tensor
    """For frames 1 and later."""
    timesteps: Tensor
    signal: Tensor
    given: Conditions


class Denoising(Objective[Inputs]):
    def __init__(self, spec: Diffusion, model: MultiViewModel) -> None:
        self._spec, self._model = spec, model
        self.phases: Mapping[str, tuple[str, ...]] = {"denoising": (MAIN,)}

    def calls(self, phase: str) -> set[str]:
        return {MAIN}

    def prepare(self, batch: Sequence[MultiViewClip], micro_batch: MicroBatch, draws: Draws) -> PreparedBatch[Inputs]:
        model, size = self._model, len(batch)
        starts = list(zip(batch, _whole_numbers(draws.uniform("start"), model.stride).tolist(), strict=True))
        mean = torch.stack([clip.mean[:, :, start :: model.stride] for clip, start in starts])
        deviation = torch.stack([clip.deviation[:, :, start :: model.stride] for clip, start in starts])
        spread, noise = (torch.stack(draws.normal(name, [mean.shape[1:]] * size)) for name in ("posterior", "noise"))
        dropped = (draws.uniform("text dropout") < self._spec.drop_text) & micro_batch.training
        given = Conditions(
            torch.stack([clip.empty if drop else clip.text for clip, drop in zip(batch, dropped, strict=True)]),
            torch.stack([clip.pictures[:, start] for clip, start in starts]),
            torch.stack([diffusion.cameras(model.views, *clip.angles) for clip in batch]),
        )
        times = _whole_numbers(draws.uniform("timestep"), diffusion.TIMESTEPS)
        inputs = Inputs(
            mean + deviation * spread, noise[:, :, :, 1:].contiguous(), times, diffusion.SIGNAL[times], given
        )
        return PreparedBatch(inputs, {"denoising": size, TOKENS: mean[:, :, 0].numel()})

    def loss(self, phase: str, networks: Networks, inputs: Inputs, carry: dict[str, Tensor]) -> LossTerms:
        later, signal = inputs.latents[:, :, :, 1:], inputs.signal.view(-1, 1, 1, 1, 1, 1)
        noisy = diffusion.after_first(inputs.latents, diffusion.mixed(later, inputs.noise, signal))
        output = networks[MAIN](noisy, inputs.timesteps, inputs.given)[:, :, :, 1:].float()
        error = output - diffusion.target(later, inputs.noise, signal, self._model.prediction)
        return {"denoising": LossTerm(error.square().flatten(1).mean(1).sum())}


def _whole_numbers(uniform: Tensor, below: int) -> Tensor:
    return (uniform.double() * below).long()
