"""Attention over text and video tokens together, for the blocks of diffusers' Hunyuan, Flux and SD3 transformers.

Text comes first. Under sequence parallelism a rank holds a part of each, so the tokens that attention sees run: rank
0's text, rank 0's video, rank 1's text, and so on. Positions are applied before that, and the mask is in that order.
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
"""Cosines and sines, [tokens, head size], with each angle twice in a row."""


class Prompt(NamedTuple):
    context: Tensor
    """[tokens, width], without padding."""
    pooled: Tensor


class Prompts(NamedTuple):
    context: Tensor
    mask: Tensor | None
    """None if nothing is padded, which allows the fastest kernels."""
    pooled: Tensor

    @classmethod
    def of(cls, prompts: Sequence[Prompt]) -> Prompts:
        lengths = torch.tensor([len(prompt.context) for prompt in prompts])
        context = pad_sequence([prompt.context for prompt in prompts], batch_first=True).float()
        mask = torch.arange(context.shape[1]) < lengths[:, None]
        return cls(context, None if mask.all() else mask, torch.stack([prompt.pooled for prompt in prompts]).float())

    def lengths(self) -> list[int] | None:
        """Read these while the mask is on the host. With them, attention can drop the padding and needs no mask."""
        return None if self.mask is None else self.mask.sum(1).tolist()

    def to(self, device: torch.device) -> Prompts:
        mask = None if self.mask is None else self.mask.to(device)
        return Prompts(self.context.to(device), mask, self.pooled.to(device))


Visible = Tensor | list[Tensor] | None
"""Which keys a query sees: a mask, or the indices of the keys, for each row or once for all rows. None is all."""


class Tokens(NamedTuple):
    """This rank's, but for the mask."""

    text: Tensor
    video: Tensor
    rotary: Rotary
    mask: Any
    """Boolean or None, until it is replaced by what `for_kernels` makes of it."""


class JointAttention:
    """One of these is the processor of all of a network's blocks."""

    def __init__(self) -> None:
        self.group = SequenceGroup()

    def adopt(self, network: nn.Module, stock: nn.Module) -> JointAttention:
        """Move the parts of one of diffusers' transformers into `network`, under their names, and serve its blocks."""
        for name, part in stock.named_children():
            network.add_module(name, part)
            if name.endswith("transformer_blocks"):
                for block in part.children():
                    block.attn.set_processor(self)  # type: ignore[union-attr,operator]
        return self

    def split(self, text: Tensor, mask: Tensor | None, video: Tensor, rotary: Rotary, times: Tensor | None) -> Tokens:
        """`rotary` and `times` are the video's; text does not turn. With `times`, no token sees a later one."""
        group, lengths = self.group, (text.shape[1], video.shape[1])

        def in_order(*both: Tensor) -> Tensor:
            return torch.cat([group.pad(part).unflatten(1, (group.size, -1)) for part in both], 2).flatten(1)

        seen = None
        if mask is not None or any(length % group.size for length in lengths):
            mask = text.new_ones(1, lengths[0], dtype=torch.bool) if mask is None else mask
            seen = in_order(mask, mask.new_ones(len(mask), lengths[1]))[:, None, None]
        if times is not None:
            time = in_order(times.new_zeros(1, lengths[0]), times[None])[:, None]
            earlier = time[..., None, :] <= time[..., None]
            seen = earlier if seen is None else seen & earlier
        text, video = group.own(group.pad(text)), group.own(group.pad(video))
        cos, sin = (
            F.pad(group.own(group.pad(part[None].float()))[0], (0, 0, text.shape[1], 0), value=still)
            for part, still in zip(rotary, (1, 0), strict=True)
        )
        return Tokens(text, video, (cos, sin), seen)

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Visible = None,
        image_rotary_emb: Any = None,
    ) -> Any:
        video, text = hidden_states, encoder_hidden_states
        own = (attn.to_q, attn.to_k, attn.to_v, attn.norm_q, attn.norm_k)
        if getattr(attn, "add_q_proj", None) is None:
            q, k, v = _project(video if text is None else torch.cat([text, video], 1), attn.heads, *own)
        else:
            added = (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj, attn.norm_added_q, attn.norm_added_k)
            parts = zip(_project(text, attn.heads, *added), _project(video, attn.heads, *own), strict=True)
            q, k, v = (torch.cat(pair, 1) for pair in parts)
        q, k = (_rotate(x, image_rotary_emb).to(v.dtype) for x in (q, k))
        q, k, v = (self.group.to_heads(x).transpose(1, 2) for x in (q, k, v))
        mixed = self.group.to_tokens(_attend(q, k, v, attention_mask).transpose(1, 2)).flatten(2)
        if text is None:
            return mixed
        text, video = mixed.split([text.shape[1], video.shape[1]], 1)
        if getattr(attn, "to_out", None) is not None:
            video = attn.to_out[0](video)
        return video, text if getattr(attn, "to_add_out", None) is None else attn.to_add_out(text)


def for_kernels(mask: Tensor | None, prompts: Prompts, text_lengths: Sequence[int] | None, video: int) -> Visible:
    """The mask from `split` in the form that suits the attention kernels. `video` is the count of video tokens."""
    if mask is None:
        return None
    if mask.shape[2] > 1:
        return _additive(mask)
    text_lengths = [prompts.context.shape[1]] if prompts.mask is None else text_lengths
    if not (mask.is_cuda and text_lengths):
        return mask
    # FlashAttention takes no mask, so the padded keys are dropped. Unlike `nonzero`, sorting makes no host wait.
    visible_first = (~mask[:, 0, 0]).argsort(dim=1, stable=True)
    return [row[: length + video] for row, length in zip(visible_first, text_lengths, strict=True)]


def _additive(mask: Tensor) -> Tensor:
    """A boolean mask in the form that the kernels take. Left to convert it, every block would keep its own copy."""
    device, keys = mask.device.type, mask.shape[-1]
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
    # A mask whose rows are not aligned is copied too.
    aligned = mask.new_full((*mask.shape[:-1], keys + -keys % _MASK_ALIGNMENT), -math.inf, dtype=dtype)
    return aligned[..., :keys].masked_fill_(mask, 0)


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Visible) -> Tensor:
    if not isinstance(visible, list):
        return F.scaled_dot_product_attention(q, k, v, visible)
    rows = zip(*(x.chunk(len(visible)) for x in (q, k, v)), visible, strict=True)
    mixed = [F.scaled_dot_product_attention(q, k.index_select(2, own), v.index_select(2, own)) for q, k, v, own in rows]
    # Joined in the kernels' own layout, which makes the caller's reshape free.
    return torch.cat([row.transpose(1, 2) for row in mixed]).transpose(1, 2)


def _project(x: Any, heads: int, *layers: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = (layer(x).unflatten(2, (heads, -1)) for layer in layers[:3])
    return layers[3](q.float()), layers[4](k.float()), v


def _rotate(x: Tensor, rotary: Rotary) -> Tensor:
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * rotary[0][:, None] + torch.stack([-b, a], -1).flatten(-2) * rotary[1][:, None]
