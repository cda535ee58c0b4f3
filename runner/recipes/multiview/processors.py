"""Attention across views and frames, for diffusers' attention layers. Parameter names are those of Animate3D.

Inside the UNet, pictures are stacked in the order (clip, view, frame).
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.recipes.multiview.config import Motion


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    """All are [sequences, tokens, width]."""
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def swap(x: Tensor, outer: int) -> Tensor:
    """[B·outer, inner, ...] to [B·inner, outer, ...]."""
    return x.unflatten(0, (-1, outer)).transpose(1, 2).flatten(0, 1)


def views_together(x: Tensor, views: int, frames: int) -> Tensor:
    """[B·N·F, L, d] to [B·F, N·L, d]."""
    return swap(x.unflatten(0, (-1, frames)), views).flatten(1, 2)


def sequence_code(length: int, width: int) -> Tensor:
    angles = torch.arange(length)[:, None] * 10000 ** (-torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)


def grid_code(height: int, width: int, channels: int) -> Tensor:
    """[h·w, channels]: the row in the first half, and the column in the second."""

    def along(size: int) -> Tensor:
        turn = 2 * math.pi * torch.arange(1, size + 1) / (size + 1e-6)
        angles = turn[:, None] / 10000 ** (torch.arange(0, channels // 2, 2) / (channels // 2))
        return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)

    return torch.cat([along(height).repeat_interleave(width, 0), along(width).repeat(height, 1)], 1)


class MultiViewAttention(nn.Module):
    """All views of an instant are one sequence, which may also look at the clip's frame 0."""

    def __init__(self, width: int, views: int, frames: int, *, first_frame: bool) -> None:
        super().__init__()
        self.views, self.frames, self.first_frame = views, frames, first_frame
        if first_frame:
            self.to_q_i2v, self.to_out_i2v = nn.Linear(width, width, bias=False), nn.Linear(width, width)

    def forward(self, attn: Any, hidden_states: Tensor, **unused: None) -> Tensor:
        u = views_together(hidden_states, self.views, self.frames)
        k, v = attn.to_k(u), attn.to_v(u)
        y = attend(attn.to_q(u), k, v, attn.heads)
        if self.first_frame:
            # All of a clip's frames ask together, so frame 0 is not copied for each.
            q = self.to_q_i2v(u).reshape(-1, self.frames * u.shape[1], u.shape[2])
            y = y + self.to_out_i2v(attend(q, k[:: self.frames], v[:: self.frames], attn.heads)).view_as(y)
        return swap(attn.to_out[0](y).unflatten(1, (self.views, -1)), self.frames).flatten(0, 1)


class Blender(nn.Module):
    def __init__(self, branches: int) -> None:
        super().__init__()
        self.mix_factor = nn.Parameter(torch.zeros(1 if branches == 2 else branches))

    def forward(self, *branches: Tensor) -> Any:
        """Of two, the first gets the sigmoid."""
        weights = F.pad(self.mix_factor, (0, len(branches) - len(self.mix_factor))).softmax(0)
        return sum(weight * branch for weight, branch in zip(weights, branches, strict=True))


class MotionAttention(nn.Module):
    """Takes [B·N·h·w, F, d]. Beside the layer's own attention along the frames it has up to two further branches."""

    time_code: Tensor
    fixed_code: Tensor

    def __init__(self, spec: Motion, width: int, views: int, frames: int, grid: tuple[int, int]) -> None:
        super().__init__()
        self.spec, self.views, self.grid = spec, views, grid
        for branch, wanted in (("sp", spec.spatial), ("i2v", spec.first_frame)):
            for role in ("q", "k", "v", "out") if wanted else ():
                self.add_module(f"to_{role}_{branch}", nn.Linear(width, width, bias=role == "out"))
        branches = 1 + spec.spatial + spec.first_frame
        self.alpha_blender = Blender(branches) if spec.blend and branches > 1 else None

        fixed = torch.zeros(views, math.prod(grid), width)
        if spec.grid_code == "sinusoid":
            fixed += grid_code(*grid, width)
        if spec.view_code == "sinusoid":
            fixed += sequence_code(views, width)[:, None]
        self.register_buffer("fixed_code", fixed if spec.spatial else None, persistent=False)
        self.register_buffer("time_code", sequence_code(frames, width), persistent=False)
        if spec.grid_code == "learned":
            rows, columns = (nn.Embedding(size, width // 2) for size in grid)
            self.spatial_pos_embed = nn.ModuleDict({"row_embed": rows, "col_embed": columns})
        if spec.view_code == "learned":
            self.camera_embed = nn.ModuleDict({"embedding_table": nn.Embedding(views, width)})

    def forward(self, attn: Any, hidden_states: Tensor, **unused: None) -> Any:
        timed = hidden_states + self.time_code
        x, frames, cells = hidden_states if self.spec.has_codes else timed, len(self.time_code), math.prod(self.grid)
        branches = [attn.to_out[0](attend(attn.to_q(timed), attn.to_k(timed), attn.to_v(timed), attn.heads))]
        if self.spec.first_frame:
            each_view = x.reshape(-1, cells * frames, x.shape[2])
            y = self._branch("i2v", each_view, each_view[:, ::frames], attn.heads).reshape(x.shape)
            branches.insert(self.spec.spatial, y)
        if self.spec.spatial:
            g = swap(x, self.views * cells) + self._place_code().flatten(0, 1)
            branches.insert(0, swap(self._branch("sp", g, g, attn.heads), frames))
        return self.alpha_blender(*branches) if self.alpha_blender else sum(branches)

    def _branch(self, name: str, asking: Tensor, asked: Tensor, heads: int) -> Tensor:
        q, k, v, out = (self.get_submodule(f"to_{role}_{name}") for role in ("q", "k", "v", "out"))
        return out(attend(q(asking), k(asked), v(asked), heads))

    def _place_code(self) -> Tensor:
        code, (height, width) = self.fixed_code, self.grid
        if self.spec.grid_code == "learned":
            cells, tables = torch.arange(height * width, device=code.device), self.spatial_pos_embed
            code = code + torch.cat([tables["col_embed"](cells % width), tables["row_embed"](cells // width)], 1)
        if self.spec.view_code == "learned":
            code = code + self.camera_embed["embedding_table"](torch.arange(self.views, device=code.device))[:, None]
        return code
