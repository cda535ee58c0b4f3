"""Whisper's side of the recipe: spectrograms, transcripts' tokens, and the word error rate."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor

from runner.hub.whisper import language_code, normalized_words, word_errors
from runner.plugin import (
    Assets,
    Encoder,
    EvalSample,
    Features,
    File,
    Row,
    SampleMetric,
    SampleShape,
    Score,
    Skipped,
    Unreadable,
    UserError,
    read_audio,
)
from runner.recipes.transformers.architecture import Architecture
from runner.recipes.transformers.config import TransformersModel
from runner.recipes.transformers.samples import token_features
from runner.recipes.transformers.tokenizer import RunTokenizer


class WhisperProcessing:
    """Whisper's feature extractor, and its tokenizer set to transcribe the run's language without timestamps."""

    def __init__(self, run: RunTokenizer) -> None:
        self.run, self.language = run, language_code(run.spec.language or "en")
        is_multilingual = getattr(run.generation_config, "is_multilingual", True)
        if not is_multilingual and self.language != "en":
            raise UserError(f'{run.folder} supports only English, but model.language is "{run.spec.language}".')
        self.task = {"language": self.language, "task": "transcribe"} if is_multilingual else {}
        """Arguments for the tokenizer and for `generate`."""

    @cached_property
    def extractor(self) -> Any:
        return self.run.folder.load(transformers.WhisperFeatureExtractor)

    @cached_property
    def tokenizer(self) -> Any:
        self.run.tokenizer.set_prefix_tokens(**self.task, predict_timestamps=False)
        return self.run.tokenizer

    def spectrogram(self, file: File) -> tuple[Tensor, float]:
        """Return a recording's log-mel spectrogram, padded to Whisper's window, and its duration in seconds."""
        window, rate = self.extractor.chunk_length, self.extractor.sampling_rate
        audio = read_audio(file, window, f"longer than Whisper's window of {window} s")
        features = self.extractor(audio.at(rate).numpy(), sampling_rate=rate, return_tensors="pt").input_features
        return features[0], audio.seconds


class SpeechEncoder(Encoder):
    """Encodes a recording and its transcript."""

    reads = ("audio", "text")
    fixed_shape = SampleShape()

    def __init__(self, run: RunTokenizer) -> None:
        self.whisper, self._max_tokens = WhisperProcessing(run), run.architecture.max_tokens
        self.identity = ["speech 1", run.folder.identity, self._max_tokens, self.whisper.language]

    def encode(self, row: Row) -> tuple[Features, SampleShape]:
        if "audio" not in row or not row.get("text", "").strip():
            raise Unreadable('needs a recording as "file_name" and its transcript as "text". See data.columns')
        ids = self.whisper.tokenizer(row["text"].strip(), verbose=False).input_ids
        if len(ids) > self._max_tokens:
            # Part of a transcript would teach the model to leave out what it hears.
            raise Skipped(f"a transcript longer than model.max_tokens = {self._max_tokens}")
        mel, seconds = self.whisper.spectrogram(row["audio"])
        # All frames of the padding are equal, so the cache holds only the first of them.
        frames = int(((mel != mel[:, -1:]).any(0) * torch.arange(1, mel.shape[1] + 1)).max()) + 1
        features = token_features(ids, [True] * len(ids)) | {"mel": mel[:, :frames].contiguous()}
        return features, SampleShape(length=len(ids), seconds=seconds)


def padded_spectrogram(mel: Tensor, architecture: Architecture) -> Tensor:
    """Repeat a spectrogram's last frame up to Whisper's window, which has two frames for each encoder position."""
    return torch.cat([mel, mel[:, -1:].expand(-1, 2 * architecture.config.max_source_positions - mel.shape[1])], 1)


class WordErrors(SampleMetric):
    """Compares each transcript with the text of its held-out row."""

    def __init__(self, spec: TransformersModel, assets: Assets) -> None:
        if spec.architecture().task != "speech":
            raise UserError(
                f'The metric "wer" is for Whisper, unlike {spec.pretrained}. Remove it from [eval.metrics].'
            )
        self._whisper = WhisperProcessing(RunTokenizer(spec, assets))

    def score(self, batch: Sequence[EvalSample]) -> list[Score]:
        scores = []
        for item in batch:
            texts = {"reference": item.row["text"], "transcript": item.sample.contents.decode()}
            words, heard = (
                normalized_words(t, self._whisper.tokenizer, self._whisper.language) for t in texts.values()
            )
            scores.append(Score({"wer": (word_errors(words, heard), len(words))}, texts))
        return scores
