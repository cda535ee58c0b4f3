"""The encoders whose outputs are cached for each row, each under its own key: latents, tokens and speaker embedding."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from runner.plugin import (
    BatchEncoder,
    Encoder,
    Features,
    File,
    LoadedFile,
    LoadedRow,
    PinnedRevisions,
    Row,
    SampleShape,
    Skipped,
)
from runner.recipes.tts.config import TTSModel
from runner.recipes.tts.encoders.base import AudioClip, PrecomputedLatentReader
from runner.recipes.tts.encoders.config import SpeakerEncoderSpec, TextEncoderSpec
from runner.recipes.tts.tokens import build_tokenizer

_VERSION = 1
_NOT_IN_CACHE_KEY = ("standardize", "per_speaker", "griffin_lim_rounds", "pretrained", "revision")
"""Settings that apply only after encoding, or that only say where the weights are."""


def _identity(spec: dict[str, object], revisions: PinnedRevisions) -> list[object]:
    """Return an encoder's cache identity, in which weights count by their hash or commit and not by their path."""
    settings = {key: value for key, value in spec.items() if key not in _NOT_IN_CACHE_KEY}
    return ["tts", _VERSION, settings, revisions.known.get(str(spec.get("pretrained")))]


class LatentEncoder(BatchEncoder[AudioClip]):
    """Encodes a row's audio with the codec, or reads its precomputed latents. Rows that are too long are skipped."""

    load_gives_shape = False

    def __init__(self, model: TTSModel, revisions: PinnedRevisions, device: torch.device) -> None:
        self.codec, self._max_frames = model.codec.build(revisions, device), model.max_frames
        self.reads = (model.codec.reads,)
        self.identity = [*_identity(model.codec.dump(stored=True), revisions), self._max_frames]
        self._too_long_reason = f"longer than model.max_frames = {self._max_frames}"
        self.max_seconds = (self._max_frames + 2) / self.codec.frame_rate

    def clip(self, file: File) -> AudioClip:
        """Wrap a file as a clip that raises `Skipped` when it is decoded, if it is longer than the model allows."""
        return AudioClip(file, self.max_seconds, self._too_long_reason)

    def load_column(self, row: Row, role: str) -> LoadedRow[AudioClip]:
        """Load the file in one of the row's columns. The several files of a merged row are concatenated."""
        if isinstance(files := row[role], list):
            assert isinstance(self.codec, PrecomputedLatentReader)
            return LoadedRow(self.clip(self.codec.concatenate(files)))
        clip = self.clip(LoadedFile.of(files))
        if role != "audio":
            return LoadedRow(clip)
        return LoadedRow(clip, SampleShape(source_frames=len(clip.audio.samples), seconds=clip.audio.seconds))

    def load(self, row: Row) -> LoadedRow[AudioClip]:
        return self.load_column(row, self.reads[0])

    def encode_batch(self, batch: Sequence[LoadedRow[AudioClip]]) -> list[tuple[Features, SampleShape]]:
        clips = [clip for clip, _ in batch]
        encoded = (
            self.codec.encode_batch(clips) if hasattr(self.codec, "encode_batch") else map(self.codec.encode, clips)
        )
        return [
            self._with_shape(latents, sample_shape) for latents, (_, sample_shape) in zip(encoded, batch, strict=True)
        ]

    def _with_shape(self, latents: torch.Tensor, sample_shape: SampleShape) -> tuple[Features, SampleShape]:
        if len(latents) > self._max_frames:
            raise Skipped(self._too_long_reason)
        seconds = sample_shape.seconds or len(latents) / self.codec.frame_rate
        return {"latents": latents}, sample_shape._replace(length=len(latents), seconds=seconds)


class TokenEncoder(Encoder):
    """Tokenizes a row's text. Text that is too long is truncated, but keeps its end token."""

    reads, fixed_shape = ("text",), SampleShape()

    def __init__(self, spec: TextEncoderSpec, revisions: PinnedRevisions) -> None:
        self.tokenize, self._max_tokens = build_tokenizer(spec, revisions), spec.max_tokens
        self.identity = ["tts", _VERSION, revisions.known.get(str(spec.tokenizer)), self._max_tokens]
        self.truncations = (f"The text of {{rows}} is cut at model.text.max_tokens = {self._max_tokens}",)

    def encode(self, row: Row) -> tuple[Features, SampleShape]:
        ids = self.tokenize(row["text"])
        kept = [*ids[:-1][: self._max_tokens - 1], ids[-1]]
        is_truncated = len(kept) < len(ids)
        return {"tokens": torch.tensor(kept), "cut": torch.tensor([is_truncated])}, SampleShape(truncated=is_truncated)


class SpeakerEmbeddingEncoder(BatchEncoder[AudioClip]):
    """Computes a row's speaker embedding. Clips are encoded one at a time, because padding would change the result."""

    fixed_shape = SampleShape()

    def __init__(
        self, spec: SpeakerEncoderSpec, latents: LatentEncoder, revisions: PinnedRevisions, device: torch.device
    ) -> None:
        self.encoder, self._latents = spec.build(revisions, device), latents
        self.reads, self.identity = (spec.reads,), ["voice", *_identity(spec.dump(), revisions), latents.max_seconds]

    def load(self, row: Row) -> LoadedRow[AudioClip]:
        return LoadedRow(self._latents.load_column(row, self.reads[0]).value)

    def encode_batch(self, batch: Sequence[LoadedRow[AudioClip]]) -> list[tuple[Features, SampleShape]]:
        embeddings = (self.encoder.encode(clip) for clip, _ in batch)
        return [({} if embedding is None else {"vector": embedding}, SampleShape()) for embedding in embeddings]
