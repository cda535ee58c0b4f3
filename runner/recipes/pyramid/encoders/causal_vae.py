"""Pyramid Flow's causal video VAE. The modules' names are those in its published checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Memory = dict[nn.Module, Tensor]
"""The last two frames that each convolution saw, from one chunk of a clip to the next."""


class Conv(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int = 3, stride: tuple[int, int, int] = (1, 1, 1)) -> None:
        super().__init__()
        self.conv = nn.Conv3d(inputs, outputs, kernel, stride, (0, kernel // 2, kernel // 2))

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        if self.conv.kernel_size[0] > 1:
            if self in memory:
                x = torch.cat([memory[self][:, :, self.conv.stride[0] - 1 :], x], 2)
            else:
                x = F.pad(x, (0, 0, 0, 0, 2, 0))
            memory[self] = x[:, :, -2:].clone()
        return self.conv(x)


class Norm(nn.GroupNorm):
    """Over each frame by itself."""

    def __init__(self, groups: int, width: int) -> None:
        super().__init__(groups, width, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.transpose(1, 2).flatten(0, 1)).unflatten(0, (len(x), -1)).transpose(1, 2)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = Norm(groups, inputs), Conv(inputs, outputs)
        self.norm2, self.conv2 = Norm(groups, outputs), Conv(outputs, outputs)
        self.conv_shortcut = None if inputs == outputs else Conv(inputs, outputs, 1)

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        inner = self.conv1(F.silu(self.norm1(x)), memory)
        skip = x if self.conv_shortcut is None else self.conv_shortcut(x, memory)
        return skip + self.conv2(F.silu(self.norm2(inner)), memory)


class FrameAttention(nn.Module):
    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.group_norm = Norm(groups, width)
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, width) for _ in range(3))
        self.to_out = nn.Sequential(nn.Linear(width, width))

    def forward(self, x: Tensor) -> Tensor:
        # [B, T, pixels, C]: the frames stand where the heads usually do.
        pixels = self.group_norm(x).flatten(3).movedim(1, 3)
        mixed = F.scaled_dot_product_attention(self.to_q(pixels), self.to_k(pixels), self.to_v(pixels))
        return x + self.to_out(mixed).movedim(3, 1).reshape(x.shape)


class Middle(nn.Module):
    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(Residual(width, width, groups) for _ in range(2))
        self.attentions = nn.Sequential(FrameAttention(width, groups))

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        return self.resnets[1](self.attentions(self.resnets[0](x, memory)), memory)


class Down(nn.Module):
    def __init__(self, width: int, stride: tuple[int, int, int]) -> None:
        super().__init__()
        self.conv = Conv(width, width, stride=stride)

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        return self.conv(x, memory)


class UpInSpace(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = Conv(width, 4 * width)

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        return F.pixel_shuffle(self.conv(x, memory).transpose(1, 2), 2).transpose(1, 2)


class UpInTime(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = Conv(width, 2 * width)

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        starts_clip = self.conv not in memory
        doubled = self.conv(x, memory).unflatten(1, (-1, 2)).transpose(2, 3).flatten(2, 3)
        return doubled[:, :, 1:] if starts_clip else doubled


class Level(nn.ModuleDict):
    """Residual layers, and then whatever changes the size."""

    def __init__(self, inputs: int, outputs: int, layers: int, groups: int, resizers: dict[str, nn.Module]) -> None:
        residuals = nn.ModuleList(Residual(outputs if number else inputs, outputs, groups) for number in range(layers))
        super().__init__({"resnets": residuals, **{name: nn.ModuleList([one]) for name, one in resizers.items()}})

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        for layers in self.values():
            for layer in layers.children():
                x = layer(x, memory)
        return x


class Half(nn.ModuleDict):
    """The encoder or the decoder."""

    def __init__(self, config: Mapping[str, Any], side: str) -> None:
        encodes, channels, groups = side == "encoder", config["encoder_out_channels"], config[f"{side}_norm_num_groups"]
        widths, way = config[f"{side}_block_out_channels"][:: 1 if encodes else -1], "down" if encodes else "up"
        levels = nn.ModuleList()
        for i, width in enumerate(widths):
            resizers: dict[str, nn.Module] = {}
            if config[f"{side}_spatial_{way}_sample"][i]:
                resizers[f"{way}samplers"] = Down(width, (1, 2, 2)) if encodes else UpInSpace(width)
            if config[f"{side}_temporal_{way}_sample"][i]:
                resizers[f"temporal_{way}samplers"] = Down(width, (2, 1, 1)) if encodes else UpInTime(width)
            levels.append(Level(widths[max(i - 1, 0)], width, config[f"{side}_layers_per_block"][i], groups, resizers))
        middle = Middle(widths[-1] if encodes else widths[0], groups)
        super().__init__(
            {
                "conv_in": Conv(3 if encodes else channels, widths[0]),
                "mid_block": middle,
                f"{way}_blocks": levels,
                "conv_norm_out": Norm(groups, widths[-1]),
                "conv_out": Conv(widths[-1], 2 * channels if encodes else 3),
            }
        )
        self._body = [*levels, middle] if encodes else [middle, *levels]

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        x = self["conv_in"](x, memory)
        for part in self._body:
            x = part(x, memory)
        return self["conv_out"](F.silu(self["conv_norm_out"](x)), memory)


class CausalVae(nn.Module):
    """A `window` is how many frames go through at a time, and a `tile` is a side in pixels."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        channels = config["encoder_out_channels"]
        self.encoder, self.decoder = Half(config, "encoder"), Half(config, "decoder")
        self.quant_conv, self.post_quant_conv = Conv(2 * channels, 2 * channels, 1), Conv(channels, channels, 1)

    def encode(self, pixels: Tensor, window: int | None = None, tile: int | None = None) -> Tensor:
        """The posterior's mean and then its log-variance, as channels."""
        if (pixels.shape[2] - 1) % 8:
            raise ValueError(f"{pixels.shape[2]} frames are not one and a multiple of 8.")
        run = partial(_in_chunks, (self.encoder, self.quant_conv), window)
        return _in_tiles(run, pixels, tile, tile // 8) if tile else run(pixels)

    def decode(self, latents: Tensor, window: int | None = None, tile: int | None = None) -> Tensor:
        run = partial(_in_chunks, (self.post_quant_conv, self.decoder), window)
        return _in_tiles(run, latents, tile // 8, tile) if tile else run(latents)


def _in_chunks(layers: tuple[nn.Module, nn.Module], window: int | None, x: Tensor) -> Tensor:
    memory: Memory = {}
    starts = list(range(window + 1, x.shape[2], window)) if window else []
    return torch.cat([layers[1](layers[0](chunk, memory), memory) for chunk in x.tensor_split(starts, 2)], 2)


def _in_tiles(run: Callable[[Tensor], Tensor], x: Tensor, side_in: int, side_out: int) -> Tensor:
    """Tiles overlap by a quarter, across which each fades in over its neighbours above and to the left."""
    if max(x.shape[3:]) <= side_in:
        return run(x)
    kept, rows = side_out * 3 // 4, list[list[Tensor]]()
    for top in range(0, x.shape[3], side_in * 3 // 4):
        row: list[Tensor] = []
        for left in range(0, x.shape[4], side_in * 3 // 4):
            tile = run(x[..., top : top + side_in, left : left + side_in])
            if rows:
                _fade_in(rows[-1][len(row)], tile, 3, side_out // 4)
            if row:
                _fade_in(row[-1], tile, 4, side_out // 4)
            row.append(tile)
        rows.append(row)
    return torch.cat([torch.cat([tile[..., :kept, :kept] for tile in row], 4) for row in rows], 3)


def _fade_in(neighbour: Tensor, tile: Tensor, axis: int, most: int) -> None:
    length = min(most, neighbour.shape[axis], tile.shape[axis])
    old, new = neighbour.movedim(axis, -1)[..., -length:], tile.movedim(axis, -1)[..., :length]
    new.copy_(old.lerp(new, torch.arange(length).to(new) / length))
