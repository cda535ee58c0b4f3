"""The next-scale transformer's `[model]`, `[objective]`, `[sample]` and `[schedule]` tables.

The defaults are STAR's published settings for 256 pixels. The tokenizer's tables are in tokenizer/config.py.
"""

from __future__ import annotations

import bisect
import math
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from runner.diffusion.encoders.config import PromptEncoderSpec
from runner.plugin import (
    BelowOne,
    Column,
    ConfigErrors,
    DataSource,
    Depth,
    Initializer,
    ModelSpec,
    NonNegativeFloat,
    NonNegativeInt,
    ObjectiveSpec,
    PositiveFloat,
    PositiveInt,
    Proportion,
    SamplerSpec,
    ScheduleSpec,
    Spec,
    Trajectory,
    model_of,
    suits_fp8,
    wrong_model,
)
from runner.recipes.next_scale.tokenizer.config import MultiScaleModel, TokenizerModel

if TYPE_CHECKING:
    import torch

    from runner.plugin import Assets, DataModule, Location, Manifest, MicroBatch, Objective, Sampler, WeightSource


TOKENIZER = "tokenizer"
"""The name under which a run stores its copy of the tokenizer that an earlier stage trained."""


class NextScaleModel(MultiScaleModel):
    """STAR's text-to-image transformer, which predicts an image's token maps from coarse to fine."""

    default_sampler = "next_scale"
    default_attention = "cudnn"
    blocks_use_autocast = True

    depth: Depth = 30
    """The number of transformer blocks."""
    heads: PositiveInt | None = None
    """The number of attention heads. By default, equal to `depth`."""
    head_size: Annotated[int, Field(ge=4, le=1024, multiple_of=4)] = 64
    """The dimension of each attention head."""
    drop_path: Trajectory[BelowOne | None] = None
    """The stochastic depth rate of the last block. It rises from 0 in the first. By default, 0.1 · depth / 24."""
    positions: Literal["rope", "learned"] = "rope"
    """Rotary position embeddings that are normalized across scales, or a learned absolute table."""
    rope_extent: PositiveFloat = 64.0
    """The side of the grid to which every scale's rotary positions are normalized."""
    rope_base: PositiveFloat = 10000.0
    """The base frequency (theta) of the rotary embedding."""
    qk_norm: bool = True
    """Normalize the queries and keys of the self-attention."""
    cross_attention: bool = True
    """Give each block a cross-attention layer over the text tokens."""
    level_table: bool = True
    """Add a learned embedding of its scale to each token."""
    final_norm: bool = True
    """Apply a layer normalization before the output head."""
    shared_adaln: bool = False
    """Modulate the blocks with adaptive layer normalization, from a projection that they share."""
    reads: Trajectory[Literal["image", "features"]] = "image"
    """Whether the data's rows hold images, or precomputed feature maps from the tokenizer's encoder."""
    stored_text: Trajectory[bool] = False
    """Use the precomputed text embeddings in a row's `text_features` file, if it has one."""
    text: PromptEncoderSpec

    @property
    def width(self) -> int:
        """The transformer's hidden size."""
        return (self.heads or self.depth) * self.head_size

    def build(self) -> torch.nn.Module:
        from runner.recipes.next_scale.model import Transformer

        return Transformer(self)

    def repeated_blocks(self, network: Any) -> list[torch.nn.Module]:
        return list(network.blocks)

    def initializer(self) -> Initializer:
        from runner.recipes.next_scale.model import initialize

        return initialize

    def converts_to_fp8(self, name: str, module: torch.nn.Module) -> bool:
        return name.startswith("blocks.") and suits_fp8(module)

    def columns(self) -> dict[str, Column]:
        image = Column("file_name", "image", other_names=("image_save_path",))
        columns = {"image": image} if self.reads == "image" else {"features": Column("features", "array")}
        stored = {"text_features": Column("text_features", "array", required=False)} if self.stored_text else {}
        return {**columns, "text": Column("text", many=True), **stored}

    def data_module(self, data: DataSource, assets: Assets, device: torch.device) -> DataModule:
        from runner.recipes.next_scale.data import NextScaleDataModule

        return NextScaleDataModule(self, assets, device)

    def largest_sample(self, data: DataSource) -> Any:
        from runner.recipes.next_scale.data import dummy_image

        return dummy_image(self)

    def import_weights(self, weights: WeightSource, manifest: Manifest) -> WeightSource:
        from runner.recipes.next_scale.convert import transformer_tensors

        return transformer_tensors(weights)

    def export(self, layout: str, weights: WeightSource, manifest: Manifest, out: Location) -> None:
        from runner.recipes.next_scale.convert import write_transformer

        write_transformer(weights, self, out)

    def adapt_weights(self, weights: WeightSource, manifest: Manifest) -> WeightSource:
        from runner.recipes.next_scale.convert import adapt_weights

        return adapt_weights(weights, self, manifest.seed)

    def encoder_from(self, parent: ModelSpec) -> str | None:
        return TOKENIZER if isinstance(parent, TokenizerModel) else None

    def conflicts_with_parent(self, parent: ModelSpec) -> ConfigErrors:
        yield from (conflict for conflict in super().conflicts_with_parent(parent) if conflict[0] != "cross_attention")
        if isinstance(parent, MultiScaleModel):
            inherits = isinstance(parent, TokenizerModel) or not parent.tokenizer.pretrained
            if inherits and self.tokenizer.pretrained:
                yield "tokenizer.pretrained", "would replace the tokenizer that comes with init.from. Remove it."
            elif not (inherits or self.tokenizer.pretrained):
                yield "tokenizer.pretrained", f"is missing. init.from was trained on {parent.tokenizer.pretrained}."
        if isinstance(parent, NextScaleModel) and len(self.scales) < len(parent.scales):
            yield (
                "scales",
                f"has {len(self.scales)} entries, but init.from has {len(parent.scales)}. They may only grow.",
            )

    def check_tokenizer(self, manifest: Manifest) -> ConfigErrors:
        if not self.tokenizer.pretrained and (manifest.init is None or manifest.init.is_file):
            yield "tokenizer.pretrained", 'is missing. Give it, or start from a "multiscale_vq" stage with init.from.'

    def check_options(self, manifest: Manifest) -> ConfigErrors:
        if self.shared_adaln and not self.level_table:
            yield "shared_adaln", "needs model.level_table = true."
        if self.text.needs_image or self.text.type == "clip_padded":
            yield "text.type", f'found "{self.text.type}". This model is trained on "clip" or "t5".'
        if self.positions != "rope" and (self.rope_extent, self.rope_base) != (64, 10000):
            yield "positions", 'is not "rope", so rope_extent and rope_base would do nothing.'
        if self.reads == "features" and (self.zoom, self.resample) != (1, "lanczos"):
            yield "reads", 'is "features", so zoom and resample would do nothing.'


PositiveFraction = Annotated[float, Field(gt=0, le=1)]


class RequiresTransformer(Spec):
    """Mixin for a table that works only with a `"next_scale"` model."""

    def check_model(self: Any, manifest: Manifest) -> ConfigErrors:
        yield from wrong_model(self, manifest, NextScaleModel, '"next_scale"')


class ProgressiveTraining(Spec):
    """Train the coarse scales first, and add the finer ones one by one."""

    until: PositiveFraction
    """The fraction of the run's steps after which all scales are trained."""
    first_scale: NonNegativeInt = 4
    """The index, from 0, of the finest scale that is trained from the start."""
    start: BelowOne = 0.02
    """The fraction of the run's steps before which no scale is added."""
    ramp: PositiveFraction = 1 / 300
    """The fraction of the run's steps over which a new scale's loss weight rises to 1."""

    def last_scale(self, step: int, steps: int, scales: int) -> int:
        """Return the index of the finest scale that is trained at this step."""
        progress = min(1, max(0, (step - self.start * steps) / ((self.until - self.start) * steps)))
        return self.first_scale + round((scales - 1 - self.first_scale) * progress)

    def newest_weight(self, step: int, steps: int, scales: int) -> float:
        """Return the loss weight of that scale at this step."""
        if (last := self.last_scale(step, steps, scales)) in (self.first_scale, scales - 1):
            return 1.0
        added_at = bisect.bisect_left(range(step), last, key=lambda earlier: self.last_scale(earlier, steps, scales))
        return min(1, max(0.01, (step - added_at + 1) / (self.ramp * steps)))

    def check_range(self, manifest: Manifest) -> ConfigErrors:
        if self.until <= self.start:
            yield "until", f"found {self.until}; expected more than start = {self.start}."
        if isinstance(model := manifest.model, NextScaleModel) and self.first_scale >= len(model.scales) - 1:
            yield (
                "first_scale",
                f"found {self.first_scale}, which leaves none of the {len(model.scales)} scales to add.",
            )


class NextScale(ObjectiveSpec, RequiresTransformer):
    """The cross-entropy of each token, given the true tokens of the coarser scales."""

    drop_text: Proportion = 0.1
    """The probability of replacing a sample's caption with the empty one."""
    label_smoothing: BelowOne = 0.0
    """The label smoothing of the cross-entropy."""
    keep_tokens: PositiveInt | None = None
    """Train on only this many tokens of each image, by dropping random tokens of the last scale."""
    progressive: ProgressiveTraining | None = None

    def build(self, manifest: Manifest) -> Objective[Any]:
        from runner.recipes.next_scale.objective import NextScaleObjective

        return NextScaleObjective(self, next_scale_model(manifest), compiled=manifest.train.compile)

    def largest_micro_batch(self, manifest: Manifest) -> MicroBatch:
        from runner.plugin import MicroBatch

        return MicroBatch(1, 1, 0, range(manifest.train.micro_batch))

    def check_tokens(self, manifest: Manifest) -> ConfigErrors:
        if self.keep_tokens and isinstance(manifest.model, NextScaleModel):
            coarse_tokens, tokens = manifest.model.ends[-2:]
            if not coarse_tokens < self.keep_tokens < tokens:
                yield (
                    "keep_tokens",
                    f"found {self.keep_tokens}; expected more than {coarse_tokens} and less than {tokens}.",
                )


class ScaleSampler(SamplerSpec, RequiresTransformer):
    """Top-k and top-p sampling, one whole scale at a time."""

    guidance: NonNegativeFloat = 4.0
    """The classifier-free guidance weight at the last scale. It rises linearly from 0, no guidance, at the first."""
    top_k: PositiveInt = 600
    """Sample only from this many of the likeliest tokens."""
    top_p: PositiveFraction = 0.8
    """Of those, sample only from the likeliest ones whose probabilities add up to this."""
    released_guidance: bool = False
    """Give the unconditional branch the prompt's cross-attention output too, as STAR's released code does."""

    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> Sampler:
        from runner.recipes.next_scale.sampler import TextToImageSampler

        return TextToImageSampler(self, next_scale_model(manifest), assets, device)


def next_scale_model(manifest: Manifest) -> NextScaleModel:
    """Return the manifest's `[model]`, with its precise type."""
    return model_of(manifest, NextScaleModel)


_CONSTANT_FRACTION = {"lin": 0.15, "lin0": 0.05, "lin00": 0.0, "exp": 0.15}
"""For each curve, the fraction of the steps after warmup during which the learning rate stays at its peak."""


class VarSchedule(ScheduleSpec):
    """VAR's learning rate schedules. The last step runs at the final learning rate."""

    curve: Annotated[str, Field(pattern=r"^(cos|exp|lin|lin0|lin00|lin0\.0*[1-9]\d*)$")] = "lin0"
    """The shape of the decay, by its name in VAR's code."""
    warmup_share: BelowOne = 0.02
    """The warmup's length as a fraction of the run's steps, unless `warmup_steps` is given."""
    initial_factor: Proportion = 0.005
    final_factor: Annotated[float, Field(gt=0, le=1)] = 0.01
    """The final learning rate, as a fraction of the peak."""

    def factor(self, done: int, total: int) -> float:
        steps = self.warmup_steps or round(self.warmup_share * total)
        if done < steps:
            return self.rise(done, steps)
        return self.decay(min(1, (done - steps) / max(1, total - 1 - steps)))

    def decay(self, progress: float) -> float:
        end = self.final_factor
        if self.curve == "cos":
            return end + (1 - end) * (1 + math.cos(math.pi * progress)) / 2
        if self.curve in _CONSTANT_FRACTION:
            remaining = min(1, (1 - progress) / (1 - _CONSTANT_FRACTION[self.curve]))
            return end ** (1 - remaining) if self.curve == "exp" else end + (1 - end) * remaining
        knee = float(self.curve.removeprefix("lin"))
        decayed = progress / 2 if progress < knee else 1 - (1 - knee / 2) * (1 - progress) / (1 - knee)
        return 1 - (1 - end) * decayed
