"""The `[model.vae]` and `[model.text]` types of HunyuanVideo-I2V."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from runner.diffusion.encoders.config import MaxTokens, PretrainedSpec, PretrainedVae, PromptEncoderSpec
from runner.plugin import LegacyDefault

if TYPE_CHECKING:
    import torch

    from runner.diffusion.encoders.prompt_encoder import PromptEncoder
    from runner.diffusion.encoders.vae import Vae
    from runner.plugin import PinnedRevisions


class HunyuanVae(PretrainedVae):
    """HunyuanVideo's causal 3D VAE, which downsamples by 8 in space and by 4 in time."""

    time = 4

    tiled: bool = True
    """Work in spatial tiles, and also decode in temporal tiles of 64 frames, as the original code does."""
    chunked: Annotated[bool, LegacyDefault(True)] = False
    """Encode and decode 17 frames at a time, as diffusers does. This saves memory, but gives different latents."""

    def build(self, revisions: PinnedRevisions, device: torch.device) -> Vae:
        from runner.recipes.hunyuan.encoders.vae import HunyuanAutoencoder

        return HunyuanAutoencoder(self, revisions, device)


class LlavaClip(PromptEncoderSpec, PretrainedSpec):
    """Token embeddings of the caption and the first frame from LLaVA, and a pooled embedding from CLIP."""

    needs_image = True

    max_tokens: MaxTokens = 256

    def build(self, revisions: PinnedRevisions, device: torch.device) -> PromptEncoder:
        from runner.recipes.hunyuan.encoders.text import LlavaAndCLIPEncoder

        return LlavaAndCLIPEncoder(self, revisions, device)
