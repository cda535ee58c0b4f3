"""The keys and rules that every text-conditioned video transformer has."""

from __future__ import annotations

from abc import abstractmethod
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
    Trajectory,
    Uri,
    heads_conflict,
    stage_conflicts,
    suits_fp8,
)

if TYPE_CHECKING:
    import torch

    from runner.plugin import Buckets, Location, Manifest, PinnedRevisions, SequenceGroup, WeightSource


Frames = Annotated[int, Field(ge=1, le=4097)]
Rotary = Annotated[list[Annotated[int, Field(ge=2, multiple_of=2)]], Field(min_length=3, max_length=3)]
"""How many of a head's values turn with time, with the row and with the column."""

ORIGINS = ("pretrained", "revision", "subfolder", "dtype")
"""Where weights come from may change between stages."""
_FREE_BETWEEN_STAGES = (
    *(*ORIGINS, "pixel_frames", "reads", "stored_text", "causal", "max_tokens"),
    *("file", "chunked", "tiled", "encode_window", "decode_window", "encode_tile", "decode_tile"),
)


class VideoModel(ModelSpec):
    buckets_by = ("size", "frames")
    blocks_use_autocast = True
    class_name: ClassVar[str]
    """In the published config.json."""
    renamed: ClassVar[dict[str, str]] = {}
    """Parts of our tensors' names, with what the published files have in their place."""

    heads: PositiveInt
    head_size: PositiveInt
    blocks: Depth
    pretrained: NameOrUri | None = None
    """A hub name or a local folder. Without one the weights start fresh."""
    revision: str | None = None
    subfolder: Subfolder
    pixel_frames: Trajectory[Frames]
    """Longer clips are cut to this."""
    vae: VaeSpec
    text: PromptEncoderSpec

    @property
    def latent_frames(self) -> int:
        return (self.pixel_frames - 1) // self.vae.geometry[2] + 1

    @abstractmethod
    def config(self) -> dict[str, Any]:
        """The sizes, by their names in config.json."""

    @abstractmethod
    def usual_buckets(self) -> Buckets:
        """For a manifest that gives no sizes."""

    def buckets(self, stated: Buckets) -> Buckets:
        return stated if stated.all_sizes() else self.usual_buckets().model_copy(update={"frames": stated.frames})

    def largest_latent(self, stated: Buckets) -> tuple[int, int, int, int]:
        channels, space, time = self.vae.geometry
        width, height = max(self.buckets(stated).all_sizes(), key=lambda size: size[0] * size[1])
        frames = max(stated.frames, default=self.pixel_frames)
        return channels, (frames - 1) // time + 1, height // space, width // space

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
        return read_folder(folder, self.renamed)

    @property
    def is_pretrained(self) -> bool:
        return self.pretrained is not None

    def exported_config(self) -> dict[str, Any]:
        return {"_class_name": self.class_name, **self.config()}

    def export(self, layout: str, weights: WeightSource, manifest: Manifest, out: Location) -> None:
        from runner.hub.folders import write_folder

        write_folder(out / self.subfolder if self.subfolder else out, self.exported_config(), weights, self.renamed)

    def conflicts_with_parent(self, parent: ModelSpec) -> ConfigErrors:
        yield from stage_conflicts(self, parent, _FREE_BETWEEN_STAGES)

    def check_revision(self, manifest: Manifest) -> ConfigErrors:
        if self.revision and not self.pretrained:
            yield "revision", "would do nothing without model.pretrained."

    def check_frames(self, manifest: Manifest) -> ConfigErrors:
        counts = [("/data.buckets.frames", count) for count in manifest.data.buckets.frames]
        for key, count in [("pixel_frames", self.pixel_frames), *counts]:
            yield from self.frame_conflicts(key, count)
            if count > self.pixel_frames:
                yield key, f"found {count}, but clips are cut to model.pixel_frames = {self.pixel_frames}."

    def frame_conflicts(self, key: str, count: int) -> ConfigErrors:
        if extra := (count - 1) % (time := self.vae.geometry[2]):
            nearest = f"{count - extra} or {count - extra + time}"
            yield key, f"found {count}; this VAE takes one frame and then {time} at a time, such as {nearest}."

    def size_conflicts(self, key: str, size: tuple[int, ...], cells: int) -> ConfigErrors:
        """The latent's sides must be multiples of `cells`."""
        if any(side % (unit := cells * self.vae.geometry[1]) for side in size):
            yield key, f"gives {' by '.join(map(str, size))} pixels; this model takes multiples of {unit}."

    def bucket_conflicts(self, stated: Buckets, cells: int) -> ConfigErrors:
        key = "/data.buckets.base" if stated.base else "/data.buckets.sizes"
        yield from [c for size in self.buckets(stated).all_sizes() for c in self.size_conflicts(key, size, cells)][:1]


def rotary_conflicts(rotary: list[int], head_size: int) -> ConfigErrors:
    if sum(rotary) != head_size:
        yield "rotary", f"found {rotary}, which does not add up to model.head_size = {head_size}."


Steps = Annotated[int, Field(ge=2, le=1000)]


class VideoSampler(SamplerSpec):
    image: Uri | None = None
    """The first frame."""
    frames: Frames | None = None
    """In pixel frames. By default as many as in training."""
    width: Pixels | None = None
    height: Pixels | None = None
    negative_prompt: str = ""
    fps: Annotated[float, Field(ge=0.1, le=240)] = 24.0

    @property
    def size(self) -> tuple[int, int] | None:
        return (self.width, self.height) if self.width and self.height else None

    def shape_conflicts(self, model: VideoModel, cells: int) -> ConfigErrors:
        if self.frames:
            yield from model.frame_conflicts("frames", self.frames)
        if self.size:
            yield from model.size_conflicts("width", self.size, cells)
        elif self.width or self.height:
            yield "height" if self.width else "width", "is missing. Give width and height together."
