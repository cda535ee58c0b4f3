"""Pyramid Flow's two transformers, built from the layers of diffusers' Flux and SD3.

The input is a list of latent clips: the history, at resolutions that may be lower, followed by the noisy clip. Both
networks predict the velocity of that last clip.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from diffusers import FluxTransformer2DModel, SD3Transformer2DModel
from torch import Tensor, nn

from runner.diffusion.attention import JointAttention, Prompts, Rotary, ShardedTokens, prepare_attention_mask
from runner.plugin import UserError
from runner.recipes.pyramid.tokens import grid, patchify, positions, unpatchify


class Inputs(NamedTuple):
    """A batch of samples that have the same shapes."""

    clips: Sequence[Tensor]
    """Each is [B, C, T, h, w], with its own T, h and w."""
    timestep: Tensor
    """[B], from 1000 (noise) to 0. It stays in float32 until it is embedded."""
    prompts: Prompts
    lengths: list[int] | None = None
    """The prompts' token counts."""


class Transformer(nn.Module):
    """The forward pass that both networks share. Subclasses embed the clips, and say how to call the blocks."""

    def __init__(self, transformer: nn.Module, *, causal: bool) -> None:
        super().__init__()
        self.attention, self.causal = JointAttention().adopt(self, transformer), causal
        for block in self.blocks():
            block.forward = partial(_call_on_each, block.forward)

    def blocks(self: Any) -> list[nn.Module]:
        """Return the transformer blocks. Each takes the arguments of several batches, as `_call_on_each` describes."""
        return [*self.transformer_blocks, *getattr(self, "single_transformer_blocks", ())]

    def forward(
        self, clips: Sequence[Tensor], timestep: Tensor, prompts: Prompts, lengths: list[int] | None = None
    ) -> Tensor:
        """Map one batch of `Inputs` to the velocity of its last clip, in that clip's shape."""
        return self.forward_together([Inputs(clips, timestep, prompts, lengths)])[0]

    def forward_together(self: Any, batches: Sequence[Inputs], *, keep_mask: bool = False) -> list[Tensor]:
        """Run `forward` on batches of different shapes, with one call of each block.

        So FSDP gathers a block once, and a compiled block is entered once and casts its weights once.
        With `keep_mask` even a single frame has a causal mask, so that it needs no graphs of its own when compiled.
        """
        embeddings = [self.time_text_embed(batch.timestep, batch.prompts.pooled) for batch in batches]
        states = [self._tokens(batch, keep_mask=keep_mask) for batch in batches]
        for block in self.blocks():
            outputs = block(len(batches), *chain.from_iterable(map(self.block_arguments, states, embeddings)))
            states = [old._replace(text=text, video=video) for old, (text, video) in zip(states, outputs, strict=True)]
        return list(map(self._velocity, batches, states, embeddings))

    def _tokens(self: Any, batch: Inputs, *, keep_mask: bool) -> ShardedTokens:
        token_positions, prompts = positions(batch.clips), batch.prompts
        video, rotary = self.embed(batch.clips, token_positions)
        is_masked = self.causal and (keep_mask or sum(clip.shape[2] for clip in batch.clips) > 1)
        times = token_positions[:, 0] if is_masked else None
        tokens = self.attention.split(self.context_embedder(prompts.context), prompts.mask, video, rotary, times)
        return tokens._replace(mask=prepare_attention_mask(tokens.mask, prompts, batch.lengths, len(token_positions)))

    def _velocity(self: Any, batch: Inputs, tokens: ShardedTokens, embedding: Tensor) -> Tensor:
        predicted = self.attention.group.whole(self.proj_out(self.norm_out(tokens.video, embedding)))
        last, end = grid(batch.clips[-1]), sum(math.prod(grid(clip)) for clip in batch.clips)
        return unpatchify(predicted[:, end - math.prod(last) : end], last)


def _call_on_each(forward: Callable[..., Any], batches: int, *arguments: Any) -> list[Any]:
    """Call `forward` for each batch, on its equal share of `arguments`.

    They are not nested, because activation checkpointing and offloading see only tensors that are arguments themselves.
    """
    share = len(arguments) // batches
    return [forward(*arguments[start : start + share]) for start in range(0, len(arguments), share)]


class Flux(Transformer):
    """The Flux variant, with rotary embeddings over time, rows and columns."""

    def __init__(self, config: dict[str, Any], *, causal: bool) -> None:
        super().__init__(FluxTransformer2DModel(**config), causal=causal)

    def embed(self: Any, clips: Sequence[Tensor], token_positions: Tensor) -> tuple[Tensor, Rotary]:
        """Return the clips' patch embeddings [B, tokens, width], and their rotary embedding."""
        return self.x_embedder(torch.cat([patchify(clip) for clip in clips], 1)), self.pos_embed(token_positions)

    def block_arguments(self, tokens: ShardedTokens, embedding: Tensor) -> tuple[Any, ...]:
        return tokens.video, tokens.text, embedding, tokens.rotary, {"attention_mask": tokens.mask}


class SD3(Transformer):
    """The SD3 variant, with absolute position embeddings in space and rotary embeddings in time."""

    def __init__(self, config: dict[str, Any], *, causal: bool) -> None:
        transformer = SD3Transformer2DModel(**config, out_channels=config["in_channels"])
        for block in transformer.transformer_blocks:
            for name in ("norm_q", "norm_k", "norm_added_q", "norm_added_k"):
                getattr(block.attn, name).eps = 1e-5
        super().__init__(transformer, causal=causal)
        self.head_size, self.table_size = config["attention_head_dim"], config["pos_embed_max_size"]

    def embed(self: Any, clips: Sequence[Tensor], token_positions: Tensor) -> tuple[Tensor, Rotary]:
        """Return the clips' patch embeddings [B, tokens, width], and their rotary embedding over time.

        The spatial position embedding is a center crop of a table. The crop has the size of the noisy clip, and is
        downsampled for clips of lower resolution.
        """
        (_, height, width), side = grid(clips[-1]), self.table_size
        if max(height, width) > side:
            raise UserError(f"A latent has {max(height, width)} patches along a side, but model.table_size is {side}.")
        table = self.pos_embed.pos_embed.unflatten(1, (side, side)).permute(0, 3, 1, 2)
        crop = table.narrow(2, (side - height) // 2, height).narrow(3, (side - width) // 2, width)
        parts = []
        for clip in clips:
            frames = self.pos_embed.proj(clip.transpose(1, 2).flatten(0, 1))
            frames = frames + F.interpolate(crop, grid(clip)[1:], mode="bilinear").to(frames.dtype)
            parts.append(frames.movedim(1, 3).reshape(len(clip), -1, frames.shape[1]))
        frequencies = 10000 ** (-torch.arange(0, self.head_size, 2, device=token_positions.device) / self.head_size)
        angles = (token_positions[:, :1] * frequencies).repeat_interleave(2, 1)
        return torch.cat(parts, 1), (angles.cos(), angles.sin())

    def block_arguments(self, tokens: ShardedTokens, embedding: Tensor) -> tuple[Any, ...]:
        return tokens.video, tokens.text, embedding, {"attention_mask": tokens.mask, "image_rotary_emb": tokens.rotary}
