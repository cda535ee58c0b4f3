"""Base classes for the data module and the dataset of a recipe that trains on captioned images or videos.

A recipe subclasses `CaptionedDataModule` to list its encoders (see latents.py and captions.py), and `CaptionedDataset`
to assemble a training sample from their cached features.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.diffusion.encoders.config import PromptEncoderSpec
from runner.diffusion.encoders.prompt_encoder import as_batched
from runner.plugin import CACHED, Assets, DataModule, Dataset, Example, PinnedRevisions, PreparedData

_MAX_ROWS_SEARCHED = 2000
"""How many held-out rows, and how many training rows, are searched for distinct captions."""


class CaptionedDataModule(DataModule):
    """A data module with a prompt encoder. Subclasses build their other frozen encoders from `revisions`."""

    def __init__(self, text: PromptEncoderSpec, assets: Assets, device: torch.device) -> None:
        self.revisions = PinnedRevisions.of(assets)
        self.text = as_batched(text.build(self.revisions, device))
        self.assets = self.revisions.added_to(assets)
        """To be passed to the dataset. It includes the revisions that a subclass pins later."""


class CaptionedDataset(Dataset):
    """A dataset whose rows have a `text` cell.

    Its examples carry their cached features, so that sampling during training runs no frozen encoder.
    """

    def __init__(self, data: PreparedData, assets: Assets) -> None:
        self._data, self.assets = data, assets

    def caption_features(self, encoder: str, row: int) -> tuple[Tensor, Tensor]:
        """Return what the `CaptionEncoder` of this name made of the row's caption, and of the empty caption."""
        return self._data.features(encoder, row)["values"], self._data.variant(encoder, "empty")["values"]

    def sampler_input(self, row: int) -> Any:
        """Return what `Sampler.with_cached` is given for this row. By default, that is the whole training sample."""
        return self[row]

    def example(self, row: int) -> Example:
        return self._first_caption(row), {CACHED: self.sampler_input(row)}

    def examples(self, count: int) -> list[Example]:
        """Return up to `count` rows with distinct captions, sorted by caption. Held-out rows are preferred."""
        return [self.example(row) for row in rows_with_distinct_captions(self._data, count, self._first_caption)]

    def _first_caption(self, row: int) -> str:
        text = self._data.index[row]["text"]
        return text if isinstance(text, str) else text[0]


def rows_with_distinct_captions(data: PreparedData, count: int, caption_of: Callable[[int], str | None]) -> list[int]:
    """Return up to `count` usable rows, sorted by caption. Held-out rows are preferred, and None leaves a row out."""
    row_by_caption: dict[str, int] = {}
    for row in np.concatenate([data.held_out[:_MAX_ROWS_SEARCHED], data.training[:_MAX_ROWS_SEARCHED]]).tolist():
        caption = caption_of(row)
        # The caption comes first, because without the cache `why_unusable` encodes the row.
        if caption is not None and caption not in row_by_caption and data.why_unusable(row) is None:
            row_by_caption[caption] = row
        if len(row_by_caption) == count:
            break
    return [row_by_caption[caption] for caption in sorted(row_by_caption)]
