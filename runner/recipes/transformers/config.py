"""The manifest tables and the export format of the transformers recipe.

Validation reads no model, so the rules that depend on its architecture are in `architecture.py`, and run in a worker.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from runner.plugin import (
    Column,
    ConfigErrors,
    ExporterSpec,
    Initializer,
    MetricSpec,
    ModelSpec,
    NameOrUri,
    NonNegativeFloat,
    ObjectiveSpec,
    Operational,
    PinnedRevisions,
    PositiveInt,
    PretrainedFolder,
    SamplerSpec,
    Trajectory,
    UserError,
    lora_scale_conflict,
    model_of,
    suits_fp8,
    wrong_model,
)

if TYPE_CHECKING:
    import torch

    from runner.plugin import (
        Assets,
        DataModule,
        DataSource,
        Location,
        Manifest,
        Objective,
        SampleMetric,
        Sampler,
        WeightSource,
    )
    from runner.recipes.transformers.architecture import Architecture


class TransformersModel(ModelSpec):
    """A causal language model, a sequence-to-sequence model or Whisper. Its own config.json says which."""

    default_objective = "cross_entropy"
    default_sampler = "generate"
    buckets_by = ("length",)
    export_formats = ("transformers",)
    blocks_use_autocast = True

    pretrained: NameOrUri
    """A hub name, or a folder that `save_pretrained` wrote, with the tokenizer."""
    revision: Operational[str | None] = None
    """A branch, tag or commit. By default, the newest commit at the run's first start. The run pins it either way."""
    config: dict[str, bool | int | float | str] = Field(default_factory=dict)
    """Values that replace those of the model's config.json, such as `attention_dropout`."""
    reads: Trajectory[Literal["auto", "text", "audio"]] = "auto"
    """Which columns are looked for. Use "text" if a column such as `file_name` would be mistaken for audio files."""
    max_tokens: Trajectory[Annotated[int, Field(ge=2, le=2**24)] | None] = None
    """Longer samples are truncated, and counted. By default 2048, or the model's context length if that is less."""
    packing: Operational[bool | Literal["auto"]] = "auto"
    """Joins a micro-batch into one sequence without padding. "auto" does if the architecture allows it."""
    chat_template: Trajectory[Annotated[str, Field(pattern=r"\{")] | None] = None
    """The text of a Jinja chat template, in place of the tokenizer's own."""
    language: Trajectory[str | None] = None
    """The language of Whisper's recordings, as a name or a code. By default English."""

    def folder(self, revisions: PinnedRevisions) -> PretrainedFolder:
        return revisions.folder(self.pretrained, self.revision)

    def architecture(self) -> Architecture:
        """Read the model's config, and check this table against it."""
        from runner.recipes.transformers.architecture import read_architecture

        return read_architecture(self)

    def build(self) -> torch.nn.Module:
        from runner.recipes.transformers.model import build_network

        return build_network(self.architecture())

    def initializer(self) -> Initializer:
        def initialize(network: Any, name: str) -> None:
            network._init_weights(network.get_submodule(name))

        return initialize

    def repeated_blocks(self, network: torch.nn.Module) -> list[torch.nn.Module]:
        from runner.recipes.transformers.model import repeated_blocks

        return repeated_blocks(network)

    def adapter_of(self, layer: str) -> str | None:
        from runner.recipes.transformers.model import default_lora_targets

        return layer if layer in default_lora_targets(self.architecture()) else None

    def converts_to_fp8(self, name: str, module: torch.nn.Module) -> bool:
        # Layers in a block have the block's number in their name, and the output head does not.
        return suits_fp8(module) and any(part.isdigit() for part in name.split("."))

    def sequence_conflict(self, size: int) -> str:
        return "transformers' own forward passes do not split their tokens. Use 1."

    def pretrained_weights(self, revisions: PinnedRevisions) -> WeightSource:
        from runner.plugin import read_pretrained
        from runner.recipes.transformers.weights import from_published

        return from_published(read_pretrained(self.folder(revisions)), self.architecture())

    def added_to_pretrained(self) -> list[str]:
        from runner.recipes.transformers.weights import optional_names

        return optional_names(self.architecture())

    def columns(self) -> dict[str, Column]:
        transcripts = ("transcription", "sentence", "transcript")
        if self.reads == "audio":
            return {"audio": Column("file_name", "audio"), "text": Column("text", other_names=transcripts)}
        text = {
            "messages": Column("messages", "json", required=False, other_names=("conversations",)),
            "tools": Column("tools", "json", required=False),
            "prompt": Column("prompt", "verbatim", required=False),
            "completion": Column("completion", "verbatim", required=False),
            "text": Column("text", "verbatim", required=False, other_names=transcripts * (self.reads == "auto")),
        }
        audio = Column("file_name", "audio", required=False, if_missing='For a text model, set model.reads = "text"')
        return text if self.reads == "text" else text | {"audio": audio}

    def data_module(self, data: DataSource, assets: Assets, device: torch.device) -> DataModule:
        from runner.recipes.transformers.data import TokenDataModule

        return TokenDataModule(self, data, assets)

    def largest_sample(self, data: DataSource) -> Any:
        from runner.recipes.transformers.data import largest_sample

        return largest_sample(self.architecture())

    def import_adapter(self, weights: WeightSource) -> WeightSource | None:
        from runner.hub.adapter_reading import read_adapter_for

        return read_adapter_for(weights, self.build)

    def import_weights(self, weights: WeightSource, manifest: Manifest) -> WeightSource:
        from runner.hub.files import METADATA_KEY
        from runner.recipes.transformers.weights import from_published

        is_ours = METADATA_KEY in getattr(weights, "metadata", {})
        return weights if is_ours else from_published(weights, self.architecture())

    def complete_peft_folder(self, manifest: Manifest, assets: Assets, out: Location) -> dict[str, Any]:
        from runner.recipes.transformers.export import complete_peft_folder

        return complete_peft_folder(self, manifest, assets, out)

    def default_metrics(self) -> dict[str, MetricSpec]:
        # A plain JSON read, since the command line asks this and imports no torch.
        is_whisper = PretrainedFolder(self.pretrained, self.revision).json().get("model_type") == "whisper"
        return {"wer": MetricSpec.of("wer")} if is_whisper else {}


class CrossEntropy(ObjectiveSpec):
    """The cross-entropy of each target token, averaged over all target tokens of a step."""

    chunk_tokens: Operational[Annotated[int, Field(ge=0)]] = 512
    """Logits are computed for this many target tokens at a time. With 0, the model computes all of them itself."""

    def build(self, manifest: Manifest) -> Objective[Any]:
        from runner.recipes.transformers.objective import TokenPrediction

        return TokenPrediction(self, model_of(manifest, TransformersModel).architecture(), manifest.train.micro_batch)

    def check_model(self, manifest: Manifest) -> ConfigErrors:
        yield from wrong_model(self, manifest, TransformersModel, '"transformers"')


class Generate(SamplerSpec):
    """Text from transformers' `generate`. For Whisper, each prompt is the path of a recording."""

    max_new_tokens: PositiveInt = 256
    temperature: NonNegativeFloat = 0.0
    """With 0, decoding is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Samples only from the likeliest tokens that together have this probability."""
    chat: bool | None = None
    """Whether the prompt is a user's message for the chat template. By default, if the run trained on chats."""
    system: str | None = None
    """A system message for the chat template."""
    lora_scale: float = 1.0
    """Scales the adapter's contribution. With 0, the base model is sampled."""

    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> Sampler:
        from runner.recipes.transformers.sampler import build_sampler

        return build_sampler(self, model_of(manifest, TransformersModel), assets, device)

    def check_model(self, manifest: Manifest) -> ConfigErrors:
        yield from wrong_model(self, manifest, TransformersModel, '"transformers"')

    def check_inputs(self, manifest: Manifest) -> ConfigErrors:
        if self.top_p < 1 and not self.temperature:
            yield "top_p", "would do nothing while temperature is 0."
        yield from lora_scale_conflict(self.lora_scale, manifest)


class WordErrorRate(MetricSpec):
    """The word error rate of a Whisper model's transcripts, after Whisper's own text normalization."""

    def names(self, manifest: Manifest) -> tuple[str, ...]:
        return ("wer",)

    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> SampleMetric:
        from runner.recipes.transformers.speech import WordErrors

        return WordErrors(model_of(manifest, TransformersModel), assets)

    def check_model(self, manifest: Manifest) -> ConfigErrors:
        yield from wrong_model(self, manifest, TransformersModel, '"transformers"')

    def check_best(self, manifest: Manifest) -> ConfigErrors:
        if manifest.checkpoint.best == "wer" and manifest.checkpoint.best_is != "lowest":
            yield "/checkpoint.best_is", 'the highest "wer" is the worst. Set it to "lowest".'


class TransformersFolder(ExporterSpec):
    """A folder for transformers' `from_pretrained`, with the tokenizer. Adapters are merged."""

    def require_fit(self, manifest: Manifest) -> None:
        if not isinstance(manifest.model, TransformersModel):
            formats = ", ".join(("safetensors", *manifest.model.export_formats))
            raise UserError(f'A "{manifest.model.type}" model has no transformers form. Choose from: {formats}.')

    def write(self, weights: WeightSource, manifest: Manifest, assets: Assets, out: Location) -> None:
        from runner.recipes.transformers.export import write_model_folder

        write_model_folder(weights, model_of(manifest, TransformersModel), assets, out)
