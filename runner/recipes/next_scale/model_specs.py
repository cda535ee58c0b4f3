"""`[model]`: the tokenizer and the transformer. The defaults are the published settings for 256 pixels."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from runner.manifest.kinds import Column, Initializer, ModelSpec
from runner.manifest.rules import stage_conflicts, suits_fp8
from runner.manifest.sources import SourceSpec
from runner.manifest.spec import BelowOne, Conflicts, Count, Depth, NameOrUri, Positive, Spec, Trajectory
from runner.vision.encoder_specs import PromptEncoderSpec, Subfolder
from runner.vision.model_spec import ORIGINS

if TYPE_CHECKING:
    import torch

    from runner.data.interfaces import Assets, RowEncoder
    from runner.data.pretrained import Pins
    from runner.manifest.schema import Manifest
    from runner.storage import Location
    from runner.train.weights.sources import Source

TOKENIZER = "tokenizer"
"""The name under which a run keeps the tokenizer that an earlier stage trained."""

_FREE_BETWEEN_STAGES = ("scales", "zoom", "resample", "reads", "stored_text", "max_tokens", "drop_path", "file")


class TokenizerSpec(Spec):
    pretrained: NameOrUri | None = None
    """A hub name, a folder or a file."""
    revision: str | None = None
    file: Subfolder = "vae_ch160v4096z32.pth"
    width: Count = 160
    multipliers: Annotated[list[Count], Field(min_length=1, max_length=8)] = Field(
        default_factory=lambda: [1, 1, 2, 2, 4]
    )
    """Of the width, for each level. Every level but the first halves the picture."""
    layers: Depth = 2
    norm_groups: Count = 32
    vocabulary: Annotated[int, Field(ge=2, le=2**20)] = 4096
    code_width: Count = 32

    def check_sizes(self, manifest: Manifest) -> Conflicts:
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

    def conflicts_with_parent(self, parent: ModelSpec) -> Conflicts:
        other_type = ["type"] * bool(self.encoder_from(parent))
        yield from stage_conflicts(self, parent, (*ORIGINS, *_FREE_BETWEEN_STAGES, *other_type))

    def check_scales(self, manifest: Manifest) -> Conflicts:
        if self.scales[0] != 1 or any(a >= b for a, b in itertools.pairwise(self.scales)):
            yield "scales", f"found {self.scales}; expected sides that rise from 1."


class TokenizerModel(ScaledModel):
    default_sampler = "vq_reconstruction"

    def build(self) -> torch.nn.Module:
        from runner.recipes.next_scale.tokenizer import Tokenizer

        return Tokenizer(self.tokenizer, self.scales)

    def repeated_blocks(self, network: Any) -> list[torch.nn.Module]:
        from runner.recipes.next_scale.tokenizer import Attention, Residual

        return [module for module in network.modules() if isinstance(module, Residual | Attention)]

    def columns(self) -> dict[str, Column]:
        return {"image": Column("file_name", "image", other_names=("image_save_path",))}

    def row_encoder(self, data: SourceSpec, assets: Assets, device: torch.device) -> RowEncoder:
        from runner.recipes.next_scale.tokenizer_data import PictureReader

        return PictureReader(self)

    def largest_sample(self, data: SourceSpec) -> Any:
        import torch

        return torch.zeros(3, self.pixels, self.pixels)

    def pretrained_weights(self, pins: Pins) -> Source | None:
        from runner.recipes.next_scale.published import read_tokenizer

        return read_tokenizer(self.tokenizer, pins)[0] if self.tokenizer.pretrained else None

    def imported(self, weights: Source, manifest: Manifest) -> Source:
        from runner.recipes.next_scale.published import tokenizer_tensors

        return tokenizer_tensors(weights)

    @property
    def is_pretrained(self) -> bool:
        return self.tokenizer.pretrained is not None

    def export(self, layout: str, weights: Source, manifest: Manifest, out: Location) -> None:
        from runner.recipes.next_scale.published import write_tokenizer

        write_tokenizer(weights, self, out)


class NextScaleModel(ScaledModel):
    default_sampler = "next_scale"
    default_attention = "cudnn"
    blocks_use_autocast = True

    depth: Depth = 30
    heads: Count | None = None
    """As many as the depth unless given."""
    head_size: Annotated[int, Field(ge=4, le=1024, multiple_of=4)] = 64
    drop_path: Trajectory[BelowOne | None] = None
    """In the last block, rising from 0 in the first. Unless given, 0.1 · depth / 24."""
    positions: Literal["rope", "learned"] = "rope"
    rope_extent: Positive = 64.0
    rope_base: Positive = 10000.0
    qk_norm: bool = True
    cross_attention: bool = True
    level_table: bool = True
    final_norm: bool = True
    shared_adaln: bool = False
    reads: Trajectory[Literal["image", "features"]] = "image"
    stored_text: Trajectory[bool] = False
    """Take a row's text features from its file `text_features`, where it has one."""
    text: PromptEncoderSpec

    @property
    def width(self) -> int:
        return (self.heads or self.depth) * self.head_size

    def build(self) -> torch.nn.Module:
        from runner.recipes.next_scale.transformer import Transformer

        return Transformer(self)

    def repeated_blocks(self, network: Any) -> list[torch.nn.Module]:
        return list(network.blocks)

    def initializer(self) -> Initializer:
        from runner.recipes.next_scale.transformer import initialize

        return initialize

    def converts_to_fp8(self, name: str, module: torch.nn.Module) -> bool:
        return name.startswith("blocks.") and suits_fp8(module)

    def columns(self) -> dict[str, Column]:
        picture = Column("file_name", "image", other_names=("image_save_path",))
        columns = {"image": picture} if self.reads == "image" else {"features": Column("features", "array")}
        stored = {"text_features": Column("text_features", "array", required=False)} if self.stored_text else {}
        return {**columns, "text": Column("text", many=True), **stored}

    def row_encoder(self, data: SourceSpec, assets: Assets, device: torch.device) -> RowEncoder:
        from runner.recipes.next_scale.dataset import PictureEncoder

        return PictureEncoder(self, assets, device)

    def largest_sample(self, data: SourceSpec) -> Any:
        from runner.recipes.next_scale.dataset import blank_picture

        return blank_picture(self)

    def imported(self, weights: Source, manifest: Manifest) -> Source:
        from runner.recipes.next_scale.published import transformer_tensors

        return transformer_tensors(weights)

    def export(self, layout: str, weights: Source, manifest: Manifest, out: Location) -> None:
        from runner.recipes.next_scale.published import write_transformer

        write_transformer(weights, self, out)

    def adapted(self, weights: Source, manifest: Manifest) -> Source:
        from runner.recipes.next_scale.published import adapted

        return adapted(weights, self, manifest.seed)

    def encoder_from(self, parent: ModelSpec) -> str | None:
        return TOKENIZER if isinstance(parent, TokenizerModel) else None

    def conflicts_with_parent(self, parent: ModelSpec) -> Conflicts:
        yield from (conflict for conflict in super().conflicts_with_parent(parent) if conflict[0] != "cross_attention")
        if isinstance(parent, ScaledModel):
            inherits = isinstance(parent, TokenizerModel) or not parent.tokenizer.pretrained
            if inherits and self.tokenizer.pretrained:
                yield "tokenizer.pretrained", "would take the place of the tokenizer that init.from brings. Remove it."
            elif not (inherits or self.tokenizer.pretrained):
                yield "tokenizer.pretrained", f"is missing. init.from was trained on {parent.tokenizer.pretrained}."
        if isinstance(parent, NextScaleModel) and len(self.scales) < len(parent.scales):
            yield (
                "scales",
                f"has {len(self.scales)} entries, but init.from has {len(parent.scales)}. They may only grow.",
            )

    def check_tokenizer(self, manifest: Manifest) -> Conflicts:
        if not self.tokenizer.pretrained and (manifest.init is None or manifest.init.is_file):
            yield "tokenizer.pretrained", 'is missing. Give it, or start from a "multiscale_vq" stage with init.from.'

    def check_options(self, manifest: Manifest) -> Conflicts:
        if self.shared_adaln and not self.level_table:
            yield "shared_adaln", "needs the level table."
        if self.text.needs_picture or self.text.type == "clip_padded":
            yield "text.type", f'found "{self.text.type}". This model is trained on "clip" or "t5".'
        if self.positions != "rope" and (self.rope_extent, self.rope_base) != (64, 10000):
            yield "positions", 'is not "rope", so rope_extent and rope_base would do nothing.'
        if self.reads == "features" and (self.zoom, self.resample) != (1, "lanczos"):
            yield "reads", 'is "features", so zoom and resample would do nothing.'
