"""Samples one whole scale at a time, with cached keys and values."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from runner.diffusion.attention import Prompt, Prompts
from runner.diffusion.clips import as_sample
from runner.diffusion.data import as_typed
from runner.diffusion.sampler import EncodingSampler
from runner.plugin import Assets, GeneratedOutput
from runner.recipes.next_scale.config import NextScaleModel, ScaleSampler
from runner.recipes.next_scale.data import NextScaleDataModule
from runner.recipes.next_scale.model import Past
from runner.recipes.next_scale.tokenizer.quantizer import Quantizer


def probabilities(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    """Ties with the k-th stay, and the likeliest always does."""
    lowest = logits.topk(min(top_k, logits.shape[-1])).values[..., -1:]
    rising, order = logits.masked_fill(logits < lowest, -math.inf).sort()
    dropped = rising.softmax(-1).cumsum(-1) <= 1 - top_p
    dropped[..., -1] = False
    return logits.scatter(-1, order, rising.masked_fill(dropped, -math.inf)).softmax(-1)


def paint(network: Any, prompts: Prompts, quantizer: Quantizer, spec: ScaleSampler) -> tuple[Tensor, Tensor]:
    """`prompts` are a caption and the empty one. Gives the tokens [1, L] and the features that they make."""
    past = [Past(spec.released_guidance) for _ in network.blocks]
    features, tokens, done = quantizer.blank(1), [], 0
    for scale, side in enumerate(quantizer.scales):
        seen = quantizer.seen_at(scale, features)[:, : side**2 if scale else 0].expand(2, -1, -1)
        told, untold = network(seen, prompts, torch.arange(done, done + side**2, device=features.device), past)
        logits = told + spec.guidance * scale / (len(quantizer.scales) - 1) * (told - untold)
        tokens.append(torch.multinomial(probabilities(logits.nan_to_num(), spec.top_k, spec.top_p), 1).T)
        features, done = quantizer.added(features, scale, tokens[-1]), done + side**2
    return torch.cat(tokens, 1), features


class Painter(EncodingSampler[NextScaleDataModule, tuple[Prompt, Prompt], Prompts]):
    def __init__(self, spec: ScaleSampler, model: NextScaleModel, assets: Assets, device: torch.device) -> None:
        super().__init__(lambda: NextScaleDataModule(model, assets, device))
        self._spec, self._device = spec, device

    @torch.no_grad()
    def check(self, prompt: str) -> None:
        encode = self._encoder.captions.prompt
        if not self._example:
            self._encoder.captions.text.warn_if_cut(as_typed(prompt))
        self._checked[prompt] = Prompts.of(self._example or (encode(as_typed(prompt)), encode("")))

    def generate(self, network: torch.nn.Module, prompt: str, noise_key: tuple[int, ...]) -> GeneratedOutput:
        tokenizer = self._encoder.tokens.tokenizer
        _, features = paint(network, self._checked[prompt].to(self._device), tokenizer.quantizer(), self._spec)
        with torch.autocast(self._device.type, enabled=False):
            return as_sample(tokenizer.decode(features).transpose(0, 1).cpu(), 1)
