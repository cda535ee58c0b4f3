"""The `[model]`, `[objective]` and `[sample]` tables of the diffusers recipe.

Validation reads no pipeline, so the rules that depend on its family are in `family_rules.py`, and run in a worker.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from runner.diffusion.config import FrameCount
from runner.plugin import (
    PRIOR_ROLE,
    Column,
    ConfigErrors,
    Initializer,
    ModelSpec,
    NameOrUri,
    NonNegativeFloat,
    NonNegativeInt,
    ObjectiveSpec,
    Operational,
    Pixels,
    PositiveFloat,
    Proportion,
    SamplerSpec,
    Spec,
    Trajectory,
    Uri,
    lora_scale_conflict,
    suits_fp8,
    wrong_model,
)

if TYPE_CHECKING:
    import torch

    from runner.diffusion.family import Family
    from runner.diffusion.pipeline import PipelineLayout
    from runner.plugin import (
        Assets,
        DataModule,
        DataSource,
        Location,
        Manifest,
        Objective,
        PinnedRevisions,
        Sampler,
        WeightSource,
    )

VariantCount = Annotated[int, Field(ge=1, le=64)]
FrameRate = Annotated[float, Field(ge=0.1, le=240)]
Resolution = Annotated[int, Field(ge=16, le=4096)]


class Augment(Spec):
    """`[model.augment]`. Every variant of a row is encoded once, and a step draws among the cached ones."""

    flip: bool = False
    """Mirrors half of the samples, left to right."""
    resolutions: Annotated[list[Resolution], Field(max_length=8)] = Field(default_factory=list)
    """Each step trains at one of these: its bucket is scaled to the area of a square with that side."""
    windows: VariantCount = 1
    """How many clips are taken from a longer video, evenly spaced from its start to its end."""
    tag_orders: VariantCount = 1
    """How many orders of a caption's comma-separated tags are used. The first is the caption's own."""
    keep_tags: NonNegativeInt = 0
    """How many tags stay at the start when the others are shuffled."""
    drop_caption: Proportion = 0.0
    """The probability of training a sample on the empty caption."""

    def check_tags(self, manifest: Manifest) -> ConfigErrors:
        if self.keep_tags and self.tag_orders == 1:
            yield "keep_tags", "would do nothing while tag_orders is 1."


class DiffusersModel(ModelSpec):
    """The denoiser of a diffusers pipeline. Its family and all its sizes come from the pipeline's own configs."""

    default_objective = "denoising"
    default_sampler = "pipeline"
    buckets_by = ("size", "frames")
    export_formats = ("diffusers", "comfyui", "kohya")
    blocks_use_autocast = True

    pretrained: NameOrUri
    """A hub name, or a folder with a model_index.json."""
    revision: Operational[str | None] = None
    """A branch, tag or commit. By default, the newest commit at the run's first start. The run pins it either way."""
    pipeline: str | None = None
    """A pipeline class to use instead of the one in model_index.json, such as "WanImageToVideoPipeline"."""
    single_file: Uri | None = None
    """The denoiser's weights in one file, in place of those in `pretrained`: a path, or hf://OWNER/REPO/FILE."""
    single_file_2: Uri | None = None
    """The same for the low-noise expert of a pipeline that has two."""
    text_dtype: Trajectory[Literal["auto", "fp32", "fp16", "bf16"]] = "auto"
    """The precision in which the text encoders run. "auto" is the one that each was published in."""
    vae_dtype: Trajectory[Literal["fp32", "fp16", "bf16"]] = "fp32"
    """The precision in which the VAE runs."""
    trigger: Trajectory[Annotated[str, Field(pattern=r"\S")] | None] = None
    """A word that replaces "[trigger]" in captions and prompts. A caption that lacks it starts with it."""
    references: Trajectory[Annotated[int, Field(ge=0, le=10)] | None] = None
    """The most images in a row's `control` column. By default 1 for an editing model, and otherwise 0."""
    pixel_frames: Trajectory[FrameCount | None] = None
    """The maximum clip length of a video model, in video frames. By default the family's: 81 for Wan."""
    fps: Trajectory[FrameRate | None] = None
    """The frame rate that videos are resampled to. By default each keeps its own."""
    augment: Trajectory[Augment] = Field(default_factory=Augment)

    def layout(self) -> PipelineLayout:
        """Read the pipeline's configs."""
        from runner.diffusion.pipeline import PipelineLayout

        return PipelineLayout.read(self.pretrained, self.revision, self.pipeline)

    def family(self) -> Family:
        """Return the adapter of the pipeline's family."""
        from runner.diffusion.family import family_of

        return family_of(self.layout())

    def build(self) -> torch.nn.Module:
        from runner.recipes.diffusers.model import build_network

        return build_network(self.family())

    def build_on_meta(self) -> torch.nn.Module:
        """Build the network without memory for its parameters, to read their names and shapes."""
        from accelerate import init_empty_weights

        with init_empty_weights():
            return self.build()

    def initializer(self) -> Initializer:
        from runner.diffusion.initializer import initialize

        return initialize

    def repeated_blocks(self, network: torch.nn.Module) -> list[torch.nn.Module]:
        from runner.recipes.diffusers.model import repeated_blocks

        return repeated_blocks(network, self.family())

    def converts_to_fp8(self, name: str, module: torch.nn.Module) -> bool:
        # Modulation layers see one token, and are sensitive to rounding.
        return suits_fp8(module) and any(
            part in name for part in (".attn", ".attention", ".ff", ".feed_forward", "mlp")
        )

    def sequence_conflict(self, size: int) -> str:
        return "diffusers' own forward passes do not split their tokens. Use 1."

    def pretrained_weights(self, revisions: PinnedRevisions) -> WeightSource:
        from runner.recipes.diffusers.model import pretrained_weights

        return pretrained_weights(self, revisions)

    def columns(self) -> dict[str, Column]:
        files = ("image", "video", "image_path", "video_path")
        controls = ("control_path", "control_image", "conditioning_image", "control.png", "control.jpg")
        return {
            "media": Column("file_name", "image or video", other_names=files),
            "text": Column("text", required=False, other_names=("prompt",)),
            "mask": Column("mask", "image", required=False, other_names=("mask_path", "mask.png"), by_extension=False),
            "control": Column("control", "image", required=False, many=True, other_names=controls, by_extension=False),
            PRIOR_ROLE: Column(PRIOR_ROLE, required=False),
        }

    def data_module(self, data: DataSource, assets: Assets, device: torch.device) -> DataModule:
        from runner.recipes.diffusers.data import PipelineDataModule

        return PipelineDataModule(self, data.buckets, assets, device)

    def largest_sample(self, data: DataSource) -> Any:
        from runner.recipes.diffusers.data import largest_sample

        return largest_sample(self, data.buckets)

    def import_adapter(self, weights: WeightSource) -> WeightSource | None:
        from runner.recipes.diffusers.convert import import_adapter

        return import_adapter(weights, self)

    def exports_adapters(self, manifest: Manifest) -> bool:
        return manifest.lora is not None and not manifest.train.only

    def export(self, layout: str, weights: WeightSource, manifest: Manifest, out: Location) -> None:
        from runner.recipes.diffusers.convert import export

        export(layout, weights, self, manifest, out)

    def check_files(self, manifest: Manifest) -> ConfigErrors:
        for key in ("single_file", "single_file_2"):
            file = getattr(self, key) or ""
            if "://" in file and not (file.startswith("hf://") and file.count("/") >= 4):
                yield key, f'found "{file}"; expected a local path, or hf://OWNER/REPO/FILE.'


class Denoising(ObjectiveSpec):
    """The mean squared error of what the pipeline's denoiser predicts: a velocity, or the noise."""

    density: Literal["auto", "logit_normal", "uniform"] = "auto"
    """The distribution of the timesteps before the shift. "auto" is logit-normal for flow matching, else uniform."""
    logit_mean: Annotated[float, Field(ge=-5, le=5)] = 0.0
    """The mean of the logit-normal distribution. Higher values train more on high noise levels."""
    logit_std: Annotated[float, Field(ge=0.01, le=10)] = 1.0
    shift: Literal["auto", "resolution"] | Annotated[float, Field(ge=0.01, le=100)] = "auto"
    """The timestep shift. "auto" is the scheduler's own, and "resolution" grows with the token count, as in FLUX."""
    timesteps: Annotated[list[Proportion], Field(min_length=2, max_length=2)] = Field(
        default_factory=lambda: [0.0, 1.0]
    )
    """The range of noise levels to train on, after the shift. 0 is the data and 1 is pure noise."""
    guidance: NonNegativeFloat | None = None
    """The guidance scale that a guidance-distilled denoiser is conditioned on. By default 1."""
    prior_weight: PositiveFloat = 1.0
    """The weight of the prior-preservation loss, which is that of the rows of a source with `prior = true`."""
    mask_floor: Proportion = 0.0
    """The loss weight where a row's mask is black. Where it is white, the weight is 1."""

    def build(self, manifest: Manifest) -> Objective[Any]:
        from runner.recipes.diffusers.objective import DenoisingObjective

        return DenoisingObjective(self, manifest)

    def check_model(self, manifest: Manifest) -> ConfigErrors:
        yield from wrong_model(self, manifest, DiffusersModel, '"diffusers"')

    def check_prior(self, manifest: Manifest) -> ConfigErrors:
        sources = manifest.data.sources().values()
        if all(source.prior for source in sources):
            yield "/data.prior", "leaves no source for the subject. Put the class images in [data.mix.NAME]."
        elif self.prior_weight != 1 and not any(source.prior for source in sources):
            yield "prior_weight", "would do nothing without a source in [data.mix.NAME] that has prior = true."

    def check_timesteps(self, manifest: Manifest) -> ConfigErrors:
        if self.timesteps[0] >= self.timesteps[1]:
            yield "timesteps", f"found {self.timesteps}; expected a lower and a higher level, such as [0.2, 0.9]."


class PipelineSampling(SamplerSpec):
    """Sampling with the real pipeline. A key that is left out has the pipeline's own default."""

    per_prompt: ClassVar[dict[str, str]] = {"images": "image"}

    steps: Annotated[int, Field(ge=1, le=4000)] | None = None
    """The number of denoising steps."""
    guidance: NonNegativeFloat | None = None
    """The guidance scale."""
    negative_prompt: str = ""
    """The prompt of the unconditional branch of classifier-free guidance."""
    width: Pixels | None = None
    """Give it together with `height`. By default, the input image's bucket, or else the one with the most rows."""
    height: Pixels | None = None
    frames: FrameCount | None = None
    """The number of video frames. By default, as many as in the longest training clips."""
    fps: FrameRate | None = None
    """The frame rate of the written video. By default `model.fps`, or else the family's."""
    image: Uri | None = None
    """The first frame, or the image to edit."""
    images: list[Uri] = Field(default_factory=list)
    """One `image` for each prompt."""
    more_references: list[Uri] = Field(default_factory=list)
    """Reference images that follow `image`, for a pipeline that takes several."""
    lora_scale: float = 1.0
    """Scales the adapter's contribution. With 0, the base model is sampled."""
    tiled: bool = False
    """Decodes in tiles, which needs much less memory."""

    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> Sampler:
        from runner.recipes.diffusers.sampler import PipelineSampler

        return PipelineSampler(self, manifest, assets, device)

    def check_model(self, manifest: Manifest) -> ConfigErrors:
        yield from wrong_model(self, manifest, DiffusersModel, '"diffusers"')

    def check_inputs(self, manifest: Manifest) -> ConfigErrors:
        if (self.width is None) != (self.height is None):
            yield "height" if self.width else "width", "is missing. Give width and height together."
        if self.more_references and not (self.image or self.images):
            yield "more_references", "follow the first reference, which is missing. Give that as image."
        yield from lora_scale_conflict(self.lora_scale, manifest)
