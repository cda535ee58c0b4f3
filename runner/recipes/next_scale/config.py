"""`[model]`: the tokenizer and the transformer. The defaults are the published settings for 256 pixels."""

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
from runner.recipes.next_scale.tokenizer.config import (
    ScaledModel,
    TokenizerModel,
)

if TYPE_CHECKING:
    import torch

    from runner.plugin import Assets, DataModule, Location, Manifest, MicroBatch, Objective, Sampler, WeightSource


TOKENIZER = "tokenizer"
"""The name under which a run keeps the tokenizer that an earlier stage trained."""


class NextScaleModel(ScaledModel):
    default_sampler = "next_scale"
    default_attention = "cudnn"
    blocks_use_autocast = True

    depth: Depth = 30
    heads: PositiveInt | None = None
    """As many as the depth unless given."""
    head_size: Annotated[int, Field(ge=4, le=1024, multiple_of=4)] = 64
    drop_path: Trajectory[BelowOne | None] = None
    """In the last block, rising from 0 in the first. Unless given, 0.1 · depth / 24."""
    positions: Literal["rope", "learned"] = "rope"
    rope_extent: PositiveFloat = 64.0
    rope_base: PositiveFloat = 10000.0
    qk_norm: bool = True
    cross_attention: bool = True
    level_table: bool = True
    final_norm: bool = True
    shared_adaln: bool = False
    reads: Trajectory[Literal["image", "features"]] = "image"
    stored_text: Trajectory[bool] = False
    """Take a row's text features from its file `text_features`, where it has one."""
    text: PromptEncoderSpec

    @property
    def width(self) -> int:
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
        picture = Column("file_name", "image", other_names=("image_save_path",))
        columns = {"image": picture} if self.reads == "image" else {"features": Column("features", "array")}
        stored = {"text_features": Column("text_features", "array", required=False)} if self.stored_text else {}
        return {**columns, "text": Column("text", many=True), **stored}

    def data_module(self, data: DataSource, assets: Assets, device: torch.device) -> DataModule:
        from runner.recipes.next_scale.data import NextScaleDataModule

        return NextScaleDataModule(self, assets, device)

    def largest_sample(self, data: DataSource) -> Any:
        from runner.recipes.next_scale.data import blank_image

        return blank_image(self)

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
        if isinstance(parent, ScaledModel):
            inherits = isinstance(parent, TokenizerModel) or not parent.tokenizer.pretrained
            if inherits and self.tokenizer.pretrained:
                yield "tokenizer.pretrained", "would take the place of the tokenizer that init.from brings. Remove it."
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
            yield "shared_adaln", "needs the level table."
        if self.text.needs_picture or self.text.type == "clip_padded":
            yield "text.type", f'found "{self.text.type}". This model is trained on "clip" or "t5".'
        if self.positions != "rope" and (self.rope_extent, self.rope_base) != (64, 10000):
            yield "positions", 'is not "rope", so rope_extent and rope_base would do nothing.'
        if self.reads == "features" and (self.zoom, self.resample) != (1, "lanczos"):
            yield "reads", 'is "features", so zoom and resample would do nothing.'


Part = Annotated[float, Field(gt=0, le=1)]


class ForTransformer(Spec):
    def check_model(self: Any, manifest: Manifest) -> ConfigErrors:
        yield from wrong_model(self, manifest, NextScaleModel, '"next_scale"')


class Progressive(Spec):
    """Train the coarse scales first. All but `first_scale` are shares of the run's steps."""

    until: Part
    """From here on all scales train."""
    first_scale: NonNegativeInt = 4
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

    def check_range(self, manifest: Manifest) -> ConfigErrors:
        if self.until <= self.start:
            yield "until", f"found {self.until}; expected more than start = {self.start}."
        if isinstance(model := manifest.model, NextScaleModel) and self.first_scale >= len(model.scales) - 1:
            yield (
                "first_scale",
                f"found {self.first_scale}, which leaves none of the {len(model.scales)} scales to add.",
            )


class NextScale(ObjectiveSpec, ForTransformer):
    drop_text: Proportion = 0.1
    label_smoothing: BelowOne = 0.0
    keep_tokens: PositiveInt | None = None
    """Train on so many tokens, by leaving out random ones of the last scale."""
    progressive: Progressive | None = None

    def build(self, manifest: Manifest) -> Objective[Any]:
        from runner.recipes.next_scale.objective import NextScalePrediction

        return NextScalePrediction(self, next_scale_model(manifest))

    def largest_micro_batch(self, manifest: Manifest) -> MicroBatch:
        from runner.plugin import MicroBatch

        return MicroBatch(1, 1, 0, range(manifest.train.micro_batch))

    def check_tokens(self, manifest: Manifest) -> ConfigErrors:
        if self.keep_tokens and isinstance(manifest.model, NextScaleModel):
            before, tokens = manifest.model.ends[-2:]
            if not before < self.keep_tokens < tokens:
                yield "keep_tokens", f"found {self.keep_tokens}; expected more than {before} and less than {tokens}."


class ScaleSampler(SamplerSpec, ForTransformer):
    guidance: NonNegativeFloat = 4.0
    """At the last scale, rising from 0 at the first."""
    top_k: PositiveInt = 600
    top_p: Part = 0.8
    released_guidance: bool = False
    """As STAR's released code does, give the unconditional half the prompt's cross-attention too."""

    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> Sampler:
        from runner.recipes.next_scale.sampler import Painter

        return Painter(self, next_scale_model(manifest), assets, device)


def next_scale_model(manifest: Manifest) -> NextScaleModel:
    return model_of(manifest, NextScaleModel)


_FLAT_START = {"lin": 0.15, "lin0": 0.05, "lin00": 0.0, "exp": 0.15}


class VarSchedule(ScheduleSpec):
    """VAR's schedules, by their names there. The last step has the final rate."""

    curve: Annotated[str, Field(pattern=r"^(cos|exp|lin|lin0|lin00|lin0\.0*[1-9]\d*)$")] = "lin0"
    warmup_share: BelowOne = 0.02
    """Of the run's steps, unless `warmup_steps` is given."""
    initial_factor: Proportion = 0.005
    final_factor: Annotated[float, Field(gt=0, le=1)] = 0.01

    def factor(self, done: int, total: int) -> float:
        steps = self.warmup_steps or round(self.warmup_share * total)
        if done < steps:
            return self.rise(done, steps)
        return self.decay(min(1, (done - steps) / max(1, total - 1 - steps)))

    def decay(self, progress: float) -> float:
        end = self.final_factor
        if self.curve == "cos":
            return end + (1 - end) * (1 + math.cos(math.pi * progress)) / 2
        if self.curve in _FLAT_START:
            left = min(1, (1 - progress) / (1 - _FLAT_START[self.curve]))
            return end ** (1 - left) if self.curve == "exp" else end + (1 - end) * left
        knee = float(self.curve.removeprefix("lin"))
        fallen = progress / 2 if progress < knee else 1 - (1 - knee / 2) * (1 - progress) / (1 - knee)
        return 1 - (1 - end) * fallen
