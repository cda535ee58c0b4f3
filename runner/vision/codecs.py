"""From pixels [3, F, H, W] in [-1, 1] to raw latents [C, T, h, w] and back, in float32 on the host.

Weights are loaded on first use, so a full cache needs none.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from runner.data.interfaces import Unreadable
from runner.data.pretrained import Pins
from runner.errors import UserError
from runner.train.precision import DTYPES as DTYPES
from runner.train.weights.sources import read_whole
from runner.train.weights.start import mismatches
from runner.vision.causal_vae import CausalVae
from runner.vision.encoder_specs import HunyuanVae, LearntVae, Pixels, PyramidVae
from runner.vision.folders import read_folder, require_config

_VERSION = 1


class Posterior(NamedTuple):
    mean: Tensor
    deviation: Tensor


class Codec(Protocol):
    identity: Any
    scale: float
    """What its makers multiply the latents by."""

    def encode(self, pixels: Tensor) -> Posterior: ...

    def decode(self, latents: Tensor) -> Tensor: ...


class PixelCodec:
    def __init__(self, spec: Pixels) -> None:
        self._spec, self.identity, self.scale = spec, [_VERSION, spec.dump()], spec.scale
        self._square = spec.space // spec.detail

    def encode(self, pixels: Tensor) -> Posterior:
        time = self._spec.time
        means = F.avg_pool3d(F.pad(pixels, (0, 0, 0, 0, time - 1, 0), "replicate"), (time, self._square, self._square))
        latents = F.pixel_unshuffle(means.transpose(0, 1), self._spec.detail).transpose(0, 1)
        return Posterior(latents, torch.zeros(()))

    def decode(self, latents: Tensor) -> Tensor:
        means = F.pixel_shuffle(latents.transpose(0, 1), self._spec.detail)
        frames = F.interpolate(means, scale_factor=self._square, mode="bilinear").transpose(0, 1)
        return frames.repeat_interleave(self._spec.time, 1)[:, self._spec.time - 1 :]


class Learnt(ABC):
    def __init__(self, spec: LearntVae, pins: Pins, device: torch.device) -> None:
        self._spec, self._device, self._dtype = spec, device, DTYPES[spec.dtype]
        self._folder = pins.folder(spec.pretrained, spec.revision, spec.subfolder)
        self.scale = self._folder.json().get("scaling_factor", 1.0)
        self.identity = [_VERSION, spec.type, spec.dtype, self._folder.identity]
        self.identity += [getattr(spec, key, None) for key in ("tiled", "encode_tile")]

    @abstractmethod
    def _moments(self, pixels: Tensor) -> Tensor:
        """This and the next take a batch."""

    @abstractmethod
    def _pixels(self, latents: Tensor) -> Tensor: ...

    def encode(self, pixels: Tensor) -> Posterior:
        mean, log_variance = self._run(self._moments, pixels).chunk(2)
        channels, space, time = self._spec.geometry
        expected = [channels, (pixels.shape[1] - 1) // time + 1, *(side // space for side in pixels.shape[2:])]
        if list(mean.shape) != expected:
            raise UserError(f"{self._folder} gives latents of {list(mean.shape)}, but [model.vae] implies {expected}.")
        if not (mean.isfinite().all() and log_variance.isfinite().all()):
            raise Unreadable(f"gives latents that are not finite with model.vae.dtype = {self._spec.dtype}")
        return Posterior(mean, (log_variance.clamp(-30, 20) / 2).exp())

    def decode(self, latents: Tensor) -> Tensor:
        return self._run(self._pixels, latents)

    @torch.no_grad()
    def _run(self, work: Any, given: Tensor) -> Tensor:
        with torch.autocast(self._device.type, enabled=False):
            return work(given[None].to(self._device, self._dtype))[0].float().cpu()


class HunyuanCodec(Learnt):
    _spec: HunyuanVae

    @cached_property
    def _vae(self) -> Any:
        from diffusers import AutoencoderKLHunyuanVideo

        vae = self._folder.load_model(AutoencoderKLHunyuanVideo, self._device, torch_dtype=self._dtype)
        if self._spec.tiled:
            vae.enable_tiling()
        return vae

    def _moments(self, pixels: Tensor) -> Tensor:
        return self._vae.encode(pixels).latent_dist.parameters

    def _pixels(self, latents: Tensor) -> Tensor:
        return self._vae.decode(latents).sample


class ImageCodec(Learnt):
    @cached_property
    def _vae(self) -> Any:
        from diffusers import AutoencoderKL

        return self._folder.load_model(AutoencoderKL, self._device, torch_dtype=self._dtype)

    def _moments(self, pixels: Tensor) -> Tensor:
        return torch.stack([self._vae.encode(frame).latent_dist.parameters for frame in pixels.unbind(2)], 2)

    def _pixels(self, latents: Tensor) -> Tensor:
        return torch.stack([self._vae.decode(frame).sample for frame in latents.unbind(2)], 2)


class PyramidCodec(Learnt):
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
        if mistakes := mismatches(vae.state_dict(), weights.outlines):
            raise UserError(f"The weights of {self._folder} do not fit its config.json:\n{mistakes}")
        vae.load_state_dict(read_whole(weights, weights.outlines), assign=True)
        return vae.to(self._device, self._dtype)

    def _moments(self, pixels: Tensor) -> Tensor:
        return self._vae.encode(pixels, self._spec.encode_window, self._spec.encode_tile)

    def _pixels(self, latents: Tensor) -> Tensor:
        return self._vae.decode(latents, self._spec.decode_window, self._spec.decode_tile)
