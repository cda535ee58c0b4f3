"""What the video recipes' data sets have in common."""

from __future__ import annotations

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from runner.data.index import Row
from runner.data.interfaces import Assets, Encoder, Features, Measures, Unreadable
from runner.data.samples import Samples
from runner.train.interfaces import CACHED

_MOST_SEARCHED = 2000
_MOST_TOKENS = 4096


class Caption(Encoder):
    """One tensor for each caption, under the name "values"."""

    reads: tuple[str, ...] = ("text",)

    def __init__(self, encode: Callable[[str], torch.Tensor], identity: Any) -> None:
        self._encode, self.identity = encode, identity

    def encode(self, row: Row) -> tuple[Features, Measures]:
        return {"values": self._encode(row["text"])}, Measures()

    def variants(self, sizes: Collection[tuple[int, int]]) -> Mapping[str, Callable[[], Features]]:
        return {"empty": lambda: {"values": self._encode("")}}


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


class CaptionedRows(ABC):
    """A data set whose rows have a `text`, and whose samples during training come from the cache."""

    def __init__(self, samples: Samples, assets: Assets) -> None:
        self._samples, self.assets, self.notes = samples, assets, list[str]()

    @abstractmethod
    def __getitem__(self, row: int) -> Any: ...

    def for_sampler(self, row: int) -> Any:
        return self[row]

    def examples(self, count: int) -> list[tuple[str, dict[str, Any]]]:
        return [(text, {CACHED: self.for_sampler(row)}) for text, row in example_rows(self._samples, count)]


def example_rows(samples: Samples, count: int) -> Iterator[tuple[str, int]]:
    """Rows with different captions, and of those the held-out ones first."""
    found: dict[str, int] = {}
    for row in np.concatenate([samples.held_out[:_MOST_SEARCHED], samples.training[:_MOST_SEARCHED]]).tolist():
        text = samples.index[row]["text"]
        found.setdefault(text if isinstance(text, str) else text[0], row)
        if len(found) == count:
            break
    yield from sorted(found.items())


def as_typed(prompt: str) -> str:
    """A prompt in the form that a table's captions are given."""
    return unicodedata.normalize("NFC", prompt.replace("\xa0", " ").strip())
