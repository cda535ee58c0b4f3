"""From rows to utterances.

The cache holds raw features, which depend on one row alone. What depends on the whole training set goes into the
assets: `latent_scale` and `vector_scale`, which a resumed run or a later stage keeps as they are, and the named
`speakers` and typical `lengths`, for sampling.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.plugin import CACHED, Assets, DataModule, Dataset, DatasetStats, PinnedRevisions, PreparedData
from runner.recipes.tts.config import TTSModel
from runner.recipes.tts.features import Latents, Tokens, Voice
from runner.recipes.tts.stats import MOST_NAMED, Scale, dataset_stats, notes_on_voices, speaker_of
from runner.recipes.tts.tokens import normalized


class Utterance(NamedTuple):
    latents: Tensor
    tokens: Tensor
    speaker: Tensor | None
    """None if the model has no speaker; zeros if this row has none."""


class RowSpeaker(NamedTuple):
    name: str
    vector: Tensor | None


class SpeechDataModule(DataModule):
    def __init__(self, model: TTSModel, assets: Assets, device: torch.device) -> None:
        self.model, self.inherited = model, assets
        self.revisions = PinnedRevisions.of(assets)
        self.tokens, self.latents = Tokens(model.text, self.revisions), Latents(model, self.revisions, device)
        self.voice = Voice(model.speaker.encoder, self.latents, self.revisions, device) if model.speaker else None
        self.encoders = {"latents": self.latents, "tokens": self.tokens} | ({"voice": self.voice} if self.voice else {})
        self.stats_identity = "tts 2"

    def compute_stats(self, samples: PreparedData) -> DatasetStats:
        return dataset_stats(samples, self.model, self.latents.codec.channels)

    def dataset(self, samples: PreparedData, stats: DatasetStats) -> Utterances:
        return Utterances(self, samples, stats)


class Utterances(Dataset):
    def __init__(self, encoder: SpeechDataModule, samples: PreparedData, stats: DatasetStats) -> None:
        self._model, self._samples, facts = encoder.model, samples, stats.facts
        self._utterance = cache(self._read) if samples.fit_in_memory else self._read
        self.assets: Assets = {**encoder.revisions.added_to(encoder.inherited), "lengths": facts["lengths"]}
        if self._model.codec.standardize:
            self.assets.setdefault("latent_scale", facts["latent_scale"])
        self._latent_scale = Scale(self.assets.get("latent_scale"))
        self.notes: list[str] = []
        if self._model.speaker:
            if self._model.speaker.encoder.standardize:
                self.assets.setdefault("vector_scale", facts["vector_scale"])
            self._vector_scale = Scale(self.assets.get("vector_scale"))
            self._speakers = {name: number for number, name in enumerate(facts["speakers"])}
            self._means = self._vector_scale.apply(stats.tensors["means"])
            self.assets["speakers"] = dict(zip(self._speakers, self._means[:MOST_NAMED].tolist(), strict=False))
            self.notes += notes_on_voices(facts, per_speaker=self._model.speaker.encoder.per_speaker)

    def __getitem__(self, row: int) -> Utterance:
        return self._utterance(row)

    def _read(self, row: int) -> Utterance:
        samples, vector = self._samples, None
        if speaker := self._model.speaker:
            if speaker.encoder.per_speaker:
                number = self._speakers.get(speaker_of(samples, row))
                vector = None if number is None else self._means[number]
            elif features := samples.features("voice", row):
                vector = self._vector_scale.apply(features["vector"])
            vector = torch.zeros(speaker.encoder.size) if vector is None else vector
        latents = self._latent_scale.apply(samples.features("latents", row)["latents"])
        return Utterance(latents, samples.features("tokens", row)["tokens"], vector)

    def example(self, row: int) -> tuple[str, dict[str, Any]]:
        """The row's text and speaker. Its duration is not given away."""
        unset = dict.fromkeys(("speaker", "voice", "audio", "audio_text", "seconds"))
        speaker = RowSpeaker(speaker_of(self._samples, row), self[row].speaker)
        return normalized(self._samples.index[row]["text"]), unset | {CACHED: speaker}

    def examples(self, count: int) -> list[tuple[str, dict[str, Any]]]:
        """The most frequent texts, with the speakers in turn."""
        texts = list(self.assets["lengths"]["by_text"])
        speakers = list(self.assets["speakers"]) if self._model.speaker else []
        return [
            (texts[number % len(texts)], {"speaker": speakers[number % len(speakers)]} if speakers else {})
            for number in range(count if texts else 0)
        ]
