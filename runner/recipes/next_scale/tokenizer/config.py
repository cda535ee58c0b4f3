"""TODO(docstring)."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from runner.diffusion.config import ORIGINS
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

_FREE_BETWEEN_STAGES = ("scales", "zoom", "resample", "reads", "stored_text", "max_tokens", "drop_path", "file")


class TokenizerSpec(Spec):
    pretrained: NameOrUri | None = None
    """A hub name, a folder or a file."""
    revision: str | None = None
    file: Subfolder = "vae_ch160v4096z32.pth"
    width: PositiveInt = 160
    multipliers: Annotated[list[PositiveInt], Field(min_length=1, max_length=8)] = Field(
        default_factory=lambda: [1, 1, 2, 2, 4]
    )
    """Of the width, for each level. Every level but the first halves the picture."""
    layers: Depth = 2
    norm_groups: PositiveInt = 32
    vocabulary: Annotated[int, Field(ge=2, le=2**20)] = 4096
    code_width: PositiveInt = 32

    def check_sizes(self, manifest: Manifest) -> ConfigErrors:
        if self.width % self.norm_groups:
            yield "norm_groups", f"found {self.norm_groups}, which does not divide width = {self.width}."
        if self.revision and not self.pretrained:
            yield "revision", "would do nothing without pretrained."


class ScaledModel(ModelSpec):
    export_formats = ("original",)

    scales: Annotated[list[Annotated[int, Field(ge=1, le=256)]], Field(min_length=2, max_length=64)] = Field(
        default_factory=lambda: [1, 2, 3, 4, 5, 6, 8, 10, 13, 16]
    )
    """The side of each token map. The last decides the picture's size."""
    zoom: Trajectory[Annotated[float, Field(ge=1, le=4)]] = 1.0
    """How much larger than needed a picture is scaled before its centre is cut out."""
    resample: Trajectory[Literal["lanczos", "bilinear"]] = "lanczos"
    tokenizer: TokenizerSpec = Field(default_factory=TokenizerSpec)

    @property
    def pixels(self) -> int:
        return self.scales[-1] << len(self.tokenizer.multipliers) - 1

    @property
    def ends(self) -> list[int]:
        """How many tokens there are up to and with each scale."""
        return list(itertools.accumulate(side**2 for side in self.scales))

    def conflicts_with_parent(self, parent: ModelSpec) -> ConfigErrors:
        other_type = ["type"] * bool(self.encoder_from(parent))
        yield from stage_conflicts(self, parent, (*ORIGINS, *_FREE_BETWEEN_STAGES, *other_type))

    def check_scales(self, manifest: Manifest) -> ConfigErrors:
        if self.scales[0] != 1 or any(a >= b for a, b in itertools.pairwise(self.scales)):
            yield "scales", f"found {self.scales}; expected sides that rise from 1."


class TokenizerModel(ScaledModel):
    default_sampler = "vq_reconstruction"

    def build(self) -> torch.nn.Module:
        from runner.recipes.next_scale.tokenizer.model import Tokenizer

        return Tokenizer(self.tokenizer, self.scales)

    def repeated_blocks(self, network: Any) -> list[torch.nn.Module]:
        from runner.recipes.next_scale.tokenizer.model import Attention, Residual

        return [module for module in network.modules() if isinstance(module, Residual | Attention)]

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
        return self.tokenizer.pretrained is not None

    def export(self, layout: str, weights: WeightSource, manifest: Manifest, out: Location) -> None:
        from runner.recipes.next_scale.convert import write_tokenizer

        write_tokenizer(weights, self, out)


class ForTokenizer(Spec):
    def check_model(self: Any, manifest: Manifest) -> ConfigErrors:
        yield from wrong_model(self, manifest, TokenizerModel, '"multiscale_vq"')


class Reconstruction(ObjectiveSpec, ForTokenizer):
    l1_weight: NonNegativeFloat = 0.2
    commitment: NonNegativeFloat = 0.25

    def build(self, manifest: Manifest) -> Objective[Any]:
        from runner.recipes.next_scale.tokenizer.objective import Autoencoding

        return Autoencoding(self)


class ReconstructionSampler(SamplerSpec, ForTokenizer):
    """A picture beside what the tokenizer makes of it. A prompt is only its label."""

    image: Uri | None = None

    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> Sampler:
        from runner.recipes.next_scale.tokenizer.sampler import Comparer

        return Comparer(self, model_of(manifest, TokenizerModel), device)

    def check_inputs(self, manifest: Manifest) -> ConfigErrors:
        if self.prompts and not self.image:
            yield "image", "is missing. Give the image to reconstruct, as with --input image=a.png."
