"""The stage that trains a tokenizer: its loss, and its reconstructions as samples."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from runner.errors import UserError
from runner.manifest.kinds import MAIN
from runner.recipes.next_scale.model_specs import TokenizerModel
from runner.recipes.next_scale.pictures import centre_square, codes_in_use
from runner.recipes.next_scale.specs import Reconstruction, ReconstructionSampler
from runner.train.draws import Draws, Slot
from runner.train.interfaces import Measure, Networks, Prepared, Sample, Term, Terms
from runner.vision.clips import as_sample, input_picture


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
