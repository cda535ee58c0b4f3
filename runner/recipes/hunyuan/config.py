"""HunyuanVideo-I2V's `[model]`, `[objective]` and `[sample]` tables. The defaults are the published settings."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from runner.diffusion.config import FrameCount, RotaryDims, SamplingSteps, VideoModel, VideoSampler, rotary_errors
from runner.diffusion.encoders.config import Subfolder
from runner.plugin import (
    WEIGHT_FILES,
    Buckets,
    Column,
    ConfigErrors,
    DataSource,
    Depth,
    LegacyDefault,
    Location,
    NonNegativeFloat,
    ObjectiveSpec,
    Operational,
    PositiveFloat,
    PositiveInt,
    Proportion,
    Trajectory,
    Uri,
    UserError,
    lora_scale_conflict,
    model_of,
    wrong_model,
)
from runner.recipes.hunyuan.adapter_names import original_layer

if TYPE_CHECKING:
    import torch

    from runner.plugin import Assets, DataModule, Manifest, Objective, PinnedRevisions, Sampler, WeightSource

PATCH = 2
"""Each token covers this many latent positions in height and in width."""


class HunyuanModel(VideoModel):
    """HunyuanVideo-I2V, an image-to-video diffusion transformer."""

    default_sampler = "hunyuan_euler"
    default_attention = "cudnn"
    export_formats = ("diffusers", "comfyui", "kohya", "original")
    merged_formats = ("original",)
    class_name = "HunyuanVideoTransformer3DModel"

    conditioning: Literal["token_replace", "latent_concat"] = "token_replace"
    """How the first frame is given: in place of the first frame's tokens, or as extra input channels."""
    heads: PositiveInt = 24
    head_size: PositiveInt = 128
    blocks: Depth = 20
    single_blocks: Annotated[int, Field(ge=0, le=4096)] = 40
    """The number of single-stream blocks, which share their weights between text and video tokens."""
    refiner_blocks: Depth = 2
    """The number of blocks in the token refiner, which processes the text embeddings."""
    rotary: RotaryDims = Field(default_factory=lambda: [16, 56, 56])
    """How many of a head's dimensions the rotary embedding gives to time, height and width."""
    rotary_base: PositiveFloat = 256.0
    """The base frequency (theta) of the rotary embedding."""
    subfolder: Subfolder = "transformer"
    file: Annotated[Subfolder | None, LegacyDefault(None)] = None
    """Load this file within `pretrained`, the original's mp_rank_00_model_states.pt, instead of `subfolder`."""
    pixel_frames: Trajectory[FrameCount] = 129
    reads: Trajectory[Literal["video", "latents"]] = "video"
    """Whether the data's rows hold videos or precomputed VAE latents."""

    @property
    def replaces_tokens(self) -> bool:
        return self.conditioning == "token_replace"

    @property
    def image_token_stride(self) -> int:
        """Of LLaVA's image tokens, every n-th is given to the transformer."""
        return 4 if self.replaces_tokens else 2

    def config(self) -> dict[str, Any]:
        channels = self.vae.num_latent_channels
        return {
            "in_channels": channels if self.replaces_tokens else 2 * channels + 1,
            "out_channels": channels,
            "num_attention_heads": self.heads,
            "attention_head_dim": self.head_size,
            "num_layers": self.blocks,
            "num_single_layers": self.single_blocks,
            "num_refiner_layers": self.refiner_blocks,
            "patch_size": PATCH,
            "patch_size_t": 1,
            "guidance_embeds": True,
            "text_embed_dim": self.text.width,
            "pooled_projection_dim": self.text.pooled_width,
            "rope_theta": self.rotary_base,
            "rope_axes_dim": self.rotary,
            "image_condition_type": self.conditioning,
        }

    def build(self) -> torch.nn.Module:
        from runner.recipes.hunyuan.model import Transformer

        return Transformer(self.config())

    def default_buckets(self) -> Buckets:
        return Buckets(base=480)

    def columns(self) -> dict[str, Column]:
        text = Column("text", other_names=("prompt", "raw_caption.long caption"))
        if self.reads == "latents":
            return {"latents": Column("npy_save_path", "array"), "text": text}
        return {"video": Column("file_name", "video", other_names=("video_path",)), "text": text}

    def data_module(self, data: DataSource, assets: Assets, device: torch.device) -> DataModule:
        from runner.recipes.hunyuan.data import HunyuanDataModule

        return HunyuanDataModule(self, data.buckets, assets, device)

    def largest_sample(self, data: DataSource) -> Any:
        from runner.recipes.hunyuan.data import dummy_clip

        return dummy_clip(self, self.largest_latent(data.buckets))

    def adapter_of(self, layer: str) -> str | None:
        return original_layer(layer)

    def pretrained_weights(self, revisions: PinnedRevisions) -> WeightSource | None:
        if not (self.pretrained and (self.file or self.pretrained.endswith(WEIGHT_FILES))):
            return super().pretrained_weights(revisions)
        from runner.hub.files import open_weights
        from runner.recipes.hunyuan.convert import FILE, read_checkpoint

        path, _ = revisions.file(self.pretrained, self.revision, self.file or FILE)
        return read_checkpoint(open_weights(Location.of(path)), self)

    def import_adapter(self, weights: WeightSource) -> WeightSource | None:
        from runner.recipes.hunyuan.convert import import_adapter

        return import_adapter(weights, self)

    def import_weights(self, weights: WeightSource, manifest: Manifest) -> WeightSource:
        from runner.recipes.hunyuan.convert import read_checkpoint

        return read_checkpoint(weights, self)

    def exports_adapters(self, manifest: Manifest) -> bool:
        return manifest.lora is not None and not manifest.train.only

    def export(self, layout: str, weights: WeightSource, manifest: Manifest, out: Location) -> None:
        from runner.hub.lora import is_adapter
        from runner.recipes.hunyuan.convert import write_checkpoint, write_comfyui, write_diffusers, write_kohya

        if layout == "original":
            write_checkpoint(weights, self, out)
        elif layout == "comfyui":
            write_comfyui(weights, self, manifest.lora if any(map(is_adapter, weights.meta_tensors)) else None, out)
        elif manifest.lora and self.exports_adapters(manifest):
            (write_kohya if layout == "kohya" else write_diffusers)(weights, self, manifest.lora, out)
        elif layout == "kohya":
            raise UserError('A kohya file holds only a LoRA, and this run trained other weights. Use "diffusers".')
        else:
            super().export(layout, weights, manifest, out)

    def check_file(self, manifest: Manifest) -> ConfigErrors:
        if self.file and not self.pretrained:
            yield "file", "would do nothing without model.pretrained."

    def check_rotary(self, manifest: Manifest) -> ConfigErrors:
        yield from rotary_errors(self.rotary, self.head_size)

    def check_shapes(self, manifest: Manifest) -> ConfigErrors:
        yield from self.bucket_errors(manifest.data.buckets, PATCH)
        if self.replaces_tokens and self.pixel_frames == 1:
            yield "pixel_frames", 'found 1, but "token_replace" scores only the frames after the first.'


class RectifiedFlow(ObjectiveSpec):
    """Flow matching on a clip, conditioned on its first frame and its caption."""

    shift: PositiveFloat = 7.0
    """The timestep shift. Higher values train more on high noise levels."""
    density: Literal["logit_normal", "uniform"] = "logit_normal"
    """The distribution of the training timesteps, before the shift."""
    guidance: NonNegativeFloat = 6.0
    """The guidance scale that the guidance-distilled network is conditioned on."""
    drop_text: Proportion = 0.1
    """The probability of replacing a sample's caption with the empty one."""
    drop_image: Proportion = 0.1
    """The probability of giving the prompt encoder a black image instead of the first frame."""
    drop_in_eval: Annotated[Operational[bool], LegacyDefault(True)] = False
    """Whether the held-out loss has the conditioning dropout too. A run keeps the value that it started with."""

    def build(self, manifest: Manifest) -> Objective[Any]:
        from runner.recipes.hunyuan.objective import ImageToVideoObjective

        return ImageToVideoObjective(self, hunyuan_model(manifest).replaces_tokens, compiled=manifest.train.compile)

    def check_model(self, manifest: Manifest) -> ConfigErrors:
        yield from wrong_model(self, manifest, HunyuanModel, '"hunyuan_i2v"')


class EulerSampler(VideoSampler):
    """Euler sampling from a first frame and a prompt."""

    per_prompt: ClassVar[dict[str, str]] = {"images": "image"}

    images: Annotated[list[Uri], LegacyDefault([])] = Field(default_factory=list)
    """One first frame for each prompt, instead of one `image` for all."""
    lora_scale: Annotated[float, LegacyDefault(1.0)] = 1.0
    """Scales the LoRA's contribution. With 0, the base model is sampled."""
    steps: SamplingSteps = 50
    """The number of Euler steps."""
    shift: PositiveFloat = 7.0
    """The timestep shift. Higher values spend more steps at high noise levels."""
    guidance: NonNegativeFloat = 6.0
    """The guidance scale that the guidance-distilled network is conditioned on."""
    true_guidance: NonNegativeFloat = 1.0
    """The classifier-free guidance scale. Unless 1, each step also runs on the negative prompt and a black image."""
    stability: bool = True
    """Start from 0.999 times the noise plus 0.001 times the first frame, instead of pure noise."""

    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> Sampler:
        from runner.recipes.hunyuan.sampler import ImageToVideoSampler

        return ImageToVideoSampler(self, manifest, assets, device)

    def check_model(self, manifest: Manifest) -> ConfigErrors:
        if isinstance(manifest.model, HunyuanModel):
            yield from self.shape_errors(manifest.model, PATCH)
        yield from wrong_model(self, manifest, HunyuanModel, '"hunyuan_i2v"')

    def check_inputs(self, manifest: Manifest) -> ConfigErrors:
        if self.negative_prompt and self.true_guidance == 1:
            yield "negative_prompt", "would do nothing while true_guidance is 1."
        if self.prompts and not (self.image or self.images):
            yield "image", "is missing. Prompts need a first frame, as with --input image=first.png, or images."
        yield from lora_scale_conflict(self.lora_scale, manifest)


def hunyuan_model(manifest: Manifest) -> HunyuanModel:
    """Return the manifest's `[model]`, with its precise type."""
    return model_of(manifest, HunyuanModel)
