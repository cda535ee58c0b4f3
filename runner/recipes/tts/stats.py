"""What is learnt from the training rows as a whole: scales, typical lengths and the named speakers."""

from __future__ import annotations

import statistics
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.plugin import DatasetStats, PreparedData, UserError
from runner.recipes.tts.config import TTSModel
from runner.recipes.tts.encoders.base import StoredLatents
from runner.recipes.tts.encoders.config import PrecomputedCodec
from runner.recipes.tts.tokens import normalized

MOST_SURVEYED = 20_000
"""The latents' scale and the typical lengths come from at most so many rows."""
_MOST_SURVEYED_UNCACHED, _UNCACHED_CLIPS_PER_SPEAKER = 256, 4
_MOST_SHAPES_SEEN = 32
_NO_VECTOR = "they are shorter than model.speaker.encoder.min_seconds, or stored as zeros"
MOST_NAMED = 4096
"""Assets name only this many speakers and texts, the most frequent ones."""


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


def dataset_stats(samples: PreparedData, model: TTSModel, channels: int) -> DatasetStats:
    # In the order of the table, since that of the cache is much the same.
    every = -(-len(samples.training) // (MOST_SURVEYED if samples.fully_cached else _MOST_SURVEYED_UNCACHED))
    if not (rows := list(samples.usable(np.sort(samples.training[::every]).tolist()))):
        first = int(samples.training[0])
        reason = samples.why_unusable(first)
        raise UserError(
            f"None of the rows that were tried can be used, such as {samples.index.label(first)}: {reason}."
        )
    if isinstance(model.codec, PrecomputedCodec) and model.codec.layout == "auto":
        _require_clear_layout(samples, rows, model.codec)
    latents = (samples.features("latents", row)["latents"] for row in rows)
    facts = {"latent_scale": Scale.fit(latents, channels), **_lengths(samples, rows)}
    if model.speaker is None:
        return DatasetStats(facts, {})
    voices, means = _voices(samples, _voice_rows(samples, rows, model), model.speaker.encoder.size)
    return DatasetStats(facts | voices, {"means": means})


def _require_clear_layout(samples: PreparedData, rows: list[int], codec: PrecomputedCodec) -> None:
    """A square array is read as [frames, dim], which is wrong if the others are [dim, frames]."""
    cells = (samples.index[row]["latents"] for row in rows[:: -(-len(rows) // _MOST_SHAPES_SEEN)])
    stored = StoredLatents(codec)
    if not any(stored.read(cell[0] if isinstance(cell, list) else cell)[1] for cell in cells):
        return
    for row in samples.usable(map(int, (*samples.training, *samples.held_out) if samples.fully_cached else rows)):
        is_square = len(samples.features("latents", row)["latents"]) == codec.dim
        if is_square and not isinstance(samples.index[row]["latents"], list):
            raise UserError(
                f"The data has latents stored as [{codec.dim}, frames], and {samples.index.label(row)} is square, "
                'so its shape does not tell. If all are stored so, set model.codec.layout = "channels_first".'
            )


def _most_frequent(counts: Mapping[str, int]) -> list[str]:
    return sorted(counts, key=lambda name: (-counts[name], name))


def _lengths(samples: PreparedData, rows: list[int]) -> dict[str, Any]:
    frames: dict[str, list[int]] = defaultdict(list)
    speaker_frames, speaker_tokens, longest = Counter[str](), Counter[str](), 0
    for row in rows:
        text, length = samples.features("tokens", row), len(samples.features("latents", row)["latents"])
        speaker, longest = speaker_of(samples, row), max(longest, length)
        speaker_frames[speaker] += length
        speaker_tokens[speaker] += len(text["tokens"])
        # A text that is cut does not match its clip's length.
        if not text["cut"]:
            frames[normalized(samples.index[row]["text"])].append(length)
    common = _most_frequent({text: len(found) for text, found in frames.items()})[:MOST_NAMED]
    by_text = {text: statistics.median_high(frames[text]) for text in common}
    named = [name for name in _most_frequent(speaker_tokens)[:MOST_NAMED] if name]
    by_speaker = {name: speaker_frames[name] / speaker_tokens[name] for name in named}
    per_token = speaker_frames.total() / speaker_tokens.total()
    return {"lengths": {"by_text": by_text, "by_speaker": by_speaker, "per_token": per_token, "longest": longest}}


def _voice_rows(samples: PreparedData, dataset_stats: list[int], model: TTSModel) -> Iterator[int]:
    """All training rows. If their embeddings are not cached, the surveyed ones and a few of each speaker."""
    if samples.is_cached("voice"):
        yield from map(int, np.sort(samples.training))
        return
    yield from dataset_stats
    if model.speaker and model.speaker.encoder.per_speaker:
        known, clips = set(dataset_stats), Counter(speaker_of(samples, row) for row in dataset_stats)
        for row in map(int, np.sort(samples.training)):
            name = speaker_of(samples, row)
            if clips[name] < _UNCACHED_CLIPS_PER_SPEAKER and row not in known and [*samples.usable([row])]:
                clips[name] += 1
                yield row


def _voices(samples: PreparedData, rows: Iterable[int], size: int) -> tuple[dict[str, Any], Tensor]:
    """With each named speaker's mean vector."""
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(size, dtype=torch.float64))
    clips: Counter[str] = Counter()
    voiceless = 0

    def vectors() -> Iterator[Tensor]:
        nonlocal voiceless
        for row in rows:
            if (vector := samples.features("voice", row).get("vector")) is None:
                voiceless += 1
            else:
                name = speaker_of(samples, row)
                sums[name] += vector
                clips[name] += 1
                yield vector
        if not clips:
            raise UserError(f"No row has a speaker vector: {_NO_VECTOR}.")

    facts = {"vector_scale": Scale.fit(vectors(), size), "voiceless": voiceless}
    names = [name for name in _most_frequent(clips) if name]
    means = torch.stack([sums[name] / clips[name] for name in names]).float() if names else torch.zeros(0, size)
    return facts | {"speakers": names, "unnamed": clips[""]}, means


def speaker_of(samples: PreparedData, row: int) -> str:
    return normalized(samples.index[row].get("speaker", ""))


def notes_on_voices(facts: dict[str, Any], *, per_speaker: bool) -> Iterator[str]:
    if per_speaker and (unnamed := facts.get("unnamed", not facts["speakers"])):
        rows = f"{unnamed} rows" if facts["speakers"] else "all rows"
        yield f"The data names no speakers for {rows}, so they count as one. To use a column, set data.columns.speaker."
    if facts["voiceless"]:
        yield f"{facts['voiceless']} rows have no speaker vector of their own: {_NO_VECTOR}."
    spellings = Counter(map(_bare, facts["speakers"]))
    if alike := sorted(f'"{name}"' for name in facts["speakers"] if spellings[_bare(name)] > 1):
        yield f"These count as different speakers, though they look alike: {', '.join(alike[:20])}."


def _bare(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")
