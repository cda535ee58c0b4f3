"""The multi-view recipe's `[model]`, `[objective]` and `[sample]` tables. The defaults are Animate3D's settings."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from runner.diffusion.config import WEIGHT_SOURCE_KEYS, OptionalPretrained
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
    NonNegativeFloat,
    ObjectiveSpec,
    Pixels,
    PositiveInt,
    Proportion,
    SamplerSpec,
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
    """The frozen encoder that gives the IP-Adapter an embedding of each view's first frame."""

    kind: ClassVar[str] = "picture_encoder"

    @property
    @abstractmethod
    def size(self) -> int:
        """The dimension of the embedding."""

    @abstractmethod
    def build(self, revisions: PinnedRevisions, device: torch.device) -> ImageEncoder:
        """Return the encoder. It should load its weights only on first use."""


class Colours(ImageEncoderSpec):
    """The mean colors of a grid of squares. It has no weights, which suits demos and tests."""

    detail: Annotated[int, Field(ge=1, le=16)] = 2
    """The grid has `detail` by `detail` squares."""

    @property
    def size(self) -> int:
        return 3 * self.detail**2

    def build(self, revisions: PinnedRevisions, device: torch.device) -> ImageEncoder:
        from runner.recipes.multiview.image_encoders import MeanColorEncoder

        return MeanColorEncoder(self)


class CLIPVision(ImageEncoderSpec, PretrainedSpec):
    """CLIP's projected image embedding."""

    subfolder: Subfolder = "models/image_encoder"
    """The folder within `pretrained` that holds the vision model."""
    width: PositiveInt = 1024
    """The dimension of the embedding. It must match the weights."""

    @property
    def size(self) -> int:
        return self.width

    def build(self, revisions: PinnedRevisions, device: torch.device) -> ImageEncoder:
        from runner.recipes.multiview.image_encoders import CLIPImageEncoder

        return CLIPImageEncoder(self, revisions, device)


MOST_FRAMES = 32
"""The length of the motion modules' position encoding."""

PositionEncoding = Literal["sinusoid", "learned", "none"]


class Motion(OptionalPretrained):
    """The motion modules. Each has temporal attention, and optionally two more attention branches."""

    heads: PositiveInt = 8
    """The number of attention heads in the motion modules."""
    spatial: bool = True
    """Add the spatial branch, which attends over all views at one point in time."""
    grid_code: PositionEncoding = "sinusoid"
    """The spatial branch's encoding of a token's row and column."""
    view_code: PositionEncoding = "none"
    """The spatial branch's encoding of a token's view."""
    first_frame: bool = False
    """Add the branch in which each view attends to its own frame 0."""
    blend: bool = True
    """Mix the branches with learned weights. Otherwise they are summed, and the added ones are initialized to zero."""

    @property
    def has_codes(self) -> bool:
        """Whether the spatial branch has position encodings.

        If not, the added branches are given the temporal branch's input, with its frame encoding.
        """
        return self.spatial and (self.grid_code, self.view_code) != ("none", "none")

    def check_branches(self, manifest: Manifest) -> ConfigErrors:
        for key, default in (("grid_code", "sinusoid"), ("view_code", "none")):
            if not self.spatial and getattr(self, key) not in (default, "none"):
                yield key, "would do nothing without the spatial branch."


class IpAdapter(OptionalPretrained):
    """The IP-Adapter, which conditions each view on the image embedding of its first frame."""

    file: Subfolder = "models/ip-adapter_sd15.bin"
    """The adapter's file within `pretrained`."""
    tokens: PositiveInt = 4
    """The number of tokens that an image embedding is projected to."""


class MultiViewModel(OptionalPretrained, ModelSpec):
    """Animate3D's UNet: Stable Diffusion with multi-view attention, motion modules and an IP-Adapter."""

    default_sampler = "multiview_ddim"
    default_attention = "cudnn"
    static_shapes = True
    blocks_use_autocast = True
    export_formats = ("original",)

    subfolder: Subfolder = "unet"
    """The folder within `pretrained` that holds the 2D UNet."""
    widths: Annotated[list[PositiveInt], Field(min_length=2, max_length=8)] = Field(
        default_factory=lambda: [320, 640, 1280, 1280]
    )
    """The number of channels at each resolution level. All levels but the last have spatial attention."""
    layers: Depth = 2
    """The number of residual layers in each down block."""
    heads: PositiveInt = 8
    """The number of heads of the spatial attention."""
    norm_groups: PositiveInt = 32
    """The number of groups in each group normalization."""
    views: Annotated[int, Field(ge=1, le=64)] = 4
    """The number of camera views of each clip."""
    frames: Annotated[int, Field(ge=2, le=MOST_FRAMES)] = 16
    """The number of frames in a training sample and in a generated clip."""
    source_frames: Trajectory[Annotated[int, Field(ge=2, le=4096)]] = 48
    """How many of each video's first frames are used. A sample takes evenly spaced ones, from a random start."""
    size: Annotated[list[Pixels], Field(min_length=2, max_length=2)] = Field(default_factory=lambda: [256, 256])
    """[width, height] in pixels. Every frame is stretched to it."""
    first_frame_attention: bool = True
    """Add a branch to the multi-view attention that attends to frame 0."""
    first_frame_time_zero: bool = False
    """Give frame 0, which is never noised, the timestep 0 instead of the clip's."""
    prediction: Literal["epsilon", "v"] = "epsilon"
    """What the network predicts: the noise, or v."""
    motion: Motion = Field(default_factory=Motion)
    ip_adapter: IpAdapter = Field(default_factory=IpAdapter)
    vae: VaeSpec
    text: PromptEncoderSpec
    picture: ImageEncoderSpec

    @property
    def stride(self) -> int:
        """The distance between a sample's frames in the video, and so the number of possible starts."""
        return self.source_frames // self.frames

    @property
    def grid(self) -> tuple[int, int]:
        """The latents' height and width."""
        factor = self.vae.spatial_factor
        return self.size[1] // factor, self.size[0] // factor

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
        from runner.recipes.multiview.data import MultiViewDataModule

        return MultiViewDataModule(self, assets, device)

    def largest_sample(self, data: DataSource) -> Any:
        from runner.recipes.multiview.data import dummy_clip

        return dummy_clip(self)

    def pretrained_weights(self, revisions: PinnedRevisions) -> WeightSource | None:
        from runner.recipes.multiview.convert import read_pretrained_parts

        return read_pretrained_parts(self, revisions)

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
            self, parent, (*WEIGHT_SOURCE_KEYS, "views", "frames", "source_frames", "size", "file", "max_tokens")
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
        if any(side % (multiple := self.vae.spatial_factor << (len(self.widths) - 1)) for side in self.size):
            yield "size", f"found {self.size}; this model takes multiples of {multiple}."

    def check_frames(self, manifest: Manifest) -> ConfigErrors:
        if self.source_frames < self.frames:
            yield "source_frames", f"found {self.source_frames}, which is fewer than model.frames = {self.frames}."

    def check_encoders(self, manifest: Manifest) -> ConfigErrors:
        if self.vae.temporal_factor != 1:
            yield (
                "vae.type",
                f'this "{self.vae.type}" VAE merges frames. Use one that encodes each by itself, such as "image".',
            )
        if self.text.type == "clip" or self.text.needs_image:
            yield "text.type", f'found "{self.text.type}". Stable Diffusion is trained on "clip_padded".'


class Diffusion(ObjectiveSpec):
    """The DDPM loss on all frames but the first, with uniformly drawn timesteps."""

    drop_text: Proportion = 0.1
    """The probability of replacing a sample's caption with the empty one."""

    def build(self, manifest: Manifest) -> Objective[Any]:
        from runner.recipes.multiview.objective import MultiViewObjective

        return MultiViewObjective(self, multiview_model(manifest))

    def check_model(self, manifest: Manifest) -> ConfigErrors:
        yield from wrong_model(self, manifest, MultiViewModel, '"multiview_unet"')


FileStem = Annotated[str, Field(pattern=r"^[^/\\]*$")]


class DdimSampler(SamplerSpec):
    """DDIM sampling from one first frame for each view."""

    per_prompt: ClassVar[dict[str, str]] = {"names": "name"}

    stills: Uri | None = None
    """A folder with each view's first frame: 0.png, 1.png and so on."""
    name: FileStem = ""
    """If given, the files in `stills` are NAME_0.png, NAME_1.png and so on."""
    names: Annotated[list[FileStem], LegacyDefault([])] = Field(default_factory=list)
    """One `name` for each prompt."""
    elevation: Annotated[float, Field(gt=-90, lt=90)] | None = None
    """The cameras' elevation in degrees. By default 15, or the row's if the first frames come from the data."""
    azimuth: float | None = None
    """The first view's azimuth in degrees. By default 0, or the row's if the first frames come from the data."""
    steps: Annotated[int, Field(ge=1, le=500)] = 25
    """The number of DDIM steps."""
    guidance: NonNegativeFloat = 7.5
    """The classifier-free guidance scale. At 1 or less, guidance is off."""
    passes: Annotated[int, Field(ge=1, le=100)] = 1
    """The number of FreeInit passes. Each later pass starts from the low frequencies of the previous one's result."""
    fps: Annotated[float, Field(ge=0.1, le=240)] = 8.0
    """The frame rate of the written video."""
    format: Annotated[Literal["mp4", "gif"], LegacyDefault("mp4")] = "mp4"
    """The output's file format. Animate3D's own tools read GIFs."""

    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> Sampler:
        from runner.recipes.multiview.sampler import MultiViewSampler

        return MultiViewSampler(self, multiview_model(manifest), assets, device)

    def check_inputs(self, manifest: Manifest) -> ConfigErrors:
        yield from wrong_model(self, manifest, MultiViewModel, '"multiview_unet"')
        if (self.prompts or self.name) and not self.stills:
            yield "stills", "is missing. Prompts need a first frame for each view, as with --input stills=FOLDER."


def multiview_model(manifest: Manifest) -> MultiViewModel:
    """Return the manifest's `[model]`, with its precise type."""
    return model_of(manifest, MultiViewModel)
