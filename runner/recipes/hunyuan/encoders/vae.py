"""HunyuanVideo's causal 3D VAE, run through diffusers."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from runner.diffusion.encoders.vae import PretrainedAutoencoder
from runner.plugin import PinnedRevisions
from runner.recipes.hunyuan.encoders.config import HunyuanVae


class HunyuanAutoencoder(PretrainedAutoencoder):
    """diffusers' `AutoencoderKLHunyuanVideo`. Unless `chunked`, it is set to tile as the original code does."""

    _spec: HunyuanVae

    def __init__(self, spec: HunyuanVae, revisions: PinnedRevisions, device: torch.device) -> None:
        super().__init__(spec, revisions, device)
        self.identity += [] if spec.chunked else ["one pass"]

    @cached_property
    def _vae(self) -> Any:
        from diffusers import AutoencoderKLHunyuanVideo

        vae = self._folder.load_model(AutoencoderKLHunyuanVideo, self._device, torch_dtype=self._dtype)
        if self._spec.tiled:
            vae.enable_tiling()
        if not self._spec.chunked:
            vae.use_framewise_encoding, vae.use_framewise_decoding = False, self._spec.tiled
            vae.tile_sample_min_num_frames, vae.tile_sample_stride_num_frames = 64, 48
        return vae

    def _run_encoder(self, pixels: Tensor) -> Tensor:
        return self._vae.encode(pixels).latent_dist.parameters

    def _run_decoder(self, latents: Tensor) -> Tensor:
        return self._vae.decode(latents).sample
