"""`[model.picture]`: what makes the IP-Adapter's vector of a view's first frame."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from runner.diffusion.config import ORIGINS
from runner.diffusion.encoders.config import PretrainedSpec, PromptEncoderSpec, Subfolder, VaeSpec
from runner.plugin import (
    Column,
    Component,
    ConfigErrors,
    DataSource,
    Depth,
    Initializer,
    LegacyDefault,
    ModelSpec,
    NameOrUri,
    NonNegativeFloat,
    ObjectiveSpec,
    Pixels,
    PositiveInt,
    Proportion,
    SamplerSpec,
    Spec,
    Trajectory,
    Uri,
    model_of,
    stage_conflicts,
    wrong_model,
)

if TYPE_CHECKING:
    import torch

    from runner.plugin import Assets, DataModule, Location, Manifest, Objective, PinnedRevisions, Sampler, WeightSource
    from runner.recipes.multiview.image_encoders import ImageEncoder


class ImageEncoderSpec(Component):
    kind: ClassVar[str] = "picture_encoder"

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def build(self, revisions: PinnedRevisions, device: torch.device) -> ImageEncoder: ...


class Colours(ImageEncoderSpec):
    """No weights: the mean colours of `detail` by `detail` squares."""

    detail: Annotated[int, Field(ge=1, le=16)] = 2

    @property
    def size(self) -> int:
        return 3 * self.detail**2

    def build(self, revisions: PinnedRevisions, device: torch.device) -> ImageEncoder:
        from runner.recipes.multiview.image_encoders import MeanColours

        return MeanColours(self)


class CLIPVision(ImageEncoderSpec, PretrainedSpec):
    subfolder: Subfolder = "models/image_encoder"
    width: PositiveInt = 1024

    @property
    def size(self) -> int:
        return self.width

    def build(self, revisions: PinnedRevisions, device: torch.device) -> ImageEncoder:
        from runner.recipes.multiview.image_encoders import ClipEmbedding

        return ClipEmbedding(self, revisions, device)


MOST_FRAMES = 32
"""The length of the motion modules' position table."""

Code = Literal["sinusoid", "learned", "none"]


class Part(Spec):
    """Where a part's weights come from. Without `pretrained` they start fresh."""

    pretrained: NameOrUri | None = None
    revision: str | None = None

    def check_revision(self, manifest: Manifest) -> ConfigErrors:
        if self.revision and not self.pretrained:
            yield "revision", "would do nothing without pretrained."


class Motion(Part):
    heads: PositiveInt = 8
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

    def check_branches(self, manifest: Manifest) -> ConfigErrors:
        for key, usual in (("grid_code", "sinusoid"), ("view_code", "none")):
            if not self.spatial and getattr(self, key) not in (usual, "none"):
                yield key, "would do nothing without the spatial branch."


class IpAdapter(Part):
    file: Subfolder = "models/ip-adapter_sd15.bin"
    tokens: PositiveInt = 4


class MultiViewModel(ModelSpec, Part):
    default_sampler = "multiview_ddim"
    default_attention = "cudnn"
    blocks_use_autocast = True
    export_formats = ("original",)

    subfolder: Subfolder = "unet"
    widths: Annotated[list[PositiveInt], Field(min_length=2, max_length=8)] = Field(
        default_factory=lambda: [320, 640, 1280, 1280]
    )
    """Of the levels. All but the last have spatial attention."""
    layers: Depth = 2
    heads: PositiveInt = 8
    norm_groups: PositiveInt = 32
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
    picture: ImageEncoderSpec

    @property
    def stride(self) -> int:
        return self.source_frames // self.frames

    @property
    def grid(self) -> tuple[int, int]:
        """The latents' height and width."""
        space = self.vae.geometry[1]
        return self.size[1] // space, self.size[0] // space

    def build(self) -> torch.nn.Module:
        from runner.recipes.multiview.model import UNet

        return UNet(self)

    def repeated_blocks(self, network: Any) -> list[torch.nn.Module]:
        levels = (*network.down_blocks, network.mid_block, *network.up_blocks)
        kinds = ("resnets", "attentions", "motion_modules")
        return [block for level in levels for kind in kinds for block in getattr(level, kind, ())]

    def initializer(self) -> Initializer:
        from runner.recipes.multiview.model import initialize

        return initialize

    def columns(self) -> dict[str, Column]:
        return {
            "views": Column("data_path", "video", many=True),
            "text": Column("text_prompt"),
            "elevation": Column("angle.elv"),
            "azimuth": Column("angle.azi_start"),
        }

    def data_module(self, data: DataSource, assets: Assets, device: torch.device) -> DataModule:
        from runner.recipes.multiview.data import ClipEncoder

        return ClipEncoder(self, assets, device)

    def largest_sample(self, data: DataSource) -> Any:
        from runner.recipes.multiview.data import blank_clip

        return blank_clip(self)

    def pretrained_weights(self, revisions: PinnedRevisions) -> WeightSource | None:
        from runner.recipes.multiview.convert import read_parts

        return read_parts(self, revisions)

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

    def import_weights(self, weights: WeightSource, manifest: Manifest) -> WeightSource:
        from runner.hub.weights import state_dict_in

        return state_dict_in(weights, "state_dict", ["*_embed.pe"])

    def export(self, layout: str, weights: WeightSource, manifest: Manifest, out: Location) -> None:
        from runner.recipes.multiview.convert import write_checkpoint

        write_checkpoint(weights, self, manifest, out)

    def conflicts_with_parent(self, parent: ModelSpec) -> ConfigErrors:
        yield from stage_conflicts(
            self, parent, (*ORIGINS, "views", "frames", "source_frames", "size", "file", "max_tokens")
        )

    def check_sizes(self, manifest: Manifest) -> ConfigErrors:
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

    def check_frames(self, manifest: Manifest) -> ConfigErrors:
        if self.source_frames < self.frames:
            yield "source_frames", f"found {self.source_frames}, which is fewer than model.frames = {self.frames}."

    def check_encoders(self, manifest: Manifest) -> ConfigErrors:
        if self.vae.geometry[2] != 1:
            yield (
                "vae.type",
                f'this "{self.vae.type}" VAE merges frames. Use one that codes each by itself, as "image".',
            )
        if self.text.type == "clip" or self.text.needs_picture:
            yield "text.type", f'found "{self.text.type}". Stable Diffusion is trained on "clip_padded".'


class Diffusion(ObjectiveSpec):
    drop_text: Proportion = 0.1

    def build(self, manifest: Manifest) -> Objective[Any]:
        from runner.recipes.multiview.objective import Denoising

        return Denoising(self, multiview_model(manifest))

    def check_model(self, manifest: Manifest) -> ConfigErrors:
        yield from wrong_model(self, manifest, MultiViewModel, '"multiview_unet"')


Name = Annotated[str, Field(pattern=r"^[^/\\]*$")]


class DdimSampler(SamplerSpec):
    per_prompt: ClassVar[dict[str, str]] = {"names": "name"}

    stills: Uri | None = None
    """A folder with each view's first frame: 0.png, 1.png and so on."""
    name: Name = ""
    """With one, the stills are NAME_0.png and so on."""
    names: Annotated[list[Name], LegacyDefault([])] = Field(default_factory=list)
    """A name for each prompt."""
    elevation: Annotated[float, Field(gt=-90, lt=90)] | None = None
    """In degrees. Unless given, that of the data where the stills come from there, and else 15."""
    azimuth: float | None = None
    """Of the first view. Likewise the data's, or 0."""
    steps: Annotated[int, Field(ge=1, le=500)] = 25
    guidance: NonNegativeFloat = 7.5
    passes: Annotated[int, Field(ge=1, le=100)] = 1
    """FreeInit: each later pass starts from the low frequencies of the one before."""
    fps: Annotated[float, Field(ge=0.1, le=240)] = 8.0
    format: Annotated[Literal["mp4", "gif"], LegacyDefault("mp4")] = "mp4"
    """The original's tools take a GIF."""

    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> Sampler:
        from runner.recipes.multiview.sampler import Animator

        return Animator(self, multiview_model(manifest), assets, device)

    def check_inputs(self, manifest: Manifest) -> ConfigErrors:
        yield from wrong_model(self, manifest, MultiViewModel, '"multiview_unet"')
        if (self.prompts or self.name) and not self.stills:
            yield "stills", "is missing. Prompts need a first frame for each view, as with --input stills=FOLDER."


def multiview_model(manifest: Manifest) -> MultiViewModel:
    return model_of(manifest, MultiViewModel)
