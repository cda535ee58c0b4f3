"""The `[model.vae]` type of Pyramid Flow."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from runner.diffusion.encoders.config import PretrainedVae
from runner.plugin import PositiveInt

if TYPE_CHECKING:
    import torch

    from runner.diffusion.encoders.vae import Vae
    from runner.plugin import PinnedRevisions


class PyramidVae(PretrainedVae):
    """Pyramid Flow's causal video VAE, which downsamples by 8 in space and in time."""

    time = 8

    subfolder: str = "causal_video_vae"
    encode_window: Annotated[int, Field(ge=8, multiple_of=8)] = 16
    """How many video frames are encoded at a time. This affects only memory use, not the result."""
    decode_window: PositiveInt = 1
    """How many latent frames are decoded at a time. This affects only memory use, not the result."""
    encode_tile: Annotated[int, Field(ge=32, multiple_of=32)] | None = None
    """Encode in square tiles of this many pixels a side. Tiling saves memory, but changes the result."""
    decode_tile: Annotated[int, Field(ge=32, multiple_of=32)] | None = None
    """Decode in square tiles of this many pixels a side."""

    def build(self, revisions: PinnedRevisions, device: torch.device) -> Vae:
        from runner.recipes.pyramid.encoders.vae import PyramidAutoencoder

        return PyramidAutoencoder(self, revisions, device)
