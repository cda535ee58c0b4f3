"""Helpers that the training of the tokenizer and of the transformer share: the center crop, and codebook usage."""

from __future__ import annotations

import torch
from PIL import Image
from torch import Tensor

from runner.diffusion.clips import image_pixels
from runner.plugin import Metric
from runner.recipes.next_scale.tokenizer.config import MultiScaleModel


def centre_square(image: Image.Image, model: MultiScaleModel) -> Tensor:
    """Crop the center square and resize it to the model's size. Return [3, side, side] in [-1, 1]."""
    side = min(image.size) / model.zoom
    left, top = ((length - side) // 2 for length in image.size)
    box, resample = (left, top, left + side, top + side), Image.Resampling[model.resample.upper()]
    return image_pixels(image.resize((model.pixels, model.pixels), resample, box))[:, 0]


def codebook_usage(tokens: Tensor, vocabulary: int) -> Metric:
    """Return the percentage of codes that occur at more than 0.1% of the uniform frequency.

    Only ratios matter, so the metric's count may be any positive number.
    """
    flat = tokens.flatten()
    # torch.bincount would synchronize the host with the device.
    counts = torch.zeros(vocabulary, device=flat.device).index_add_(0, flat, torch.ones_like(flat, dtype=torch.float32))
    return Metric(counts, _percent_used)


def _percent_used(frequencies: Tensor) -> Tensor:
    return 100 * (frequencies > 0.001 * frequencies.mean()).float().mean()
