"""HunyuanVideo-I2V's flow-matching loss, in the `sigma` convention (0 is data, 1 is noise)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from runner.diffusion import flow_matching
from runner.diffusion.attention import Prompts
from runner.plugin import MAIN, TOKENS, Draws, LossTerm, MicroBatch, Networks, Objective, PreparedBatch
from runner.recipes.hunyuan.conditioning import TIMESTEP_SCALE, with_first_frame
from runner.recipes.hunyuan.config import PATCH, RectifiedFlow
from runner.recipes.hunyuan.data import HunyuanClip


class HunyuanInputs(NamedTuple):
    """A collated micro-batch. Latents are [B, C, T, h, w]."""

    clean: Tensor
    noise: Tensor
    first_frame: Tensor
    sigma: Tensor
    prompts: Prompts
    text_lengths: list[int] | None


class ImageToVideoObjective(Objective[HunyuanInputs]):
    """The mean squared error of the predicted velocity. With `replace`, frame 0 is given clean and is not scored."""

    def __init__(self, spec: RectifiedFlow, replace: bool, *, compiled: bool = False) -> None:
        self._spec, self._replace, self._compiled = spec, replace, compiled
        self.phases: Mapping[str, tuple[str, ...]] = {"flow": (MAIN,)}

    def calls(self, phase: str) -> set[str]:
        return {MAIN}

    def prepare(
        self, batch: Sequence[HunyuanClip], micro_batch: MicroBatch, draws: Draws
    ) -> PreparedBatch[HunyuanInputs]:
        spec = self._spec
        sigma = flow_matching.sample_times(draws, "level", len(batch), spec.density)
        may_drop = micro_batch.training or spec.drop_in_eval
        drop_text = ((draws.uniform("text dropout") < spec.drop_text) & may_drop).tolist()
        drop_image = ((draws.uniform("image dropout") < spec.drop_image) & may_drop).tolist()
        first_frame_eps = draws.normal("still", [clip.first_frame.mean.shape for clip in batch])
        first_frames = [clip.first_frame.sample(eps) for clip, eps in zip(batch, first_frame_eps, strict=True)]
        drops = zip(drop_text, drop_image, strict=True)
        chosen = [clip.prompts[dropped] for clip, dropped in zip(batch, drops, strict=True)]
        prompts = Prompts.of(chosen, compiled=self._compiled)
        inputs = HunyuanInputs(
            clean=torch.stack([clip.latents for clip in batch]),
            noise=torch.stack(draws.normal("noise", [clip.latents.shape for clip in batch])),
            first_frame=torch.stack(first_frames),
            sigma=flow_matching.shift_sigma(sigma, spec.shift),
            prompts=prompts,
            text_lengths=prompts.lengths(),
        )
        return PreparedBatch(inputs, {"flow": len(batch), TOKENS: inputs.clean[:, 0].numel() / PATCH**2})

    def loss(
        self, phase: str, networks: Networks, inputs: HunyuanInputs, carry: dict[str, Tensor]
    ) -> dict[str, LossTerm]:
        clean, noise, first_frame, sigma, prompts, text_lengths = inputs
        x = with_first_frame(flow_matching.interpolate(clean, noise, sigma), first_frame, replace=self._replace)
        guidance = torch.full_like(sigma, TIMESTEP_SCALE * self._spec.guidance)
        velocity = networks[MAIN](x, TIMESTEP_SCALE * sigma, prompts, guidance, text_lengths).float()
        error = velocity - flow_matching.velocity_target(clean, noise)
        first_scored = 1 if self._replace else 0
        return {"flow": LossTerm(error[:, :, first_scored:].square().flatten(1).mean(1).sum())}
