"""The tokenizer's `[model.tokenizer]` table, and the tables of the stage that trains it."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from runner.diffusion.config import WEIGHT_SOURCE_KEYS, OptionalPretrained
from runner.diffusion.encoders.config import Subfolder
from runner.plugin import (
    Column,
    ConfigErrors,
    DataSource,
    Depth,
    ModelSpec,
    NameOrUri,
    NonNegativeFloat,
    ObjectiveSpec,
    PositiveInt,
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

_MAY_CHANGE_BETWEEN_STAGES = ("scales", "zoom", "resample", "reads", "stored_text", "max_tokens", "drop_path", "file")


class TokenizerSpec(OptionalPretrained):
    """VAR's multi-scale VQ-VAE."""

    pretrained: NameOrUri | None = None
    """A Hugging Face Hub name, a local folder or a weights file."""
    file: Subfolder = "vae_ch160v4096z32.pth"
    """The weights file within `pretrained`."""
    width: PositiveInt = 160
    """The base number of channels."""
    multipliers: Annotated[list[PositiveInt], Field(min_length=1, max_length=8)] = Field(
        default_factory=lambda: [1, 1, 2, 2, 4]
    )
    """The multiple of `width` at each resolution level. Every level after the first halves the resolution."""
    layers: Depth = 2
    """The number of residual blocks at each level of the encoder."""
    norm_groups: PositiveInt = 32
    """The number of groups in each group normalization."""
    vocabulary: Annotated[int, Field(ge=2, le=2**20)] = 4096
    """The size of the codebook."""
    code_width: PositiveInt = 32
    """The dimension of a codebook entry."""

    def check_sizes(self, manifest: Manifest) -> ConfigErrors:
        if self.width % self.norm_groups:
            yield "norm_groups", f"found {self.norm_groups}, which does not divide width = {self.width}."


class MultiScaleModel(ModelSpec):
    """The keys that the tokenizer and the transformer share."""

    export_formats = ("original",)

    scales: Annotated[list[Annotated[int, Field(ge=1, le=256)]], Field(min_length=2, max_length=64)] = Field(
        default_factory=lambda: [1, 2, 3, 4, 5, 6, 8, 10, 13, 16]
    )
    """The side length of each token map, coarsest first. The last one determines the image size."""
    zoom: Trajectory[Annotated[float, Field(ge=1, le=4)]] = 1.0
    """An image is resized to this many times the needed size before its center is cropped."""
    resample: Trajectory[Literal["lanczos", "bilinear"]] = "lanczos"
    """The filter that resizes images."""
    tokenizer: TokenizerSpec = Field(default_factory=TokenizerSpec)

    @property
    def pixels(self) -> int:
        """The side length of an image."""
        return self.scales[-1] << (len(self.tokenizer.multipliers) - 1)

    @property
    def ends(self) -> list[int]:
        """The cumulative number of tokens at the end of each scale."""
        return list(itertools.accumulate(side**2 for side in self.scales))

    def conflicts_with_parent(self, parent: ModelSpec) -> ConfigErrors:
        # A parent that only supplies the tokenizer is a model of another type.
        other_type = ["type"] if self.encoder_from(parent) else []
        yield from stage_conflicts(self, parent, (*WEIGHT_SOURCE_KEYS, *_MAY_CHANGE_BETWEEN_STAGES, *other_type))

    def check_scales(self, manifest: Manifest) -> ConfigErrors:
        if self.scales[0] != 1 or any(a >= b for a, b in itertools.pairwise(self.scales)):
            yield "scales", f"found {self.scales}; expected sides that rise from 1."


class TokenizerModel(MultiScaleModel):
    """Trains the tokenizer itself, typically as the stage before a `"next_scale"` model."""

    default_sampler = "vq_reconstruction"

    def build(self) -> torch.nn.Module:
        from runner.recipes.next_scale.tokenizer.model import Tokenizer

        return Tokenizer(self.tokenizer, self.scales)

    def repeated_blocks(self, network: Any) -> list[torch.nn.Module]:
        from runner.recipes.next_scale.tokenizer.model import Attention, ResnetBlock

        return [module for module in network.modules() if isinstance(module, ResnetBlock | Attention)]

    def columns(self) -> dict[str, Column]:
        return {"image": Column("file_name", "image", other_names=("image_save_path",))}

    def data_module(self, data: DataSource, assets: Assets, device: torch.device) -> DataModule:
        from runner.recipes.next_scale.tokenizer.data import TokenizerDataModule

        return TokenizerDataModule(self)

    def largest_sample(self, data: DataSource) -> Any:
        import torch

        return torch.zeros(3, self.pixels, self.pixels)

    def pretrained_weights(self, revisions: PinnedRevisions) -> WeightSource | None:
        from runner.recipes.next_scale.convert import read_tokenizer

        return read_tokenizer(self.tokenizer, revisions)[0] if self.tokenizer.pretrained else None

    def import_weights(self, weights: WeightSource, manifest: Manifest) -> WeightSource:
        from runner.recipes.next_scale.convert import tokenizer_tensors

        return tokenizer_tensors(weights)

    @property
    def is_pretrained(self) -> bool:
        return self.tokenizer.is_pretrained

    def export(self, layout: str, weights: WeightSource, manifest: Manifest, out: Location) -> None:
        from runner.recipes.next_scale.convert import write_tokenizer

        write_tokenizer(weights, self, out)


class RequiresTokenizer(Spec):
    """Mixin for a table that works only with a `"multiscale_vq"` model."""

    def check_model(self: Any, manifest: Manifest) -> ConfigErrors:
        yield from wrong_model(self, manifest, TokenizerModel, '"multiscale_vq"')


class Reconstruction(ObjectiveSpec, RequiresTokenizer):
    """The tokenizer's loss: the mean squared error, a weighted L1 error and the vector quantization loss."""

    l1_weight: NonNegativeFloat = 0.2
    """The weight of the L1 reconstruction error."""
    commitment: NonNegativeFloat = 0.25
    """The weight of the commitment term in the vector quantization loss."""

    def build(self, manifest: Manifest) -> Objective[Any]:
        from runner.recipes.next_scale.tokenizer.objective import TokenizerObjective

        return TokenizerObjective(self, model_of(manifest, TokenizerModel).ends[-1])


class ReconstructionSampler(SamplerSpec, RequiresTokenizer):
    """Writes an image next to the tokenizer's reconstruction of it. A prompt serves only as its label."""

    image: Uri | None = None
    """The image to reconstruct. By default, images are taken from the data."""

    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> Sampler:
        from runner.recipes.next_scale.tokenizer.sampler import TokenizerSampler

        return TokenizerSampler(self, model_of(manifest, TokenizerModel), device)

    def check_inputs(self, manifest: Manifest) -> ConfigErrors:
        if self.prompts and not self.image:
            yield "image", "is missing. Give the image to reconstruct, as with --input image=a.png."
