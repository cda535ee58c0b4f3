"""Manifest tables of the recipe's pluggable parts: text encoders, codecs and speaker encoders."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from runner.plugin import (
    Component,
    ConfigErrors,
    Depth,
    LegacyDefault,
    NameOrUri,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Spec,
)

if TYPE_CHECKING:
    import torch

    from runner.plugin import Manifest, PinnedRevisions
    from runner.recipes.tts.encoders.base import Codec, SpeakerEncoder

BYTE_VOCABULARY = 259


class TextEncoderSpec(Component):
    """The text encoder, which is trained together with the generator, and its tokenizer."""

    kind: ClassVar[str] = "text_encoder"
    default_type = "transformer"

    width: PositiveInt
    layers: Depth
    heads: PositiveInt
    mlp_width: PositiveInt
    max_tokens: Annotated[int, Field(ge=3, le=1 << 16)] = 512
    tokenizer: NameOrUri | None = None
    """A hub name or a folder with tokenizer.json. By default the tokens are the text's UTF-8 bytes."""
    revision: str | None = None
    vocabulary: PositiveInt = BYTE_VOCABULARY
    pad_id: NonNegativeInt = 1

    @property
    def tokenizer_revision(self) -> str | None:
        return self.revision

    @abstractmethod
    def build(self) -> torch.nn.Module:
        """Build a module that maps token ids and a mask, both [B, N], to [B, N, width].

        The module must list its repeated blocks in an attribute `layers`.
        """

    def check_heads(self, manifest: Manifest) -> ConfigErrors:
        if self.width % (2 * self.heads):
            yield "heads", f"found {self.heads}; the width, {self.width}, must split into heads of an even size."

    def check_vocabulary(self, manifest: Manifest) -> ConfigErrors:
        if self.tokenizer is None and self.vocabulary < BYTE_VOCABULARY:
            yield "vocabulary", f"found {self.vocabulary}; byte tokens need at least {BYTE_VOCABULARY}."
        if self.pad_id >= self.vocabulary:
            yield "pad_id", f"found {self.pad_id}; expected less than the vocabulary, {self.vocabulary}."
        if self.tokenizer is None and self.revision is not None:
            yield "revision", "pins a tokenizer's revision, but no tokenizer is set."


class TransformerText(TextEncoderSpec):
    """A bidirectional transformer encoder with sinusoidal position embeddings."""

    def build(self) -> torch.nn.Module:
        from runner.recipes.tts.encoders.text import TransformerTextEncoder

        return TransformerTextEncoder(self)


class ModernBertText(TextEncoderSpec):
    """transformers' ModernBERT, either randomly initialized or pretrained, such as mmBERT."""

    pretrained: Annotated[NameOrUri | None, LegacyDefault(None)] = None
    """A hub name or a folder. Only its first `layers` layers are kept. `tokenizer` defaults to its tokenizer."""

    @model_validator(mode="before")
    @classmethod
    def _default_to_pretrained_tokenizer(cls, table: Any) -> Any:
        is_unset = isinstance(table, dict) and table.get("tokenizer") is None
        return {**table, "tokenizer": table.get("pretrained")} if is_unset else table

    @property
    def tokenizer_revision(self) -> str | None:
        """None if the tokenizer comes from elsewhere than `pretrained`, because `revision` then pins the encoder."""
        return self.revision if self.pretrained in (None, self.tokenizer) else None

    def build(self) -> torch.nn.Module:
        from runner.recipes.tts.encoders.text import ModernBertTextEncoder

        return ModernBertTextEncoder(self)


class Pretrained(Spec):
    """The keys that locate pretrained weights."""

    pretrained: NameOrUri
    """A hub name or a local path."""
    revision: str | None = None
    """A hub revision; by default the latest when the run first starts. Either way, the run is pinned to that commit."""


class MelBands(Spec):
    """The settings of a mel spectrogram. `window` and `hop` are in audio samples."""

    sample_rate: Annotated[int, Field(ge=1, le=768_000)] = 8000
    window: Annotated[int, Field(ge=16, le=1 << 16)] = 256
    hop: PositiveInt = 128
    bands: PositiveInt = 32

    def check_stft(self, manifest: Manifest) -> ConfigErrors:
        if self.hop > self.window // 2:
            yield "hop", f"found {self.hop}; expected at most half the window, {self.window // 2}."
        if self.bands > self.window // 2:
            yield "bands", f"found {self.bands}; expected at most half the window, {self.window // 2}."


class CodecSpec(Component):
    """The audio codec, whose latent frames the generator learns to produce."""

    kind: ClassVar[str] = "codec"
    default_type = "mel"
    reads: ClassVar[str] = "audio"
    """The role of the data column that the codec encodes."""

    standardize: bool = True
    """Standardize each channel to mean 0 and standard deviation 1 over the training set."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The size D of one latent frame."""

    @abstractmethod
    def build(self, revisions: PinnedRevisions, device: torch.device) -> Codec: ...


class MelCodec(CodecSpec, MelBands):
    """Log-mel frames, decoded by Griffin-Lim. It has no weights."""

    stack: PositiveInt = 2
    """The number of consecutive mel frames that are stacked into one latent frame."""
    griffin_lim_rounds: Annotated[int, Field(ge=0, le=100_000)] = 16

    @property
    def size(self) -> int:
        return self.bands * self.stack

    def build(self, revisions: PinnedRevisions, device: torch.device) -> Codec:
        from runner.recipes.tts.encoders.mel import GriffinLimCodec

        return GriffinLimCodec(self)


class PrecomputedCodec(CodecSpec):
    """Reads latents from the files in the `latents` column. Generated samples are then latents too, not audio."""

    reads = "latents"

    dim: PositiveInt
    frame_rate: PositiveFloat
    layout: Annotated[Literal["auto", "frames_first", "channels_first"], LegacyDefault("frames_first")] = "auto"
    """Whether arrays are [frames, dim] or [dim, frames]. "auto" infers it from each array's shape."""
    standardize: bool = False

    @property
    def size(self) -> int:
        return self.dim

    def build(self, revisions: PinnedRevisions, device: torch.device) -> Codec:
        from runner.recipes.tts.encoders.base import PrecomputedLatentReader

        return PrecomputedLatentReader(self)


class TransformersCodec(CodecSpec, Pretrained):
    """EnCodec, DAC or Mimi. The latents are the quantized vectors that the codec's decoder reads."""

    dim: PositiveInt | None = None
    """The size of a latent frame. By default it is read from the codec's config."""

    @property
    def size(self) -> int:
        from runner.recipes.tts.encoders.pretrained import latent_size

        return self.dim or latent_size(self.pretrained, self.revision)

    def build(self, revisions: PinnedRevisions, device: torch.device) -> Codec:
        from runner.recipes.tts.encoders.pretrained import NeuralCodec

        return NeuralCodec(self, revisions, device)


class SpeakerEncoderSpec(Component):
    """The frozen encoder that computes a speaker embedding for each clip."""

    kind: ClassVar[str] = "speaker_encoder"
    default_type = "mel_statistics"
    reads: ClassVar[str] = "audio"

    standardize: bool = False
    """Standardize each dimension of the embedding to mean 0 and standard deviation 1 over the training set."""
    per_speaker: bool = False
    """Give each clip its speaker's mean embedding, so that the speaker embedding does not leak the transcript."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The size E of a speaker embedding."""

    @abstractmethod
    def build(self, revisions: PinnedRevisions, device: torch.device) -> SpeakerEncoder: ...


class MelStatistics(SpeakerEncoderSpec, MelBands):
    """The mean and standard deviation over time of each log-mel band. It has no weights."""

    standardize: bool = True
    per_speaker: bool = True
    min_seconds: NonNegativeFloat = 0.0

    @property
    def size(self) -> int:
        return 2 * self.bands

    def build(self, revisions: PinnedRevisions, device: torch.device) -> SpeakerEncoder:
        from runner.recipes.tts.encoders.mel import MelStatisticsEncoder

        return MelStatisticsEncoder(self)


class PrecomputedSpeaker(SpeakerEncoderSpec):
    """Reads speaker embeddings of shape [dim] from the files in the `speaker_vector` column."""

    reads = "speaker_vector"

    dim: PositiveInt

    @property
    def size(self) -> int:
        return self.dim

    def build(self, revisions: PinnedRevisions, device: torch.device) -> SpeakerEncoder:
        from runner.recipes.tts.encoders.base import PrecomputedEmbeddingReader

        return PrecomputedEmbeddingReader(self)


class PretrainedSpeaker(SpeakerEncoderSpec, Pretrained):
    """A speaker encoder with pretrained weights."""

    dim: PositiveInt
    min_seconds: NonNegativeFloat = 0.5
    """Shorter clips get no speaker embedding, and are counted."""

    @property
    def size(self) -> int:
        return self.dim


class XVector(PretrainedSpeaker):
    """Any transformers model for `AutoModelForAudioXVector`, such as WavLM."""

    def build(self, revisions: PinnedRevisions, device: torch.device) -> SpeakerEncoder:
        from runner.recipes.tts.encoders.pretrained import XVectorEncoder

        return XVectorEncoder(self, revisions, device)


class TitaNet(PretrainedSpeaker):
    """A NeMo speaker model, from the hub or a .nemo file. It needs the `titanet` extra."""

    pretrained: NameOrUri = "nvidia/speakerverification_en_titanet_large"
    dim: PositiveInt = 192

    def build(self, revisions: PinnedRevisions, device: torch.device) -> SpeakerEncoder:
        from runner.recipes.tts.encoders.pretrained import TitaNetEncoder

        return TitaNetEncoder(self, revisions, device)
