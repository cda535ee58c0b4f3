"""The loss that trains the tokenizer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from runner.plugin import (
    MAIN,
    TOKENS,
    Draws,
    LossTerm,
    LossTerms,
    Metric,
    MicroBatch,
    Networks,
    Objective,
    PreparedBatch,
)
from runner.recipes.next_scale.tokenizer.config import Reconstruction
from runner.recipes.next_scale.tokenizer.images import codebook_usage


class TokenizerObjective(Objective[Tensor]):
    """The L1, mean squared error and vector quantization losses. It also logs the PSNR and the codebook usage."""

    def __init__(self, spec: Reconstruction, tokens_per_image: int) -> None:
        self._spec, self._tokens_per_image = spec, tokens_per_image
        self.phases: Mapping[str, tuple[str, ...]] = {"reconstruction": (MAIN,)}

    def calls(self, phase: str) -> set[str]:
        return {MAIN}

    def prepare(self, batch: Sequence[Tensor], micro_batch: MicroBatch, draws: Draws) -> PreparedBatch[Tensor]:
        images = torch.stack(list(batch))
        counts = dict.fromkeys(("l1", "mse", "vq", "psnr", "codes_used"), float(len(batch)))
        return PreparedBatch(images, counts | {TOKENS: len(batch) * self._tokens_per_image})

    def loss(self, phase: str, networks: Networks, inputs: Tensor, carry: dict[str, Tensor]) -> LossTerms:
        network: Any = networks[MAIN]
        reconstruction, tokens, vq_loss = network(inputs, self._spec.commitment)
        error = (reconstruction - inputs).flatten(1)
        mse = error.square().mean(1).sum()
        return {
            "l1": LossTerm(error.abs().mean(1).sum(), self._spec.l1_weight),
            "mse": LossTerm(mse),
            "vq": LossTerm(vq_loss.sum()),
            "psnr": Metric(mse.detach(), _psnr),
            "codes_used": codebook_usage(tokens, network.quantize.embedding.num_embeddings),
        }


def _psnr(mse: Tensor) -> Tensor:
    """Return the peak signal-to-noise ratio in decibels, for pixels in [-1, 1]."""
    return 10 * (4 / mse).log10()
