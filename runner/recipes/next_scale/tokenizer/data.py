"""The pictures that a tokenizer trains on. They are decoded for every step."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from runner.plugin import (
    CACHED,
    Assets,
    BatchEncoder,
    DataModule,
    Dataset,
    DatasetStats,
    Features,
    LoadedRow,
    PreparedData,
    Row,
    SampleShape,
    read_image,
)
from runner.recipes.next_scale.tokenizer.config import TokenizerModel
from runner.recipes.next_scale.tokenizer.images import centre_square


class Decodable(BatchEncoder[None]):
    reads = ("image",)

    def __init__(self, pixels: int) -> None:
        self._pixels, self.identity = pixels, ["decodable 1", pixels]
        self.fixed_shape = SampleShape(pixels, pixels)

    def load(self, row: Row) -> LoadedRow[None]:
        read_image(row["image"])
        return LoadedRow(None, SampleShape(self._pixels, self._pixels))

    def encode_batch(self, batch: Sequence[LoadedRow[None]]) -> list[tuple[Features, SampleShape]]:
        return [({}, sample_shape) for _, sample_shape in batch]


class TokenizerDataModule(DataModule):
    def __init__(self, model: TokenizerModel) -> None:
        self._model, self.encoders = model, {"picture": Decodable(model.pixels)}

    def dataset(self, samples: PreparedData, stats: DatasetStats) -> TokenizerDataset:
        return TokenizerDataset(samples, self._model)


class TokenizerDataset(Dataset):
    def __init__(self, samples: PreparedData, model: TokenizerModel) -> None:
        self._samples, self._model, self.notes = samples, model, list[str]()
        self.assets: Assets = {}

    def __getitem__(self, row: int) -> Tensor:
        return centre_square(read_image(self._samples.index[row]["image"]), self._model)

    def examples(self, count: int) -> list[tuple[str, dict[str, Any]]]:
        everyone = map(int, itertools.chain(self._samples.held_out, self._samples.training))
        rows = itertools.islice(self._samples.usable(everyone), count)
        return [(self._samples.index.label(row), {CACHED: self[row]}) for row in rows]
