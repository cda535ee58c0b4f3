"""Bidirectional text encoders, trained with the rest of the generator."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from runner.recipes.tts.encoders.pretrained_text import pretrained_config
from runner.recipes.tts.layers import SelfAttention, feed_forward, sinusoids

if TYPE_CHECKING:
    from runner.recipes.tts.encoders.config import TextEncoderSpec


class TransformerLayer(nn.Module):
    """A pre-norm transformer encoder layer."""

    def __init__(self, spec: TextEncoderSpec) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(spec.width)
        self.attention = SelfAttention(spec.width, spec.heads)
        self.mlp = feed_forward(spec.width, spec.mlp_width)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), mask)
        return x + self.mlp(x)


class TransformerTextEncoder(nn.Module):
    """Maps token ids and a padding mask, both [B, N], to [B, N, width], with sinusoidal position embeddings."""

    def __init__(self, spec: TextEncoderSpec) -> None:
        super().__init__()
        self.embedding = nn.Embedding(spec.vocabulary, spec.width, padding_idx=spec.pad_id)
        self.layers = nn.ModuleList(TransformerLayer(spec) for _ in range(spec.layers))

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        x = self.embedding(ids)
        x = x + sinusoids(torch.arange(ids.shape[1], device=ids.device), x.shape[-1])
        for layer in self.layers:
            x = layer(x, mask)
        return x


def _modernbert_config(spec: TextEncoderSpec) -> Any:
    from transformers import ModernBertConfig

    sizes = {"hidden_size": spec.width, "num_attention_heads": spec.heads, "intermediate_size": spec.mlp_width}
    settings: dict[str, Any] = {"max_position_embeddings": max(2048, spec.max_tokens)}
    if pretrained := getattr(spec, "pretrained", None):
        settings = pretrained_config(pretrained, spec)
    settings |= sizes | {"vocab_size": spec.vocabulary, "num_hidden_layers": spec.layers, "pad_token_id": spec.pad_id}
    settings |= dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"))
    return ModernBertConfig(**settings, attn_implementation="sdpa")


class ModernBertTextEncoder(nn.Module):
    """Maps token ids and a padding mask, both [B, N], to [B, N, width], with transformers' ModernBERT."""

    def __init__(self, spec: TextEncoderSpec) -> None:
        from transformers import ModernBertModel

        super().__init__()
        config = _modernbert_config(spec)
        self.bert = ModernBertModel(config)
        self._window_radius = config.local_attention // 2

    @property
    def layers(self) -> nn.ModuleList:
        return self.bert.layers

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        # The masks are built here because transformers reads a 2-D mask's values, which forces a device sync.
        positions = torch.arange(ids.shape[1], device=ids.device)
        distance = (positions[:, None] - positions).abs()
        visible = mask[:, None, None]
        # Padding tokens attend to themselves, so that no query has all its keys masked.
        masks = {
            "full_attention": visible,
            "sliding_attention": (visible & (distance <= self._window_radius)) | (distance == 0),
        }
        return self.bert(input_ids=ids, attention_mask=masks).last_hidden_state
