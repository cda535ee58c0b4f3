"""The mean squared error of the predicted velocity, over the frames that the network is not simply shown."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from runner.diffusion.attention import Prompts
from runner.plugin import MAIN, TOKENS, Draws, LossTerm, MicroBatch, Networks, Objective, PreparedBatch
from runner.recipes.hunyuan import flow
from runner.recipes.hunyuan.config import PATCH, RectifiedFlow
from runner.recipes.hunyuan.data import HunyuanClip


class Inputs(NamedTuple):
    clean: Tensor
    noise: Tensor
    still: Tensor
    level: Tensor
    prompts: Prompts
    lengths: list[int] | None


class ImageToVideo(Objective[Inputs]):
    def __init__(self, spec: RectifiedFlow, replace: bool) -> None:
        self._spec, self._replace = spec, replace
        self.phases: Mapping[str, tuple[str, ...]] = {"flow": (MAIN,)}

    def calls(self, phase: str) -> set[str]:
        return {MAIN}

    def prepare(self, batch: Sequence[HunyuanClip], micro_batch: MicroBatch, draws: Draws) -> PreparedBatch[Inputs]:
        spec = self._spec
        if spec.density == "uniform":
            level = draws.uniform("level")
        else:
            level = torch.stack(draws.normal("level", [()] * len(batch))).sigmoid()
        no_text = (draws.uniform("text dropout") < spec.drop_text).tolist()
        no_image = (draws.uniform("image dropout") < spec.drop_image).tolist()
        spreads = draws.normal("still", [clip.still.mean.shape for clip in batch])
        prompts = Prompts.of(
            [clip.prompts[tuple(drops)] for clip, *drops in zip(batch, no_text, no_image, strict=True)]
        )
        inputs = Inputs(
            torch.stack([clip.latents for clip in batch]),
            torch.stack(draws.normal("noise", [clip.latents.shape for clip in batch])),
            torch.stack([c.still.mean + c.still.deviation * z for c, z in zip(batch, spreads, strict=True)]),
            flow.shifted(level, spec.shift),
            prompts,
            prompts.lengths(),
        )
        return PreparedBatch(inputs, {"flow": len(batch), TOKENS: inputs.clean[:, 0].numel() / PATCH**2})

    def loss(self, phase: str, networks: Networks, inputs: Inputs, carry: dict[str, Tensor]) -> dict[str, LossTerm]:
        clean, noise, still, level, prompts, lengths = inputs
        x = flow.network_input(clean.lerp(noise, level.view(-1, 1, 1, 1, 1)), still, replace=self._replace)
        guidance = torch.full_like(level, flow.TIME_SCALE * self._spec.guidance)
        error = networks[MAIN](x, flow.TIME_SCALE * level, prompts, guidance, lengths).float() - (noise - clean)
        return {"flow": LossTerm(error[:, :, 1 if self._replace else 0 :].square().flatten(1).mean(1).sum())}
