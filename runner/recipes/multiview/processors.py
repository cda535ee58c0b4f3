"""diffusers attention processors that attend across views and frames. Their parameters have Animate3D's names.

Inside the UNet, the batch dimension holds B·N·F images in the order (clip, view, frame). Each has L = h·w tokens of
width d.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.recipes.multiview.config import Motion


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    """Run multi-head attention. q, k, v and the result are [sequences, tokens, width]."""
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def swap_batch_dimension(x: Tensor, outer: int) -> Tensor:
    """Exchange part of the batch dimension with dimension 1: [B·outer, inner, ...] to [B·inner, outer, ...]."""
    return x.unflatten(0, (-1, outer)).transpose(1, 2).flatten(0, 1)


def concatenate_views(x: Tensor, views: int, frames: int) -> Tensor:
    """Concatenate the tokens of all views of each frame: [B·N·F, L, d] to [B·F, N·L, d]."""
    return swap_batch_dimension(x.unflatten(0, (-1, frames)), views).flatten(1, 2)


def sinusoidal_1d(length: int, width: int) -> Tensor:
    """Return 1-D sinusoidal position encodings [length, width], with sines and cosines interleaved."""
    angles = torch.arange(length)[:, None] * 10000 ** (-torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)


def sinusoidal_2d(height: int, width: int, channels: int) -> Tensor:
    """Return 2-D sinusoidal position encodings [h·w, channels]: the row in the first half, then the column."""

    def along(size: int) -> Tensor:
        positions = 2 * math.pi * torch.arange(1, size + 1) / (size + 1e-6)
        angles = positions[:, None] / 10000 ** (torch.arange(0, channels // 2, 2) / (channels // 2))
        return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)

    return torch.cat([along(height).repeat_interleave(width, 0), along(width).repeat(height, 1)], 1)


class MultiViewAttention(nn.Module):
    """Self-attention over all views of a frame as one sequence. With `first_frame`, it also attends to frame 0."""

    def __init__(self, width: int, views: int, frames: int, *, first_frame: bool) -> None:
        super().__init__()
        self.views, self.frames, self.first_frame = views, frames, first_frame
        if first_frame:
            self.to_q_i2v, self.to_out_i2v = nn.Linear(width, width, bias=False), nn.Linear(width, width)

    def forward(self, attn: Any, hidden_states: Tensor, **unused: None) -> Tensor:
        """Map [B·N·F, L, d] to the same shape, with the projections of the diffusers layer `attn`."""
        x = concatenate_views(hidden_states, self.views, self.frames)
        k, v = attn.to_k(x), attn.to_v(x)
        y = attend(attn.to_q(x), k, v, attn.heads)
        if self.first_frame:
            # The queries of all frames form one sequence, so frame 0's keys and values need not be repeated.
            q = self.to_q_i2v(x).reshape(-1, self.frames * x.shape[1], x.shape[2])
            y = y + self.to_out_i2v(attend(q, k[:: self.frames], v[:: self.frames], attn.heads)).view_as(y)
        return swap_batch_dimension(attn.to_out[0](y).unflatten(1, (self.views, -1)), self.frames).flatten(0, 1)


class AlphaBlender(nn.Module):
    """Mixes attention branches with learned softmax weights."""

    def __init__(self, branches: int) -> None:
        super().__init__()
        self.mix_factor = nn.Parameter(torch.zeros(1 if branches == 2 else branches))

    def forward(self, *branches: Tensor) -> Any:
        """Return the weighted sum. With two branches, the first one's weight is sigmoid(mix_factor)."""
        weights = F.pad(self.mix_factor, (0, len(branches) - len(self.mix_factor))).softmax(0)
        return sum(weight * branch for weight, branch in zip(weights, branches, strict=True))


class MotionAttention(nn.Module):
    """Temporal attention, with two optional branches: attention across all views of a frame, and to the first frame."""

    time_encoding: Tensor
    fixed_encoding: Tensor

    def __init__(self, spec: Motion, width: int, views: int, frames: int, grid: tuple[int, int]) -> None:
        super().__init__()
        self.spec, self.views, self.grid = spec, views, grid
        for branch, enabled in (("sp", spec.spatial), ("i2v", spec.first_frame)):
            for role in ("q", "k", "v", "out") if enabled else ():
                self.add_module(f"to_{role}_{branch}", nn.Linear(width, width, bias=role == "out"))
        branches = 1 + spec.spatial + spec.first_frame
        self.alpha_blender = AlphaBlender(branches) if spec.blend and branches > 1 else None

        fixed = torch.zeros(views, math.prod(grid), width)
        if spec.grid_code == "sinusoid":
            fixed += sinusoidal_2d(*grid, width)
        if spec.view_code == "sinusoid":
            fixed += sinusoidal_1d(views, width)[:, None]
        self.register_buffer("fixed_encoding", fixed if spec.spatial else None, persistent=False)
        self.register_buffer("time_encoding", sinusoidal_1d(frames, width), persistent=False)
        if spec.grid_code == "learned":
            rows, columns = (nn.Embedding(size, width // 2) for size in grid)
            self.spatial_pos_embed = nn.ModuleDict({"row_embed": rows, "col_embed": columns})
        if spec.view_code == "learned":
            self.camera_embed = nn.ModuleDict({"embedding_table": nn.Embedding(views, width)})

    def forward(self, attn: Any, hidden_states: Tensor, **unused: None) -> Any:
        """Map [B·N·h·w, F, d] to the same shape. The temporal branch uses the projections of the layer `attn`."""
        with_time = hidden_states + self.time_encoding
        x = hidden_states if self.spec.has_codes else with_time
        frames, grid_size = len(self.time_encoding), math.prod(self.grid)
        branches = [
            attn.to_out[0](attend(attn.to_q(with_time), attn.to_k(with_time), attn.to_v(with_time), attn.heads))
        ]
        if self.spec.first_frame:
            each_view = x.reshape(-1, grid_size * frames, x.shape[2])
            y = self._branch("i2v", each_view, each_view[:, ::frames], attn.heads).reshape(x.shape)
            branches.insert(self.spec.spatial, y)
        if self.spec.spatial:
            across_views = swap_batch_dimension(x, self.views * grid_size) + self._position_encoding().flatten(0, 1)
            branches.insert(0, swap_batch_dimension(self._branch("sp", across_views, across_views, attn.heads), frames))
        return self.alpha_blender(*branches) if self.alpha_blender else sum(branches)

    def _branch(self, name: str, queries: Tensor, keys_and_values: Tensor, heads: int) -> Tensor:
        q, k, v, out = (self.get_submodule(f"to_{role}_{name}") for role in ("q", "k", "v", "out"))
        return out(attend(q(queries), k(keys_and_values), v(keys_and_values), heads))

    def _position_encoding(self) -> Tensor:
        """Return the sum of the spatial and the view position encodings, [N, h·w, d]."""
        encoding, (height, width) = self.fixed_encoding, self.grid
        if self.spec.grid_code == "learned":
            cells, tables = torch.arange(height * width, device=encoding.device), self.spatial_pos_embed
            encoding = encoding + torch.cat(
                [tables["col_embed"](cells % width), tables["row_embed"](cells // width)], 1
            )
        if self.spec.view_code == "learned":
            encoding = (
                encoding
                + self.camera_embed["embedding_table"](torch.arange(self.views, device=encoding.device))[:, None]
            )
        return encoding
