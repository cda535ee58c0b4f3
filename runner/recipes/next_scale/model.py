"""STAR's next-scale prediction transformer, with STAR's parameter names.

The sequence holds the token maps of all scales, coarsest first, L tokens in all. Position i predicts token i from the
coarser scales and the text.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.diffusion.attention import Prompts
from runner.recipes.next_scale.config import NextScaleModel


@dataclass
class KVCache:
    """One block's KV cache, which holds the scales that have been sampled so far."""

    first_text_only: bool = False
    """Give every sample in the batch the first sample's cross-attention output, as STAR's released sampler does."""
    keys_and_values: Tensor | None = None
    """[2, B, heads, tokens, head size]."""


class BlockContext(NamedTuple):
    """The inputs that are the same for all blocks in one forward pass."""

    rope: Tensor | None
    """The rotary embedding's cosines and sines, [2, tokens, head size / 2]."""
    mask: Tensor | None
    text: Tensor
    text_mask: Tensor | None
    modulation: Tensor | None


def rope_angles(scales: list[int], head_size: int, extent: float, base: float) -> Tensor:
    """Return 2-D rotary angles [L, head size / 2]. The first half encodes the column, and the second half the row.

    Coordinates are normalized so that every scale spans the same range, from 0 to `extent`.
    """
    frequencies = base ** (-4 * torch.arange(head_size // 4) / head_size)
    positions = []
    for side in scales:
        coordinates = extent * torch.arange(side) / max(1, side - 1)
        positions.append(torch.stack([coordinates.repeat(side), coordinates.repeat_interleave(side)], 1))
    return (torch.cat(positions)[:, :, None] * frequencies).flatten(1)


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Apply the rotary embedding to each pair of adjacent channels of x [B, heads, tokens, head size], in float32."""
    (cos, sin), (real, imaginary) = rope, x.float().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1).flatten(-2)


def _norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6)


class AttentionBase(nn.Module):
    """The base of self- and cross-attention: q and v biases, optional QK normalization, and the output projection."""

    def __init__(self, model: NextScaleModel) -> None:
        super().__init__()
        self.head_size, heads = model.head_size, model.width // model.head_size
        self.scale_mul_1H11 = nn.Parameter(torch.empty(1, heads, 1, 1)) if model.qk_norm else None
        self.q_bias, self.v_bias = (nn.Parameter(torch.empty(model.width)) for _ in range(2))
        self.proj = nn.Linear(model.width, model.width)

    def split(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Add the biases, reshape [B, tokens, width] to [B, heads, tokens, head size], and apply QK normalization."""
        biased = (q + self.q_bias.to(q.dtype), k, v + self.v_bias.to(v.dtype))
        q, k, v = (x.unflatten(2, (-1, self.head_size)).transpose(1, 2) for x in biased)
        if self.scale_mul_1H11 is None:
            return q, k, v
        gain = self.scale_mul_1H11.clamp(max=math.log(100)).exp()
        return F.normalize(q.float(), dim=3) * gain, F.normalize(k.float(), dim=3), v

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """Run attention and the output projection, and return [B, tokens, width]."""
        scale = 0.25 / self.head_size**0.5 if self.scale_mul_1H11 is None else 1.0
        attended = F.scaled_dot_product_attention(q.to(v.dtype), k.to(v.dtype), v, mask, scale=scale)
        return self.proj(attended.transpose(1, 2).flatten(2))


class SelfAttention(AttentionBase):
    """Attention to the tokens of the same and coarser scales, with an optional KV cache."""

    def __init__(self, model: NextScaleModel) -> None:
        super().__init__(model)
        self.mat_qkv = nn.Linear(model.width, 3 * model.width, bias=False)

    def forward(self, x: Tensor, context: BlockContext, kv_cache: KVCache | None) -> Tensor:
        q, k, v = self.split(*self.mat_qkv(x).chunk(3, 2))
        if context.rope is not None:
            q, k = rotate(q, context.rope), rotate(k, context.rope)
        if kv_cache is not None:
            new = torch.stack([k.to(v.dtype), v])
            cached = kv_cache.keys_and_values
            kv_cache.keys_and_values = new if cached is None else torch.cat([cached, new], 3)
            k, v = kv_cache.keys_and_values
        return self.attend(q, k, v, context.mask)


class CrossAttention(AttentionBase):
    """Attention from image tokens to the text."""

    def __init__(self, model: NextScaleModel) -> None:
        super().__init__(model)
        self.mat_q = nn.Linear(model.width, model.width, bias=False)
        self.mat_kv = nn.Linear(model.text.width, 2 * model.width, bias=False)

    def forward(self, x: Tensor, context: BlockContext) -> Tensor:
        return self.attend(*self.split(self.mat_q(x), *self.mat_kv(context.text).chunk(2, 2)), context.text_mask)


class Block(nn.Module):
    """A transformer block: self-attention, optional cross-attention, and an MLP."""

    def __init__(self, model: NextScaleModel) -> None:
        super().__init__()
        self.attn = SelfAttention(model)
        self.cross_attn = CrossAttention(model) if model.cross_attention else None
        self.ffn = nn.Sequential()
        self.ffn.fc1, self.ffn.act = nn.Linear(model.width, 4 * model.width), nn.GELU("tanh")
        self.ffn.fc2 = nn.Linear(4 * model.width, model.width)
        self.ada_gss: Any = nn.Parameter(torch.empty(1, 1, 6, model.width)) if model.shared_adaln else None

    def forward(
        self, x: Tensor, context: BlockContext, drop_path_scale: Tensor | None, kv_cache: KVCache | None
    ) -> Tensor:
        """Map x [B, tokens, width] to the same shape.

        `drop_path_scale` is [2, B, 1, 1]: the stochastic depth multipliers of the self-attention and of the MLP.
        """
        modulation = None if context.modulation is None else context.modulation.add(self.ada_gss).unbind(2)

        def branch(x: Tensor, index: int, layer: Any, *arguments: Any) -> Tensor:
            if modulation is None:
                y = layer(_norm(x), *arguments)
            else:
                gate, scale, shift = modulation[index::2]
                y = gate * layer((1 + scale) * _norm(x) + shift, *arguments)
            return x + (y if drop_path_scale is None else y * drop_path_scale[index])

        x = branch(x, 0, self.attn, context, kv_cache)
        if self.cross_attn is not None:
            cross_attended = self.cross_attn(_norm(x), context)
            x = x + (cross_attended[:1] if kv_cache is not None and kv_cache.first_text_only else cross_attended)
        return branch(x, 1, self.ffn)


class Transformer(nn.Module):
    """Predicts all tokens of a scale in parallel, from the coarser scales and the text."""

    levels: Tensor
    rope: Tensor | None
    keep_prob: Tensor

    def __init__(self, model: NextScaleModel) -> None:
        super().__init__()
        self.model, width = model, model.width
        self.encoder_proj = nn.Linear(model.text.pooled_width, width)
        self.pos_start = nn.Parameter(torch.empty(1, 1, width))
        self.word_embed = nn.Linear(model.tokenizer.code_width, width)
        self.lvl_embed = nn.Embedding(len(model.scales), width) if model.level_table else None
        self.pos_1LC = nn.Parameter(torch.empty(1, model.ends[-1], width)) if model.positions == "learned" else None
        if model.shared_adaln:
            self.lvl_embed_proj = nn.Linear(2 * width, width)
            self.lvl_embed_adaln = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.blocks = nn.ModuleList(Block(model) for _ in range(model.depth))
        self.head_logits = nn.Linear(width, model.tokenizer.vocabulary)

        self.drop_path = 0.1 * model.depth / 24 if model.drop_path is None else model.drop_path
        angles = rope_angles(model.scales, model.head_size, model.rope_extent, model.rope_base)
        buffers = {
            "levels": torch.tensor([level for level, side in enumerate(model.scales) for _ in range(side**2)]),
            "rope": torch.stack([angles.cos(), angles.sin()]) if model.positions == "rope" else None,
            "keep_prob": 1 - torch.linspace(0, self.drop_path, model.depth).view(-1, 1, 1, 1, 1),
        }
        for name, values in buffers.items():
            self.register_buffer(name, values, persistent=False)

    def forward(
        self, inputs: Tensor, prompts: Prompts, positions: Tensor, kv_cache: list[KVCache] | None = None
    ) -> Tensor:
        """Return float32 logits [B, len(positions), vocabulary] for the given positions in the sequence.

        `inputs` is [B, tokens, code width]. It has an entry for every position except position 0, whose input is the
        pooled text embedding. Sampling passes one scale at a time, with a `kv_cache` for each block.
        """
        levels, device = self.levels[positions], inputs.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
        with torch.autocast(device, enabled=False):
            x = self.word_embed(inputs)
            if len(positions) > x.shape[1]:
                x = torch.cat([self.encoder_proj(prompts.pooled)[:, None] + self.pos_start, x], 1)
            x = x if self.lvl_embed is None else x + self.lvl_embed(levels)
            x = x if self.pos_1LC is None else x + self.pos_1LC[:, positions]
        context = BlockContext(
            None if self.rope is None else self.rope[:, positions],
            # The mask is additive because SDPA would convert a boolean one, and keep a copy for every block.
            None if kv_cache else torch.where(levels[:, None] >= levels, 0, -math.inf).to(dtype),
            prompts.context,
            None if prompts.mask is None else prompts.mask[:, None, None],
            self._modulation(levels),
        )
        drop_path_scale = None
        if self.training and self.drop_path:
            drop_path_scale = (
                torch.rand(len(self.blocks), 2, len(x), 1, 1, device=x.device) < self.keep_prob
            ) / self.keep_prob
        for i, block in enumerate(self.blocks):
            x = block(
                x, context, None if drop_path_scale is None else drop_path_scale[i], kv_cache[i] if kv_cache else None
            )
        return self.head_logits(_norm(x.float()) if self.model.final_norm else x).float()

    def _modulation(self, levels: Tensor) -> Tensor | None:
        """Return the shared adaLN parameters [1, tokens, 6, width], from each token's scale and the finest scale."""
        if not (self.model.shared_adaln and self.lvl_embed):
            return None
        table = self.lvl_embed(torch.arange(len(self.model.scales), device=levels.device))
        with_last = torch.cat([table, table[-1].expand_as(table)], 1)
        return self.lvl_embed_adaln(self.lvl_embed_proj(with_last))[levels].view(1, len(levels), 6, -1)


def init_std(model: NextScaleModel) -> float:
    """Return the standard deviation with which weights are initialized."""
    return (3 * model.width) ** -0.5


def initialize(network: Any, name: str) -> None:
    """Initialize the parameters that belong directly to the submodule `name`."""
    model = network.model
    for role, parameter in network.get_submodule(name).named_parameters(recurse=False):
        if role.endswith("bias"):
            parameter.zero_()
        elif role == "scale_mul_1H11":
            parameter.fill_(math.log(4))
        elif role == "ada_gss":
            parameter.normal_(std=model.width**-0.5).mul_(parameter.new_tensor([5e-5] * 2 + [0.5] * 4)[:, None])
        else:
            residual = name.endswith((".attn.proj", ".ffn.fc2"))
            factor = 0.02 if name == "head_logits" else (2 * model.depth) ** -0.5 if residual else 1
            parameter.normal_(std=factor * init_std(model))
