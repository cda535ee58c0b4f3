"""From rows to utterances, and what is learnt from the data on the way.

The cache holds raw features, which depend on one row alone. What depends on the whole training set goes into the
assets: `latent_scale` and `vector_scale`, which a resumed run or a later stage keeps as they are, and the named
`speakers` and typical `lengths`, for sampling.
"""

from __future__ import annotations

import statistics
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.data.index import Index, Row
from runner.data.interfaces import Assets, Features, Skipped
from runner.data.pretrained import Pins
from runner.errors import UserError
from runner.recipes.tts.encoders import Clip
from runner.recipes.tts.model_spec import TTSModel
from runner.recipes.tts.tokens import build_tokenizer, normalized
from runner.storage import Location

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


class SpeechEncoder:
    def __init__(self, model: TTSModel, assets: Assets, device: torch.device) -> None:
        self.model, self.inherited = model, assets
        self.pins = Pins(dict(assets.get("pins", {})))
        self.tokenize = build_tokenizer(model.text, self.pins)
        self.codec = model.codec.build(self.pins, device)
        self.speaker_encoder = model.speaker.encoder.build(self.pins, device) if model.speaker else None
        self.identity = {
            "recipe": "tts 1",
            "pins": self.pins.known,
            "text": [model.text.tokenizer, model.text.max_tokens],
            "codec": [model.codec.dump(), model.max_frames],
            "speaker": model.speaker and model.speaker.encoder.dump(),
        }
        self._too_long = f"longer than model.max_frames = {model.max_frames}"

    def clip(self, file: Location) -> Clip:
        return Clip(file, (self.model.max_frames + 2) / self.codec.frame_rate, self._too_long)

    def encode(self, row: Row, root: Location) -> Features:
        model = self.model
        clip = self.clip(root / row[model.codec.reads])
        latents = self.codec.encode(clip)
        if len(latents) > model.max_frames:
            raise Skipped(self._too_long)
        ids = self.tokenize(row["text"])
        cut = [*ids[:-1][: model.text.max_tokens - 1], ids[-1]]
        features = {"latents": latents, "tokens": torch.tensor(cut), "cut": torch.tensor([len(cut) < len(ids)])}
        if model.speaker and self.speaker_encoder:
            role = model.speaker.encoder.reads
            vector = self.speaker_encoder.encode(clip if role == model.codec.reads else self.clip(root / row[role]))
            if vector is not None:
                features["vector"] = vector
        return features

    def dataset(self, index: Index, features: Callable[[int], Features], training: Sequence[int]) -> Utterances:
        return Utterances(self, index, features, training)


class Utterances:
    def __init__(
        self, encoder: SpeechEncoder, index: Index, features: Callable[[int], Features], training: Sequence[int]
    ) -> None:
        self._model, self._rows, self._features, self._training = encoder.model, index.rows, features, training
        self.notes: list[str] = []
        self.assets: Assets = {**encoder.inherited, "pins": encoder.pins.known, "lengths": self._survey_lengths()}
        if self._model.codec.standardize and "latent_scale" not in self.assets:
            latents = (features(row)["latents"] for row in training)
            self.assets["latent_scale"] = Scale.fit(latents, encoder.codec.channels)
        self._latent_scale = Scale(self.assets.get("latent_scale"))
        self._speakers = self._survey_speakers()

    def __getitem__(self, row: int) -> Utterance:
        features, vector = self._features(row), None
        if speaker := self._model.speaker:
            if speaker.encoder.per_speaker:
                vector = self._speakers.get(self._speaker_of(row))
            elif "vector" in features:
                vector = self._vector_scale.apply(features["vector"])
            vector = torch.zeros(speaker.encoder.size) if vector is None else vector
        return Utterance(self._latent_scale.apply(features["latents"]), features["tokens"], vector)

    def examples(self, count: int) -> list[tuple[str, dict[str, Any]]]:
        """The most frequent texts, with the speakers in turn."""
        texts = list(self.assets["lengths"]["by_text"])
        speakers = list(self.assets["speakers"]) if self._model.speaker else []
        return [
            (texts[number % len(texts)], {"speaker": speakers[number % len(speakers)]} if speakers else {})
            for number in range(count if texts else 0)
        ]

    def _speaker_of(self, row: int) -> str:
        return normalized(self._rows[row].get("speaker", ""))

    def _survey_lengths(self) -> dict[str, Any]:
        frames: dict[str, list[int]] = defaultdict(list)
        total = tokens = cut = 0
        for row in self._training:
            features = self._features(row)
            tokens, cut = tokens + len(features["tokens"]), cut + int(features["cut"])
            total += len(features["latents"])
            # Sampling refuses a text that is too long, so such a one is no example.
            if not features["cut"]:
                frames[normalized(self._rows[row]["text"])].append(len(features["latents"]))
        if cut:
            self.notes.append(
                f"The text of {cut} rows is cut at model.text.max_tokens = {self._model.text.max_tokens}."
            )
        common = Counter({text: len(found) for text, found in frames.items()}).most_common(MOST_NAMED)
        return {
            "by_text": {text: statistics.median_high(frames[text]) for text, _ in common},
            "per_token": total / tokens,
        }

    def _survey_speakers(self) -> dict[str, Tensor]:
        """Each named speaker's mean vector."""
        if self._model.speaker is None:
            return {}
        spec = self._model.speaker.encoder
        rows = [row for row in self._training if "vector" in self._features(row)]
        reason = "they are shorter than model.speaker.encoder.min_seconds, or stored as zeros"
        if not rows:
            raise UserError(f"No row has a speaker vector: {reason}.")
        if len(rows) < len(self._training):
            self.notes.append(f"{len(self._training) - len(rows)} rows have no speaker vector of their own: {reason}.")
        if spec.standardize and "vector_scale" not in self.assets:
            self.assets["vector_scale"] = Scale.fit((self._features(row)["vector"] for row in rows), spec.size)
        self._vector_scale = Scale(self.assets.get("vector_scale"))

        sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(spec.size, dtype=torch.float64))
        clips: Counter[str] = Counter()
        for row in rows:
            if name := self._speaker_of(row):
                sums[name] += self._vector_scale.apply(self._features(row)["vector"])
                clips[name] += 1
        spellings = Counter(map(_bare, clips))
        if alike := [f'"{name}"' for name in clips if spellings[_bare(name)] > 1]:
            self.notes.append(f"These count as different speakers, though they look alike: {', '.join(alike[:20])}.")
        means = {name: (sums[name] / count).float() for name, count in clips.items()}
        self.assets["speakers"] = {name: means[name].tolist() for name, _ in clips.most_common(MOST_NAMED)}
        return means


def _bare(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")
