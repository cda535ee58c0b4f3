"""Word error rate and speaker similarity of generated speech.

Two baselines are scored in the same way: the real recording, and its reconstruction (round trip) through the codec.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from runner.hub.whisper import word_errors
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
from runner.recipes.tts.encoders.base import AudioClip, output_as_file
from runner.recipes.tts.recognition import Whisper
from runner.recipes.tts.stats import Standardizer


class _Recognized(NamedTuple):
    """What Whisper and the speaker encoder make of one clip."""

    transcript: str
    embedding: Tensor | None
    """None if there is no speaker encoder, or if the clip is too short for it."""


class SpeechMetric(SampleMetric):
    """Scores each generated sample against the text and the recording of its held-out row."""

    def __init__(self, spec: SpeechMetricSpec, model: TTSModel, assets: Assets, device: torch.device) -> None:
        self._model, self._assets, self._device = model, assets, device
        try:
            # Whisper's revision is not pinned in the run, because the trained weights do not depend on it.
            self._whisper = Whisper(
                PinnedRevisions({}).folder(spec.pretrained, spec.revision, ""), spec.language, device
            )
        except UserError as error:
            raise UserError(
                f"The word error rate needs Whisper. {error}\nIts keys, pretrained and language, are in "
                "[eval.metrics.NAME]. runner eval --loss-only does not need Whisper."
            ) from error
        self._baselines: dict[int, tuple[_Recognized, _Recognized]] = {}
        """The real recording and its round trip, by sample number. They are the same at every evaluation."""

    @cached_property
    def _data_module(self) -> SpeechDataModule:
        return SpeechDataModule(self._model, self._assets, self._device)

    def unload(self) -> None:
        self._whisper.unload()
        vars(self).pop("_data_module", None)

    def score(self, batch: Sequence[EvalSample]) -> list[Score]:
        if new := [item for item in batch if item.number not in self._baselines]:
            real, codec = [_clip(item.row["audio"]) for item in new], self._data_module.latents.codec
            round_trips = [_output_clip(codec.decode(codec.encode(clip))) for clip in real]
            pairs = zip(self._recognize(real), self._recognize(round_trips), strict=True)
            self._baselines |= zip((item.number for item in new), pairs, strict=True)
        generated = self._recognize([_output_clip(item.sample) for item in batch])
        return [self._compare(item, recognized) for item, recognized in zip(batch, generated, strict=True)]

    def _compare(self, item: EvalSample, generated: _Recognized) -> Score:
        (real, round_trip), words = self._baselines[item.number], self._whisper.words(item.prompt)
        ratios: dict[str, tuple[float, float]] = {}
        transcripts = {}
        for suffix, recognized in {"": generated, "_real": real, "_codec": round_trip}.items():
            ratios[f"wer{suffix}"] = word_errors(words, self._whisper.words(recognized.transcript)), len(words)
            transcripts[f"transcript{suffix}"] = recognized.transcript
            if recognized is not real and recognized.embedding is not None and real.embedding is not None:
                similarity = torch.cosine_similarity(recognized.embedding, real.embedding, dim=0)
                ratios[f"speaker_similarity{suffix}"] = float(similarity), 1
        return Score(ratios, transcripts)

    def _recognize(self, clips: Sequence[AudioClip]) -> list[_Recognized]:
        transcripts = self._whisper.transcribe([clip.audio for clip in clips])
        return [_Recognized(text, self._embedding(clip)) for text, clip in zip(transcripts, clips, strict=True)]

    def _embedding(self, clip: AudioClip) -> Tensor | None:
        if not (compares_speakers(self._model) and self._data_module.speaker_embeddings):
            return None
        try:
            embedding = self._data_module.speaker_embeddings.encoder.encode(clip)
        except Unreadable:
            return None
        return None if embedding is None else Standardizer(self._assets.get("vector_scale")).normalize(embedding)


def _clip(file: File) -> AudioClip:
    return AudioClip(file, math.inf, "")


def _output_clip(sample: GeneratedOutput) -> AudioClip:
    return _clip(output_as_file(sample))
