"""The three things that are cached for a row, each under its own key: latents, tokens and a speaker vector."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from runner.data.files import File, LoadedFile
from runner.data.index import Row
from runner.data.interfaces import BatchEncoder, Encoder, Features, Loaded, Measures, Skipped
from runner.data.pretrained import Pins
from runner.recipes.tts.encoder_specs import SpeakerEncoderSpec, TextEncoderSpec
from runner.recipes.tts.encoders import Clip, StoredLatents
from runner.recipes.tts.model_spec import TTSModel
from runner.recipes.tts.tokens import build_tokenizer

_VERSION = 1
_AFTER_ENCODING = ("standardize", "per_speaker", "griffin_lim_rounds", "pretrained", "revision")


def _identity(spec: dict[str, object], pins: Pins) -> list[object]:
    """Weights count by their contents or commit, not by where they lie."""
    settings = {key: value for key, value in spec.items() if key not in _AFTER_ENCODING}
    return ["tts", _VERSION, settings, pins.known.get(str(spec.get("pretrained")))]


class Latents(BatchEncoder[Clip]):
    load_gives_shape = False

    def __init__(self, model: TTSModel, pins: Pins, device: torch.device) -> None:
        self.codec, self._most = model.codec.build(pins, device), model.max_frames
        self.reads, self.identity = (model.codec.reads,), [*_identity(model.codec.dump(stored=True), pins), self._most]
        self._too_long = f"longer than model.max_frames = {self._most}"
        self.max_seconds = (self._most + 2) / self.codec.frame_rate

    def clip(self, file: File) -> Clip:
        return Clip(file, self.max_seconds, self._too_long)

    def decoded(self, row: Row, role: str) -> Loaded[Clip]:
        if isinstance(files := row[role], list):
            assert isinstance(self.codec, StoredLatents)
            return Loaded(self.clip(self.codec.concatenated(files)))
        clip = self.clip(LoadedFile.of(files))
        if role != "audio":
            return Loaded(clip)
        return Loaded(clip, Measures(source_frames=len(clip.audio.samples), seconds=clip.audio.seconds))

    def load(self, row: Row) -> Loaded[Clip]:
        return self.decoded(row, self.reads[0])

    def encode_batch(self, batch: Sequence[Loaded[Clip]]) -> list[tuple[Features, Measures]]:
        clips = [clip for clip, _ in batch]
        each = self.codec.encode_batch(clips) if hasattr(self.codec, "encode_batch") else map(self.codec.encode, clips)
        return [self._measured(latents, measures) for latents, (_, measures) in zip(each, batch, strict=True)]

    def _measured(self, latents: torch.Tensor, measures: Measures) -> tuple[Features, Measures]:
        if len(latents) > self._most:
            raise Skipped(self._too_long)
        seconds = measures.seconds or len(latents) / self.codec.frame_rate
        return {"latents": latents}, measures._replace(length=len(latents), seconds=seconds)


class Tokens(Encoder):
    reads, fixed_shape = ("text",), Measures()

    def __init__(self, spec: TextEncoderSpec, pins: Pins) -> None:
        self.tokenize, self._most = build_tokenizer(spec, pins), spec.max_tokens
        self.identity = ["tts", _VERSION, pins.known.get(str(spec.tokenizer)), self._most]
        self.truncations = (f"The text of {{rows}} is cut at model.text.max_tokens = {self._most}",)

    def encode(self, row: Row) -> tuple[Features, Measures]:
        ids = self.tokenize(row["text"])
        cut = [*ids[:-1][: self._most - 1], ids[-1]]
        is_cut = len(cut) < len(ids)
        return {"tokens": torch.tensor(cut), "cut": torch.tensor([is_cut])}, Measures(truncated=is_cut)


class Voice(BatchEncoder[Clip]):
    """Its network is given one clip at a time, since padding would change the speaker embedding."""

    fixed_shape = Measures()

    def __init__(self, spec: SpeakerEncoderSpec, latents: Latents, pins: Pins, device: torch.device) -> None:
        self.encoder, self._latents = spec.build(pins, device), latents
        self.reads, self.identity = (spec.reads,), ["voice", *_identity(spec.dump(), pins), latents.max_seconds]

    def load(self, row: Row) -> Loaded[Clip]:
        return Loaded(self._latents.decoded(row, self.reads[0]).value)

    def encode_batch(self, batch: Sequence[Loaded[Clip]]) -> list[tuple[Features, Measures]]:
        vectors = (self.encoder.encode(clip) for clip, _ in batch)
        return [({} if vector is None else {"vector": vector}, Measures()) for vector in vectors]
