"""Base classes for the `[model]` and `[sample]` tables of text-conditioned video transformers."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import Field

from runner.diffusion.encoders.config import PromptEncoderSpec, Subfolder, VaeSpec
from runner.plugin import (
    ConfigErrors,
    Depth,
    Initializer,
    ModelSpec,
    NameOrUri,
    Pixels,
    PositiveInt,
    SamplerSpec,
    Spec,
    Trajectory,
    Uri,
    heads_conflict,
    stage_conflicts,
    suits_fp8,
)

if TYPE_CHECKING:
    import torch

    from runner.plugin import Buckets, Location, Manifest, PinnedRevisions, SequenceGroup, WeightSource


FrameCount = Annotated[int, Field(ge=1, le=4097)]
SamplingSteps = Annotated[int, Field(ge=2, le=1000)]
RotaryDims = Annotated[list[Annotated[int, Field(ge=2, multiple_of=2)]], Field(min_length=3, max_length=3)]
"""How many of a head's dimensions the rotary embedding gives to time, height and width."""

WEIGHT_SOURCE_KEYS = ("pretrained", "revision", "subfolder", "dtype")
"""The keys that say where weights are loaded from. They may differ between a stage and its `init.from`."""
_MAY_CHANGE_BETWEEN_STAGES = (
    *(*WEIGHT_SOURCE_KEYS, "pixel_frames", "reads", "stored_text", "causal", "max_tokens"),
    *("file", "chunked", "tiled", "encode_window", "decode_window", "encode_tile", "decode_tile"),
)


class OptionalPretrained(Spec):
    """Mixin for a network, or a part of one, that may start from published weights. List it before `ModelSpec`."""

    pretrained: NameOrUri | None = None
    """A Hugging Face Hub name or a local folder. Without it, the weights are randomly initialized."""
    revision: str | None = None
    """A branch, tag or commit of `pretrained`. By default, the newest commit when the run first starts."""

    @property
    def is_pretrained(self) -> bool:
        return self.pretrained is not None

    def check_revision(self, manifest: Manifest) -> ConfigErrors:
        if self.revision and not self.pretrained:
            yield "revision", "would do nothing without pretrained."


class VideoModel(OptionalPretrained, ModelSpec):
    """A diffusion transformer over VAE latents, whose weights are loaded and exported in diffusers' folder layout."""

    buckets_by = ("size", "frames")
    blocks_use_autocast = True
    class_name: ClassVar[str]
    """The `_class_name` of the published config.json."""
    published_names: ClassVar[dict[str, str]] = {}
    """Maps components of our parameter names to those of the published files, where they differ."""

    heads: PositiveInt
    """The number of attention heads."""
    head_size: PositiveInt
    """The dimension of each attention head."""
    blocks: Depth
    """The number of dual-stream blocks, which have separate weights for text and video tokens."""
    subfolder: Subfolder
    """The folder within `pretrained` that holds the transformer."""
    pixel_frames: Trajectory[FrameCount]
    """The maximum clip length, in video frames before the VAE. Longer clips are truncated."""
    vae: VaeSpec
    text: PromptEncoderSpec

    @property
    def latent_frames(self) -> int:
        """The maximum clip length after the VAE."""
        return self.vae.latent_frames(self.pixel_frames)

    @abstractmethod
    def config(self) -> dict[str, Any]:
        """Return the network's sizes under the keys of diffusers' config.json."""

    @abstractmethod
    def default_buckets(self) -> Buckets:
        """Return the buckets to use if `[data.buckets]` gives no sizes."""

    def buckets(self, configured: Buckets) -> Buckets:
        """Return the manifest's buckets, with the model's default sizes if they have none."""
        if configured.all_sizes():
            return configured
        return self.default_buckets().model_copy(update={"frames": configured.frames})

    def largest_latent(self, configured: Buckets) -> tuple[int, int, int, int]:
        """Return the shape [C, T, h, w] of the latents of the largest bucket."""
        channels, spatial_factor, _ = self.vae.geometry
        width, height = max(self.buckets(configured).all_sizes(), key=lambda size: size[0] * size[1])
        frames = max(configured.frames, default=self.pixel_frames)
        return channels, self.vae.latent_frames(frames), height // spatial_factor, width // spatial_factor

    def repeated_blocks(self, network: Any) -> list[torch.nn.Module]:
        return [*network.transformer_blocks, *getattr(network, "single_transformer_blocks", ())]

    def initializer(self) -> Initializer:
        from runner.diffusion.initializer import initialize

        return initialize

    def sequence_conflict(self, size: int) -> str | None:
        return heads_conflict(self.heads, size)

    def split_sequence(self, network: Any, group: SequenceGroup) -> None:
        network.attention.group = group

    def converts_to_fp8(self, name: str, module: torch.nn.Module) -> bool:
        in_block = name.startswith(("transformer_blocks.", "single_transformer_blocks."))
        return in_block and ".norm" not in name and suits_fp8(module)

    def pretrained_weights(self, revisions: PinnedRevisions) -> WeightSource | None:
        if self.pretrained is None:
            return None
        from runner.hub.folders import read_folder, require_config

        folder = revisions.folder(self.pretrained, self.revision, self.subfolder)
        require_config(folder, self.config(), "[model]")
        return read_folder(folder, self.published_names)

    def exported_config(self) -> dict[str, Any]:
        """Return the contents of an export's config.json."""
        return {"_class_name": self.class_name, **self.config()}

    def export(self, layout: str, weights: WeightSource, manifest: Manifest, out: Location) -> None:
        from runner.hub.folders import write_folder

        folder = out / self.subfolder if self.subfolder else out
        write_folder(folder, self.exported_config(), weights, self.published_names)

    def conflicts_with_parent(self, parent: ModelSpec) -> ConfigErrors:
        yield from stage_conflicts(self, parent, _MAY_CHANGE_BETWEEN_STAGES)

    def check_frames(self, manifest: Manifest) -> ConfigErrors:
        counts = [("/data.buckets.frames", count) for count in manifest.data.buckets.frames]
        for key, count in [("pixel_frames", self.pixel_frames), *counts]:
            yield from self.frame_errors(key, count)
            if count > self.pixel_frames:
                yield key, f"found {count}, but clips are truncated to model.pixel_frames = {self.pixel_frames}."

    def frame_errors(self, key: str, count: int) -> ConfigErrors:
        """Report a frame count that the VAE cannot encode."""
        yield from frame_count_errors(key, count, self.vae.temporal_factor)

    def size_errors(self, key: str, size: tuple[int, ...], latent_multiple: int) -> ConfigErrors:
        """Report a size in pixels whose latent height or width is not a multiple of `latent_multiple`."""
        yield from pixel_size_errors(key, size, latent_multiple * self.vae.spatial_factor)

    def bucket_errors(self, configured: Buckets, latent_multiple: int) -> ConfigErrors:
        """Report the first bucket whose size the model cannot take."""
        key = "/data.buckets.base" if configured.base else "/data.buckets.sizes"
        sizes = self.buckets(configured).all_sizes()
        yield from [error for size in sizes for error in self.size_errors(key, size, latent_multiple)][:1]


def frame_count_errors(key: str, count: int, temporal_factor: int) -> ConfigErrors:
    """Report a frame count that a causal video VAE with this temporal downsampling factor cannot encode."""
    if extra := (count - 1) % temporal_factor:
        nearest = f"{count - extra} or {count - extra + temporal_factor}"
        yield key, f"found {count}; this VAE takes one frame plus a multiple of {temporal_factor}, such as {nearest}."


def pixel_size_errors(key: str, size: Sequence[int], multiple: int) -> ConfigErrors:
    """Report a width and height that are not both multiples of `multiple`."""
    if any(side % multiple for side in size):
        yield key, f"gives {' by '.join(map(str, size))} pixels; this model takes multiples of {multiple}."


def rotary_errors(rotary: list[int], head_size: int) -> ConfigErrors:
    """Report rotary dimensions that do not cover a head exactly."""
    if sum(rotary) != head_size:
        yield "rotary", f"found {rotary}, which does not add up to model.head_size = {head_size}."


class VideoSampler(SamplerSpec):
    """The `[sample]` keys of every `VideoModel`."""

    image: Uri | None = None
    """An image to use as the first frame."""
    frames: FrameCount | None = None
    """The number of video frames to generate. By default, as many as in training."""
    width: Pixels | None = None
    """The output's width in pixels. Give it together with `height`."""
    height: Pixels | None = None
    """The output's height in pixels."""
    negative_prompt: str = ""
    """The prompt of the unconditional branch of classifier-free guidance."""
    fps: Annotated[float, Field(ge=0.1, le=240)] = 24.0
    """The frame rate of the written video."""

    @property
    def size(self) -> tuple[int, int] | None:
        """(width, height), if both are given."""
        return (self.width, self.height) if self.width and self.height else None

    def shape_errors(self, model: VideoModel, latent_multiple: int) -> ConfigErrors:
        """Report a frame count or size that the model cannot generate."""
        if self.frames:
            yield from model.frame_errors("frames", self.frames)
        if self.size:
            yield from model.size_errors("width", self.size, latent_multiple)
        elif self.width or self.height:
            yield "height" if self.width else "width", "is missing. Give width and height together."
