"""Collates token sequences, padded or packed, and sums the cross-entropy of their target tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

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
from runner.recipes.transformers.architecture import Architecture
from runner.recipes.transformers.attention import Packing, training_batch
from runner.recipes.transformers.chunked_loss import chunked_cross_entropy
from runner.recipes.transformers.config import CrossEntropy
from runner.recipes.transformers.samples import TokenSample


class TokenBatch(NamedTuple):
    """A collated micro-batch."""

    inputs: dict[str, Tensor]
    """The network's keyword arguments."""
    packing: Packing | None
    positions: Tensor
    """[targets]: the positions in the decoder's flattened input whose next token is a target."""
    labels: Tensor
    """[targets]: those next tokens."""


class TokenPrediction(Objective[TokenBatch]):
    """Teacher forcing: the decoder is given a sample without its last token, and predicts each next one."""

    def __init__(self, spec: CrossEntropy, architecture: Architecture, micro_batch: int) -> None:
        self._chunk_tokens, self._max_targets = spec.chunk_tokens, micro_batch * architecture.max_tokens
        self._task, self._packs = architecture.task, architecture.packs

    def calls(self, phase: str) -> set[str]:
        return {MAIN}

    def prepare(self, batch: Sequence[TokenSample], micro_batch: MicroBatch, draws: Draws) -> PreparedBatch[TokenBatch]:
        def collate(rows: list[Tensor]) -> Tensor:
            return torch.cat(rows)[None] if self._packs else pad_sequence(rows, batch_first=True)

        lengths = [len(sample.ids) - 1 for sample in batch]
        prefix = "" if self._task == "causal" else "decoder_"
        inputs = {
            f"{prefix}input_ids": collate([sample.ids[:-1] for sample in batch]),
            f"{prefix}attention_mask": collate([torch.ones(length, dtype=torch.long) for length in lengths]),
        }
        sources = [sample.source for sample in batch if sample.source is not None]
        if packing := Packing.of(lengths) if self._packs else None:
            inputs["position_ids"] = packing.positions
        elif self._task == "speech":
            inputs["input_features"] = torch.stack(sources)
        elif self._task == "seq2seq":
            inputs["input_ids"] = collate(sources)
            lengths += map(len, sources)
            if len(set(map(len, sources))) > 1:
                inputs["attention_mask"] = collate([torch.ones_like(source) for source in sources])
        positions = collate([sample.is_target[1:] for sample in batch]).flatten().nonzero()[:, 0]
        labels = collate([sample.ids[1:] for sample in batch]).flatten()[positions]
        counts: dict[str, float] = {"cross_entropy": len(labels), "perplexity": len(labels), TOKENS: sum(lengths)}
        return PreparedBatch(TokenBatch(inputs, packing, positions, labels), counts)

    def loss(self, phase: str, networks: Networks, inputs: TokenBatch, carry: dict[str, Tensor]) -> LossTerms:
        arguments = {**inputs.inputs, "use_cache": False, "return_dict": True}
        with training_batch(inputs.packing):
            if self._chunk_tokens:
                total = chunked_cross_entropy(
                    networks[MAIN], arguments, inputs.positions, inputs.labels, self._chunk_tokens, self._max_targets
                )
            else:
                logits = networks[MAIN](**arguments).logits.flatten(0, 1).index_select(0, inputs.positions)
                total = F.cross_entropy(logits.float(), inputs.labels, reduction="sum")
        return {"cross_entropy": LossTerm(total), "perplexity": Metric(total.detach(), torch.exp)}
