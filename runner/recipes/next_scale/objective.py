"""Cross-entropy of every token, given the true coarser scales. Held-out rows get no dropping of any kind."""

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
from runner.recipes.next_scale.tokenizer.images import codes_in_use
from runner.recipes.next_scale.tokenizer.quantizer import Codes


class Inputs(NamedTuple):
    tokens: Tensor
    prompts: Prompts
    codes: Codes
    scales: int
    """How many train."""
    places: Tensor
    """The tokens that train, ascending."""
    weights: Tensor
    """Of each place."""


class NextScalePrediction(Objective[Inputs]):
    def __init__(self, spec: NextScale, model: NextScaleModel) -> None:
        self._spec, self._model = spec, model
        self.phases: Mapping[str, tuple[str, ...]] = {"prediction": (MAIN,)}

    def calls(self, phase: str) -> set[str]:
        return {MAIN}

    def prepare(self, batch: Sequence[TokenizedImage], micro_batch: MicroBatch, draws: Draws) -> PreparedBatch[Inputs]:
        dropped = ((draws.uniform("text dropout") < self._spec.drop_text) & micro_batch.training).tolist()
        prompts = [
            picture.empty if drop else picture.prompts[int(choice * len(picture.prompts))]
            for picture, drop, choice in zip(batch, dropped, draws.uniform("caption").tolist(), strict=True)
        ]
        tokens = torch.stack([picture.tokens for picture in batch]).long()
        inputs = Inputs(tokens, Prompts.of(prompts), batch[0].codes, *self._scored(micro_batch, draws))
        sample_shape = [f"{kind}_{part}" for part in self._parts(inputs.scales) for kind in ("L", "acc")]
        counts = dict.fromkeys(("cross_entropy", "codes_used", *sample_shape), float(len(batch)))
        return PreparedBatch(inputs, {**counts, TOKENS: len(batch) * len(inputs.places)})

    def loss(self, phase: str, networks: Networks, inputs: Inputs, carry: dict[str, Tensor]) -> LossTerms:
        places, smoothing = inputs.places, self._spec.label_smoothing
        teacher = inputs.codes.quantizer(self._model.scales).teacher_input(inputs.tokens, inputs.scales)
        logits, targets = networks[MAIN](teacher[:, places[1:] - 1], inputs.prompts, places), inputs.tokens[:, places]
        surprise = -F.log_softmax(logits, 2)
        plain = surprise.gather(2, targets[..., None])[..., 0]
        smoothed = plain.lerp(surprise.mean(2), smoothing) if smoothing else plain
        guesses = logits.argmax(2)
        scores = torch.stack([plain.detach(), 100.0 * (guesses == targets)]).sum(1)
        terms: dict[str, LossTerm | Metric] = {"cross_entropy": LossTerm((smoothed * inputs.weights).sum())}
        for part, span in self._parts(inputs.scales).items():
            terms[f"L_{part}"], terms[f"acc_{part}"] = map(Metric, scores[:, span].mean(1))
        return {**terms, "codes_used": codes_in_use(guesses, logits.shape[2])}

    def _scored(self, micro_batch: MicroBatch, draws: Draws) -> tuple[int, Tensor, Tensor]:
        spec, ends, newest = self._spec, self._model.ends, 1.0
        scales = len(ends)
        if micro_batch.training and spec.progressive:
            newest = spec.progressive.newest_weight(micro_batch.step, micro_batch.steps, scales)
            scales = spec.progressive.last_scale(micro_batch.step, micro_batch.steps, scales) + 1
        places, total = torch.arange(ends[scales - 1]), ends[-1]
        if micro_batch.training and spec.keep_tokens and scales == len(ends):
            shuffled = normal((total - ends[-2],), draws.joint_uniform("kept tokens")).argsort()
            total = spec.keep_tokens
            places = torch.cat([places[: ends[-2]], ends[-2] + shuffled[: total - ends[-2]].sort().values])
        return scales, places, torch.where(places >= [0, *ends][scales - 1], newest, 1.0) / total

    def _parts(self, scales: int) -> dict[str, slice]:
        """What is measured: all places, the last scale's, and each scale's under its side."""
        sides, ends = self._model.scales, [0, *self._model.ends]
        each = {str(sides[scale]): slice(ends[scale], ends[scale + 1]) for scale in range(scales)}
        return {"mean": slice(None), **({"tail": each[str(sides[-1])]} if scales == len(sides) else {}), **each}
