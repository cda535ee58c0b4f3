"""Pyramid Flow's causal video VAE, with the module names of its published checkpoint. Tensors are [B, C, T, H, W]."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ConvCache = dict[nn.Module, Tensor]
"""The last two input frames of each causal convolution, carried from one temporal chunk of a clip to the next."""


class CausalConv3d(nn.Module):
    """A 3-D convolution that is causal in time. It is padded with cached frames, or with zeros at the clip's start."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel: int = 3, stride: tuple[int, int, int] = (1, 1, 1)
    ) -> None:
        super().__init__()
        self.conv = nn.Conv3d(in_channels, out_channels, kernel, stride, (0, kernel // 2, kernel // 2))

    def forward(self, x: Tensor, cache: ConvCache) -> Tensor:
        if self.conv.kernel_size[0] > 1:
            if self in cache:
                x = torch.cat([cache[self][:, :, self.conv.stride[0] - 1 :], x], 2)
            else:
                x = F.pad(x, (0, 0, 0, 0, 2, 0))
            cache[self] = x[:, :, -2:].clone()
        return self.conv(x)


class FrameGroupNorm(nn.GroupNorm):
    """Group norm applied to each frame separately."""

    def __init__(self, groups: int, width: int) -> None:
        super().__init__(groups, width, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.transpose(1, 2).flatten(0, 1)).unflatten(0, (len(x), -1)).transpose(1, 2)


class ResnetBlock(nn.Module):
    """A ResNet block of two causal convolutions."""

    def __init__(self, in_channels: int, out_channels: int, groups: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = FrameGroupNorm(groups, in_channels), CausalConv3d(in_channels, out_channels)
        self.norm2, self.conv2 = FrameGroupNorm(groups, out_channels), CausalConv3d(out_channels, out_channels)
        self.conv_shortcut = None if in_channels == out_channels else CausalConv3d(in_channels, out_channels, 1)

    def forward(self, x: Tensor, cache: ConvCache) -> Tensor:
        inner = self.conv1(F.silu(self.norm1(x)), cache)
        skip = x if self.conv_shortcut is None else self.conv_shortcut(x, cache)
        return skip + self.conv2(F.silu(self.norm2(inner)), cache)


class FrameAttention(nn.Module):
    """Single-head self-attention over the pixels of each frame."""

    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.group_norm = FrameGroupNorm(groups, width)
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, width) for _ in range(3))
        self.to_out = nn.Sequential(nn.Linear(width, width))

    def forward(self, x: Tensor) -> Tensor:
        # [B, T, pixels, C]: frames take the place of the head dimension, so each is attended separately.
        pixels = self.group_norm(x).flatten(3).movedim(1, 3)
        attended = F.scaled_dot_product_attention(self.to_q(pixels), self.to_k(pixels), self.to_v(pixels))
        return x + self.to_out(attended).movedim(3, 1).reshape(x.shape)


class MidBlock(nn.Module):
    """The mid block: a ResNet block, attention, and another ResNet block."""

    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(ResnetBlock(width, width, groups) for _ in range(2))
        self.attentions = nn.Sequential(FrameAttention(width, groups))

    def forward(self, x: Tensor, cache: ConvCache) -> Tensor:
        return self.resnets[1](self.attentions(self.resnets[0](x, cache)), cache)


class Downsample(nn.Module):
    """Downsamples in space or in time with a strided convolution."""

    def __init__(self, width: int, stride: tuple[int, int, int]) -> None:
        super().__init__()
        self.conv = CausalConv3d(width, width, stride=stride)

    def forward(self, x: Tensor, cache: ConvCache) -> Tensor:
        return self.conv(x, cache)


class SpatialUpsample(nn.Module):
    """Doubles the height and width with a convolution and a pixel shuffle."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = CausalConv3d(width, 4 * width)

    def forward(self, x: Tensor, cache: ConvCache) -> Tensor:
        return F.pixel_shuffle(self.conv(x, cache).transpose(1, 2), 2).transpose(1, 2)


class TemporalUpsample(nn.Module):
    """Doubles the number of frames, except that a clip's first frame stays a single frame."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = CausalConv3d(width, 2 * width)

    def forward(self, x: Tensor, cache: ConvCache) -> Tensor:
        starts_clip = self.conv not in cache
        doubled = self.conv(x, cache).unflatten(1, (-1, 2)).transpose(2, 3).flatten(2, 3)
        return doubled[:, :, 1:] if starts_clip else doubled


class Level(nn.ModuleDict):
    """One resolution level: ResNet blocks, followed by any downsamplers or upsamplers."""

    def __init__(
        self, in_channels: int, out_channels: int, layers: int, groups: int, resamplers: dict[str, nn.Module]
    ) -> None:
        residuals = nn.ModuleList(
            ResnetBlock(out_channels if number else in_channels, out_channels, groups) for number in range(layers)
        )
        super().__init__(
            {"resnets": residuals, **{name: nn.ModuleList([module]) for name, module in resamplers.items()}}
        )

    def forward(self, x: Tensor, cache: ConvCache) -> Tensor:
        for layers in self.values():
            for layer in layers.children():
                x = layer(x, cache)
        return x


class EncoderOrDecoder(nn.ModuleDict):
    """The encoder or the decoder, as `side` selects."""

    def __init__(self, config: Mapping[str, Any], side: str) -> None:
        is_encoder = side == "encoder"
        direction = "down" if is_encoder else "up"
        channels, groups = config["encoder_out_channels"], config[f"{side}_norm_num_groups"]
        widths = config[f"{side}_block_out_channels"][:: 1 if is_encoder else -1]
        levels = nn.ModuleList()
        for i, width in enumerate(widths):
            resamplers: dict[str, nn.Module] = {}
            if config[f"{side}_spatial_{direction}_sample"][i]:
                resamplers[f"{direction}samplers"] = (
                    Downsample(width, (1, 2, 2)) if is_encoder else SpatialUpsample(width)
                )
            if config[f"{side}_temporal_{direction}_sample"][i]:
                resamplers[f"temporal_{direction}samplers"] = (
                    Downsample(width, (2, 1, 1)) if is_encoder else TemporalUpsample(width)
                )
            levels.append(
                Level(widths[max(i - 1, 0)], width, config[f"{side}_layers_per_block"][i], groups, resamplers)
            )
        middle = MidBlock(widths[-1] if is_encoder else widths[0], groups)
        super().__init__(
            {
                "conv_in": CausalConv3d(3 if is_encoder else channels, widths[0]),
                "mid_block": middle,
                f"{direction}_blocks": levels,
                "conv_norm_out": FrameGroupNorm(groups, widths[-1]),
                "conv_out": CausalConv3d(widths[-1], 2 * channels if is_encoder else 3),
            }
        )
        self._body = [*levels, middle] if is_encoder else [middle, *levels]

    def forward(self, x: Tensor, cache: ConvCache) -> Tensor:
        x = self["conv_in"](x, cache)
        for part in self._body:
            x = part(x, cache)
        return self["conv_out"](F.silu(self["conv_norm_out"](x)), cache)


class CausalVae(nn.Module):
    """Compresses video 8 times in time, height and width. The first frame is encoded on its own.

    Two options limit memory use: `window` is the number of input frames that are processed at a time, and `tile` is the
    side of a spatial tile in pixels.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        channels = config["encoder_out_channels"]
        self.encoder, self.decoder = EncoderOrDecoder(config, "encoder"), EncoderOrDecoder(config, "decoder")
        self.quant_conv, self.post_quant_conv = (
            CausalConv3d(2 * channels, 2 * channels, 1),
            CausalConv3d(channels, channels, 1),
        )

    def encode(self, pixels: Tensor, window: int | None = None, tile: int | None = None) -> Tensor:
        """Map pixels [B, 3, 1 + 8n, H, W] to the posterior [B, 2C, 1 + n, H / 8, W / 8]: mean, then log-variance."""
        if (pixels.shape[2] - 1) % 8:
            raise ValueError(f"{pixels.shape[2]} frames cannot be encoded: expected a multiple of 8, plus 1.")
        run = partial(_in_chunks, (self.encoder, self.quant_conv), window)
        return _in_tiles(run, pixels, tile, tile // 8) if tile else run(pixels)

    def decode(self, latents: Tensor, window: int | None = None, tile: int | None = None) -> Tensor:
        """Map latents [B, C, 1 + n, h, w] to pixels [B, 3, 1 + 8n, 8h, 8w]."""
        run = partial(_in_chunks, (self.post_quant_conv, self.decoder), window)
        return _in_tiles(run, latents, tile // 8, tile) if tile else run(latents)


def _in_chunks(layers: tuple[nn.Module, nn.Module], window: int | None, x: Tensor) -> Tensor:
    """Run the two layers on `window` frames at a time. The first chunk also holds the clip's first frame."""
    cache: ConvCache = {}
    starts = list(range(window + 1, x.shape[2], window)) if window else []
    return torch.cat([layers[1](layers[0](chunk, cache), cache) for chunk in x.tensor_split(starts, 2)], 2)


def _in_tiles(run: Callable[[Tensor], Tensor], x: Tensor, side_in: int, side_out: int) -> Tensor:
    """Run on spatial tiles that overlap by a quarter, and blend each with its neighbors above and to the left."""
    if max(x.shape[3:]) <= side_in:
        return run(x)
    stride_out, rows = side_out * 3 // 4, list[list[Tensor]]()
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
    return torch.cat([torch.cat([tile[..., :stride_out, :stride_out] for tile in row], 4) for row in rows], 3)


def _fade_in(neighbor: Tensor, tile: Tensor, axis: int, max_overlap: int) -> None:
    """Blend the start of `tile` linearly with the end of `neighbor`, in place."""
    length = min(max_overlap, neighbor.shape[axis], tile.shape[axis])
    old, new = neighbor.movedim(axis, -1)[..., -length:], tile.movedim(axis, -1)[..., :length]
    new.copy_(old.lerp(new, torch.arange(length).to(new) / length))
