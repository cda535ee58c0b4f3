"""`[model]`. The defaults are the published settings."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from runner.manifest.kinds import Column, Initializer, ModelSpec
from runner.manifest.rules import stage_conflicts
from runner.manifest.sources import Pixels, SourceSpec
from runner.manifest.spec import Conflicts, Count, Depth, NameOrUri, Spec, Trajectory
from runner.recipes.multiview.picture_specs import PictureEncoderSpec
from runner.vision.encoder_specs import PromptEncoderSpec, Subfolder, VaeSpec
from runner.vision.model_spec import ORIGINS

if TYPE_CHECKING:
    import torch

    from runner.data.interfaces import Assets, RowEncoder
    from runner.data.pretrained import Pins
    from runner.manifest.schema import Manifest
    from runner.storage import Location
    from runner.train.weights.sources import Source

MOST_FRAMES = 32
"""The length of the motion modules' position table."""

Code = Literal["sinusoid", "learned", "none"]


class Part(Spec):
    """Where a part's weights come from. Without `pretrained` they start fresh."""

    pretrained: NameOrUri | None = None
    revision: str | None = None

    def check_revision(self, manifest: Manifest) -> Conflicts:
        if self.revision and not self.pretrained:
            yield "revision", "would do nothing without pretrained."


class Motion(Part):
    heads: Count = 8
    spatial: bool = True
    """The branch over all views of one instant."""
    grid_code: Code = "sinusoid"
    view_code: Code = "none"
    first_frame: bool = False
    """The branch in which each view attends to its frame 0."""
    blend: bool = True
    """Mix the branches by learned weights. Otherwise they add up, and the new ones start at zero."""

    @property
    def has_codes(self) -> bool:
        """Without any, the further branches see the code of the frame, as the one along the frames does."""
        return self.spatial and (self.grid_code, self.view_code) != ("none", "none")

    def check_branches(self, manifest: Manifest) -> Conflicts:
        for key, usual in (("grid_code", "sinusoid"), ("view_code", "none")):
            if not self.spatial and getattr(self, key) not in (usual, "none"):
                yield key, "would do nothing without the spatial branch."


class IpAdapter(Part):
    file: Subfolder = "models/ip-adapter_sd15.bin"
    tokens: Count = 4


class MultiViewModel(ModelSpec, Part):
    default_sampler = "multiview_ddim"
    default_attention = "cudnn"
    blocks_use_autocast = True
    export_formats = ("original",)

    subfolder: Subfolder = "unet"
    widths: Annotated[list[Count], Field(min_length=2, max_length=8)] = Field(
        default_factory=lambda: [320, 640, 1280, 1280]
    )
    """Of the levels. All but the last have spatial attention."""
    layers: Depth = 2
    heads: Count = 8
    norm_groups: Count = 32
    views: Annotated[int, Field(ge=1, le=64)] = 4
    frames: Annotated[int, Field(ge=2, le=MOST_FRAMES)] = 16
    source_frames: Trajectory[Annotated[int, Field(ge=2, le=4096)]] = 48
    """Of each video. A sample takes evenly spaced ones, from a random start."""
    size: Annotated[list[Pixels], Field(min_length=2, max_length=2)] = Field(default_factory=lambda: [256, 256])
    """[width, height], to which every frame is stretched."""
    first_frame_attention: bool = True
    first_frame_time_zero: bool = False
    """Tell frame 0, which is clean, the timestep 0."""
    prediction: Literal["epsilon", "v"] = "epsilon"
    motion: Motion = Field(default_factory=Motion)
    ip_adapter: IpAdapter = Field(default_factory=IpAdapter)
    vae: VaeSpec
    text: PromptEncoderSpec
    picture: PictureEncoderSpec

    @property
    def stride(self) -> int:
        return self.source_frames // self.frames

    @property
    def grid(self) -> tuple[int, int]:
        """The latents' height and width."""
        space = self.vae.geometry[1]
        return self.size[1] // space, self.size[0] // space

    def build(self) -> torch.nn.Module:
        from runner.recipes.multiview.unet import UNet

        return UNet(self)

    def repeated_blocks(self, network: Any) -> list[torch.nn.Module]:
        levels = (*network.down_blocks, network.mid_block, *network.up_blocks)
        kinds = ("resnets", "attentions", "motion_modules")
        return [block for level in levels for kind in kinds for block in getattr(level, kind, ())]

    def initializer(self) -> Initializer:
        from runner.recipes.multiview.unet import initialize

        return initialize

    def columns(self) -> dict[str, Column]:
        return {
            "views": Column("data_path", "video", many=True),
            "text": Column("text_prompt"),
            "elevation": Column("angle.elv"),
            "azimuth": Column("angle.azi_start"),
        }

    def row_encoder(self, data: SourceSpec, assets: Assets, device: torch.device) -> RowEncoder:
        from runner.recipes.multiview.dataset import ClipEncoder

        return ClipEncoder(self, assets, device)

    def largest_sample(self, data: SourceSpec) -> Any:
        from runner.recipes.multiview.dataset import blank_clip

        return blank_clip(self)

    def pretrained_weights(self, pins: Pins) -> Source | None:
        from runner.recipes.multiview.published import read_parts

        return read_parts(self, pins)

    @property
    def is_pretrained(self) -> bool:
        return self.pretrained is not None

    def added_to_pretrained(self) -> list[str]:
        adapter, motion = ["encoder_hid_proj.*", "*_ip.*"], ["*.motion_modules.*"]
        if self.pretrained is None:
            return ["*"]
        patterns = ["*.to_out_i2v.*", "*.motion_modules.*.processor.*"]
        return [
            *patterns,
            *([] if self.motion.pretrained else motion),
            *([] if self.ip_adapter.pretrained else adapter),
        ]

    def imported(self, weights: Source, manifest: Manifest) -> Source:
        from runner.train.weights.sources import state_dict_in

        return state_dict_in(weights, "state_dict", ["*_embed.pe"])

    def export(self, layout: str, weights: Source, manifest: Manifest, out: Location) -> None:
        from runner.recipes.multiview.published import write_checkpoint

        write_checkpoint(weights, self, manifest, out)

    def conflicts_with_parent(self, parent: ModelSpec) -> Conflicts:
        yield from stage_conflicts(
            self, parent, (*ORIGINS, "views", "frames", "source_frames", "size", "file", "max_tokens")
        )

    def check_sizes(self, manifest: Manifest) -> Conflicts:
        for key, count in (
            ("heads", self.heads),
            ("motion.heads", self.motion.heads),
            ("norm_groups", self.norm_groups),
        ):
            if any(width % count for width in self.widths):
                yield key, f"found {count}, which does not divide all of model.widths = {self.widths}."
        if any(width % 4 for width in self.widths):
            yield "widths", f"found {self.widths}; expected multiples of 4."
        if any(side % (unit := self.vae.geometry[1] << len(self.widths) - 1) for side in self.size):
            yield "size", f"found {self.size}; this model takes multiples of {unit}."

    def check_frames(self, manifest: Manifest) -> Conflicts:
        if self.source_frames < self.frames:
            yield "source_frames", f"found {self.source_frames}, which is fewer than model.frames = {self.frames}."

    def check_encoders(self, manifest: Manifest) -> Conflicts:
        if self.vae.geometry[2] != 1:
            yield (
                "vae.type",
                f'this "{self.vae.type}" VAE merges frames. Use one that codes each by itself, as "image".',
            )
        if self.text.type == "clip" or self.text.needs_picture:
            yield "text.type", f'found "{self.text.type}". Stable Diffusion is trained on "clip_padded".'
