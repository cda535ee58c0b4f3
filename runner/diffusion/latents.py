"""Base classes for the encoders that cache the VAE latents of a row's images or videos."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from runner.diffusion.clips import ClipReader, as_pixels
from runner.diffusion.encoders.config import VaeSpec
from runner.diffusion.encoders.vae import Posterior, encode_clips
from runner.plugin import BatchEncoder, PinnedRevisions

T = TypeVar("T")


class LatentEncoder(BatchEncoder[T]):
    """An encoder that runs a VAE. A subclass decides which frames a row gives and which features are cached."""

    def __init__(self, vae: VaeSpec, revisions: PinnedRevisions, device: torch.device) -> None:
        self.codec = vae.build(revisions, device)

    def posteriors(self, clips: Sequence[Tensor]) -> list[Posterior]:
        """Encode clips of uint8 frames [F, 3, H, W], whose shapes may differ, to unscaled posteriors."""
        return encode_clips(self.codec, [as_pixels(frames) for frames in clips])


class BucketedLatentEncoder(LatentEncoder[T]):
    """A `LatentEncoder` for one clip per row, which `reader` fits to a bucket of `[data.buckets]`."""

    truncations = ("The video of {rows} is cut to a length that model.pixel_frames and data.buckets.frames allow",)

    def __init__(
        self,
        vae: VaeSpec,
        reader: ClipReader,
        revisions: PinnedRevisions,
        device: torch.device,
        *,
        precomputed: bool,
        video: bool = True,
    ) -> None:
        """With `precomputed`, the rows hold latents already, and these keep their size whatever the buckets are."""
        super().__init__(vae, revisions, device)
        self.reader, self.precomputed = reader, precomputed
        self.batch_size = reader.batch_size(video=video)
        self.fixed_shape = None if precomputed else reader.fixed_shape(video=video)
