"""The stage that trains a tokenizer: its pictures, which are decoded for every step, its loss and its samples."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.data.index import Row
from runner.data.interfaces import Assets, Encoder, Features, Measures, RowEncoder, Survey
from runner.data.media.pictures import read_picture
from runner.data.samples import Samples
from runner.errors import UserError
from runner.manifest.kinds import MAIN
from runner.recipes.next_scale.model_specs import TokenizerModel
from runner.recipes.next_scale.pictures import centre_square, codes_in_use
from runner.recipes.next_scale.specs import Reconstruction, ReconstructionSampler
from runner.train.draws import Draws, Slot
from runner.train.interfaces import CACHED, Measure, Networks, Prepared, Sample, Term, Terms
from runner.vision.clips import as_sample, input_picture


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


class Autoencoding:
    def __init__(self, spec: Reconstruction) -> None:
        self._spec = spec
        self.phases: Mapping[str, tuple[str, ...]] = {"reconstruction": (MAIN,)}
        self.calls = {"reconstruction": {MAIN}}

    def prepare(self, batch: Sequence[Tensor], slot: Slot, draws: Draws) -> Prepared[Tensor]:
        return Prepared(torch.stack(list(batch)), dict.fromkeys(("l1", "mse", "vq", "psnr", "codes_used"), len(batch)))

    def loss(self, phase: str, networks: Networks, inputs: Tensor, carry: dict[str, Tensor]) -> Terms:
        network: Any = networks[MAIN]
        rebuilt, tokens, vq = network(inputs, self._spec.commitment)
        error = (rebuilt - inputs).flatten(1)
        squares = error.square().mean(1).sum()
        return {
            "l1": Term(error.abs().mean(1).sum(), self._spec.l1_weight),
            "mse": Term(squares),
            "vq": Term(vq.sum()),
            "psnr": Measure(squares.detach(), _decibels),
            "codes_used": codes_in_use(tokens, network.quantize.embedding.num_embeddings),
        }


def _decibels(mean_square: Tensor) -> Tensor:
    """Pixels span 2."""
    return 10 * (4 / mean_square).log10()


class Comparer:
    def __init__(self, spec: ReconstructionSampler, model: TokenizerModel, device: torch.device) -> None:
        self._picture = centre_square(input_picture(spec.image), model) if spec.image else None
        self._device = device

    def given(self, cached: Tensor) -> Comparer:
        other = copy.copy(self)
        other._picture = cached if self._picture is None else self._picture
        return other

    def check(self, prompt: str) -> None:
        if self._picture is None:
            raise UserError("A tokenizer rebuilds a picture. Give one, as with --input image=photo.png.")

    def generate(self, network: torch.nn.Module, prompt: str, noise_key: tuple[int, ...]) -> Sample:
        assert self._picture is not None
        rebuilt = network(self._picture[None].to(self._device))[0][0].cpu()
        return as_sample(torch.cat([self._picture, rebuilt], 2)[:, None], 1, "the picture, then its reconstruction")
