"""The three things that are cached for a row, each under its own key: latents, tokens and a speaker vector."""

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
from runner.recipes.tts.encoders.base import AudioClip, StoredLatents
from runner.recipes.tts.encoders.config import SpeakerEncoderSpec, TextEncoderSpec
from runner.recipes.tts.tokens import build_tokenizer

_VERSION = 1
_AFTER_ENCODING = ("standardize", "per_speaker", "griffin_lim_rounds", "pretrained", "revision")


def _identity(spec: dict[str, object], revisions: PinnedRevisions) -> list[object]:
    """Weights count by their contents or commit, not by where they lie."""
    settings = {key: value for key, value in spec.items() if key not in _AFTER_ENCODING}
    return ["tts", _VERSION, settings, revisions.known.get(str(spec.get("pretrained")))]


class Latents(BatchEncoder[AudioClip]):
    load_gives_shape = False

    def __init__(self, model: TTSModel, revisions: PinnedRevisions, device: torch.device) -> None:
        self.codec, self._most = model.codec.build(revisions, device), model.max_frames
        self.reads, self.identity = (
            (model.codec.reads,),
            [*_identity(model.codec.dump(stored=True), revisions), self._most],
        )
        self._too_long = f"longer than model.max_frames = {self._most}"
        self.max_seconds = (self._most + 2) / self.codec.frame_rate

    def clip(self, file: File) -> AudioClip:
        return AudioClip(file, self.max_seconds, self._too_long)

    def decoded(self, row: Row, role: str) -> LoadedRow[AudioClip]:
        if isinstance(files := row[role], list):
            assert isinstance(self.codec, StoredLatents)
            return LoadedRow(self.clip(self.codec.concatenated(files)))
        clip = self.clip(LoadedFile.of(files))
        if role != "audio":
            return LoadedRow(clip)
        return LoadedRow(clip, SampleShape(source_frames=len(clip.audio.samples), seconds=clip.audio.seconds))

    def load(self, row: Row) -> LoadedRow[AudioClip]:
        return self.decoded(row, self.reads[0])

    def encode_batch(self, batch: Sequence[LoadedRow[AudioClip]]) -> list[tuple[Features, SampleShape]]:
        clips = [clip for clip, _ in batch]
        each = self.codec.encode_batch(clips) if hasattr(self.codec, "encode_batch") else map(self.codec.encode, clips)
        return [self._measured(latents, sample_shape) for latents, (_, sample_shape) in zip(each, batch, strict=True)]

    def _measured(self, latents: torch.Tensor, sample_shape: SampleShape) -> tuple[Features, SampleShape]:
        if len(latents) > self._most:
            raise Skipped(self._too_long)
        seconds = sample_shape.seconds or len(latents) / self.codec.frame_rate
        return {"latents": latents}, sample_shape._replace(length=len(latents), seconds=seconds)


class Tokens(Encoder):
    reads, fixed_shape = ("text",), SampleShape()

    def __init__(self, spec: TextEncoderSpec, revisions: PinnedRevisions) -> None:
        self.tokenize, self._most = build_tokenizer(spec, revisions), spec.max_tokens
        self.identity = ["tts", _VERSION, revisions.known.get(str(spec.tokenizer)), self._most]
        self.truncations = (f"The text of {{rows}} is cut at model.text.max_tokens = {self._most}",)

    def encode(self, row: Row) -> tuple[Features, SampleShape]:
        ids = self.tokenize(row["text"])
        cut = [*ids[:-1][: self._most - 1], ids[-1]]
        is_cut = len(cut) < len(ids)
        return {"tokens": torch.tensor(cut), "cut": torch.tensor([is_cut])}, SampleShape(truncated=is_cut)


class Voice(BatchEncoder[AudioClip]):
    """Its network is given one clip at a time, since padding would change the speaker embedding."""

    fixed_shape = SampleShape()

    def __init__(
        self, spec: SpeakerEncoderSpec, latents: Latents, revisions: PinnedRevisions, device: torch.device
    ) -> None:
        self.encoder, self._latents = spec.build(revisions, device), latents
        self.reads, self.identity = (spec.reads,), ["voice", *_identity(spec.dump(), revisions), latents.max_seconds]

    def load(self, row: Row) -> LoadedRow[AudioClip]:
        return LoadedRow(self._latents.decoded(row, self.reads[0]).value)

    def encode_batch(self, batch: Sequence[LoadedRow[AudioClip]]) -> list[tuple[Features, SampleShape]]:
        vectors = (self.encoder.encode(clip) for clip, _ in batch)
        return [({} if vector is None else {"vector": vector}, SampleShape()) for vector in vectors]
