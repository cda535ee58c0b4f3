"""Joint attention over text and video tokens, for the blocks of diffusers' Hunyuan, Flux and SD3 transformers.

Text tokens come before video tokens. With sequence parallelism each rank holds a shard of both, so after the all-to-all
the order is: rank 0's text, rank 0's video, rank 1's text, and so on. Rotary embeddings are applied before the
all-to-all, and the attention mask is built in the order after it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from runner.plugin import SequenceGroup

_MASK_ALIGNMENT = 16

Rotary = tuple[Tensor, Tensor]
"""The rotary embedding's cosines and sines, each [tokens, head size], with every angle repeated twice in a row."""


class Prompt(NamedTuple):
    """One encoded caption."""

    context: Tensor
    """The text encoder's hidden states, [tokens, width], without padding."""
    pooled: Tensor
    """The pooled text embedding, [pooled width]."""


class Prompts(NamedTuple):
    """A batch of encoded captions: `context` is [B, tokens, width] and `pooled` is [B, pooled width]."""

    context: Tensor
    mask: Tensor | None
    """Boolean [B, tokens], false on padding. It is None if nothing is padded, which allows the fastest kernels."""
    pooled: Tensor

    @classmethod
    def of(cls, prompts: Sequence[Prompt], *, compiled: bool = False, mask_single: bool = False) -> Prompts:
        """Pad and stack prompts into a float32 batch.

        `compiled` blocks have a graph for each kind of mask. For them, several prompts always get a mask, and are
        padded to a length that the attention kernels find aligned. With `mask_single`, so is a single prompt.
        """
        lengths = torch.tensor([len(prompt.context) for prompt in prompts])
        context = pad_sequence([prompt.context for prompt in prompts], batch_first=True).float()
        if always_masked := compiled and (mask_single or len(prompts) > 1):
            context = F.pad(context, (0, 0, 0, -context.shape[1] % _MASK_ALIGNMENT))
        mask = torch.arange(context.shape[1]) < lengths[:, None]
        is_needed = always_masked or not mask.all()
        return cls(context, mask if is_needed else None, torch.stack([prompt.pooled for prompt in prompts]).float())

    def lengths(self) -> list[int] | None:
        """Return each prompt's token count, or None if nothing is padded.

        With the lengths, attention can drop the padding instead of masking it. Call this while the mask is still on the
        CPU, to avoid a device sync.
        """
        return None if self.mask is None else self.mask.sum(1).tolist()

    def to(self, device: torch.device) -> Prompts:
        """Return a copy on `device`."""
        mask = None if self.mask is None else self.mask.to(device)
        return Prompts(self.context.to(device), mask, self.pooled.to(device))


AttentionMask = Tensor | list[Tensor] | None
"""The keys that queries may attend to.

It is a mask, or a list of key indices (one tensor per sample, or a single one for the whole batch), or None for all
keys.
"""


class ShardedTokens(NamedTuple):
    """The inputs of the transformer blocks. `text`, `video` and `rotary` are this rank's shard."""

    text: Tensor
    video: Tensor
    rotary: Rotary
    mask: Any
    """The mask over the whole sequence: boolean or None, or an `AttentionMask` once prepared for the kernels."""


class JointAttention:
    """A diffusers attention processor with sequence parallelism. One instance serves all blocks of a network."""

    def __init__(self) -> None:
        self.group = SequenceGroup()

    def adopt(self, network: nn.Module, transformer: nn.Module) -> JointAttention:
        """Add a diffusers transformer's children to `network` under the same names, and process its attention."""
        for name, part in transformer.named_children():
            network.add_module(name, part)
            if name.endswith("transformer_blocks"):
                for block in part.children():
                    block.attn.set_processor(self)  # type: ignore[union-attr,operator]
        return self

    def split(
        self, text: Tensor, mask: Tensor | None, video: Tensor, rotary: Rotary, times: Tensor | None
    ) -> ShardedTokens:
        """Shard text [B, N, width] and video [B, L, width] across the sequence-parallel ranks, and build the mask.

        `mask` [B, N] is false on text padding. `rotary` covers the video tokens only; text is not rotated. If `times`
        [L] gives each video token's frame, attention is causal: no token attends to a later frame.
        """
        group, lengths = self.group, (text.shape[1], video.shape[1])

        def interleave_by_rank(*parts: Tensor) -> Tensor:
            return torch.cat([group.pad(part).unflatten(1, (group.size, -1)) for part in parts], 2).flatten(1)

        visible = None
        if mask is not None or any(length % group.size for length in lengths):
            mask = text.new_ones(1, lengths[0], dtype=torch.bool) if mask is None else mask
            visible = interleave_by_rank(mask, mask.new_ones(len(mask), lengths[1]))[:, None, None]
        if times is not None:
            time = interleave_by_rank(times.new_zeros(1, lengths[0]), times[None])[:, None]
            causal = time[..., None, :] <= time[..., None]
            visible = causal if visible is None else visible & causal
        text, video = group.own(group.pad(text)), group.own(group.pad(video))
        cos, sin = (
            F.pad(group.own(group.pad(part[None].float()))[0], (0, 0, text.shape[1], 0), value=identity)
            for part, identity in zip(rotary, (1, 0), strict=True)
        )
        return ShardedTokens(text, video, (cos, sin), visible)

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: AttentionMask = None,
        image_rotary_emb: Any = None,
    ) -> Any:
        """Run one attention layer. Return (video, text), or a single tensor if the block passes no separate text."""
        video, text = hidden_states, encoder_hidden_states
        video_layers = (attn.to_q, attn.to_k, attn.to_v, attn.norm_q, attn.norm_k)
        if getattr(attn, "add_q_proj", None) is None:
            q, k, v = _project(video if text is None else torch.cat([text, video], 1), attn.heads, *video_layers)
        else:
            text_layers = (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj, attn.norm_added_q, attn.norm_added_k)
            parts = zip(
                _project(text, attn.heads, *text_layers), _project(video, attn.heads, *video_layers), strict=True
            )
            q, k, v = (torch.cat(pair, 1) for pair in parts)
        q, k = (_apply_rope(x, image_rotary_emb).to(v.dtype) for x in (q, k))
        q, k, v = (self.group.to_heads(x).transpose(1, 2) for x in (q, k, v))
        attended = self.group.to_tokens(_attend(q, k, v, attention_mask).transpose(1, 2)).flatten(2)
        if text is None:
            return attended
        text, video = attended.split([text.shape[1], video.shape[1]], 1)
        if getattr(attn, "to_out", None) is not None:
            video = attn.to_out[0](video)
        return video, text if getattr(attn, "to_add_out", None) is None else attn.to_add_out(text)


def prepare_attention_mask(
    mask: Tensor | None, prompts: Prompts, text_lengths: Sequence[int] | None, video: int
) -> AttentionMask:
    """Convert the boolean mask of the sharded tokens to the form that is fastest in the attention kernels.

    `video` is the number of video tokens in the whole sequence.
    """
    if mask is None:
        return None
    if mask.shape[2] > 1:
        return _additive_mask(mask)
    text_lengths = [prompts.context.shape[1]] if prompts.mask is None else text_lengths
    if not (mask.is_cuda and text_lengths):
        return mask
    # FlashAttention accepts no mask, so padded keys are dropped instead. Unlike `nonzero`, sorting needs no sync.
    visible_first = (~mask[:, 0, 0]).argsort(dim=1, stable=True)
    return [row[: length + video] for row, length in zip(visible_first, text_lengths, strict=True)]


def _additive_mask(mask: Tensor) -> Tensor:
    """Convert a boolean mask to an additive one. Otherwise SDPA converts it, and every block keeps its own copy."""
    device, keys = mask.device.type, mask.shape[-1]
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
    # SDPA also copies a mask whose rows are not aligned in memory. Every row gets some padding, because compiled blocks
    # would be compiled again for a contiguous mask.
    stride = (keys // _MASK_ALIGNMENT + 1) * _MASK_ALIGNMENT
    aligned = mask.new_full((*mask.shape[:-1], stride), -math.inf, dtype=dtype)
    return aligned[..., :keys].masked_fill_(mask, 0)


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: AttentionMask) -> Tensor:
    """Run scaled dot-product attention on q, k and v of shape [B, heads, tokens, head size]."""
    if not isinstance(visible, list):
        return F.scaled_dot_product_attention(q, k, v, visible)
    samples = zip(*(x.chunk(len(visible)) for x in (q, k, v)), visible, strict=True)
    attended = [
        F.scaled_dot_product_attention(q, k.index_select(2, keys), v.index_select(2, keys)) for q, k, v, keys in samples
    ]
    # Concatenating in the kernels' memory layout, [B, tokens, heads, head size], saves the caller's reshape a copy.
    return torch.cat([sample.transpose(1, 2) for sample in attended]).transpose(1, 2)


def _project(x: Any, heads: int, *layers: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return q, k and v, each [B, tokens, heads, head size]. `layers` are three projections, then q's and k's norms."""
    q, k, v = (layer(x).unflatten(2, (heads, -1)) for layer in layers[:3])
    return layers[3](q.float()), layers[4](k.float()), v


def _apply_rope(x: Tensor, rotary: Rotary) -> Tensor:
    """Rotate each pair of adjacent channels of x [B, tokens, heads, head size]."""
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * rotary[0][:, None] + torch.stack([-b, a], -1).flatten(-2) * rotary[1][:, None]
