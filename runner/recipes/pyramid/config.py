"""`[model]`: the miniFLUX and the SD3-based variant. The defaults are the published settings."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from runner.diffusion.config import Frames, Rotary, Steps, VideoModel, VideoSampler, rotary_conflicts
from runner.diffusion.encoders.config import Subfolder
from runner.plugin import (
    Buckets,
    Column,
    ConfigErrors,
    DataSource,
    Depth,
    NonNegativeFloat,
    ObjectiveSpec,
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

    from runner.plugin import Assets, DataModule, Manifest, MicroBatch, Objective, Sampler, WeightSource


PATCH = 2

Shifts = Annotated[list[float], Field(min_length=2, max_length=2)]
Scales = Annotated[list[PositiveFloat], Field(min_length=2, max_length=2)]
_FOR_IMAGES = 'For images, set model.reads = "image" and model.pixel_frames = 1, and remove [objective.temporal].'


class PyramidModel(VideoModel):
    default_sampler = "pyramid_staged"
    export_formats = ("diffusers", "original")

    head_size: PositiveInt = 64
    subfolder: Subfolder = "diffusion_transformer_384p"
    pixel_frames: Trajectory[Frames] = 121
    reads: Trajectory[Literal["video", "image", "latent"]] = "video"
    stored_text: Trajectory[bool] = False
    """Take a row's text features from its column `text_fea`, where it has one."""
    causal: Trajectory[bool] = True
    """Whether no token sees a later frame."""
    latent_shift: Shifts
    """A raw latent z becomes (z - shift) / scale: with the first of each in frame 0, and the second after it."""
    latent_scale: Scales

    def usual_buckets(self) -> Buckets:
        return Buckets(sizes=[[512, 512], [384, 640], [640, 384]] if self.reads == "image" else [[640, 384]])

    def columns(self) -> dict[str, Column]:
        advice = _FOR_IMAGES if self.reads == "video" else ""
        raw = Column("file_name", self.reads, other_media=advice) if self.reads != "latent" else None
        media = raw or Column("latent", "array")
        columns = {self.reads: media, "text": Column("text")}
        if self.reads == "video":
            columns["indices"] = Column("frame_indices", required=False, many=True)
        return columns | ({"text_fea": Column("text_fea", "array", required=False)} if self.stored_text else {})

    def data_module(self, data: DataSource, assets: Assets, device: torch.device) -> DataModule:
        from runner.recipes.pyramid.data import ClipEncoder

        return ClipEncoder(self, data.buckets, assets, device)

    def largest_sample(self, data: DataSource) -> Any:
        from runner.recipes.pyramid.data import blank_clip

        return blank_clip(self, self.largest_latent(data.buckets))

    def import_weights(self, weights: WeightSource, manifest: Manifest) -> WeightSource:
        """The original's training checkpoints hold the transformer under "dit."."""
        from runner.hub.folders import with_our_names
        from runner.hub.weights import state_dict_in
        from runner.plugin import RenamedWeights

        stored = state_dict_in(weights, "model", [])
        return with_our_names(
            RenamedWeights(stored, {key.removeprefix("dit."): key for key in stored.meta_tensors}), self.renamed
        )

    def check_inputs(self, manifest: Manifest) -> ConfigErrors:
        if self.text.needs_picture:
            yield "text.type", f'"{self.text.type}" reads a picture with each caption, and this model has none.'
        if self.reads == "image" and self.pixel_frames != 1:
            yield "pixel_frames", f'found {self.pixel_frames}; with reads = "image" it is 1.'


class MiniFlux(PyramidModel):
    class_name = "PyramidFluxTransformer"

    heads: PositiveInt = 30
    blocks: Depth = 8
    single_blocks: Annotated[int, Field(ge=0, le=4096)] = 16
    rotary: Rotary = Field(default_factory=lambda: [16, 24, 24])
    latent_shift: Shifts = Field(default_factory=lambda: [-0.04, -0.2343])
    latent_scale: Scales = Field(default_factory=lambda: [1.8726, 3.0986])

    def config(self) -> dict[str, Any]:
        return {
            "patch_size": 1,
            "in_channels": PATCH**2 * self.vae.geometry[0],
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
        yield from rotary_conflicts(self.rotary, self.head_size)


class MMDiT(PyramidModel):
    class_name = "PyramidDiffusionMMDiT"
    renamed: ClassVar[dict[str, str]] = {"norm_added_q": "norm_add_q", "norm_added_k": "norm_add_k"}

    heads: PositiveInt = 24
    blocks: Depth = 24
    sample_size: Annotated[int, Field(ge=2, le=4096)] = 128
    table_size: Annotated[int, Field(ge=1, le=512)] = 192
    """The side of the position table, and so the most patches along a frame's side."""
    latent_shift: Shifts = Field(default_factory=lambda: [0.1490, -0.2343])
    latent_scale: Scales = Field(default_factory=lambda: [1.8415, 3.0986])

    def config(self) -> dict[str, Any]:
        return {
            "sample_size": self.sample_size,
            "patch_size": PATCH,
            "in_channels": self.vae.geometry[0],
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
        # Without this key the original raises an error.
        return super().exported_config() | {"pos_embed_type": "sincos"}

    def build(self) -> torch.nn.Module:
        from runner.recipes.pyramid.model import SD3

        return SD3(self.config(), causal=self.causal)

    def size_conflicts(self, key: str, size: tuple[int, ...], cells: int) -> ConfigErrors:
        yield from super().size_conflicts(key, size, cells)
        if max(size) > (most := self.table_size * PATCH * self.vae.geometry[1]):
            yield key, f"gives a side of {max(size)} pixels; model.table_size = {self.table_size} covers {most}."

    def check_head_size(self, manifest: Manifest) -> ConfigErrors:
        if self.head_size % 4:
            yield "head_size", f"found {self.head_size}; expected a multiple of 4."


def pyramid_model(manifest: Manifest) -> PyramidModel:
    return model_of(manifest, PyramidModel)


class Temporal(Spec):
    """Train one unit of frames at a time, on the earlier ones. The sync group's size is `data.repeat`."""

    unit_frames: PositiveInt = 1
    """In latent frames. Frame 0 is a unit by itself."""
    corruption: Proportion = 1 / 3
    """The most noise in the history."""
    rounds: PositiveInt = 1
    """A step's samples are cut into so many parts, each of which goes on to the next units."""

    def units(self, latent_frames: int) -> int:
        return 1 + (latent_frames - 1) // self.unit_frames

    def unit_counts(self, units: int, group: int, member: int, turn: int) -> tuple[int, int, int]:
        """For each stage, the unit that a group's member trains at a turn. Turns count from 1."""
        place = member + 1 + group * (turn % (units // group))
        return units + 1 - place, units + 1 - place, place


class PyramidObjective(ObjectiveSpec):
    boundaries: Annotated[list[Proportion], Field(min_length=2, max_length=7)] = Field(
        default_factory=lambda: [0, 1 / 3, 2 / 3, 1]
    )
    shares: list[Annotated[int, Field(ge=1, le=64)]] = Field(default_factory=lambda: [1, 2, 1])
    """How many of the samples each stage gets."""
    shift: PositiveFloat = 1.0
    gamma: Annotated[float, Field(gt=0, le=1 / 3)] = 1 / 3
    drop_text: Proportion = 0.1
    temporal: Temporal | None = None

    @property
    def cells(self) -> int:
        """What a latent's sides are multiples of, so that the coarsest stage has whole patches."""
        return 2 ** (len(self.boundaries) - 1)

    def build(self, manifest: Manifest) -> Objective[Any]:
        from runner.recipes.pyramid.objective import StagedFlow

        return StagedFlow(self, manifest)

    def largest_micro_batch(self, manifest: Manifest) -> MicroBatch:
        from runner.plugin import MicroBatch
        from runner.recipes.pyramid.objective import StagedFlow

        train, objective = manifest.train, StagedFlow(self, manifest)
        steps, starts = pyramid_model(manifest).latent_frames, range(0, train.global_batch, train.micro_batch)
        micro_batches = (
            MicroBatch(step, steps, 0, range(at, at + train.micro_batch)) for step in range(steps) for at in starts
        )
        return max(
            micro_batches, key=lambda micro_batch: objective.unit_counts(micro_batch)[-1] if self.temporal else 0
        )

    def check_model(self, manifest: Manifest) -> ConfigErrors:
        if isinstance(manifest.model, PyramidModel):
            yield from manifest.model.bucket_conflicts(manifest.data.buckets, self.cells)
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
            yield "boundaries", "must make three stages, for which alone the temporal pyramid is defined."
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
    steps: Steps | list[Steps] = 20
    """For the first unit: in every stage, or in each."""
    later_steps: Steps | list[Steps] = 10
    guidance: NonNegativeFloat = 7.0
    later_guidance: NonNegativeFloat | None = None
    """Unless given, 5, or 4 after an image."""

    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> Sampler:
        from runner.recipes.pyramid.sampler import Generator

        return Generator(self, manifest, assets, device)

    def check_run(self, manifest: Manifest) -> ConfigErrors:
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
