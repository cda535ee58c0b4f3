"""The stage that trains a tokenizer: its loss, and its reconstructions as samples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from runner.plugin import MAIN, Draws, LossTerm, LossTerms, Metric, MicroBatch, Networks, Objective, PreparedBatch
from runner.recipes.next_scale.tokenizer.config import Reconstruction
from runner.recipes.next_scale.tokenizer.images import codes_in_use


class Autoencoding(Objective[Tensor]):
    def __init__(self, spec: Reconstruction) -> None:
        self._spec = spec
        self.phases: Mapping[str, tuple[str, ...]] = {"reconstruction": (MAIN,)}

    def calls(self, phase: str) -> set[str]:
        return {MAIN}

    def prepare(self, batch: Sequence[Tensor], micro_batch: MicroBatch, draws: Draws) -> PreparedBatch[Tensor]:
        return PreparedBatch(
            torch.stack(list(batch)), dict.fromkeys(("l1", "mse", "vq", "psnr", "codes_used"), len(batch))
        )

    def loss(self, phase: str, networks: Networks, inputs: Tensor, carry: dict[str, Tensor]) -> LossTerms:
        network: Any = networks[MAIN]
        rebuilt, tokens, vq = network(inputs, self._spec.commitment)
        error = (rebuilt - inputs).flatten(1)
        squares = error.square().mean(1).sum()
        return {
            "l1": LossTerm(error.abs().mean(1).sum(), self._spec.l1_weight),
            "mse": LossTerm(squares),
            "vq": LossTerm(vq.sum()),
            "psnr": Metric(squares.detach(), _decibels),
            "codes_used": codes_in_use(tokens, network.quantize.embedding.num_embeddings),
        }


def _decibels(mean_square: Tensor) -> Tensor:
    """Pixels span 2."""
    return 10 * (4 / mean_square).log10()
