"""From pixels [3, F, H, W] in [-1, 1] to raw latents [C, T, h, w] and back, in float32 on the host.

Weights are loaded on first use, so a full cache needs none.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from runner.diffusion.encoders.config import Pixels, PretrainedVae
from runner.hub.weights import DTYPES
from runner.plugin import EncoderOverflow, PinnedRevisions, UserError

_VERSION = 1


class Posterior(NamedTuple):
    mean: Tensor
    deviation: Tensor


class Codec(Protocol):
    """It may have `encode_batch`, which takes and gives a list. All pixels in one call have the same shape."""

    identity: Any
    scale: float
    """What its makers multiply the latents by."""

    def encode(self, pixels: Tensor) -> Posterior: ...

    def decode(self, latents: Tensor) -> Tensor: ...


def encode_all(codec: Codec, clips: Sequence[Tensor]) -> list[Posterior]:
    """Those of one shape are encoded together, if the codec can do that."""
    # A subclass that replaces `encode` must not be bypassed.
    if not hasattr(codec, "encode_batch") or (isinstance(codec, Learnt) and type(codec).encode is not Learnt.encode):
        return [codec.encode(pixels) for pixels in clips]
    found: dict[int, Posterior] = {}
    for shape in dict.fromkeys(pixels.shape for pixels in clips):
        numbers = [number for number, pixels in enumerate(clips) if pixels.shape == shape]
        found |= zip(numbers, codec.encode_batch([clips[number] for number in numbers]), strict=True)
    return [found[number] for number in range(len(clips))]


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
    def __init__(self, spec: PretrainedVae, revisions: PinnedRevisions, device: torch.device) -> None:
        self._spec, self._device, self._dtype = spec, device, DTYPES[spec.dtype]
        self._folder = revisions.folder(spec.pretrained, spec.revision, spec.subfolder)
        self.scale = self._folder.json().get("scaling_factor", 1.0)
        self.identity = [_VERSION, spec.type, spec.dtype, self._folder.identity]
        self.identity += [getattr(spec, key, None) for key in ("tiled", "encode_tile")]

    @abstractmethod
    def _moments(self, pixels: Tensor) -> Tensor:
        """This and the next take a batch."""

    @abstractmethod
    def _pixels(self, latents: Tensor) -> Tensor: ...

    def encode(self, pixels: Tensor) -> Posterior:
        return self._posterior(self._run(self._moments, pixels[None])[0], pixels)

    def encode_batch(self, clips: Sequence[Tensor]) -> list[Posterior]:
        moments = self._run(self._moments, torch.stack(list(clips)) if len(clips) > 1 else clips[0][None])
        return [self._posterior(own, clips[0]) for own in moments]

    def _posterior(self, moments: Tensor, pixels: Tensor) -> Posterior:
        mean, log_variance = moments.chunk(2)
        channels, space, time = self._spec.geometry
        expected = [channels, (pixels.shape[1] - 1) // time + 1, *(side // space for side in pixels.shape[2:])]
        if list(mean.shape) != expected:
            raise UserError(f"{self._folder} gives latents of {list(mean.shape)}, but [model.vae] implies {expected}.")
        if not (mean.isfinite().all() and log_variance.isfinite().all()):
            overflows = self._spec.dtype == "fp16"
            remedy = 'It overflows: set that to "fp32" or "bf16"' if overflows else "Check its weights"
            stated = f'model.vae.dtype = "{self._spec.dtype}"'
            raise EncoderOverflow(f"The VAE {self._folder} gives latents that are not finite with {stated}. {remedy}.")
        return Posterior(mean, (log_variance.clamp(-30, 20) / 2).exp())

    def decode(self, latents: Tensor) -> Tensor:
        return self._run(self._pixels, latents[None])[0]

    @torch.no_grad()
    def _run(self, work: Any, batch: Tensor) -> Tensor:
        with torch.autocast(self._device.type, enabled=False):
            return work(batch.to(self._device, self._dtype)).float().cpu()


class ImageCodec(Learnt):
    @cached_property
    def _vae(self) -> Any:
        from diffusers import AutoencoderKL

        return self._folder.load_model(AutoencoderKL, self._device, torch_dtype=self._dtype)

    def _moments(self, pixels: Tensor) -> Tensor:
        return torch.stack([self._vae.encode(frame).latent_dist.parameters for frame in pixels.unbind(2)], 2)

    def _pixels(self, latents: Tensor) -> Tensor:
        return torch.stack([self._vae.decode(frame).sample for frame in latents.unbind(2)], 2)
