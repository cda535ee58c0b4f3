"""`[model]`: the miniFLUX and the SD3-based variant. The defaults are the published settings."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from runner.manifest.kinds import Column
from runner.manifest.rules import model_of
from runner.manifest.sources import Buckets, SourceSpec
from runner.manifest.spec import Conflicts, Count, Depth, Positive, Trajectory
from runner.vision.encoder_specs import Subfolder
from runner.vision.model_spec import Frames, Rotary, VideoModel, rotary_conflicts

if TYPE_CHECKING:
    import torch

    from runner.data.interfaces import Assets, RowEncoder
    from runner.manifest.schema import Manifest
    from runner.train.weights.sources import Source

PATCH = 2

Shifts = Annotated[list[float], Field(min_length=2, max_length=2)]
Scales = Annotated[list[Positive], Field(min_length=2, max_length=2)]
_FOR_IMAGES = 'For images, set model.reads = "image" and model.pixel_frames = 1, and remove [objective.temporal].'


class PyramidModel(VideoModel):
    default_sampler = "pyramid_staged"
    export_formats = ("diffusers", "original")

    head_size: Count = 64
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

    def row_encoder(self, data: SourceSpec, assets: Assets, device: torch.device) -> RowEncoder:
        from runner.recipes.pyramid.dataset import ClipEncoder

        return ClipEncoder(self, data.buckets, assets, device)

    def largest_sample(self, data: SourceSpec) -> Any:
        from runner.recipes.pyramid.dataset import blank_clip

        return blank_clip(self, self.largest_latent(data.buckets))

    def imported(self, weights: Source, manifest: Manifest) -> Source:
        """The original's training checkpoints hold the transformer under "dit."."""
        from runner.train.weights.sources import Renamed, state_dict_in
        from runner.vision.folders import with_our_names

        stored = state_dict_in(weights, "model", [])
        return with_our_names(Renamed(stored, {key.removeprefix("dit."): key for key in stored.outlines}), self.renamed)

    def check_inputs(self, manifest: Manifest) -> Conflicts:
        if self.text.needs_picture:
            yield "text.type", f'"{self.text.type}" reads a picture with each caption, and this model has none.'
        if self.reads == "image" and self.pixel_frames != 1:
            yield "pixel_frames", f'found {self.pixel_frames}; with reads = "image" it is 1.'


class MiniFlux(PyramidModel):
    class_name = "PyramidFluxTransformer"

    heads: Count = 30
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
        from runner.recipes.pyramid.networks import Flux

        return Flux(self.config(), causal=self.causal)

    def check_rotary(self, manifest: Manifest) -> Conflicts:
        yield from rotary_conflicts(self.rotary, self.head_size)


class MMDiT(PyramidModel):
    class_name = "PyramidDiffusionMMDiT"
    renamed: ClassVar[dict[str, str]] = {"norm_added_q": "norm_add_q", "norm_added_k": "norm_add_k"}

    heads: Count = 24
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
        from runner.recipes.pyramid.networks import SD3

        return SD3(self.config(), causal=self.causal)

    def size_conflicts(self, key: str, size: tuple[int, ...], cells: int) -> Conflicts:
        yield from super().size_conflicts(key, size, cells)
        if max(size) > (most := self.table_size * PATCH * self.vae.geometry[1]):
            yield key, f"gives a side of {max(size)} pixels; model.table_size = {self.table_size} covers {most}."

    def check_head_size(self, manifest: Manifest) -> Conflicts:
        if self.head_size % 4:
            yield "head_size", f"found {self.head_size}; expected a multiple of 4."


def pyramid_model(manifest: Manifest) -> PyramidModel:
    return model_of(manifest, PyramidModel)
