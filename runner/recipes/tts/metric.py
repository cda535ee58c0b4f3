"""Scores generated speech beside the real recording and that recording's round trip through the codec."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from runner.plugin import (
    Assets,
    EvalSample,
    File,
    GeneratedOutput,
    PinnedRevisions,
    SampleMetric,
    Score,
    Unreadable,
    UserError,
)
from runner.recipes.tts.config import SpeechMetricSpec, TTSModel, compares_speakers
from runner.recipes.tts.data import SpeechDataModule
from runner.recipes.tts.encoders.base import AudioClip, sample_file
from runner.recipes.tts.recognition import Whisper, word_errors
from runner.recipes.tts.stats import Scale


class _Heard(NamedTuple):
    transcript: str
    embedding: Tensor | None
    """None without a speaker encoder, and for a clip that is too short for it."""


class SpeechMetric(SampleMetric):
    def __init__(self, spec: SpeechMetricSpec, model: TTSModel, assets: Assets, device: torch.device) -> None:
        self._model, self._assets, self._device = model, assets, device
        try:
            # The run's pins are left alone, since its weights do not depend on the recognizer.
            self._whisper = Whisper(
                PinnedRevisions({}).folder(spec.pretrained, spec.revision, ""), spec.language, device
            )
        except UserError as error:
            raise UserError(
                f"The word error rate needs Whisper. {error}\nIts keys, pretrained and language, are in "
                "[eval.metrics.NAME]. runner eval --loss-only does without it."
            ) from error
        self._baselines: dict[int, tuple[_Heard, _Heard]] = {}
        """By sample: the real recording and its round trip, which are the same at every step."""

    @cached_property
    def _encoders(self) -> SpeechDataModule:
        return SpeechDataModule(self._model, self._assets, self._device)

    def unload(self) -> None:
        self._whisper.unload()
        vars(self).pop("_encoders", None)

    def score(self, batch: Sequence[EvalSample]) -> list[Score]:
        if new := [item for item in batch if item.number not in self._baselines]:
            real, codec = [_clip(item.row["audio"]) for item in new], self._encoders.latents.codec
            round_trips = [_sample_clip(codec.decode(codec.encode(clip))) for clip in real]
            pairs = zip(self._hear(real), self._hear(round_trips), strict=True)
            self._baselines |= zip((item.number for item in new), pairs, strict=True)
        generated = self._hear([_sample_clip(item.sample) for item in batch])
        return [self._compare(item, own) for item, own in zip(batch, generated, strict=True)]

    def _compare(self, item: EvalSample, generated: _Heard) -> Score:
        (real, round_trip), words = self._baselines[item.number], self._whisper.words(item.prompt)
        ratios: dict[str, tuple[float, float]] = {}
        transcripts = {}
        for suffix, heard in {"": generated, "_real": real, "_codec": round_trip}.items():
            ratios[f"wer{suffix}"] = word_errors(words, self._whisper.words(heard.transcript)), len(words)
            transcripts[f"transcript{suffix}"] = heard.transcript
            if heard is not real and heard.embedding is not None and real.embedding is not None:
                similarity = torch.cosine_similarity(heard.embedding, real.embedding, dim=0)
                ratios[f"speaker_similarity{suffix}"] = float(similarity), 1
        return Score(ratios, transcripts)

    def _hear(self, clips: Sequence[AudioClip]) -> list[_Heard]:
        transcripts = self._whisper.transcribe([clip.audio for clip in clips])
        return [_Heard(text, self._embedding(clip)) for text, clip in zip(transcripts, clips, strict=True)]

    def _embedding(self, clip: AudioClip) -> Tensor | None:
        if not (compares_speakers(self._model) and self._encoders.voice):
            return None
        try:
            vector = self._encoders.voice.encoder.encode(clip)
        except Unreadable:
            return None
        return None if vector is None else Scale(self._assets.get("vector_scale")).apply(vector)


def _clip(file: File) -> AudioClip:
    return AudioClip(file, math.inf, "")


def _sample_clip(sample: GeneratedOutput) -> AudioClip:
    return _clip(sample_file(sample))
