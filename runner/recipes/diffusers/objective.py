"""The denoising loss of any family, with masks, prior preservation and experts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from runner.diffusion.timesteps import Noised, SigmaDistribution, resolution_shift
from runner.plugin import (
    MAIN,
    TOKENS,
    Draws,
    Features,
    LossTerm,
    Manifest,
    MicroBatch,
    Networks,
    Objective,
    PreparedBatch,
    UserError,
    model_of,
)
from runner.recipes.diffusers.config import Denoising, DiffusersModel
from runner.recipes.diffusers.data import TrainingSample
from runner.recipes.diffusers.family_rules import expert_errors, objective_errors, reference_limit, require
from runner.recipes.diffusers.model import denoisers_of

T = TypeVar("T")


class DenoisingInputs(NamedTuple):
    """A collated micro-batch."""

    noised: Noised
    conditioning: list[dict[str, Any]]
    """One entry for the whole micro-batch, or one for each sample if the run has references, whose sizes differ."""
    weights: Tensor | None
    """The loss weight of each latent position, if any sample has a mask."""
    is_prior: Tensor
    expert: int | None
    """Which denoiser this step trains. It is None in evaluation, where each sample's noise level decides."""


def _pick(options: Sequence[T], uniform: float) -> T:
    return options[int(uniform * len(options))]


class DenoisingObjective(Objective[DenoisingInputs]):
    """Each sample's mean squared error, averaged separately over the subject's samples and the prior's."""

    def __init__(self, spec: Denoising, manifest: Manifest) -> None:
        model = model_of(manifest, DiffusersModel)
        self._spec, self._seed, self._drop_caption = spec, manifest.seed, model.augment.drop_caption
        self._family = family = model.family()
        require(objective_errors(spec, family))
        self._process, self._one_at_a_time = family.process(), reference_limit(model, family) > 0
        self._has_prior = any(source.prior for source in manifest.data.sources().values())
        self._boundary = family.layout.index.get("boundary_ratio") if len(family.layout.denoisers) > 1 else None
        if self._boundary is not None:
            require(expert_errors(spec, manifest, self._boundary))

    def calls(self, phase: str) -> set[str]:
        return {MAIN}

    def prepare(
        self, batch: Sequence[TrainingSample], micro_batch: MicroBatch, draws: Draws
    ) -> PreparedBatch[DenoisingInputs]:
        # What decides the shapes or the network must be the same on all ranks, so it is drawn once for the step.
        step_draws = Draws(self._seed, MicroBatch(micro_batch.step, micro_batch.steps, 0, range(1)))
        views, prompts = self._variants(batch, draws, step_draws if micro_batch.training else None)
        clean = torch.stack([view["latents"] for view in views])
        tokens = math.prod(clean.shape[2:]) / self._family.patch**2
        distribution = self._distribution(tokens)
        expert, low, high = self._expert(distribution, step_draws if micro_batch.training else None)
        sigma = distribution.sample(draws.uniform("timestep"), low, high)
        noise = torch.stack(draws.normal("noise", [clean.shape[1:]] * len(batch)))
        parts = [slice(n, n + 1) for n in range(len(batch))] if self._one_at_a_time else [slice(None)]
        conditioning = [self._conditioning(views[part], prompts[part], batch[part][0].references) for part in parts]
        is_prior = torch.tensor([sample.is_prior for sample in batch])
        inputs = DenoisingInputs(
            self._process(clean, noise, sigma), conditioning, self._weights(views), is_prior, expert
        )
        priors = int(is_prior.sum())
        counts = {"denoising": len(batch) - priors, TOKENS: len(batch) * tokens}
        return PreparedBatch(inputs, counts | ({"prior": priors} if self._has_prior else {}))

    def loss(
        self, phase: str, networks: Networks, inputs: DenoisingInputs, carry: dict[str, Tensor]
    ) -> dict[str, LossTerm]:
        denoisers, time = [*denoisers_of(networks[MAIN], self._family.layout).values()], inputs.noised.time
        if inputs.expert is None:
            assert self._boundary is not None
            high, low = (self._errors(denoiser, inputs) for denoiser in denoisers)
            errors = torch.where(time >= self._boundary, high, low)
        else:
            errors = self._errors(denoisers[inputs.expert], inputs)
        if not self._has_prior:
            return {"denoising": LossTerm(errors.sum())}
        return {
            "denoising": LossTerm(errors.masked_fill(inputs.is_prior, 0).sum()),
            "prior": LossTerm(errors.masked_fill(~inputs.is_prior, 0).sum(), self._spec.prior_weight),
        }

    def _errors(self, denoiser: nn.Module, inputs: DenoisingInputs) -> Tensor:
        """Return each sample's weighted mean squared error."""
        x, time, target = inputs.noised
        parts = zip(
            x.chunk(len(inputs.conditioning)), time.chunk(len(inputs.conditioning)), inputs.conditioning, strict=True
        )
        error = (torch.cat([self._family.predict(denoiser, *part) for part in parts]).float() - target).square()
        return self._family.scored(error if inputs.weights is None else error * inputs.weights).flatten(1).mean(1)

    def _variants(
        self, batch: Sequence[TrainingSample], draws: Draws, step_draws: Draws | None
    ) -> tuple[list[Features], list[Features]]:
        """Draw each sample's view and prompt. Evaluation, which has no `step_draws`, takes the first of each."""
        if step_draws is None:
            return [sample.views[0][0] for sample in batch], [sample.prompts[0] for sample in batch]
        resolution, views, prompts = step_draws.joint_uniform("resolution"), [], []
        uniforms = (draws.uniform(name).tolist() for name in ("view", "tag order", "caption dropout"))
        for sample, view, order, dropout in zip(batch, *uniforms, strict=True):
            views.append(_pick(_pick(sample.views, resolution), view))
            prompts.append(sample.empty_prompt if dropout < self._drop_caption else _pick(sample.prompts, order))
        return views, prompts

    def _distribution(self, tokens: float) -> SigmaDistribution:
        spec, family = self._spec, self._family
        if isinstance(shift := spec.shift, str):
            shift = family.shift(tokens) if shift == "auto" else resolution_shift(family.scheduler, tokens)
        density = family.density if spec.density == "auto" else spec.density
        return SigmaDistribution(density, shift, spec.logit_mean, spec.logit_std)

    def _expert(self, distribution: SigmaDistribution, step_draws: Draws | None) -> tuple[int | None, float, float]:
        """Return the step's expert and its range of noise levels. Over many steps, the distribution is unchanged."""
        low, high = self._spec.timesteps
        if (mass := distribution.cdf(high) - distribution.cdf(low)) < 1e-9:
            raise UserError(f"objective.timesteps is {[low, high]}, where this distribution has no mass. Widen it.")
        if self._boundary is None:
            return 0, low, high
        if step_draws is None:
            return None, low, high
        boundary = min(max(self._boundary, low), high)
        is_low = step_draws.joint_uniform("expert") * mass < distribution.cdf(boundary) - distribution.cdf(low)
        return (1, low, boundary) if is_low else (0, boundary, high)

    def _conditioning(self, views: list[Features], prompts: list[Features], references: list[Tensor]) -> dict[str, Any]:
        given = {
            name: torch.stack([view[name] for view in views]) for name in views[0] if name not in ("latents", "mask")
        }
        scale = 1.0 if self._spec.guidance is None else self._spec.guidance
        guidance = torch.full((len(views),), scale) if self._family.takes_guidance else None
        others = {"guidance": guidance, "references": [latents[None] for latents in references]}
        return {**given, **self._family.collate_prompts(prompts), **others}

    def _weights(self, views: list[Features]) -> Tensor | None:
        if not any("mask" in view for view in views):
            return None
        shape = views[0]["latents"].shape
        masks = torch.stack([view.get("mask", torch.ones(shape[-2:])) for view in views])
        weights = self._spec.mask_floor + (1 - self._spec.mask_floor) * masks
        return weights.view(len(views), *[1] * (len(shape) - 2), *shape[-2:])
