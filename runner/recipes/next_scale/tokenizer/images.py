"""What the transformer's and the tokenizer's training share: square pictures, and counting codes."""

from __future__ import annotations

import torch
from PIL import Image
from torch import Tensor

from runner.diffusion.clips import image_pixels
from runner.plugin import Metric
from runner.recipes.next_scale.tokenizer.config import ScaledModel


def centre_square(picture: Image.Image, model: ScaledModel) -> Tensor:
    """[3, side, side] in [-1, 1]."""
    side = min(picture.size) / model.zoom
    left, top = ((length - side) // 2 for length in picture.size)
    box, resample = (left, top, left + side, top + side), Image.Resampling[model.resample.upper()]
    return image_pixels(picture.resize((model.pixels, model.pixels), resample, box))[:, 0]


def codes_in_use(tokens: Tensor, vocabulary: int) -> Metric:
    """The percentage of the codes that come at more than a thousandth of an even share. Any count will do."""
    flat = tokens.flatten()
    # bincount would make the host wait for the device.
    counts = torch.zeros(vocabulary, device=flat.device).index_add_(0, flat, torch.ones_like(flat, dtype=torch.float32))
    return Metric(counts, _percent_used)


def _percent_used(frequencies: Tensor) -> Tensor:
    return 100 * (frequencies > 0.001 * frequencies.mean()).float().mean()
