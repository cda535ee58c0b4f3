"""Text-to-image sampling, one whole scale per forward pass, with a key-value cache and classifier-free guidance."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from runner.diffusion.attention import Prompt, Prompts
from runner.diffusion.clips import as_output
from runner.diffusion.sampler import EncodingSampler, normalize_prompt
from runner.plugin import Assets, GeneratedOutput
from runner.recipes.next_scale.config import NextScaleModel, ScaleSampler
from runner.recipes.next_scale.data import NextScaleDataModule
from runner.recipes.next_scale.model import KVCache
from runner.recipes.next_scale.tokenizer.quantizer import Quantizer


def top_k_top_p_probabilities(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    """Return the softmax after top-k and top-p filtering. The likeliest token and ties with the k-th are kept."""
    kth_logit = logits.topk(min(top_k, logits.shape[-1])).values[..., -1:]
    ascending, order = logits.masked_fill(logits < kth_logit, -math.inf).sort()
    dropped = ascending.softmax(-1).cumsum(-1) <= 1 - top_p
    dropped[..., -1] = False
    return logits.scatter(-1, order, ascending.masked_fill(dropped, -math.inf)).softmax(-1)


def sample_tokens(network: Any, prompts: Prompts, quantizer: Quantizer, spec: ScaleSampler) -> tuple[Tensor, Tensor]:
    """Return one image's tokens [1, L] and the feature map that they decode to.

    `prompts` is a batch of two: the prompt, then the empty one.
    """
    kv_caches = [KVCache(spec.released_guidance) for _ in network.blocks]
    features, tokens, offset = quantizer.blank(1), [], 0
    for scale, side in enumerate(quantizer.scales):
        # The first scale is predicted from the prompt alone.
        inputs = quantizer.seen_at(scale, features)[:, : side**2 if scale else 0].expand(2, -1, -1)
        positions = torch.arange(offset, offset + side**2, device=features.device)
        conditional, unconditional = network(inputs, prompts, positions, kv_caches)
        guidance = spec.guidance * scale / (len(quantizer.scales) - 1)
        logits = conditional + guidance * (conditional - unconditional)
        tokens.append(torch.multinomial(top_k_top_p_probabilities(logits.nan_to_num(), spec.top_k, spec.top_p), 1).T)
        features, offset = quantizer.added(features, scale, tokens[-1]), offset + side**2
    return torch.cat(tokens, 1), features


class TextToImageSampler(EncodingSampler[NextScaleDataModule, tuple[Prompt, Prompt], Prompts]):
    """Samples an image's tokens from a prompt, and decodes them with the frozen tokenizer."""

    def __init__(self, spec: ScaleSampler, model: NextScaleModel, assets: Assets, device: torch.device) -> None:
        super().__init__(lambda: NextScaleDataModule(model, assets, device))
        self._spec, self._device = spec, device

    @torch.no_grad()
    def check(self, prompt: str) -> None:
        text, embed = normalize_prompt(prompt), self._data_module.captions.embed
        if not self._cached:
            self._data_module.text.warn_if_truncated(text)
        self._conditioning[prompt] = Prompts.of(self._cached or (embed(text), embed("")))

    def generate(self, network: torch.nn.Module, prompt: str, noise_key: tuple[int, ...]) -> GeneratedOutput:
        tokenizer, prompts = self._data_module.tokens.tokenizer, self._conditioning[prompt].to(self._device)
        _, features = sample_tokens(network, prompts, tokenizer.quantizer(), self._spec)
        with torch.autocast(self._device.type, enabled=False):
            return as_output(tokenizer.decode(features).transpose(0, 1).cpu(), fps=1)
