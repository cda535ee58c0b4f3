"""The pictures that a tokenizer trains on. They are decoded for every step."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from runner.data.index import Row
from runner.data.interfaces import Assets, BatchEncoder, Features, Loaded, Measures, RowEncoder, Survey
from runner.data.media.pictures import read_picture
from runner.data.samples import Samples
from runner.recipes.next_scale.model_specs import TokenizerModel
from runner.recipes.next_scale.pictures import centre_square
from runner.train.interfaces import CACHED


class Decodable(BatchEncoder[None]):
    reads = ("image",)

    def __init__(self, pixels: int) -> None:
        self._pixels, self.identity = pixels, ["decodable 1", pixels]
        self.fixed_shape = Measures(pixels, pixels)

    def load(self, row: Row) -> Loaded[None]:
        read_picture(row["image"])
        return Loaded(None, Measures(self._pixels, self._pixels))

    def encode_batch(self, batch: Sequence[Loaded[None]]) -> list[tuple[Features, Measures]]:
        return [({}, measures) for _, measures in batch]


class PictureReader(RowEncoder):
    def __init__(self, model: TokenizerModel) -> None:
        self._model, self.encoders = model, {"picture": Decodable(model.pixels)}

    def dataset(self, samples: Samples, survey: Survey) -> Pixels:
        return Pixels(samples, self._model)


class Pixels:
    def __init__(self, samples: Samples, model: TokenizerModel) -> None:
        self._samples, self._model, self.notes = samples, model, list[str]()
        self.assets: Assets = {}

    def __getitem__(self, row: int) -> Tensor:
        return centre_square(read_picture(self._samples.index[row]["image"]), self._model)

    def examples(self, count: int) -> list[tuple[str, dict[str, Any]]]:
        everyone = map(int, itertools.chain(self._samples.held_out, self._samples.training))
        rows = itertools.islice(self._samples.usable(everyone), count)
        return [(self._samples.index.label(row), {CACHED: self[row]}) for row in rows]
