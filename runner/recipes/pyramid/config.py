"""Pyramid Flow's `[model]`, `[objective]` and `[sample]` tables. The defaults are the published settings.

stages.py explains the terms "stage" and "unit".
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from runner.diffusion.config import FrameCount, RotaryDims, SamplingSteps, VideoModel, VideoSampler, rotary_errors
from runner.diffusion.encoders.config import Subfolder
from runner.plugin import (
    Buckets,
    Column,
    ConfigErrors,
    DataSource,
    Depth,
    LegacyDefault,
    NonNegativeFloat,
    ObjectiveSpec,
    Operational,
    PositiveFloat,
    PositiveInt,
    Proportion,
    Spec,
    Trajectory,
    model_of,
    wrong_model,
)

if TYPE_CHECKING:
    import torch

    from runner.plugin import Assets, DataModule, Location, Manifest, MicroBatch, Objective, Sampler, WeightSource


PATCH = 2
"""Each token covers this many latent positions in height and in width."""

LatentShifts = Annotated[list[float], Field(min_length=2, max_length=2)]
LatentScales = Annotated[list[PositiveFloat], Field(min_length=2, max_length=2)]
_IMAGE_ADVICE = 'For images, set model.reads = "image" and model.pixel_frames = 1, and remove [objective.temporal].'


class PyramidModel(VideoModel):
    """The keys that both of Pyramid Flow's transformers have."""

    default_sampler = "pyramid_staged"
    export_formats = ("diffusers", "comfyui", "original")

    head_size: PositiveInt = 64
    subfolder: Subfolder = "diffusion_transformer_384p"
    pixel_frames: Trajectory[FrameCount] = 121
    reads: Trajectory[Literal["video", "image", "latent"]] = "video"
    """Whether the data's rows hold videos, images or precomputed VAE latents."""
    stored_text: Trajectory[bool] = False
    """Use the precomputed text embeddings in a row's `text_fea` file, if it has one."""
    causal: Trajectory[bool] = True
    """Use causal attention over time, so that no token attends to a later frame."""
    latent_shift: LatentShifts
    """A latent z is normalized to (z - shift) / scale. The first value is for frame 0, the second for later frames."""
    latent_scale: LatentScales
    """The scales of that normalization, for frame 0 and for later frames."""

    def default_buckets(self) -> Buckets:
        return Buckets(sizes=[[512, 512], [384, 640], [640, 384]] if self.reads == "image" else [[640, 384]])

    def columns(self) -> dict[str, Column]:
        advice = _IMAGE_ADVICE if self.reads == "video" else ""
        if self.reads == "latent":
            media = Column("latent", "array")
        else:
            media = Column("file_name", self.reads, other_media=advice)
        columns = {self.reads: media, "text": Column("text")}
        if self.reads == "video":
            columns["indices"] = Column("frame_indices", required=False, many=True)
        return columns | ({"text_fea": Column("text_fea", "array", required=False)} if self.stored_text else {})

    def data_module(self, data: DataSource, assets: Assets, device: torch.device) -> DataModule:
        from runner.recipes.pyramid.data import PyramidDataModule

        return PyramidDataModule(self, data.buckets, assets, device)

    def largest_sample(self, data: DataSource) -> Any:
        from runner.recipes.pyramid.data import dummy_clip

        return dummy_clip(self, self.largest_latent(data.buckets))

    def import_adapter(self, weights: WeightSource) -> WeightSource | None:
        from runner.hub.adapter_reading import read_adapter_for

        return read_adapter_for(weights, self.build, prefixes=("transformer.", "dit."))

    def import_weights(self, weights: WeightSource, manifest: Manifest) -> WeightSource:
        from runner.recipes.pyramid.convert import read_checkpoint

        return read_checkpoint(weights, self.published_names)

    def export(self, layout: str, weights: WeightSource, manifest: Manifest, out: Location) -> None:
        from runner.recipes.pyramid.convert import write_comfyui

        if layout == "comfyui":
            write_comfyui(weights, self.published_names, out)
        else:
            super().export(layout, weights, manifest, out)

    def check_inputs(self, manifest: Manifest) -> ConfigErrors:
        if self.text.needs_image:
            yield "text.type", f'"{self.text.type}" reads an image with each caption, and this model has none.'
        if self.reads == "image" and self.pixel_frames != 1:
            yield "pixel_frames", f'found {self.pixel_frames}; with reads = "image" it is 1.'


class MiniFlux(PyramidModel):
    """Pyramid Flow's miniFLUX transformer."""

    class_name = "PyramidFluxTransformer"

    heads: PositiveInt = 30
    blocks: Depth = 8
    single_blocks: Annotated[int, Field(ge=0, le=4096)] = 16
    """The number of single-stream blocks, which share their weights between text and video tokens."""
    rotary: RotaryDims = Field(default_factory=lambda: [16, 24, 24])
    """How many of a head's dimensions the rotary embedding gives to time, height and width."""
    latent_shift: LatentShifts = Field(default_factory=lambda: [-0.04, -0.2343])
    latent_scale: LatentScales = Field(default_factory=lambda: [1.8726, 3.0986])

    def config(self) -> dict[str, Any]:
        return {
            "patch_size": 1,
            "in_channels": PATCH**2 * self.vae.num_latent_channels,
            "num_layers": self.blocks,
            "num_single_layers": self.single_blocks,
            "attention_head_dim": self.head_size,
            "num_attention_heads": self.heads,
            "joint_attention_dim": self.text.width,
            "pooled_projection_dim": self.text.pooled_width,
            "axes_dims_rope": self.rotary,
        }

    def build(self) -> torch.nn.Module:
        from runner.recipes.pyramid.model import Flux

        return Flux(self.config(), causal=self.causal)

    def check_rotary(self, manifest: Manifest) -> ConfigErrors:
        yield from rotary_errors(self.rotary, self.head_size)


class MMDiT(PyramidModel):
    """Pyramid Flow's transformer that is based on Stable Diffusion 3."""

    class_name = "PyramidDiffusionMMDiT"
    published_names: ClassVar[dict[str, str]] = {"norm_added_q": "norm_add_q", "norm_added_k": "norm_add_k"}

    heads: PositiveInt = 24
    blocks: Depth = 24
    sample_size: Annotated[int, Field(ge=2, le=4096)] = 128
    """diffusers' `sample_size`: the latent side length for which the position embeddings are scaled."""
    table_size: Annotated[int, Field(ge=1, le=512)] = 192
    """The side length of the position embedding table, and so the maximum number of patches along a frame's side."""
    latent_shift: LatentShifts = Field(default_factory=lambda: [0.1490, -0.2343])
    latent_scale: LatentScales = Field(default_factory=lambda: [1.8415, 3.0986])

    def config(self) -> dict[str, Any]:
        return {
            "sample_size": self.sample_size,
            "patch_size": PATCH,
            "in_channels": self.vae.num_latent_channels,
            "num_layers": self.blocks,
            "attention_head_dim": self.head_size,
            "num_attention_heads": self.heads,
            "joint_attention_dim": self.text.width,
            "caption_projection_dim": self.heads * self.head_size,
            "pooled_projection_dim": self.text.pooled_width,
            "pos_embed_max_size": self.table_size,
            "qk_norm": "rms_norm",
        }

    def exported_config(self) -> dict[str, Any]:
        # Without this key the original code raises an error.
        return super().exported_config() | {"pos_embed_type": "sincos"}

    def build(self) -> torch.nn.Module:
        from runner.recipes.pyramid.model import SD3

        return SD3(self.config(), causal=self.causal)

    def size_errors(self, key: str, size: tuple[int, ...], latent_multiple: int) -> ConfigErrors:
        yield from super().size_errors(key, size, latent_multiple)
        if max(size) > (limit := self.table_size * PATCH * self.vae.spatial_factor):
            yield key, f"gives a side of {max(size)} pixels; model.table_size = {self.table_size} covers {limit}."

    def check_head_size(self, manifest: Manifest) -> ConfigErrors:
        if self.head_size % 4:
            yield "head_size", f"found {self.head_size}; expected a multiple of 4."


def pyramid_model(manifest: Manifest) -> PyramidModel:
    """Return the manifest's `[model]`, with its precise type."""
    return model_of(manifest, PyramidModel)


class TemporalPyramid(Spec):
    """Autoregressive training: a sample trains one unit of frames, conditioned on the earlier units.

    `data.repeat` is the size of the original's sync group, whose members train different units of the same clip.
    """

    unit_frames: PositiveInt = 1
    """The number of latent frames in a unit. Frame 0 is a unit by itself."""
    corruption: Proportion = 1 / 3
    """The maximum noise level of the earlier units."""
    rounds: PositiveInt = 1
    """Split each step's samples into this many parts, each of which advances the unit schedule by one iteration."""

    def units(self, latent_frames: int) -> int:
        """Return the number of units in a clip."""
        return 1 + (latent_frames - 1) // self.unit_frames

    def scheduled_units(self, units: int, group_size: int, rank: int, iteration: int) -> tuple[int, int, int]:
        """Return for each stage the unit that a sync group's rank trains in an iteration. Iterations count from 1."""
        unit = rank + 1 + group_size * (iteration % (units // group_size))
        return units + 1 - unit, units + 1 - unit, unit


class PyramidObjective(ObjectiveSpec):
    """Pyramidal flow matching: the path from noise to data is split into stages of doubling resolution."""

    boundaries: Annotated[list[Proportion], Field(min_length=2, max_length=7)] = Field(
        default_factory=lambda: [0, 1 / 3, 2 / 3, 1]
    )
    """Where the stages begin and end, from 0 (noise) to 1 (data)."""
    shares: list[Annotated[int, Field(ge=1, le=64)]] = Field(default_factory=lambda: [1, 2, 1])
    """The proportions in which a micro-batch's samples are split among the stages, coarsest first."""
    shift: PositiveFloat = 1.0
    """The timestep shift. Higher values move the stage boundaries towards noise."""
    gamma: Annotated[float, Field(gt=0, le=1 / 3)] = 1 / 3
    """The noise that is added between stages has the covariance -`gamma` within each 2 by 2 block."""
    drop_text: Proportion = 0.1
    """The probability of replacing a sample's caption with the empty one."""
    drop_in_eval: Annotated[Operational[bool], LegacyDefault(True)] = False
    """Whether the held-out loss has the conditioning dropout too. A run keeps the value that it started with."""
    temporal: TemporalPyramid | None = None
    """Train autoregressively, one unit of frames at a time. Without this table, a clip is denoised as a whole."""

    @property
    def latent_multiple(self) -> int:
        """The latent height and width must be multiples of this, so that the coarsest stage has whole patches."""
        return 2 ** (len(self.boundaries) - 1)

    def build(self, manifest: Manifest) -> Objective[Any]:
        from runner.recipes.pyramid.objective import PyramidFlowObjective

        return PyramidFlowObjective(self, manifest)

    def largest_micro_batch(self, manifest: Manifest) -> MicroBatch:
        from runner.plugin import MicroBatch
        from runner.recipes.pyramid.objective import PyramidFlowObjective

        train, objective = manifest.train, PyramidFlowObjective(self, manifest)
        steps, starts = pyramid_model(manifest).latent_frames, range(0, train.global_batch, train.micro_batch)
        micro_batches = (
            MicroBatch(step, steps, 0, range(at, at + train.micro_batch)) for step in range(steps) for at in starts
        )
        # The finest stage needs the most memory where its history is longest.
        return max(
            micro_batches, key=lambda micro_batch: objective.units_to_train(micro_batch)[-1] if self.temporal else 0
        )

    def check_model(self, manifest: Manifest) -> ConfigErrors:
        if isinstance(manifest.model, PyramidModel):
            yield from manifest.model.bucket_errors(manifest.data.buckets, self.latent_multiple)
        yield from wrong_model(self, manifest, PyramidModel, "Pyramid Flow")

    def check_stages(self, manifest: Manifest) -> ConfigErrors:
        ends = self.boundaries
        if (ends[0], ends[-1]) != (0, 1) or any(b - a < 0.01 for a, b in itertools.pairwise(ends)):
            yield "boundaries", f"found {ends}; expected numbers that rise from 0 to 1, by at least 0.01 each."
        elif len(self.shares) != len(ends) - 1:
            yield "shares", f"has {len(self.shares)} entries, but the boundaries make {len(ends) - 1} stages."
        elif (batch := manifest.train.micro_batch) % (total := sum(self.shares)):
            yield "/train.micro_batch", f"found {batch}; the stages' shares {self.shares} need a multiple of {total}."

    def check_temporal(self, manifest: Manifest) -> ConfigErrors:
        if (temporal := self.temporal) is None or not isinstance(manifest.model, PyramidModel):
            return
        frames, group, train = manifest.model.latent_frames, manifest.data.repeat, manifest.train
        if len(self.boundaries) != 4:
            yield "boundaries", "must make three stages; the temporal pyramid is defined only for three."
        if frames == 1:
            yield "temporal", 'would do nothing with one frame. Remove it, as with unset = ["objective.temporal"].'
        elif (frames - 1) % temporal.unit_frames:
            yield (
                "temporal.unit_frames",
                f"found {temporal.unit_frames}, which does not divide {frames - 1} latent frames.",
            )
        elif (units := temporal.units(frames)) % group:
            yield "/data.repeat", f"found {group}, but a sync group's size must divide a clip's {units} units."
        if train.global_batch % (group * temporal.rounds * train.micro_batch) and temporal.rounds > 1:
            each = f"the {train.micro_batches / group:g} micro-batches that a step has for each of data.repeat"
            yield "temporal.rounds", f"found {temporal.rounds}, which does not divide {each}."


class StagedSampler(VideoSampler):
    """Euler sampling through the stages of the pyramid, one unit of frames after another."""

    steps: SamplingSteps | list[SamplingSteps] = 20
    """The Euler steps per stage for the first unit: one number for all stages, or a list with one for each."""
    later_steps: SamplingSteps | list[SamplingSteps] = 10
    """The Euler steps per stage for the later units."""
    guidance: NonNegativeFloat = 7.0
    """The classifier-free guidance scale for the first unit."""
    later_guidance: NonNegativeFloat | None = None
    """The guidance scale for the later units. By default 5, or 4 if `image` is given."""

    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> Sampler:
        from runner.recipes.pyramid.sampler import PyramidFlowSampler

        return PyramidFlowSampler(self, manifest, assets, device)

    def check_run(self, manifest: Manifest) -> ConfigErrors:
        model, objective = manifest.model, manifest.objective
        if not (isinstance(model, PyramidModel) and isinstance(objective, PyramidObjective)):
            yield "type", f'"{self.type}" samples from Pyramid Flow, not from a "{model.type}" model.'
            return
        yield from self.shape_errors(model, objective.latent_multiple)
        for key, steps in (("steps", self.steps), ("later_steps", self.later_steps)):
            if isinstance(steps, list) and len(steps) != len(objective.shares):
                yield key, f"has {len(steps)} entries, but there are {len(objective.shares)} stages."
        if objective.temporal is None:
            if self.image:
                yield "image", "needs a model that was trained with [objective.temporal]."
        elif self.frames and (self.frames - 1) % (unit := objective.temporal.unit_frames * model.vae.temporal_factor):
            yield "frames", f"found {self.frames}; after the first frame this model generates {unit} at a time."
