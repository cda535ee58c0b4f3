"""Statistics over the training set: standardization constants, typical durations and each speaker's mean embedding."""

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
from runner.recipes.tts.encoders.base import PrecomputedLatentReader
from runner.recipes.tts.encoders.config import PrecomputedCodec
from runner.recipes.tts.tokens import normalize_text

MAX_STATS_ROWS = 20_000
"""The latents' mean and std and the typical durations are computed from at most this many rows."""
_MAX_STATS_ROWS_UNCACHED, _UNCACHED_CLIPS_PER_SPEAKER = 256, 4
_MAX_LAYOUT_PROBES = 32
_NO_EMBEDDING_REASON = "they are shorter than model.speaker.encoder.min_seconds, or stored as zeros"
MAX_NAMED_ENTRIES = 4096
"""The assets list at most this many speakers and texts, the most frequent ones."""


class Standardizer:
    """Standardizes each channel with a stored mean and std. Without statistics it is the identity."""

    def __init__(self, stored: dict[str, list[float]] | None) -> None:
        self._mean, self._std = torch.tensor([stored["mean"], stored["std"]] if stored else [[0.0], [1.0]])

    @staticmethod
    def fit(rows: Iterable[Tensor], channels: int) -> dict[str, list[float]]:
        """Return each channel's mean and std as JSON. A nearly constant channel gets a std of 1."""
        count, sums = 0, torch.zeros(2, channels, dtype=torch.float64)
        for row in rows:
            values = row.reshape(-1, channels).double()
            count, sums = count + len(values), sums + torch.stack([values.sum(0), values.square().sum(0)])
        mean, mean_square = sums / count
        std = (mean_square - mean.square()).clamp(min=0).sqrt()
        return {"mean": mean.float().tolist(), "std": torch.where(std < 1e-4, 1, std).float().tolist()}

    def normalize(self, x: Tensor) -> Tensor:
        return ((x.reshape(-1, len(self._mean)) - self._mean) / self._std).view(x.shape)

    def denormalize(self, x: Tensor) -> Tensor:
        return (x.reshape(-1, len(self._mean)) * self._std + self._mean).view(x.shape)


def dataset_stats(data: PreparedData, model: TTSModel, channels: int) -> DatasetStats:
    """Compute the statistics of the latents and durations from evenly spaced rows, and those of the speakers."""
    # The rows are read in table order, which is close to their order in the cache.
    stride = -(-len(data.training) // (MAX_STATS_ROWS if data.fully_cached else _MAX_STATS_ROWS_UNCACHED))
    if not (rows := list(data.usable(np.sort(data.training[::stride]).tolist()))):
        first = int(data.training[0])
        reason = data.why_unusable(first)
        raise UserError(f"None of the rows that were tried can be used, such as {data.index.label(first)}: {reason}.")
    if isinstance(model.codec, PrecomputedCodec) and model.codec.layout == "auto":
        _require_unambiguous_layout(data, rows, model.codec)
    latents = (data.features("latents", row)["latents"] for row in rows)
    facts = {"latent_scale": Standardizer.fit(latents, channels), **_length_stats(data, rows)}
    if model.speaker is None:
        return DatasetStats(facts, {})
    speaker_facts, means = _speaker_stats(data, _speaker_rows(data, rows, model), model.speaker.encoder.size)
    return DatasetStats(facts | speaker_facts, {"means": means})


def _require_unambiguous_layout(data: PreparedData, rows: list[int], codec: PrecomputedCodec) -> None:
    """Raise if a square array, which is read as [frames, dim], appears among arrays stored as [dim, frames]."""
    cells = (data.index[row]["latents"] for row in rows[:: -(-len(rows) // _MAX_LAYOUT_PROBES)])
    reader = PrecomputedLatentReader(codec)
    if not any(reader.read(cell[0] if isinstance(cell, list) else cell)[1] for cell in cells):
        return
    for row in data.usable(map(int, (*data.training, *data.held_out) if data.fully_cached else rows)):
        is_square = len(data.features("latents", row)["latents"]) == codec.dim
        if is_square and not isinstance(data.index[row]["latents"], list):
            raise UserError(
                f"The data has latents stored as [{codec.dim}, frames], and {data.index.label(row)} is square, "
                'so its layout is ambiguous. If all are stored that way, set model.codec.layout = "channels_first".'
            )


def _most_frequent(counts: Mapping[str, int]) -> list[str]:
    return sorted(counts, key=lambda name: (-counts[name], name))


def _length_stats(data: PreparedData, rows: list[int]) -> dict[str, Any]:
    """Return what the sampler estimates durations from: frames by text, frames per token, and the longest clip."""
    frames: dict[str, list[int]] = defaultdict(list)
    speaker_frames, speaker_tokens, longest = Counter[str](), Counter[str](), 0
    for row in rows:
        text, length = data.features("tokens", row), len(data.features("latents", row)["latents"])
        speaker, longest = speaker_of(data, row), max(longest, length)
        speaker_frames[speaker] += length
        speaker_tokens[speaker] += len(text["tokens"])
        # A truncated text does not match its clip's duration.
        if not text["cut"]:
            frames[normalize_text(data.index[row]["text"])].append(length)
    common = _most_frequent({text: len(lengths) for text, lengths in frames.items()})[:MAX_NAMED_ENTRIES]
    by_text = {text: statistics.median_high(frames[text]) for text in common}
    named = [name for name in _most_frequent(speaker_tokens)[:MAX_NAMED_ENTRIES] if name]
    by_speaker = {name: speaker_frames[name] / speaker_tokens[name] for name in named}
    per_token = speaker_frames.total() / speaker_tokens.total()
    return {"lengths": {"by_text": by_text, "by_speaker": by_speaker, "per_token": per_token, "longest": longest}}


def _speaker_rows(data: PreparedData, stats_rows: list[int], model: TTSModel) -> Iterator[int]:
    """Yield the rows to compute speaker statistics from.

    These are all training rows if the embeddings are cached. Otherwise each row costs a forward pass, so they are only
    `stats_rows` and, with `per_speaker`, a few clips of each speaker.
    """
    if data.is_cached("voice"):
        yield from map(int, np.sort(data.training))
        return
    yield from stats_rows
    if model.speaker and model.speaker.encoder.per_speaker:
        known, clips = set(stats_rows), Counter(speaker_of(data, row) for row in stats_rows)
        for row in map(int, np.sort(data.training)):
            name = speaker_of(data, row)
            if clips[name] < _UNCACHED_CLIPS_PER_SPEAKER and row not in known and [*data.usable([row])]:
                clips[name] += 1
                yield row


def _speaker_stats(data: PreparedData, rows: Iterable[int], size: int) -> tuple[dict[str, Any], Tensor]:
    """Return statistics of the speaker embeddings, and each named speaker's mean embedding as [speakers, size]."""
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(size, dtype=torch.float64))
    clips: Counter[str] = Counter()
    without_embedding = 0

    def embeddings() -> Iterator[Tensor]:
        nonlocal without_embedding
        for row in rows:
            if (embedding := data.features("voice", row).get("vector")) is None:
                without_embedding += 1
            else:
                name = speaker_of(data, row)
                sums[name] += embedding
                clips[name] += 1
                yield embedding
        if not clips:
            raise UserError(f"No row has a speaker embedding: {_NO_EMBEDDING_REASON}.")

    facts = {"vector_scale": Standardizer.fit(embeddings(), size), "voiceless": without_embedding}
    names = [name for name in _most_frequent(clips) if name]
    means = torch.stack([sums[name] / clips[name] for name in names]).float() if names else torch.zeros(0, size)
    return facts | {"speakers": names, "unnamed": clips[""]}, means


def speaker_of(data: PreparedData, row: int) -> str:
    """Return the row's speaker name, or an empty string if it has none."""
    return normalize_text(data.index[row].get("speaker", ""))


def speaker_notes(facts: dict[str, Any], *, per_speaker: bool) -> Iterator[str]:
    """Yield warnings about unnamed speakers, missing embeddings and speaker names that look like duplicates."""
    if per_speaker and (unnamed := facts.get("unnamed", not facts["speakers"])):
        rows = f"{unnamed} rows" if facts["speakers"] else "all rows"
        yield f"The data names no speakers for {rows}, so they count as one. To use a column, set data.columns.speaker."
    if facts["voiceless"]:
        yield f"{facts['voiceless']} rows have no speaker embedding of their own: {_NO_EMBEDDING_REASON}."
    spellings = Counter(map(_canonical_name, facts["speakers"]))
    if alike := sorted(f'"{name}"' for name in facts["speakers"] if spellings[_canonical_name(name)] > 1):
        yield f"These count as different speakers, though they look alike: {', '.join(alike[:20])}."


def _canonical_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")
