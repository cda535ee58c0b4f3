"""TODO(docstring)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from runner.diffusion.encoders.config import (
    PretrainedSpec,
    PretrainedVae,
    PromptEncoderSpec,
)
from runner.plugin import LegacyDefault

if TYPE_CHECKING:
    import torch

    from runner.diffusion.encoders.text import PromptEncoder
    from runner.diffusion.encoders.vae import Codec
    from runner.plugin import PinnedRevisions


class HunyuanVae(PretrainedVae):
    time = 4

    tiled: bool = True
    """Spatial tiles, and for decoding also temporal ones of 64 frames, as in the original."""
    chunked: Annotated[bool, LegacyDefault(True)] = False
    """Encode and decode 17 frames at a time, as diffusers does. It saves memory, but gives other latents."""

    def build(self, revisions: PinnedRevisions, device: torch.device) -> Codec:
        from runner.recipes.hunyuan.encoders.vae import HunyuanCodec

        return HunyuanCodec(self, revisions, device)


class LlavaClip(PromptEncoderSpec, PretrainedSpec):
    needs_picture = True

    max_tokens: Annotated[int, Field(ge=8, le=4096)] = 256

    def build(self, revisions: PinnedRevisions, device: torch.device) -> PromptEncoder:
        from runner.recipes.hunyuan.encoders.text import LlavaAndClip

        return LlavaAndClip(self, revisions, device)
