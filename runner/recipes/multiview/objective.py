"""The mean squared error of the prediction in frames 1 and later. A clip's views share one timestep."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from runner.manifest.kinds import MAIN
from runner.recipes.multiview import diffusion
from runner.recipes.multiview.dataset import Clip
from runner.recipes.multiview.model_spec import MultiViewModel
from runner.recipes.multiview.specs import Diffusion
from runner.recipes.multiview.unet import Conditions
from runner.train.draws import Draws, Slot
from runner.train.interfaces import TOKENS, Networks, Prepared, Term, Terms


class Inputs(NamedTuple):
    latents: Tensor
    noise: Tensor
    """For frames 1 and later."""
    timesteps: Tensor
    signal: Tensor
    given: Conditions


class Denoising:
    def __init__(self, spec: Diffusion, model: MultiViewModel) -> None:
        self._spec, self._model = spec, model
        self.phases: Mapping[str, tuple[str, ...]] = {"denoising": (MAIN,)}
        self.calls = {"denoising": {MAIN}}

    def prepare(self, batch: Sequence[Clip], slot: Slot, draws: Draws) -> Prepared[Inputs]:
        model, size = self._model, len(batch)
        starts = list(zip(batch, _whole_numbers(draws.uniform("start"), model.stride).tolist(), strict=True))
        mean = torch.stack([clip.mean[:, :, start :: model.stride] for clip, start in starts])
        deviation = torch.stack([clip.deviation[:, :, start :: model.stride] for clip, start in starts])
        spread, noise = (torch.stack(draws.normal(name, [mean.shape[1:]] * size)) for name in ("posterior", "noise"))
        dropped = (draws.uniform("text dropout") < self._spec.drop_text) & slot.training
        given = Conditions(
            torch.stack([clip.empty if drop else clip.text for clip, drop in zip(batch, dropped, strict=True)]),
            torch.stack([clip.pictures[:, start] for clip, start in starts]),
            torch.stack([diffusion.cameras(model.views, *clip.angles) for clip in batch]),
        )
        times = _whole_numbers(draws.uniform("timestep"), diffusion.TIMESTEPS)
        inputs = Inputs(
            mean + deviation * spread, noise[:, :, :, 1:].contiguous(), times, diffusion.SIGNAL[times], given
        )
        return Prepared(inputs, {"denoising": size, TOKENS: mean[:, :, 0].numel()})

    def loss(self, phase: str, networks: Networks, inputs: Inputs, carry: dict[str, Tensor]) -> Terms:
        later, signal = inputs.latents[:, :, :, 1:], inputs.signal.view(-1, 1, 1, 1, 1, 1)
        noisy = diffusion.after_first(inputs.latents, diffusion.mixed(later, inputs.noise, signal))
        output = networks[MAIN](noisy, inputs.timesteps, inputs.given)[:, :, :, 1:].float()
        error = output - diffusion.target(later, inputs.noise, signal, self._model.prediction)
        return {"denoising": Term(error.square().flatten(1).mean(1).sum())}


def _whole_numbers(uniform: Tensor, below: int) -> Tensor:
    return (uniform.double() * below).long()
