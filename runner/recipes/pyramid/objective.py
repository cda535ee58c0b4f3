"""Each sample trains one stage: the network sees a point between that stage's start and end, and predicts start - end.

The loss is each sample's mean squared error, so a coarse one counts as much as a fine one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from runner.diffusion.attention import Prompts
from runner.plugin import (
    MAIN,
    TOKENS,
    Draws,
    LossTerm,
    Manifest,
    MicroBatch,
    Networks,
    Objective,
    PreparedBatch,
    UserError,
)
from runner.recipes.pyramid.config import PATCH, PyramidObjective, pyramid_model
from runner.recipes.pyramid.data import PyramidClip, normalized
from runner.recipes.pyramid.stages import TABLE, down, down_noise, history, ratio, stages, unit_frames, up


class Call(NamedTuple):
    """The samples of one stage."""

    clips: list[Tensor]
    timestep: Tensor
    prompts: Prompts
    target: Tensor
    weight: float
    lengths: list[int] | None


class StagedFlow(Objective[list[Call]]):
    def __init__(self, spec: PyramidObjective, manifest: Manifest) -> None:
        self._spec, self._model, self._stages = spec, pyramid_model(manifest), stages(spec)
        self._group = manifest.data.repeat
        self._copy_size = manifest.train.global_batch // self._group
        self._stage_at = [stage for stage, share in enumerate(spec.shares) for _ in range(share)]
        self.phases: Mapping[str, tuple[str, ...]] = {"flow": (MAIN,)}

    def unit_counts(self, micro_batch: MicroBatch) -> tuple[int, ...]:
        """A copy of the step's samples stands for a rank of a sync group. Held-out rows take the middle."""
        temporal = self._spec.temporal
        assert temporal
        units = temporal.units(self._model.latent_frames)
        if not micro_batch.training:
            return (units // 2 + 1,) * len(self._stages)
        member, place = divmod(micro_batch.positions.start, self._copy_size)
        turn = 1 + micro_batch.step * temporal.rounds + place * temporal.rounds // self._copy_size
        return temporal.unit_counts(units, self._group, member, turn)

    def calls(self, phase: str) -> set[str]:
        return {MAIN}

    def prepare(self, batch: Sequence[PyramidClip], micro_batch: MicroBatch, draws: Draws) -> PreparedBatch[list[Call]]:
        if any(side % self._spec.cells for side in batch[0].size):
            found = " by ".join(map(str, batch[0].size))
            raise UserError(f"Latents of {found} cannot be used: the stages need multiples of {self._spec.cells}.")
        latents = torch.stack([self._drawn(clip, number, draws) for number, clip in enumerate(batch)])
        index, corruption = (TABLE * draws.uniform("time").double()).floor().float(), draws.uniform("corruption")
        dropped = (draws.uniform("text dropout") < self._spec.drop_text).tolist()
        calls = []
        for k, stage in enumerate(self._stages):
            own = [
                n
                for n, position in enumerate(micro_batch.positions)
                if self._stage_at[position % len(self._stage_at)] == k
            ]
            # The last held-out slot may lack a stage, but all ranks must make the same calls.
            rows, weight = own or [0], float(bool(own))
            x, clips = latents[rows], []
            if temporal := self._spec.temporal:
                unit = min(self.unit_counts(micro_batch)[k], temporal.units(x.shape[2]))
                share = (temporal.corruption * corruption[rows]).view(-1, 1, 1, 1, 1)
                for number, clip in enumerate(history(x, unit, temporal.unit_frames, k, len(self._stages))):
                    clips.append(clip.lerp(_noise(draws, f"history {number}", rows, clip), share))
                x = x[:, :, unit_frames(unit, temporal.unit_frames)]
            start, end = self._ends(k, x, _noise(draws, "noise", rows, x))
            clips.append(end.lerp(start, ratio(index[rows]).view(-1, 1, 1, 1, 1)))
            prompts = Prompts.of([batch[row].empty if dropped[row] else batch[row].prompt for row in rows])
            calls.append(Call(clips, stage.timestep(index[rows]), prompts, start - end, weight, prompts.lengths()))
        cells = sum(clip[:, 0].numel() for call in calls for clip in call.clips)
        return PreparedBatch(calls, {"flow": len(batch), TOKENS: cells / PATCH**2})

    def loss(self, phase: str, networks: Networks, inputs: list[Call], carry: dict[str, Tensor]) -> dict[str, LossTerm]:
        sums = []
        for call in inputs:
            error = networks[MAIN](call.clips, call.timestep, call.prompts, call.lengths).float() - call.target
            sums.append(call.weight * error.square().flatten(1).mean(1).sum())
        return {"flow": LossTerm(torch.stack(sums).sum())}

    def _drawn(self, clip: PyramidClip, number: int, draws: Draws) -> Tensor:
        """A sample of the posterior. A picture is cached uncropped, and is cropped here."""
        latents, deviation = clip.latents
        if deviation.ndim:
            latents = latents + deviation * draws.normal_for("posterior", number, latents.shape)
        for axis, side in zip((2, 3), clip.size, strict=True):
            if spare := latents.shape[axis] - side:
                latents = latents.narrow(axis, int(draws.uniform(f"crop {axis}")[number] * (spare + 1)), side)
        return normalized(latents, self._model)

    def _ends(self, k: int, x: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        stage, halvings = self._stages[k], len(self._stages) - 1 - k
        x, noise = down(x, halvings), down_noise(noise, halvings)
        return up(down(x)).lerp(noise, stage.start) if k else noise, x.lerp(noise, stage.end)


def _noise(draws: Draws, name: str, rows: list[int], like: Tensor) -> Tensor:
    return torch.stack([draws.normal_for(name, row, like.shape[1:]) for row in rows])
