"""From rows to utterances, and what is learnt from the data on the way.

The cache holds raw features, which depend on one row alone. What depends on the whole training set goes into the
assets: `latent_scale` and `vector_scale`, which a resumed run or a later stage keeps as they are, and the named
`speakers` and typical `lengths`, for sampling.
"""

from __future__ import annotations

import statistics
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from runner.data.interfaces import Assets, RowEncoder, Survey
from runner.data.pretrained import Pins
from runner.data.samples import Samples
from runner.errors import UserError
from runner.recipes.tts.model_spec import TTSModel
from runner.recipes.tts.row_encoders import Latents, Tokens, Voice
from runner.recipes.tts.tokens import normalized

MOST_SURVEYED = 20_000
"""The latents' scale and the typical lengths come from at most so many rows."""
_NO_VECTOR = "they are shorter than model.speaker.encoder.min_seconds, or stored as zeros"
MOST_NAMED = 4096
"""Assets name only this many speakers and texts, the most frequent ones."""


class Utterance(NamedTuple):
    latents: Tensor
    tokens: Tensor
    speaker: Tensor | None
    """None if the model has no speaker; zeros if this row has none."""


class Scale:
    """Standardises each channel. Without statistics it does nothing."""

    def __init__(self, stored: dict[str, list[float]] | None) -> None:
        self._mean, self._std = torch.tensor([stored["mean"], stored["std"]] if stored else [[0.0], [1.0]])

    @staticmethod
    def fit(rows: Iterable[Tensor], channels: int) -> dict[str, list[float]]:
        count, sums = 0, torch.zeros(2, channels, dtype=torch.float64)
        for row in rows:
            values = row.reshape(-1, channels).double()
            count, sums = count + len(values), sums + torch.stack([values.sum(0), values.square().sum(0)])
        mean, square = sums / count
        std = (square - mean.square()).clamp(min=0).sqrt()
        return {"mean": mean.float().tolist(), "std": torch.where(std < 1e-4, 1, std).float().tolist()}

    def apply(self, x: Tensor) -> Tensor:
        return ((x.reshape(-1, len(self._mean)) - self._mean) / self._std).view(x.shape)

    def undo(self, x: Tensor) -> Tensor:
        return (x.reshape(-1, len(self._mean)) * self._std + self._mean).view(x.shape)


class SpeechEncoder(RowEncoder):
    def __init__(self, model: TTSModel, assets: Assets, device: torch.device) -> None:
        self.model, self.inherited = model, assets
        self.pins = Pins(dict(assets.get("pins", {})))
        self.tokens, self.latents = Tokens(model.text, self.pins), Latents(model, self.pins, device)
        self.voice = Voice(model.speaker.encoder, self.latents, self.pins, device) if model.speaker else None
        self.encoders = {"latents": self.latents, "tokens": self.tokens} | ({"voice": self.voice} if self.voice else {})
        self.survey_identity = "tts 1"

    def survey(self, samples: Samples) -> Survey:
        # In the order of the table, since that of the cache is much the same.
        every = -(-len(samples.training) // MOST_SURVEYED)
        rows = np.sort(samples.training[::every]).tolist()
        latents = (samples.features("latents", row)["latents"] for row in rows)
        facts = {"latent_scale": Scale.fit(latents, self.latents.codec.channels), **_lengths(samples, rows)}
        if self.model.speaker is None:
            return Survey(facts, {})
        voices, means = _voices(samples, self.model.speaker.encoder.size)
        return Survey(facts | voices, {"means": means})

    def dataset(self, samples: Samples, survey: Survey) -> Utterances:
        return Utterances(self, samples, survey)


def _most_frequent(counts: Mapping[str, int]) -> list[str]:
    return sorted(counts, key=lambda name: (-counts[name], name))


def _lengths(samples: Samples, rows: list[int]) -> dict[str, Any]:
    frames: dict[str, list[int]] = defaultdict(list)
    total = tokens = cut = 0
    for row in rows:
        text, length = samples.features("tokens", row), len(samples.features("latents", row)["latents"])
        total, tokens, cut = total + length, tokens + len(text["tokens"]), cut + int(text["cut"])
        # Sampling refuses a text that is too long, so such a one is no example.
        if not text["cut"]:
            frames[normalized(samples.index[row]["text"])].append(length)
    common = _most_frequent({text: len(found) for text, found in frames.items()})[:MOST_NAMED]
    by_text = {text: statistics.median_high(frames[text]) for text in common}
    return {"lengths": {"by_text": by_text, "per_token": total / tokens}, "cut": [cut, len(rows)]}


def _voices(samples: Samples, size: int) -> tuple[dict[str, Any], Tensor]:
    """With each named speaker's mean vector."""
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(size, dtype=torch.float64))
    clips: Counter[str] = Counter()

    def vectors() -> Iterator[Tensor]:
        for row in map(int, np.sort(samples.training)):
            if (vector := samples.features("voice", row).get("vector")) is not None:
                name = _speaker_of(samples, row)
                sums[name] += vector
                clips[name] += 1
                yield vector
        if not clips:
            raise UserError(f"No row has a speaker vector: {_NO_VECTOR}.")

    facts = {"vector_scale": Scale.fit(vectors(), size), "voiceless": len(samples.training) - clips.total()}
    names = [name for name in _most_frequent(clips) if name]
    means = torch.stack([sums[name] / clips[name] for name in names]).float() if names else torch.zeros(0, size)
    return facts | {"speakers": names}, means


def _speaker_of(samples: Samples, row: int) -> str:
    return normalized(samples.index[row].get("speaker", ""))


class Utterances:
    def __init__(self, encoder: SpeechEncoder, samples: Samples, survey: Survey) -> None:
        self._model, self._samples, facts = encoder.model, samples, survey.facts
        self._utterance = cache(self._read) if samples.fit_in_memory else self._read
        self.assets: Assets = {**encoder.inherited, "pins": encoder.pins.known, "lengths": facts["lengths"]}
        if self._model.codec.standardize:
            self.assets.setdefault("latent_scale", facts["latent_scale"])
        self._latent_scale = Scale(self.assets.get("latent_scale"))
        (cut, surveyed), most = facts["cut"], self._model.text.max_tokens
        self.notes = [f"The text of {cut} of {surveyed} rows is cut at model.text.max_tokens = {most}."] if cut else []
        if self._model.speaker:
            if self._model.speaker.encoder.standardize:
                self.assets.setdefault("vector_scale", facts["vector_scale"])
            self._vector_scale = Scale(self.assets.get("vector_scale"))
            self._speakers = {name: number for number, name in enumerate(facts["speakers"])}
            self._means = self._vector_scale.apply(survey.tensors["means"])
            self.assets["speakers"] = dict(zip(self._speakers, self._means[:MOST_NAMED].tolist(), strict=False))
            self.notes += _notes_on_voices(facts)

    def __getitem__(self, row: int) -> Utterance:
        return self._utterance(row)

    def _read(self, row: int) -> Utterance:
        samples, vector = self._samples, None
        if speaker := self._model.speaker:
            if speaker.encoder.per_speaker:
                number = self._speakers.get(_speaker_of(samples, row))
                vector = None if number is None else self._means[number]
            elif features := samples.features("voice", row):
                vector = self._vector_scale.apply(features["vector"])
            vector = torch.zeros(speaker.encoder.size) if vector is None else vector
        latents = self._latent_scale.apply(samples.features("latents", row)["latents"])
        return Utterance(latents, samples.features("tokens", row)["tokens"], vector)

    def examples(self, count: int) -> list[tuple[str, dict[str, Any]]]:
        """The most frequent texts, with the speakers in turn."""
        texts = list(self.assets["lengths"]["by_text"])
        speakers = list(self.assets["speakers"]) if self._model.speaker else []
        return [
            (texts[number % len(texts)], {"speaker": speakers[number % len(speakers)]} if speakers else {})
            for number in range(count if texts else 0)
        ]


def _notes_on_voices(facts: dict[str, Any]) -> Iterator[str]:
    if facts["voiceless"]:
        yield f"{facts['voiceless']} rows have no speaker vector of their own: {_NO_VECTOR}."
    spellings = Counter(map(_bare, facts["speakers"]))
    if alike := sorted(f'"{name}"' for name in facts["speakers"] if spellings[_bare(name)] > 1):
        yield f"These count as different speakers, though they look alike: {', '.join(alike[:20])}."


def _bare(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")
