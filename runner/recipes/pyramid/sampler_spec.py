"""`[sample]` with type = "pyramid_staged". Its own keys are what `runner sample --input` sets."""

from __future__ import annotations

from typing import TYPE_CHECKING

from runner.manifest.spec import Conflicts, NonNegative
from runner.recipes.pyramid.model_specs import PyramidModel
from runner.recipes.pyramid.objective_spec import PyramidObjective
from runner.vision.sampler_spec import Steps, VideoSampler

if TYPE_CHECKING:
    import torch

    from runner.data.interfaces import Assets
    from runner.manifest.schema import Manifest
    from runner.train.interfaces import Sampler


class StagedSampler(VideoSampler):
    steps: Steps | list[Steps] = 20
    """For the first unit: in every stage, or in each."""
    later_steps: Steps | list[Steps] = 10
    guidance: NonNegative = 7.0
    later_guidance: NonNegative | None = None
    """Unless given, 5, or 4 after an image."""

    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> Sampler:
        from runner.recipes.pyramid.sampler import Generator

        return Generator(self, manifest, assets, device)

    def check_run(self, manifest: Manifest) -> Conflicts:
        model, objective = manifest.model, manifest.objective
        if not (isinstance(model, PyramidModel) and isinstance(objective, PyramidObjective)):
            yield "type", f'"{self.type}" samples from Pyramid Flow, not from a "{model.type}" model.'
            return
        yield from self.shape_conflicts(model, objective.cells)
        for key, steps in (("steps", self.steps), ("later_steps", self.later_steps)):
            if isinstance(steps, list) and len(steps) != len(objective.shares):
                yield key, f"has {len(steps)} entries, but there are {len(objective.shares)} stages."
        if objective.temporal is None:
            if self.image:
                yield "image", "needs a model that was trained with [objective.temporal]."
        elif self.frames and (self.frames - 1) % (unit := objective.temporal.unit_frames * model.vae.geometry[2]):
            yield "frames", f"found {self.frames}; after the first frame this model makes {unit} at a time."
