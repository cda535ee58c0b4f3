"""VAEs between pixels [3, F, H, W] in [-1, 1] and unscaled latents [C, T, h, w], both float32 on the CPU.

Weights are loaded on first use, so a run whose features are all cached never loads them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from runner.diffusion.encoders.config import Pixels, PretrainedVae
from runner.hub.weights import DTYPES
from runner.plugin import EncoderOverflow, PinnedRevisions, UserError

_CACHE_VERSION = 1


class Posterior(NamedTuple):
    """A diagonal Gaussian over latents. A deterministic encoder gives a scalar `std` of 0."""

    mean: Tensor
    std: Tensor

    def sample(self, eps: Tensor) -> Tensor:
        """Return the sample that corresponds to the standard normal noise `eps`."""
        return self.mean + self.std * eps

    def scaled(self, factor: float) -> Posterior:
        """Return the distribution of the latents times `factor`."""
        return Posterior(self.mean * factor, self.std * factor)


class Vae(Protocol):
    """What `VaeSpec.build` returns.

    It may also have `encode_batch`, which takes a list of clips of the same shape and returns a list of posteriors.
    """

    identity: Any
    """JSON that changes whenever `encode` would return something else. It is part of the cache key."""
    scale: float
    """The published scaling factor. `encode` and `decode` do not apply it."""

    def encode(self, pixels: Tensor) -> Posterior: ...

    def decode(self, latents: Tensor) -> Tensor: ...


def encode_clips(vae: Vae, clips: Sequence[Tensor]) -> list[Posterior]:
    """Encode clips of pixels. Those of the same shape are batched if the VAE supports that."""
    # The inherited `encode_batch` would bypass a subclass's own `encode`.
    overrides_encode = isinstance(vae, PretrainedAutoencoder) and type(vae).encode is not PretrainedAutoencoder.encode
    if overrides_encode or not hasattr(vae, "encode_batch"):
        return [vae.encode(pixels) for pixels in clips]
    posteriors: dict[int, Posterior] = {}
    for shape in dict.fromkeys(pixels.shape for pixels in clips):
        indices = [index for index, pixels in enumerate(clips) if pixels.shape == shape]
        posteriors |= zip(indices, vae.encode_batch([clips[index] for index in indices]), strict=True)
    return [posteriors[index] for index in range(len(clips))]


class PoolingAutoencoder:
    """Encodes by average pooling and decodes by upsampling, without any weights."""

    def __init__(self, spec: Pixels) -> None:
        self._spec, self.identity, self.scale = spec, [_CACHE_VERSION, spec.dump()], spec.scale
        self._kernel = spec.space // spec.detail

    def encode(self, pixels: Tensor) -> Posterior:
        time = self._spec.time
        # Repeating the first frame makes it a latent frame by itself, as in causal video VAEs.
        means = F.avg_pool3d(F.pad(pixels, (0, 0, 0, 0, time - 1, 0), "replicate"), (time, self._kernel, self._kernel))
        latents = F.pixel_unshuffle(means.transpose(0, 1), self._spec.detail).transpose(0, 1)
        return Posterior(latents, torch.zeros(()))

    def decode(self, latents: Tensor) -> Tensor:
        means = F.pixel_shuffle(latents.transpose(0, 1), self._spec.detail)
        frames = F.interpolate(means, scale_factor=self._kernel, mode="bilinear").transpose(0, 1)
        return frames.repeat_interleave(self._spec.time, 1)[:, self._spec.time - 1 :]


class PretrainedAutoencoder(ABC):
    """Base class for published VAEs. It handles devices, dtypes and validation, and a subclass runs the network."""

    def __init__(self, spec: PretrainedVae, revisions: PinnedRevisions, device: torch.device) -> None:
        self._spec, self._device, self._dtype = spec, device, DTYPES[spec.dtype]
        self._folder = revisions.folder(spec.pretrained, spec.revision, spec.subfolder)
        self.scale = self._folder.json().get("scaling_factor", 1.0)
        self.identity = [_CACHE_VERSION, spec.type, spec.dtype, self._folder.identity]
        self.identity += [getattr(spec, key, None) for key in ("tiled", "encode_tile")]

    @abstractmethod
    def _run_encoder(self, pixels: Tensor) -> Tensor:
        """Map pixels [B, 3, F, H, W] to the mean and the log variance, concatenated as [B, 2C, T, h, w]."""

    @abstractmethod
    def _run_decoder(self, latents: Tensor) -> Tensor:
        """Map latents [B, C, T, h, w] to pixels [B, 3, F, H, W]."""

    def encode(self, pixels: Tensor) -> Posterior:
        return self._posterior(self._on_device(self._run_encoder, pixels[None])[0], pixels)

    def encode_batch(self, clips: Sequence[Tensor]) -> list[Posterior]:
        batch = torch.stack(list(clips)) if len(clips) > 1 else clips[0][None]
        return [self._posterior(moments, clips[0]) for moments in self._on_device(self._run_encoder, batch)]

    def decode(self, latents: Tensor) -> Tensor:
        return self._on_device(self._run_decoder, latents[None])[0]

    def _posterior(self, moments: Tensor, pixels: Tensor) -> Posterior:
        spec, (mean, log_variance) = self._spec, moments.chunk(2)
        frames, height, width = pixels.shape[1:]
        factor = spec.spatial_factor
        expected = [spec.num_latent_channels, spec.latent_frames(frames), height // factor, width // factor]
        if list(mean.shape) != expected:
            raise UserError(f"{self._folder} gives latents of {list(mean.shape)}, but [model.vae] implies {expected}.")
        if not (mean.isfinite().all() and log_variance.isfinite().all()):
            remedy = 'It overflows: set that to "fp32" or "bf16"' if spec.dtype == "fp16" else "Check its weights"
            setting = f'model.vae.dtype = "{spec.dtype}"'
            raise EncoderOverflow(f"The VAE {self._folder} gives latents that are not finite with {setting}. {remedy}.")
        return Posterior(mean, (log_variance.clamp(-30, 20) / 2).exp())

    @torch.no_grad()
    def _on_device(self, network: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        # Samplers call this under autocast, which would override `model.vae.dtype`.
        with torch.autocast(self._device.type, enabled=False):
            return network(batch.to(self._device, self._dtype)).float().cpu()


class ImageAutoencoder(PretrainedAutoencoder):
    """diffusers' `AutoencoderKL`, applied to each frame."""

    @cached_property
    def _vae(self) -> Any:
        from diffusers import AutoencoderKL

        return self._folder.load_model(AutoencoderKL, self._device, torch_dtype=self._dtype)

    def _run_encoder(self, pixels: Tensor) -> Tensor:
        return torch.stack([self._vae.encode(frame).latent_dist.parameters for frame in pixels.unbind(2)], 2)

    def _run_decoder(self, latents: Tensor) -> Tensor:
        return torch.stack([self._vae.decode(frame).sample for frame in latents.unbind(2)], 2)
