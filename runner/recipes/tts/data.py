"""The text-to-speech data module and dataset.

The feature cache holds raw features, each of which depends on a single row. Statistics of the whole training set are
stored in the run's assets instead:

* `latent_scale` and `vector_scale` standardize the latents and the speaker embeddings. A resumed run or a later stage
  keeps them unchanged.
* `speakers` (each named speaker's mean embedding) and `lengths` (typical durations) are used for sampling.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.plugin import CACHED, Assets, DataModule, Dataset, DatasetStats, PinnedRevisions, PreparedData
from runner.recipes.tts.config import TTSModel
from runner.recipes.tts.features import LatentEncoder, SpeakerEmbeddingEncoder, TokenEncoder
from runner.recipes.tts.stats import MAX_NAMED_ENTRIES, Standardizer, dataset_stats, speaker_notes, speaker_of
from runner.recipes.tts.tokens import normalize_text


class Utterance(NamedTuple):
    """One training sample."""

    latents: Tensor
    """[frames, latent size], standardized if `model.codec.standardize` is set."""
    tokens: Tensor
    """The text's token ids, [tokens]."""
    speaker: Tensor | None
    """The speaker embedding. It is None without `[model.speaker]`, and zeros if only this row has none."""


class RowSpeaker(NamedTuple):
    """The speaker of a held-out row, which evaluation passes to the sampler."""

    name: str
    embedding: Tensor | None


class SpeechDataModule(DataModule):
    """Encodes each row into codec latents, text tokens and, with `[model.speaker]`, a speaker embedding."""

    def __init__(self, model: TTSModel, assets: Assets, device: torch.device) -> None:
        self.model, self.inherited_assets = model, assets
        self.revisions = PinnedRevisions.of(assets)
        self.tokens = TokenEncoder(model.text, self.revisions)
        self.latents = LatentEncoder(model, self.revisions, device)
        self.speaker_embeddings: SpeakerEmbeddingEncoder | None = None
        if speaker := model.speaker:
            self.speaker_embeddings = SpeakerEmbeddingEncoder(speaker.encoder, self.latents, self.revisions, device)
        encoders = {"latents": self.latents, "tokens": self.tokens, "voice": self.speaker_embeddings}
        self.encoders = {name: encoder for name, encoder in encoders.items() if encoder}
        self.stats_identity = "tts 2"

    def compute_stats(self, data: PreparedData) -> DatasetStats:
        return dataset_stats(data, self.model, self.latents.codec.channels)

    def dataset(self, data: PreparedData, stats: DatasetStats) -> SpeechDataset:
        return SpeechDataset(self, data, stats)


class SpeechDataset(Dataset):
    """Reads a row's features and standardizes them into an `Utterance`."""

    def __init__(self, data_module: SpeechDataModule, data: PreparedData, stats: DatasetStats) -> None:
        self._model, self._data, facts = data_module.model, data, stats.facts
        self._utterance = cache(self._read) if data.fit_in_memory else self._read
        self.assets: Assets = {
            **data_module.revisions.added_to(data_module.inherited_assets),
            "lengths": facts["lengths"],
        }
        if self._model.codec.standardize:
            self.assets.setdefault("latent_scale", facts["latent_scale"])
        self._latent_standardizer = Standardizer(self.assets.get("latent_scale"))
        self.notes: list[str] = []
        if self._model.speaker:
            if self._model.speaker.encoder.standardize:
                self.assets.setdefault("vector_scale", facts["vector_scale"])
            self._embedding_standardizer = Standardizer(self.assets.get("vector_scale"))
            self._speaker_indices = {name: index for index, name in enumerate(facts["speakers"])}
            self._mean_embeddings = self._embedding_standardizer.normalize(stats.tensors["means"])
            self.assets["speakers"] = dict(
                zip(self._speaker_indices, self._mean_embeddings[:MAX_NAMED_ENTRIES].tolist(), strict=False)
            )
            self.notes += speaker_notes(facts, per_speaker=self._model.speaker.encoder.per_speaker)

    def __getitem__(self, row: int) -> Utterance:
        return self._utterance(row)

    def _read(self, row: int) -> Utterance:
        data, embedding = self._data, None
        if speaker := self._model.speaker:
            if speaker.encoder.per_speaker:
                index = self._speaker_indices.get(speaker_of(data, row))
                embedding = None if index is None else self._mean_embeddings[index]
            elif features := data.features("voice", row):
                embedding = self._embedding_standardizer.normalize(features["vector"])
            embedding = torch.zeros(speaker.encoder.size) if embedding is None else embedding
        latents = self._latent_standardizer.normalize(data.features("latents", row)["latents"])
        return Utterance(latents, data.features("tokens", row)["tokens"], embedding)

    def example(self, row: int) -> tuple[str, dict[str, Any]]:
        """Return the row's text and speaker. The duration is withheld, so the sampler has to estimate it."""
        unset = dict.fromkeys(("speaker", "voice", "audio", "audio_text", "seconds"))
        speaker = RowSpeaker(speaker_of(self._data, row), self[row].speaker)
        return normalize_text(self._data.index[row]["text"]), unset | {CACHED: speaker}

    def examples(self, count: int) -> list[tuple[str, dict[str, Any]]]:
        """Return the most frequent training texts as prompts, cycling through the speakers."""
        texts = list(self.assets["lengths"]["by_text"])
        speakers = list(self.assets["speakers"]) if self._model.speaker else []
        return [
            (texts[i % len(texts)], {"speaker": speakers[i % len(speakers)]} if speakers else {})
            for i in range(count if texts else 0)
        ]
