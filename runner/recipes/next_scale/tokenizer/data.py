"""The tokenizer's training data. Nothing is cached, and the images are decoded again at every step."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from torch import Tensor

from runner.plugin import (
    CACHED,
    BatchEncoder,
    DataModule,
    Dataset,
    DatasetStats,
    Example,
    Features,
    LoadedRow,
    PreparedData,
    Row,
    SampleShape,
    read_image,
)
from runner.recipes.next_scale.tokenizer.config import TokenizerModel
from runner.recipes.next_scale.tokenizer.images import centre_square


class ImageValidator(BatchEncoder[None]):
    """Checks that a row's image can be decoded. It produces no features."""

    reads = ("image",)

    def __init__(self, pixels: int) -> None:
        self._pixels, self.identity = pixels, ["decodable 1", pixels]
        self.fixed_shape = SampleShape(pixels, pixels)

    def load(self, row: Row) -> LoadedRow[None]:
        read_image(row["image"])
        return LoadedRow(None, SampleShape(self._pixels, self._pixels))

    def encode_batch(self, batch: Sequence[LoadedRow[None]]) -> list[tuple[Features, SampleShape]]:
        return [({}, shape) for _, shape in batch]


class TokenizerDataModule(DataModule):
    """Validates the images before training."""

    def __init__(self, model: TokenizerModel) -> None:
        self._model, self.encoders = model, {"picture": ImageValidator(model.pixels)}

    def dataset(self, data: PreparedData, stats: DatasetStats) -> TokenizerDataset:
        return TokenizerDataset(data, self._model)


class TokenizerDataset(Dataset):
    """Returns a row's center crop, [3, side, side] in [-1, 1]."""

    def __init__(self, data: PreparedData, model: TokenizerModel) -> None:
        self._data, self._model = data, model

    def __getitem__(self, row: int) -> Tensor:
        return centre_square(read_image(self._data.index[row]["image"]), self._model)

    def examples(self, count: int) -> list[Example]:
        candidates = map(int, itertools.chain(self._data.held_out, self._data.training))
        rows = itertools.islice(self._data.usable(candidates), count)
        return [(self._data.index.label(row), {CACHED: self[row]}) for row in rows]
