"""The pictures that a tokenizer trains on. They are decoded for every step."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from runner.data.index import Row
from runner.data.interfaces import Assets, Encoder, Features, Measures, RowEncoder, Survey
from runner.data.media.pictures import read_picture
from runner.data.samples import Samples
from runner.recipes.next_scale.model_specs import TokenizerModel
from runner.recipes.next_scale.pictures import centre_square
from runner.train.interfaces import CACHED


class Decodable(Encoder):
    reads = ("image",)

    def __init__(self, pixels: int) -> None:
        self._pixels, self.identity = pixels, ["decodable 1", pixels]

    def encode(self, row: Row) -> tuple[Features, Measures]:
        read_picture(row["image"])
        return {}, Measures(self._pixels, self._pixels)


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
        rows = np.concatenate([self._samples.held_out[:count], self._samples.training[:count]])[:count].tolist()
        return [(self._samples.index.label(row), {CACHED: self[row]}) for row in rows]
