"""What the video recipes' data sets have in common."""

from __future__ import annotations

import unicodedata
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from runner.diffusion.encoders.batching import BatchedPromptEncoder
from runner.plugin import (
    CACHED,
    Assets,
    BatchEncoder,
    Dataset,
    Encoder,
    Features,
    LoadedRow,
    PreparedData,
    Row,
    SampleShape,
    Unreadable,
)

_MOST_SEARCHED = 2000
_MOST_TOKENS = 4096
CAPTIONS_IN_A_BATCH = 256
"""The prompt encoder sorts them by length, and runs its network on fewer at a time."""


class Caption(Encoder):
    """One tensor for each caption, under the name "values", from a function that takes one caption."""

    reads: tuple[str, ...] = ("text",)
    fixed_shape = SampleShape()

    def __init__(self, encode: Callable[[str], torch.Tensor], identity: Any) -> None:
        self._encode, self.identity = encode, identity

    def encode(self, row: Row) -> tuple[Features, SampleShape]:
        return {"values": self._encode(row["text"])}, SampleShape()

    def variants(self, sizes: Collection[tuple[int, int]]) -> Mapping[str, Callable[[], Features]]:
        return {"empty": lambda: {"values": self._encode("")}}


def text_cut_at(limit: str) -> str:
    """For `Encoder.truncations`."""
    return f"The text of {{rows}} is cut at {limit}"


class CaptionFeatures(BatchEncoder[Any]):
    """A prompt encoder's context or its pooled vector, under the name "values"."""

    reads: tuple[str, ...] = ("text",)
    fixed_shape, batch_size = SampleShape(), CAPTIONS_IN_A_BATCH

    def __init__(self, text: BatchedPromptEncoder, identity: Any, *, pooled: bool = False) -> None:
        self._text, self.identity, self._pooled = text, identity, pooled
        self.truncations = (text_cut_at(text.pooled_limit if pooled else text.context_limit),)

    def load(self, row: Row) -> LoadedRow[Any]:
        """A subclass may give a row's features in place of its caption."""
        return LoadedRow(row["text"])

    def values(self, captions: Sequence[str]) -> list[torch.Tensor]:
        return self._text.pooled_batch(captions) if self._pooled else self._text.context_batch(captions)

    def encode_batch(self, batch: Sequence[LoadedRow[Any]]) -> list[tuple[Features, SampleShape]]:
        found = {}
        if captions := [*dict.fromkeys(value for value, _ in batch if isinstance(value, str))]:
            cuts = self._text.cuts_pooled(captions) if self._pooled else self._text.cuts_context(captions)
            for caption, values, is_cut in zip(captions, self.values(captions), cuts, strict=True):
                found[caption] = {"values": values}, SampleShape(truncated=is_cut)
        return [found[value] if isinstance(value, str) else ({"values": value}, SampleShape()) for value, _ in batch]

    def variants(self, sizes: Collection[tuple[int, int]]) -> Mapping[str, Callable[[], Features]]:
        return {"empty": lambda: {"values": self.values([""])[0]}}


def stored_text(arrays: Mapping[str, torch.Tensor], name: str, mask: str | None, width: int) -> torch.Tensor:
    """A caption's stored token features without their padding, or with no `mask` its pooled vector."""
    try:
        values = arrays[name].squeeze(0)
        values = values[arrays[mask].flatten().bool()] if mask else values
    except (KeyError, IndexError) as error:
        raise Unreadable(f"has text features that lack {name} or a fitting mask") from error
    if values.ndim != 1 + bool(mask) or values.shape[-1] != width or not len(values):
        raise Unreadable(f"has a {name} of {list(values.shape)}, but [model.text] has the width {width}")
    if mask and len(values) > _MOST_TOKENS:
        raise Unreadable(f"has a {name} of more than {_MOST_TOKENS} tokens")
    return values


class CaptionedRows(Dataset):
    """A data set whose rows have a `text`, and whose samples during training come from the cache."""

    def __init__(self, samples: PreparedData, assets: Assets) -> None:
        self._samples, self.assets, self.notes = samples, assets, list[str]()

    @abstractmethod
    def __getitem__(self, row: int) -> Any: ...

    def for_sampler(self, row: int) -> Any:
        return self[row]

    def example(self, row: int) -> tuple[str, dict[str, Any]]:
        return _first_caption(self._samples, row), {CACHED: self.for_sampler(row)}

    def examples(self, count: int) -> list[tuple[str, dict[str, Any]]]:
        return [self.example(row) for _, row in example_rows(self._samples, count)]


def example_rows(samples: PreparedData, count: int) -> Iterator[tuple[str, int]]:
    """Rows with different captions, and of those the held-out ones first."""
    found: dict[str, int] = {}
    for row in np.concatenate([samples.held_out[:_MOST_SEARCHED], samples.training[:_MOST_SEARCHED]]).tolist():
        if (text := _first_caption(samples, row)) not in found and [*samples.usable([row])]:
            found[text] = row
        if len(found) == count:
            break
    yield from sorted(found.items())


def _first_caption(samples: PreparedData, row: int) -> str:
    text = samples.index[row]["text"]
    return text if isinstance(text, str) else text[0]


def as_typed(prompt: str) -> str:
    """A prompt in the form that a table's captions are given."""
    return unicodedata.normalize("NFC", prompt.replace("\xa0", " ").strip())
