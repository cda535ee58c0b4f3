"""TODO(docstring)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from runner.diffusion.encoders.config import (
    PretrainedVae,
)
from runner.plugin import PositiveInt

if TYPE_CHECKING:
    import torch

    from runner.diffusion.encoders.vae import Codec
    from runner.plugin import PinnedRevisions


class PyramidVae(PretrainedVae):
    time = 8

    subfolder: str = "causal_video_vae"
    encode_window: Annotated[int, Field(ge=8, multiple_of=8)] = 16
    """Pixel frames at a time. This and the next change only the memory that is needed."""
    decode_window: PositiveInt = 1
    """Latent frames at a time."""
    encode_tile: Annotated[int, Field(ge=32, multiple_of=32)] | None = None
    """The side of a tile in pixels. Tiles change the result."""
    decode_tile: Annotated[int, Field(ge=32, multiple_of=32)] | None = None

    def build(self, revisions: PinnedRevisions, device: torch.device) -> Codec:
        from runner.recipes.pyramid.encoders.vae import PyramidCodec

        return PyramidCodec(self, revisions, device)
