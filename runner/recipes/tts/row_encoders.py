"""The three things that are cached for a row, each under its own key: latents, tokens and a speaker vector."""

from __future__ import annotations

import torch

from runner.data.files import File
from runner.data.index import Row
from runner.data.interfaces import Encoder, Features, Measures, Skipped
from runner.data.pretrained import Pins
from runner.recipes.tts.encoder_specs import SpeakerEncoderSpec, TextEncoderSpec
from runner.recipes.tts.encoders import Clip
from runner.recipes.tts.model_spec import TTSModel
from runner.recipes.tts.tokens import build_tokenizer

_VERSION = 1
_AFTER_ENCODING = ("standardize", "per_speaker", "griffin_lim_rounds", "pretrained", "revision")


def _identity(spec: dict[str, object], pins: Pins) -> list[object]:
    """Weights count by their contents or commit, not by where they lie."""
    settings = {key: value for key, value in spec.items() if key not in _AFTER_ENCODING}
    return ["tts", _VERSION, settings, pins.known.get(str(spec.get("pretrained")))]


class Latents(Encoder):
    def __init__(self, model: TTSModel, pins: Pins, device: torch.device) -> None:
        self.codec, self._most = model.codec.build(pins, device), model.max_frames
        self.reads, self.identity = (model.codec.reads,), [*_identity(model.codec.dump(), pins), self._most]
        self._too_long = f"longer than model.max_frames = {self._most}"
        self.max_seconds = (self._most + 2) / self.codec.frame_rate

    def clip(self, file: File) -> Clip:
        return Clip(file, self.max_seconds, self._too_long)

    def encode(self, row: Row) -> tuple[Features, Measures]:
        clip = self.clip(row[self.reads[0]])
        latents = self.codec.encode(clip)
        if len(latents) > self._most:
            raise Skipped(self._too_long)
        measures = Measures(length=len(latents), seconds=len(latents) / self.codec.frame_rate)
        if self.reads == ("audio",):
            measures = measures._replace(source_frames=len(clip.audio.samples), seconds=clip.audio.seconds)
        return {"latents": latents}, measures


class Tokens(Encoder):
    reads = ("text",)

    def __init__(self, spec: TextEncoderSpec, pins: Pins) -> None:
        self.tokenize, self._most = build_tokenizer(spec, pins), spec.max_tokens
        self.identity = ["tts", _VERSION, pins.known.get(str(spec.tokenizer)), self._most]

    def encode(self, row: Row) -> tuple[Features, Measures]:
        ids = self.tokenize(row["text"])
        cut = [*ids[:-1][: self._most - 1], ids[-1]]
        return {"tokens": torch.tensor(cut), "cut": torch.tensor([len(cut) < len(ids)])}, Measures()


class Voice(Encoder):
    def __init__(self, spec: SpeakerEncoderSpec, latents: Latents, pins: Pins, device: torch.device) -> None:
        self.encoder, self._latents = spec.build(pins, device), latents
        self.reads, self.identity = (spec.reads,), ["voice", *_identity(spec.dump(), pins), latents.max_seconds]

    def encode(self, row: Row) -> tuple[Features, Measures]:
        vector = self.encoder.encode(self._latents.clip(row[self.reads[0]]))
        return {} if vector is None else {"vector": vector}, Measures()
