"""Loads Pyramid Flow's causal video VAE from its published folder. The network itself is in causal_vae.py."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from runner.diffusion.encoders.vae import PretrainedAutoencoder
from runner.hub.folders import read_folder, require_config
from runner.hub.weights import mismatches
from runner.plugin import UserError, read_tensors
from runner.recipes.pyramid.encoders.causal_vae import CausalVae
from runner.recipes.pyramid.encoders.config import PyramidVae


class PyramidAutoencoder(PretrainedAutoencoder):
    """`CausalVae`, run in the windows and tiles that `[model.vae]` sets."""

    _spec: PyramidVae

    @cached_property
    def _vae(self) -> CausalVae:
        require_config(self._folder, {"encoder_out_channels": self._spec.channels}, "model.vae.channels")
        try:
            with torch.device("meta"):
                vae = CausalVae(self._folder.json())
        except KeyError as key:
            raise UserError(f"{self._folder} is not Pyramid Flow's VAE: its config.json lacks {key}.") from None
        weights = read_folder(self._folder, {})
        if problems := mismatches(vae.state_dict(), weights.meta_tensors):
            raise UserError(f"The weights of {self._folder} do not match its config.json:\n{problems}")
        vae.load_state_dict(read_tensors(weights, weights.meta_tensors), assign=True)
        return vae.to(self._device, self._dtype)

    def _run_encoder(self, pixels: Tensor) -> Tensor:
        return self._vae.encode(pixels, self._spec.encode_window, self._spec.encode_tile)

    def _run_decoder(self, latents: Tensor) -> Tensor:
        return self._vae.decode(latents, self._spec.decode_window, self._spec.decode_tile)
