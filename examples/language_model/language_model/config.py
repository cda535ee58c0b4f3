"""The manifest's tables. `runner check` imports this file, so torch is imported only where something is built."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.plugin import (
    Column,
    ConfigErrors,
    ExporterSpec,
    ModelSpec,
    NameOrUri,
    ObjectiveSpec,
    PinnedRevisions,
    PositiveInt,
    SamplerSpec,
    Template,
    UserError,
    model_of,
    wrong_model,
)

if TYPE_CHECKING:
    import torch

    from runner.plugin import (
        Assets,
        DataModule,
        DataSource,
        Initializer,
        Location,
        Manifest,
        Objective,
        PretrainedFolder,
        Sampler,
        WeightSource,
    )

TEMPLATE = Template(small="language_model.toml", folder=Path(__file__).parent)


class CausalLM(ModelSpec):
    """A Llama-style model from transformers."""

    default_sampler = "greedy"
    buckets_by = ("length",)

    pretrained: NameOrUri
    """A hub name or a folder."""
    revision: str | None = None
    max_tokens: PositiveInt = 128

    def folder(self, revisions: PinnedRevisions) -> PretrainedFolder:
        return revisions.folder(self.pretrained, self.revision)

    def build(self) -> torch.nn.Module:
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        config = self.folder(PinnedRevisions({})).load(AutoConfig)
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    def pretrained_weights(self, revisions: PinnedRevisions) -> WeightSource:
        from runner.plugin import read_pretrained

        return read_pretrained(self.folder(revisions))

    def repeated_blocks(self, network: Any) -> list[torch.nn.Module]:
        return list(network.model.layers)

    def initializer(self) -> Initializer:
        def initialize(network: Any, name: str) -> None:
            network._init_weights(network.get_submodule(name))

        return initialize

    def columns(self) -> dict[str, Column]:
        return {"text": Column("text", "verbatim")}

    def data_module(self, data: DataSource, assets: Assets, device: torch.device) -> DataModule:
        from language_model.recipe import TextDataModule

        revisions = PinnedRevisions.of(assets)
        return TextDataModule(self.folder(revisions), self.max_tokens, revisions.added_to(assets))


class NextToken(ObjectiveSpec):
    """The cross-entropy of each token, given those before it."""

    def build(self, manifest: Manifest) -> Objective[Any]:
        from language_model.recipe import NextTokenPrediction

        return NextTokenPrediction()

    def check_model(self, manifest: Manifest) -> ConfigErrors:
        yield from wrong_model(self, manifest, CausalLM, "causal_lm")


class Greedy(SamplerSpec):
    """Greedy decoding."""

    max_new_tokens: PositiveInt = 16

    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> Sampler:
        from language_model.recipe import GreedySampler

        folder = model_of(manifest, CausalLM).folder(PinnedRevisions.of(assets))
        return GreedySampler(folder, self.max_new_tokens, device)

    def check_model(self, manifest: Manifest) -> ConfigErrors:
        yield from wrong_model(self, manifest, CausalLM, "causal_lm")


class HfFolder(ExporterSpec):
    """A folder for transformers' `from_pretrained`, with the tokenizer."""

    def require_fit(self, manifest: Manifest) -> None:
        if not isinstance(manifest.model, CausalLM):
            raise UserError('This format is for a "causal_lm" model. Use --format safetensors.')

    def write(self, weights: WeightSource, manifest: Manifest, assets: Assets, out: Location) -> None:
        from runner.plugin import write_streamed

        folder = model_of(manifest, CausalLM).folder(PinnedRevisions.of(assets))
        write_streamed(weights, {"format": "pt"}, out / "model.safetensors")
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            (out / name).write(folder.file(name).read_bytes())
