"""`[objective]` and `[sample]`, for the transformer and for its tokenizer."""

from __future__ import annotations

import bisect
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from runner.manifest.kinds import ObjectiveSpec, SamplerSpec
from runner.manifest.rules import model_of, wrong_model
from runner.manifest.spec import BelowOne, Conflicts, Count, Natural, NonNegative, Share, Spec, Uri
from runner.recipes.next_scale.model_specs import NextScaleModel, TokenizerModel

if TYPE_CHECKING:
    import torch

    from runner.data.interfaces import Assets
    from runner.manifest.schema import Manifest
    from runner.train.draws import Slot
    from runner.train.interfaces import Objective, Sampler

Part = Annotated[float, Field(gt=0, le=1)]


class ForTransformer(Spec):
    def check_model(self: Any, manifest: Manifest) -> Conflicts:
        yield from wrong_model(self, manifest, NextScaleModel, '"next_scale"')


class ForTokenizer(Spec):
    def check_model(self: Any, manifest: Manifest) -> Conflicts:
        yield from wrong_model(self, manifest, TokenizerModel, '"multiscale_vq"')


class Progressive(Spec):
    """Train the coarse scales first. All but `first_scale` are shares of the run's steps."""

    until: Part
    """From here on all scales train."""
    first_scale: Natural = 4
    """The number, from 0, of the last scale that trains at the start."""
    start: BelowOne = 0.02
    """Until here no scale is added."""
    ramp: Part = 1 / 300
    """How long a new scale takes to reach its full weight."""

    def last_scale(self, step: int, steps: int, scales: int) -> int:
        progress = min(1, max(0, (step - self.start * steps) / ((self.until - self.start) * steps)))
        return self.first_scale + round((scales - 1 - self.first_scale) * progress)

    def newest_weight(self, step: int, steps: int, scales: int) -> float:
        if (last := self.last_scale(step, steps, scales)) in (self.first_scale, scales - 1):
            return 1.0
        since = bisect.bisect_left(range(step), last, key=lambda earlier: self.last_scale(earlier, steps, scales))
        return min(1, max(0.01, (step - since + 1) / (self.ramp * steps)))

    def check_range(self, manifest: Manifest) -> Conflicts:
        if self.until <= self.start:
            yield "until", f"found {self.until}; expected more than start = {self.start}."
        if isinstance(model := manifest.model, NextScaleModel) and self.first_scale >= len(model.scales) - 1:
            yield (
                "first_scale",
                f"found {self.first_scale}, which leaves none of the {len(model.scales)} scales to add.",
            )


class NextScale(ObjectiveSpec, ForTransformer):
    drop_text: Share = 0.1
    label_smoothing: BelowOne = 0.0
    keep_tokens: Count | None = None
    """Train on so many tokens, by leaving out random ones of the last scale."""
    progressive: Progressive | None = None

    def build(self, manifest: Manifest) -> Objective[Any]:
        from runner.recipes.next_scale.objective import NextScalePrediction

        return NextScalePrediction(self, next_scale_model(manifest))

    def largest_slot(self, manifest: Manifest) -> Slot:
        from runner.train.draws import Slot

        return Slot(1, 1, 0, range(manifest.train.micro_batch))

    def check_tokens(self, manifest: Manifest) -> Conflicts:
        if self.keep_tokens and isinstance(manifest.model, NextScaleModel):
            before, tokens = manifest.model.ends[-2:]
            if not before < self.keep_tokens < tokens:
                yield "keep_tokens", f"found {self.keep_tokens}; expected more than {before} and less than {tokens}."


class Reconstruction(ObjectiveSpec, ForTokenizer):
    l1_weight: NonNegative = 0.2
    commitment: NonNegative = 0.25

    def build(self, manifest: Manifest) -> Objective[Any]:
        from runner.recipes.next_scale.tokenizer_training import Autoencoding

        return Autoencoding(self)


class ScaleSampler(SamplerSpec, ForTransformer):
    guidance: NonNegative = 4.0
    """At the last scale, rising from 0 at the first."""
    top_k: Count = 600
    top_p: Part = 0.8
    released_guidance: bool = False
    """As STAR's released code does, give the unconditional half the prompt's cross-attention too."""

    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> Sampler:
        from runner.recipes.next_scale.sampler import Painter

        return Painter(self, next_scale_model(manifest), assets, device)


class ReconstructionSampler(SamplerSpec, ForTokenizer):
    """A picture beside what the tokenizer makes of it. A prompt is only its label."""

    image: Uri | None = None

    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> Sampler:
        from runner.recipes.next_scale.tokenizer_training import Comparer

        return Comparer(self, model_of(manifest, TokenizerModel), device)

    def check_inputs(self, manifest: Manifest) -> Conflicts:
        if self.prompts and not self.image:
            yield "image", "is missing. Give the image to reconstruct, as with --input image=a.png."


def next_scale_model(manifest: Manifest) -> NextScaleModel:
    return model_of(manifest, NextScaleModel)
