"""STAR's transformer, with its parameter names. Position i predicts token i, from the coarser scales and the text."""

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
class Past:
    """One block's keys and values of the scales that have been sampled."""

    first_text_only: bool = False
    """Give every row the first one's cross-attention."""
    both: Tensor | None = None


class Shared(NamedTuple):
    """What all blocks of one call are given."""

    turns: Tensor | None
    """Cosines and sines, [2, tokens, head size / 2]."""
    mask: Tensor | None
    text: Tensor
    text_mask: Tensor | None
    modulation: Tensor | None


def rope_angles(scales: list[int], head_size: int, extent: float, base: float) -> Tensor:
    """[L, head size / 2]. Every scale spans the same extent. The first half turns with the column."""
    rates = base ** (-4 * torch.arange(head_size // 4) / head_size)
    places = []
    for side in scales:
        along = extent * torch.arange(side) / max(1, side - 1)
        places.append(torch.stack([along.repeat(side), along.repeat_interleave(side)], 1))
    return (torch.cat(places)[:, :, None] * rates).flatten(1)


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    (cos, sin), (real, imaginary) = turns, x.float().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1).flatten(-2)


def _norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6)


class Heads(nn.Module):
    """What self-attention and cross-attention share."""

    def __init__(self, model: NextScaleModel) -> None:
        super().__init__()
        self.head_size, heads = model.head_size, model.width // model.head_size
        self.scale_mul_1H11 = nn.Parameter(torch.empty(1, heads, 1, 1)) if model.qk_norm else None
        self.q_bias, self.v_bias = (nn.Parameter(torch.empty(model.width)) for _ in range(2))
        self.proj = nn.Linear(model.width, model.width)

    def split(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        biased = (q + self.q_bias.to(q.dtype), k, v + self.v_bias.to(v.dtype))
        q, k, v = (x.unflatten(2, (-1, self.head_size)).transpose(1, 2) for x in biased)
        if self.scale_mul_1H11 is None:
            return q, k, v
        gain = self.scale_mul_1H11.clamp(max=math.log(100)).exp()
        return F.normalize(q.float(), dim=3) * gain, F.normalize(k.float(), dim=3), v

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        scale = 0.25 / self.head_size**0.5 if self.scale_mul_1H11 is None else 1.0
        mixed = F.scaled_dot_product_attention(q.to(v.dtype), k.to(v.dtype), v, mask, scale=scale)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class SelfAttention(Heads):
    def __init__(self, model: NextScaleModel) -> None:
        super().__init__(model)
        self.mat_qkv = nn.Linear(model.width, 3 * model.width, bias=False)

    def forward(self, x: Tensor, shared: Shared, past: Past | None) -> Tensor:
        q, k, v = self.split(*self.mat_qkv(x).chunk(3, 2))
        if shared.turns is not None:
            q, k = rotate(q, shared.turns), rotate(k, shared.turns)
        if past is not None:
            new = torch.stack([k.to(v.dtype), v])
            k, v = past.both = new if past.both is None else torch.cat([past.both, new], 3)
        return self.attend(q, k, v, shared.mask)


class CrossAttention(Heads):
    def __init__(self, model: NextScaleModel) -> None:
        super().__init__(model)
        self.mat_q = nn.Linear(model.width, model.width, bias=False)
        self.mat_kv = nn.Linear(model.text.width, 2 * model.width, bias=False)

    def forward(self, x: Tensor, shared: Shared) -> Tensor:
        return self.attend(*self.split(self.mat_q(x), *self.mat_kv(shared.text).chunk(2, 2)), shared.text_mask)


class Block(nn.Module):
    def __init__(self, model: NextScaleModel) -> None:
        super().__init__()
        self.attn = SelfAttention(model)
        self.cross_attn = CrossAttention(model) if model.cross_attention else None
        self.ffn = nn.Sequential()
        self.ffn.fc1, self.ffn.act = nn.Linear(model.width, 4 * model.width), nn.GELU("tanh")
        self.ffn.fc2 = nn.Linear(4 * model.width, model.width)
        self.ada_gss: Any = nn.Parameter(torch.empty(1, 1, 6, model.width)) if model.shared_adaln else None

    def forward(self, x: Tensor, shared: Shared, kept: Tensor | None, past: Past | None) -> Tensor:
        """`kept` is [2, B, 1, 1]: stochastic depth's factors for the self-attention and for the MLP."""
        modulation = None if shared.modulation is None else shared.modulation.add(self.ada_gss).unbind(2)

        def branch(x: Tensor, number: int, layer: Any, *arguments: Any) -> Tensor:
            if modulation is None:
                y = layer(_norm(x), *arguments)
            else:
                gate, scale, shift = modulation[number::2]
                y = gate * layer((1 + scale) * _norm(x) + shift, *arguments)
            return x + (y if kept is None else y * kept[number])

        x = branch(x, 0, self.attn, shared, past)
        if self.cross_attn is not None:
            read = self.cross_attn(_norm(x), shared)
            x = x + (read[:1] if past is not None and past.first_text_only else read)
        return branch(x, 1, self.ffn)


class Transformer(nn.Module):
    levels: Tensor
    turns: Tensor | None
    survival: Tensor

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
            "turns": torch.stack([angles.cos(), angles.sin()]) if model.positions == "rope" else None,
            "survival": 1 - torch.linspace(0, self.drop_path, model.depth).view(-1, 1, 1, 1, 1),
        }
        for name, values in buffers.items():
            self.register_buffer(name, values, persistent=False)

    def forward(self, teacher: Tensor, prompts: Prompts, places: Tensor, past: list[Past] | None = None) -> Tensor:
        """Logits [B, places, V]. `teacher` has an input for each place but place 0, which starts from the text."""
        levels, device = self.levels[places], teacher.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
        with torch.autocast(device, enabled=False):
            x = self.word_embed(teacher)
            if len(places) > x.shape[1]:
                x = torch.cat([self.encoder_proj(prompts.pooled)[:, None] + self.pos_start, x], 1)
            x = x if self.lvl_embed is None else x + self.lvl_embed(levels)
            x = x if self.pos_1LC is None else x + self.pos_1LC[:, places]
        shared = Shared(
            None if self.turns is None else self.turns[:, places],
            # Attention would make this of a boolean mask, and keep one for each block.
            None if past else torch.where(levels[:, None] >= levels, 0, -math.inf).to(dtype),
            prompts.context,
            None if prompts.mask is None else prompts.mask[:, None, None],
            self._modulation(levels),
        )
        kept = None
        if self.training and self.drop_path:
            kept = (torch.rand(len(self.blocks), 2, len(x), 1, 1, device=x.device) < self.survival) / self.survival
        for number, block in enumerate(self.blocks):
            x = block(x, shared, None if kept is None else kept[number], past[number] if past else None)
        return self.head_logits(_norm(x.float()) if self.model.final_norm else x).float()

    def _modulation(self, levels: Tensor) -> Tensor | None:
        if not (self.model.shared_adaln and self.lvl_embed):
            return None
        table = self.lvl_embed(torch.arange(len(self.model.scales), device=levels.device))
        with_last = torch.cat([table, table[-1].expand_as(table)], 1)
        return self.lvl_embed_adaln(self.lvl_embed_proj(with_last))[levels].view(1, len(levels), 6, -1)


def deviation(model: NextScaleModel) -> float:
    return (3 * model.width) ** -0.5


def initialize(network: Any, name: str) -> None:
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
            parameter.normal_(std=factor * deviation(model))
