"""VAR's multi-scale VQ-VAE, with VAR's parameter names. Images are [B, 3, H, W], with values in [-1, 1]."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.recipes.next_scale.tokenizer.config import TokenizerSpec
from runner.recipes.next_scale.tokenizer.quantizer import CONVOLUTIONS, Quantizer, QuantizerWeights


def _conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, padding=1)


def _norm(width: int, groups: int) -> nn.GroupNorm:
    return nn.GroupNorm(groups, width, eps=1e-6)


class ResnetBlock(nn.Module):
    """A ResNet block of two 3 x 3 convolutions."""

    def __init__(self, in_channels: int, out_channels: int, groups: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = _norm(in_channels, groups), _conv(in_channels, out_channels)
        self.norm2, self.conv2 = _norm(out_channels, groups), _conv(out_channels, out_channels)
        self.nin_shortcut = nn.Identity() if in_channels == out_channels else nn.Conv2d(in_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.nin_shortcut(x) + self.conv2(F.silu(self.norm2(self.conv1(F.silu(self.norm1(x))))))


class Attention(nn.Module):
    """Single-head self-attention over the pixels of a feature map, with a residual connection."""

    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.norm, self.qkv = _norm(width, groups), nn.Conv2d(width, 3 * width, 1)
        self.proj_out = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).flatten(2).mT.contiguous()[:, None].chunk(3, 3)
        return x + self.proj_out(F.scaled_dot_product_attention(q, k, v).mT.reshape(x.shape))


class Level(nn.Module):
    """One resolution level: ResNet blocks with optional attention, then an optional "downsample" or "upsample"."""

    def __init__(self, widths: Sequence[int], groups: int, *, use_attention: bool, resample: str | None) -> None:
        """`widths` lists the input's channels, followed by each block's output channels."""
        super().__init__()
        self.block = nn.ModuleList(ResnetBlock(widths[n], width, groups) for n, width in enumerate(widths[1:]))
        self.attn = nn.ModuleList(Attention(width, groups) if use_attention else nn.Identity() for width in widths[1:])
        self.resample, width = resample, widths[-1]
        if resample == "downsample":
            self.downsample = nn.ModuleDict({"conv": nn.Conv2d(width, width, 3, stride=2)})
        elif resample == "upsample":
            self.upsample = nn.ModuleDict({"conv": _conv(width, width)})

    def forward(self, x: Tensor) -> Tensor:
        for block, attention in zip(self.block, self.attn, strict=True):
            x = attention(block(x))
        if self.resample == "downsample":
            return self.downsample["conv"](F.pad(x, (0, 1, 0, 1)))
        return self.upsample["conv"](F.interpolate(x, scale_factor=2)) if self.resample else x


def _middle(width: int, groups: int) -> nn.Sequential:
    middle = nn.Sequential()
    middle.block_1, middle.attn_1 = ResnetBlock(width, width, groups), Attention(width, groups)
    middle.block_2 = ResnetBlock(width, width, groups)
    return middle


class Encoder(nn.Module):
    """Maps images to feature maps [B, code width, h, w]."""

    def __init__(self, spec: TokenizerSpec) -> None:
        super().__init__()
        widths, groups = [spec.width * factor for factor in (1, *spec.multipliers)], spec.norm_groups
        self.conv_in, self.down = _conv(3, spec.width), nn.Sequential()
        for number, width in enumerate(widths[1:]):
            last, layers = number == len(widths) - 2, [widths[number], *[width] * spec.layers]
            self.down.append(Level(layers, groups, use_attention=last, resample=None if last else "downsample"))
        self.mid = _middle(widths[-1], groups)
        self.norm_out, self.conv_out = _norm(widths[-1], groups), _conv(widths[-1], spec.code_width)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv_out(F.silu(self.norm_out(self.mid(self.down(self.conv_in(x))))))


class Decoder(nn.Module):
    """Maps feature maps [B, code width, h, w] to images."""

    def __init__(self, spec: TokenizerSpec) -> None:
        super().__init__()
        widths, groups = [spec.width * factor for factor in (*spec.multipliers, spec.multipliers[-1])], spec.norm_groups
        self.conv_in, self.mid = _conv(spec.code_width, widths[-1]), _middle(widths[-1], groups)
        self.up = nn.ModuleList()
        for number, width in enumerate(widths[:-1]):
            last, layers = number == len(widths) - 2, [widths[number + 1], *[width] * (spec.layers + 1)]
            self.up.append(Level(layers, groups, use_attention=last, resample="upsample" if number else None))
        self.norm_out, self.conv_out = _norm(widths[0], groups), _conv(widths[0], 3)

    def forward(self, x: Tensor) -> Tensor:
        x = self.mid(self.conv_in(x))
        for level in reversed(self.up):
            x = level(x)
        return self.conv_out(F.silu(self.norm_out(x)))


class Tokenizer(nn.Module):
    """The encoder, the multi-scale quantizer's weights, and the decoder."""

    def __init__(self, spec: TokenizerSpec, scales: Sequence[int]) -> None:
        super().__init__()
        self.scales, width = scales, spec.code_width
        self.encoder, self.quant_conv = Encoder(spec), _conv(width, width)
        codebook = nn.Embedding(spec.vocabulary, width)
        nn.init.uniform_(codebook.weight, -(bound := 1 / (36 * width**0.5)), bound)
        convolutions = nn.ModuleDict({"qresi_ls": nn.ModuleList(_conv(width, width) for _ in range(CONVOLUTIONS))})
        self.quantize: Any = nn.ModuleDict({"embedding": codebook, "quant_resi": convolutions})
        self.post_quant_conv, self.decoder = _conv(width, width), Decoder(spec)

    def features(self, images: Tensor) -> Tensor:
        """Encode images into float32 feature maps [B, code width, h, w], before quantization."""
        return self.quant_conv(self.encoder(images)).float()

    def decode(self, features: Tensor) -> Tensor:
        """Decode feature maps into float32 images, which are not clamped to [-1, 1]."""
        return self.decoder(self.post_quant_conv(features)).float()

    def quantizer(self) -> Quantizer:
        """Return a quantizer that uses this module's weights, and passes gradients to them."""
        # The weights are read by calling their modules, because sharded strategies gather them only during a call.
        table = self.quantize.embedding
        codebook = table(torch.arange(table.num_embeddings, device=table.weight.device))
        return Quantizer(self.scales, codebook, lambda number, x: self.quantize.quant_resi.qresi_ls[number](x))

    def codes(self) -> QuantizerWeights:
        """Return the quantizer's weights as plain tensors."""
        layers = self.quantize.quant_resi.qresi_ls
        weights, biases = (torch.stack([getattr(layer, key) for layer in layers]) for key in ("weight", "bias"))
        return QuantizerWeights(self.quantize.embedding.weight, weights, biases)

    def forward(self, images: Tensor, commitment: float = 0.0) -> tuple[Tensor, Tensor, Tensor]:
        """Return the reconstructed images, their tokens [B, L], and each image's quantization loss [B]."""
        quantized, tokens, loss = self.quantizer().straight_through(self.features(images), commitment)
        return self.decode(quantized), tokens, loss
