"""Next-scale prediction: the cross-entropy of every token, with the true coarser scales as input (teacher forcing).

Evaluation drops nothing: it uses every caption, scale and token.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from runner.diffusion.attention import Prompts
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
    normal,
)
from runner.recipes.next_scale.config import NextScale, NextScaleModel
from runner.recipes.next_scale.data import TokenizedImage
from runner.recipes.next_scale.tokenizer.images import codebook_usage
from runner.recipes.next_scale.tokenizer.quantizer import QuantizerWeights


class NextScaleInputs(NamedTuple):
    """A collated micro-batch."""

    tokens: Tensor
    """[B, tokens of all scales]."""
    prompts: Prompts
    codes: QuantizerWeights
    scale_count: int
    """How many scales are trained, from the coarsest."""
    positions: Tensor
    """The positions of the tokens that are trained, in ascending order."""
    weights: Tensor
    """The loss weight of each of those positions."""


class NextScaleObjective(Objective[NextScaleInputs]):
    """The weighted cross-entropy. It also logs the unsmoothed loss (`L_*`) and the accuracy (`acc_*`) of each scale."""

    def __init__(self, spec: NextScale, model: NextScaleModel, *, compiled: bool) -> None:
        self._spec, self._model, self._compiled = spec, model, compiled
        self.phases: Mapping[str, tuple[str, ...]] = {"prediction": (MAIN,)}

    def calls(self, phase: str) -> set[str]:
        return {MAIN}

    def prepare(
        self, batch: Sequence[TokenizedImage], micro_batch: MicroBatch, draws: Draws
    ) -> PreparedBatch[NextScaleInputs]:
        drop_text = ((draws.uniform("text dropout") < self._spec.drop_text) & micro_batch.training).tolist()
        prompts = [
            image.empty_prompt if drop else image.prompts[int(choice * len(image.prompts))]
            for image, drop, choice in zip(batch, drop_text, draws.uniform("caption").tolist(), strict=True)
        ]
        tokens = torch.stack([image.tokens for image in batch]).long()
        scale_count, positions, weights = self._select_tokens(micro_batch, draws)
        captions = Prompts.of(prompts, compiled=self._compiled)
        inputs = NextScaleInputs(tokens, captions, batch[0].codes, scale_count, positions, weights)
        metric_names = [f"{kind}_{name}" for name in self._metric_spans(scale_count) for kind in ("L", "acc")]
        counts = dict.fromkeys(("cross_entropy", "codes_used", *metric_names), float(len(batch)))
        return PreparedBatch(inputs, {**counts, TOKENS: len(batch) * len(positions)})

    def loss(self, phase: str, networks: Networks, inputs: NextScaleInputs, carry: dict[str, Tensor]) -> LossTerms:
        positions, smoothing = inputs.positions, self._spec.label_smoothing
        teacher = inputs.codes.quantizer(self._model.scales).teacher_input(inputs.tokens, inputs.scale_count)
        # Position 0 is predicted from the prompt alone, so the teacher input starts at position 1.
        logits = networks[MAIN](teacher[:, positions[1:] - 1], inputs.prompts, positions)
        targets = inputs.tokens[:, positions]
        negative_log_probs = -F.log_softmax(logits, 2)
        nll = negative_log_probs.gather(2, targets[..., None])[..., 0]
        smoothed = nll.lerp(negative_log_probs.mean(2), smoothing) if smoothing else nll
        predictions = logits.argmax(2)
        nll_and_accuracy = torch.stack([nll.detach(), 100.0 * (predictions == targets)]).sum(1)
        terms: dict[str, LossTerm | Metric] = {"cross_entropy": LossTerm((smoothed * inputs.weights).sum())}
        for name, span in self._metric_spans(inputs.scale_count).items():
            terms[f"L_{name}"], terms[f"acc_{name}"] = map(Metric, nll_and_accuracy[:, span].mean(1))
        return {**terms, "codes_used": codebook_usage(predictions, logits.shape[2])}

    def _select_tokens(self, micro_batch: MicroBatch, draws: Draws) -> tuple[int, Tensor, Tensor]:
        """Apply `progressive` and `keep_tokens`. Return the number of scales, the positions and their loss weights."""
        spec, ends, newest_weight = self._spec, self._model.ends, 1.0
        scale_count = len(ends)
        if micro_batch.training and spec.progressive:
            newest_weight = spec.progressive.newest_weight(micro_batch.step, micro_batch.steps, scale_count)
            scale_count = spec.progressive.last_scale(micro_batch.step, micro_batch.steps, scale_count) + 1
        positions, total = torch.arange(ends[scale_count - 1]), ends[-1]
        if micro_batch.training and spec.keep_tokens and scale_count == len(ends):
            shuffled = normal((total - ends[-2],), draws.joint_uniform("kept tokens")).argsort()
            total = spec.keep_tokens
            positions = torch.cat([positions[: ends[-2]], ends[-2] + shuffled[: total - ends[-2]].sort().values])
        in_newest_scale = positions >= [0, *ends][scale_count - 1]
        return scale_count, positions, torch.where(in_newest_scale, newest_weight, 1.0) / total

    def _metric_spans(self, scale_count: int) -> dict[str, slice]:
        """Return the positions of each metric: "mean" (all), "tail" (the last scale), and each scale by its side."""
        sides, bounds = self._model.scales, [0, *self._model.ends]
        per_scale = {str(sides[scale]): slice(bounds[scale], bounds[scale + 1]) for scale in range(scale_count)}
        tail = {"tail": per_scale[str(sides[-1])]} if scale_count == len(sides) else {}
        return {"mean": slice(None), **tail, **per_scale}
