"""Manifest tables of the text-to-speech recipe: its model, objective, sampler and evaluation metric."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from runner.plugin import (
    BelowOne,
    Column,
    ConfigErrors,
    Depth,
    Initializer,
    Join,
    LegacyDefault,
    MetricSpec,
    ModelSpec,
    NameOrUri,
    NonNegativeFloat,
    ObjectiveSpec,
    Operational,
    PositiveFloat,
    PositiveInt,
    Proportion,
    SamplerSpec,
    Spec,
    Structural,
    Trajectory,
    Uri,
    heads_conflict,
    model_of,
    stage_conflicts,
    suits_fp8,
    wrong_model,
)
from runner.recipes.tts.encoders.config import (
    CodecSpec,
    ModernBertText,
    PrecomputedCodec,
    SpeakerEncoderSpec,
    TextEncoderSpec,
    TransformersCodec,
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
        PinnedRevisions,
        SampleMetric,
        Sampler,
        SequenceGroup,
        WeightSource,
    )


_FP8_SKIP = (
    *("input_proj", "context_proj", "span_proj", "valid_proj", "output_proj"),
    *("time_mlp.*", "speaker_film.*", "speaker_head.*"),
)
_MAY_CHANGE_BETWEEN_STAGES = (
    *("max_frames", "fp8_skip", "max_tokens", "griffin_lim_rounds", "per_speaker", "min_seconds", "layout"),
)
_OUTSIDE_TEXT_ENCODER = ("text_norm.*", "time_mlp.*", "*_proj.*", "blocks.*", "output_norm.*", "speaker_*")
_MERGED_ROWS = Join(column="merged", key="key", separator="\N{HEAVY PLUS SIGN}", none="\N{CROSS MARK}")
"""Darya's datasets have merged rows, whose latents are those of the rows that they name, concatenated."""


class SpeakerSpec(Spec):
    """Conditions the generator on a speaker embedding."""

    encoder: SpeakerEncoderSpec = Field(default_factory=SpeakerEncoderSpec.of)
    film_width: PositiveInt = 1024
    """The hidden size of the MLP that maps the speaker embedding to FiLM scales and shifts."""


class TTSModel(ModelSpec):
    """A transformer that generates the latent frames of an audio codec from text, trained by flow matching."""

    default_sampler = "tts_euler"
    export_formats = ("original",)
    buckets_by = ("length",)
    blocks_use_autocast = True

    width: PositiveInt
    blocks: Depth
    heads: PositiveInt
    mlp_width: PositiveInt
    time_features: PositiveInt = 512
    """The size of the sinusoidal timestep embedding."""
    modulation_rank: PositiveInt = 256
    """The rank of each sublayer's low-rank adaLN modulation."""
    max_frames: Trajectory[PositiveInt] = 376
    """The maximum number of latent frames in a sample. Longer rows are skipped and counted, never cropped."""
    text: TextEncoderSpec
    codec: CodecSpec = Field(default_factory=CodecSpec.of)
    speaker: SpeakerSpec | None = None
    """Turns on speaker conditioning: adds the FiLM network, and a head that predicts the speaker embedding."""
    fp8_skip: Trajectory[list[str]] = Field(default_factory=lambda: list(_FP8_SKIP))
    """Name patterns of the linear layers that are not converted to FP8."""

    def build(self) -> torch.nn.Module:
        from runner.recipes.tts.model import Generator

        return Generator(self)

    def columns(self) -> dict[str, Column]:
        encoder = self.speaker.encoder if self.speaker else None
        files = [self.codec.reads, *([encoder.reads] if encoder else [])]
        columns = {role: Column("file_name", "audio") if role == "audio" else Column(role, "array") for role in files}
        if isinstance(self.codec, PrecomputedCodec):
            columns["latents"] = Column("latents", "array", join=_MERGED_ROWS)
        columns["text"] = Column("text")
        # Stage 1 does not use the speaker column. It accepts it so that both stages can share one `data.columns`.
        columns["speaker"] = Column("speaker", required=bool(encoder and encoder.per_speaker), may_be_absent=True)
        return columns

    def data_module(self, data: DataSource, assets: Assets, device: torch.device) -> DataModule:
        from runner.recipes.tts.data import SpeechDataModule

        return SpeechDataModule(self, assets, device)

    def repeated_blocks(self, network: torch.nn.Module) -> list[torch.nn.Module]:
        return [*network.get_submodule("blocks").children(), *network.text_encoder.layers]  # type: ignore[union-attr,misc]

    def initializer(self) -> Initializer:
        from runner.recipes.tts.model import initialize

        return initialize

    def largest_sample(self, data: DataSource) -> Any:
        import torch

        from runner.recipes.tts.data import Utterance

        speaker = torch.ones(self.speaker.encoder.size) if self.speaker else None
        tokens = torch.zeros(self.text.max_tokens, dtype=torch.long)
        return Utterance(torch.zeros(self.max_frames, self.codec.size), tokens, speaker)

    def sequence_conflict(self, size: int) -> str | None:
        return heads_conflict(self.heads, size)

    def split_sequence(self, network: Any, group: SequenceGroup) -> None:
        network.split_sequence(group)

    def converts_to_fp8(self, name: str, module: torch.nn.Module) -> bool:
        return suits_fp8(module) and not any(fnmatchcase(name, pattern) for pattern in self.fp8_skip)

    def pretrained_weights(self, revisions: PinnedRevisions) -> WeightSource | None:
        if not (isinstance(self.text, ModernBertText) and self.text.pretrained):
            return None
        from runner.recipes.tts.encoders.pretrained_text import pretrained_text

        return pretrained_text(self.text, revisions)

    @property
    def is_pretrained(self) -> bool:
        """False, because at most the text encoder is pretrained, unless a subclass overrides `pretrained_weights`."""
        return type(self).pretrained_weights is not TTSModel.pretrained_weights

    def added_to_pretrained(self) -> list[str]:
        return [*_OUTSIDE_TEXT_ENCODER] if getattr(self.text, "pretrained", None) else []

    def import_weights(self, weights: WeightSource, manifest: Manifest) -> WeightSource:
        from runner.recipes.tts.convert import read_checkpoint

        return read_checkpoint(weights)

    def export(self, layout: str, weights: WeightSource, manifest: Manifest, out: Location) -> None:
        from runner.recipes.tts.convert import write_checkpoint

        write_checkpoint(weights, self, out)

    def default_metrics(self) -> dict[str, MetricSpec]:
        return {"speech": MetricSpec.of("speech")} if self.codec.reads == "audio" else {}

    def conflicts_with_parent(self, parent: ModelSpec) -> ConfigErrors:
        conflicts = stage_conflicts(self, parent, (*_MAY_CHANGE_BETWEEN_STAGES, "speaker"))
        # One stage may set `codec.dim` while the other reads it from the codec's config. That is not a conflict.
        codecs = (self.codec, getattr(parent, "codec", None))
        from_config = any(isinstance(codec, TransformersCodec) and codec.dim is None for codec in codecs)
        yield from (conflict for conflict in conflicts if not (from_config and conflict[0] == "codec.dim"))

    def check_heads(self, manifest: Manifest) -> ConfigErrors:
        if self.heads % 2 or self.width % (2 * self.heads):
            message = f"found {self.heads}; expected an even number that divides model.width = {self.width}"
            yield "heads", f"{message} into heads of an even size."

    def check_time_features(self, manifest: Manifest) -> ConfigErrors:
        if self.time_features % 2:
            yield "time_features", f"found {self.time_features}; expected an even number."


CRITIC = "critic"


def tts_model(manifest: Manifest) -> TTSModel:
    return model_of(manifest, TTSModel)


class CriticSpec(Spec):
    """The Conformer critic (discriminator), which scores the generator's hidden states."""

    width: PositiveInt = 512
    layers: Depth = 3
    heads: PositiveInt = 8
    kernel: PositiveInt = 15
    """The kernel size of the depthwise convolutions. The first layer uses half of it, rounded down."""
    dropout: Trajectory[BelowOne] = 0.2

    def check_width(self, manifest: Manifest) -> ConfigErrors:
        if self.width % 8 or self.width % self.heads:
            yield "width", f"found {self.width}; expected a multiple of 8 and of the {self.heads} heads."

    def check_kernel(self, manifest: Manifest) -> ConfigErrors:
        if self.kernel % 4 != 3:
            yield "kernel", f"found {self.kernel}; both it and kernel // 2 must be odd, such as 3, 7, 11, 15 or 31."


class AdversarialSpec(Spec):
    """Adds a least-squares GAN loss, and the critic network that it needs."""

    weight: NonNegativeFloat = 1.0
    estimate: Literal["posterior", "noise_plus_velocity"] = "posterior"
    """How the fake sample is computed from the velocity v: x + (1 - t)·v for "posterior", otherwise noise + v."""
    features: Literal["frozen", "live"] = "frozen"
    """Whose hidden states the critic reads: the EMA's ("frozen") or those of the generator being trained ("live")."""
    critic: Structural[CriticSpec] = Field(default_factory=CriticSpec)

    def check_ema(self, manifest: Manifest) -> ConfigErrors:
        if self.features == "frozen" and manifest.ema is None:
            message = '"frozen" features come from the EMA, but there is no [ema] table. Add one, or use "live".'
            yield "features", message


class FlowObjective(ObjectiveSpec):
    """Flow matching on a masked span of each sample, with optional speaker and adversarial losses."""

    span_min: Proportion = 0.7
    """The smallest fraction of a sample's frames that is masked."""
    span_max: Proportion = 1.0
    """The largest fraction of a sample's frames that is masked."""
    whole_row: Proportion = 0.0
    """The probability that the span covers the whole row, as it does when sampling without an audio prompt."""
    shift: Annotated[PositiveFloat, LegacyDefault(1.0)] = 1.0
    """The timestep shift. Above 1, more timesteps are drawn near noise, where word order and timing are decided."""
    drop_both: Proportion = 0.1
    """The probability of dropping both the text and the speaker, for classifier-free guidance."""
    drop_text: Proportion = 0.1
    """The probability of dropping only the text."""
    drop_speaker: Proportion = 0.0
    """The probability of dropping only the speaker."""
    drop_in_eval: Annotated[Operational[bool], LegacyDefault(True)] = False
    """Whether the held-out loss has the conditioning dropout too. A run keeps the value that it started with."""
    speaker_weight: NonNegativeFloat | None = None
    """The weight of the speaker head's loss. The default is 0.1."""
    adversarial: AdversarialSpec | None = None

    def build(self, manifest: Manifest) -> Objective[Any]:
        from runner.recipes.tts.objective import SpanInfilling

        return SpanInfilling(self, tts_model(manifest).text.pad_id, compiled=manifest.train.compile)

    def auxiliary_networks(self) -> tuple[str, ...]:
        return (CRITIC,) if self.adversarial else ()

    def build_network(self, name: str, manifest: Manifest) -> torch.nn.Module:
        from runner.recipes.tts.critic import Critic

        assert self.adversarial
        model = tts_model(manifest)
        return Critic(model.blocks * model.width, self.adversarial.critic)

    def repeated_blocks(self, name: str, network: torch.nn.Module) -> list[torch.nn.Module]:
        return [*network.get_submodule("halvings").children(), *network.get_submodule("layers").children()]

    def initializer(self, name: str) -> Initializer:
        from runner.recipes.tts.layers import reset_parameters

        return reset_parameters

    def check_model(self, manifest: Manifest) -> ConfigErrors:
        yield from wrong_model(self, manifest, TTSModel, '"tts"')
        if isinstance(manifest.model, TTSModel) and manifest.model.speaker is None:
            for key in ("drop_speaker", "speaker_weight"):
                if getattr(self, key):
                    yield key, "would do nothing, since there is no [model.speaker] table."

    def check_span(self, manifest: Manifest) -> ConfigErrors:
        if self.span_min > self.span_max:
            yield "span_min", f"found {self.span_min}; expected at most span_max, {self.span_max}."

    def check_dropout(self, manifest: Manifest) -> ConfigErrors:
        if (total := self.drop_both + self.drop_text + self.drop_speaker) > 1 + 1e-9:
            yield "drop_text", f"drop_both, drop_text and drop_speaker add up to {total:g}; expected at most 1."


class EulerSampler(SamplerSpec):
    """Generates speech with Euler steps and classifier-free guidance."""

    steps: Annotated[int, Field(ge=1, le=10_000)] = 32
    shift: Annotated[PositiveFloat, LegacyDefault(1.0)] = 1.0
    """The timestep shift. Above 1, the steps are shorter near noise and longer near the data."""
    temperature: Annotated[PositiveFloat, LegacyDefault(1.0)] = 1.0
    """Scales the initial noise. Below 1, speech varies less."""
    guidance: NonNegativeFloat = 2.0
    """The strength of classifier-free guidance. 0 turns it off."""
    speaker_guidance: NonNegativeFloat | None = None
    """A separate guidance strength for the speaker. It needs training with `objective.drop_speaker` above 0."""
    seconds: PositiveFloat | None = None
    """The duration to generate. By default it is estimated from the audio prompt's or the dataset's speaking rate."""
    min_seconds: Annotated[NonNegativeFloat, LegacyDefault(0.0)] = 1.0
    """A lower bound on a duration that is estimated from a speaking rate, so not on `seconds` or a training text's.

    It is capped at the longest training clip, and at what `model.max_frames` leaves after the audio prompt.
    """
    pause: Annotated[float, Field(ge=0, le=60), LegacyDefault(0.2)] = 0.2
    """Seconds of silence between the segments of a long text."""
    speaker: str | None = None
    """A name from the data's speaker column."""
    voice: Uri | None = None
    """A file to compute the speaker embedding from, instead of naming a `speaker`."""
    audio: Uri | None = None
    """An audio prompt: a clip that the generated speech continues."""
    audio_text: str | None = None
    """The transcript of the audio prompt."""
    trim_prompt: Annotated[bool, LegacyDefault(False)] = False
    """Leave the audio prompt out of the generated file."""

    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> Sampler:
        from runner.recipes.tts.sampler import TTSSampler

        return TTSSampler(self, tts_model(manifest), assets, device)

    def check_model(self, manifest: Manifest) -> ConfigErrors:
        yield from wrong_model(self, manifest, TTSModel, '"tts"')
        if isinstance(manifest.model, TTSModel) and manifest.model.speaker is None:
            for key in ("speaker", "voice", "speaker_guidance"):
                if getattr(self, key) is not None:
                    yield key, "would do nothing: this model has no [model.speaker] table, as in stage 1."

    def check_voice(self, manifest: Manifest) -> ConfigErrors:
        if self.speaker is not None and self.voice is not None:
            yield "voice", f'speaker is set too ("{self.speaker}"). Set only one; --input speaker= clears it.'

    def check_audio(self, manifest: Manifest) -> ConfigErrors:
        if (self.audio is None) != (self.audio_text is None):
            yield "audio_text" if self.audio else "audio", "is missing. An audio prompt needs audio and audio_text."
        elif self.trim_prompt and self.audio is None:
            yield "trim_prompt", "would do nothing without an audio prompt."

    def check_speaker_guidance(self, manifest: Manifest) -> ConfigErrors:
        objective = manifest.objective
        if self.speaker_guidance is not None and isinstance(objective, FlowObjective) and not objective.drop_speaker:
            yield "speaker_guidance", "needs a model that was trained with objective.drop_speaker above 0."


def compares_speakers(model: TTSModel) -> bool:
    """Return whether speaker similarity can be measured, which needs a speaker encoder that reads audio."""
    return model.speaker is not None and model.speaker.encoder.reads == "audio"


class SpeechMetricSpec(MetricSpec):
    """The word error rate of Whisper's transcripts, and speaker similarity if the model has a speaker encoder."""

    pretrained: NameOrUri = "openai/whisper-base"
    """A Whisper model: a hub name or a local folder."""
    revision: str | None = None
    language: str = "en"
    """Whisper's code or name for the language of the data."""

    def names(self, manifest: Manifest) -> tuple[str, ...]:
        has_speakers = isinstance(manifest.model, TTSModel) and compares_speakers(manifest.model)
        return ("wer", "wer_real", "wer_codec", *("speaker_similarity", "speaker_similarity_codec") * has_speakers)

    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> SampleMetric:
        from runner.recipes.tts.metric import SpeechMetric

        return SpeechMetric(self, model_of(manifest, TTSModel), assets, device)

    def check_model(self, manifest: Manifest) -> ConfigErrors:
        yield from wrong_model(self, manifest, TTSModel, '"tts"')
        if isinstance(manifest.model, TTSModel) and manifest.model.codec.reads != "audio":
            yield "type", f'"{self.type}" needs audio, but a "{manifest.model.codec.type}" codec cannot decode any.'

    def check_best(self, manifest: Manifest) -> ConfigErrors:
        best, direction = manifest.checkpoint.best, manifest.checkpoint.best_is
        correct_direction = {"wer": "lowest", "speaker_similarity": "highest"}
        if best is None or best not in self.names(manifest):
            return
        if best not in correct_direction:
            yield "/checkpoint.best", f'"{best}" is the same at every step. Use "{best.rpartition("_")[0]}".'
        elif direction != correct_direction[best]:
            yield (
                "/checkpoint.best_is",
                f'the {direction} "{best}" is the worst. Set it to "{correct_direction[best]}".',
            )
