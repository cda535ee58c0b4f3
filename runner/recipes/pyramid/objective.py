"""Pyramidal flow matching.

Each sample trains one stage: the network is given a point between that stage's noisy start and its end, and predicts
start - end. The loss is the mean squared error per sample, so a coarse sample weighs as much as a fine one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.diffusion.attention import Prompts
from runner.diffusion.flow_matching import interpolate, velocity_target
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
from runner.recipes.pyramid.data import PyramidClip, normalize_latents
from runner.recipes.pyramid.model import Inputs
from runner.recipes.pyramid.stages import (
    TRAIN_TIMESTEPS,
    build_stages,
    downsample,
    downsample_noise,
    history,
    local_sigma,
    unit_slice,
    upsample,
)


class StageBatch(NamedTuple):
    """The samples of a micro-batch that train one stage."""

    clips: list[Tensor]
    """The history, oldest first, followed by the noisy latents."""
    timestep: Tensor
    prompts: Prompts
    target: Tensor
    weight: float
    """0 for a placeholder batch, otherwise 1."""
    text_lengths: list[int] | None


class PyramidFlowObjective(Objective[list[StageBatch]]):
    """Splits each micro-batch among the stages, in the proportions of `objective.shares`."""

    def __init__(self, spec: PyramidObjective, manifest: Manifest) -> None:
        self._spec, self._model, self._stages = spec, pyramid_model(manifest), build_stages(spec)
        self._group_size, self._compiled = manifest.data.repeat, manifest.train.compile
        self._samples_per_copy = manifest.train.global_batch // self._group_size
        self._stage_cycle = [stage for stage, share in enumerate(spec.shares) for _ in range(share)]
        self.phases: Mapping[str, tuple[str, ...]] = {"flow": (MAIN,)}

    def units_to_train(self, micro_batch: MicroBatch) -> tuple[int, ...]:
        """Return the unit that each stage trains in this micro-batch. Evaluation always takes the middle one.

        In the original, the ranks of a "sync group" train different units of the same clips. Here a step holds
        `data.repeat` copies of its samples, and each copy plays one of those ranks.
        """
        temporal = self._spec.temporal
        assert temporal
        units = temporal.units(self._model.latent_frames)
        if not micro_batch.training:
            return (units // 2 + 1,) * len(self._stages)
        copy, offset = divmod(micro_batch.positions.start, self._samples_per_copy)
        iteration = 1 + micro_batch.step * temporal.rounds + offset * temporal.rounds // self._samples_per_copy
        return temporal.scheduled_units(units, self._group_size, copy, iteration)

    def calls(self, phase: str) -> set[str]:
        return {MAIN}

    def prepare(
        self, batch: Sequence[PyramidClip], micro_batch: MicroBatch, draws: Draws
    ) -> PreparedBatch[list[StageBatch]]:
        spec = self._spec
        if any(side % spec.latent_multiple for side in batch[0].size):
            size = " by ".join(map(str, batch[0].size))
            raise UserError(f"Latents of {size} cannot be used: the stages need multiples of {spec.latent_multiple}.")
        latents = torch.stack([self._sample_latents(clip, row, draws) for row, clip in enumerate(batch)])
        time_index = (TRAIN_TIMESTEPS * draws.uniform("time").double()).floor().float()
        corruption = draws.uniform("corruption")
        may_drop = micro_batch.training or spec.drop_in_eval
        drop_text = ((draws.uniform("text dropout") < spec.drop_text) & may_drop).tolist()
        stage_of_row = [self._stage_cycle[position % len(self._stage_cycle)] for position in micro_batch.positions]

        stage_batches = []
        for k, stage in enumerate(self._stages):
            rows = [row for row, assigned in enumerate(stage_of_row) if assigned == k]
            # The last micro-batch of an evaluation may have no sample for a stage. All ranks must still run the same
            # forward passes, so a sample with weight 0 stands in.
            rows, weight = rows or [0], float(bool(rows))
            x, clips = latents[rows], []
            if temporal := spec.temporal:
                unit = min(self.units_to_train(micro_batch)[k], temporal.units(x.shape[2]))
                history_sigma = temporal.corruption * corruption[rows]
                for number, clip in enumerate(history(x, unit, temporal.unit_frames, k, len(self._stages))):
                    clips.append(interpolate(clip, _noise_like(clip, draws, f"history {number}", rows), history_sigma))
                x = x[:, :, unit_slice(unit, temporal.unit_frames)]
            start, end = self._endpoints(k, x, _noise_like(x, draws, "noise", rows))
            # As with sigma, the less noisy endpoint lies at time 0.
            clips.append(interpolate(end, start, local_sigma(time_index[rows])))
            chosen = [batch[row].empty_prompt if drop_text[row] else batch[row].prompt for row in rows]
            # The stages share a graph, which would be compiled again for each set of stages with a one-token caption.
            prompts = Prompts.of(chosen, compiled=self._compiled, mask_single=True)
            timestep, target = stage.timestep(time_index[rows]), velocity_target(end, start)
            stage_batches.append(StageBatch(clips, timestep, prompts, target, weight, prompts.lengths()))
        positions = sum(clip[:, 0].numel() for stage_batch in stage_batches for clip in stage_batch.clips)
        return PreparedBatch(stage_batches, {"flow": len(batch), TOKENS: positions / PATCH**2})

    def loss(
        self, phase: str, networks: Networks, inputs: list[StageBatch], carry: dict[str, Tensor]
    ) -> dict[str, LossTerm]:
        network: Any = networks[MAIN]
        batches = [Inputs(batch.clips, batch.timestep, batch.prompts, batch.text_lengths) for batch in inputs]
        velocities = network.forward_together(batches, keep_mask=self._compiled and self._spec.temporal is not None)
        losses = [
            batch.weight * (velocity.float() - batch.target).square().flatten(1).mean(1).sum()
            for batch, velocity in zip(inputs, velocities, strict=True)
        ]
        return {"flow": LossTerm(torch.stack(losses).sum())}

    def _sample_latents(self, clip: PyramidClip, row: int, draws: Draws) -> Tensor:
        """Sample the posterior and normalize it. Images are cached uncropped, and get a random crop here."""
        latents = clip.latents.mean
        if clip.latents.std.ndim:
            latents = clip.latents.sample(draws.normal_for("posterior", row, latents.shape))
        for axis, side in zip((2, 3), clip.size, strict=True):
            if excess := latents.shape[axis] - side:
                latents = latents.narrow(axis, int(draws.uniform(f"crop {axis}")[row] * (excess + 1)), side)
        return normalize_latents(latents, self._model)

    def _endpoints(self, k: int, x: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the start and the end of stage k's path. The start holds only the previous stage's detail."""
        stage, halvings = self._stages[k], len(self._stages) - 1 - k
        x, noise = downsample(x, halvings), downsample_noise(noise, halvings)
        start = upsample(downsample(x)).lerp(noise, stage.start_sigma) if k else noise
        return start, x.lerp(noise, stage.end_sigma)


def _noise_like(batch: Tensor, draws: Draws, name: str, rows: list[int]) -> Tensor:
    return torch.stack([draws.normal_for(name, row, batch.shape[1:]) for row in rows])
