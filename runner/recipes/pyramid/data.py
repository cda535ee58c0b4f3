"""Pyramid Flow's encoders and dataset. A row has a video, an image or precomputed latents, and a caption."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from runner.diffusion.attention import Prompt
from runner.diffusion.captions import CaptionEncoder, dummy_prompt, precomputed_embedding
from runner.diffusion.clips import ClipReader
from runner.diffusion.data import CaptionedDataModule, CaptionedDataset
from runner.diffusion.encoders.prompt_encoder import BatchedPromptEncoder
from runner.diffusion.encoders.vae import Posterior
from runner.diffusion.latents import BucketedLatentEncoder
from runner.plugin import (
    Assets,
    Buckets,
    DatasetStats,
    Features,
    LoadedRow,
    PinnedRevisions,
    PreparedData,
    Row,
    SampleShape,
    Unreadable,
    as_tensor,
    read_arrays,
    read_image,
)
from runner.recipes.pyramid.config import PATCH, PyramidModel

_MAX_FRAME_INDEX = 100_000


class PyramidClip(NamedTuple):
    """One training sample."""

    latents: Posterior
    """Not yet normalized."""
    size: tuple[int, int]
    """The latent height and width to crop to."""
    prompt: Prompt
    empty_prompt: Prompt


def _shift_and_scale(x: Tensor, model: PyramidModel) -> Tensor:
    """Return the shift and the scale for each frame of latents [..., T, h, w]. Frame 0 has its own."""
    entries = [min(frame, 1) for frame in range(x.shape[-3])]
    return torch.tensor([model.latent_shift, model.latent_scale])[:, entries, None, None]


def normalize_latents(latents: Tensor, model: PyramidModel) -> Tensor:
    """Map the VAE's latents to the range that the transformer works in."""
    shift, scale = _shift_and_scale(latents, model)
    return (latents - shift) / scale


def denormalize_latents(x: Tensor, model: PyramidModel) -> Tensor:
    """Invert `normalize_latents`."""
    shift, scale = _shift_and_scale(x, model)
    return x * scale + shift


def dummy_clip(model: PyramidModel, shape: tuple[int, int, int, int]) -> PyramidClip:
    """Return an all-zero sample with latents of this shape and the longest prompt."""
    prompt = dummy_prompt(model.text)
    return PyramidClip(Posterior(torch.zeros(shape), torch.zeros(())), shape[2:], prompt, prompt)


class PyramidLatentEncoder(BucketedLatentEncoder[Tensor]):
    """Caches the posterior of a row's video or image, and the latent size of its bucket."""

    def __init__(self, model: PyramidModel, buckets: Buckets, revisions: PinnedRevisions, device: torch.device) -> None:
        reader, precomputed = ClipReader(model, buckets, Image.Resampling.BICUBIC), model.reads == "latent"
        super().__init__(model.vae, reader, revisions, device, precomputed=precomputed, video=model.reads != "image")
        self.reads = ("video", "indices") if model.reads == "video" else (model.reads,)
        self.identity = ["pyramid 1", reader.identity, not precomputed and self.codec.identity]
        self._spatial_factor = model.vae.spatial_factor

    def load(self, row: Row) -> LoadedRow[Tensor]:
        """Return precomputed latents, or uint8 frames [F, 3, H, W]."""
        if "latent" in row:
            return LoadedRow(*self.reader.read_latents(row["latent"], PATCH))
        if "image" in row:
            return self._load_image(row)
        return LoadedRow(*self.reader.read_frames(row["video"], indices=_frame_indices(row)))

    def encode_batch(self, batch: Sequence[LoadedRow[Tensor]]) -> list[tuple[Features, SampleShape]]:
        if self.precomputed:
            posteriors = [Posterior(latents, torch.zeros(())) for latents, _ in batch]
        else:
            posteriors = self.posteriors([frames for frames, _ in batch])
        results = []
        for (mean, std), (_, shape) in zip(posteriors, batch, strict=True):
            size = torch.tensor([shape.height, shape.width]) // self._spatial_factor
            results.append(({"mean": mean, "deviation": std, "size": size}, shape))
        return results

    def _load_image(self, row: Row) -> LoadedRow[Tensor]:
        """Scale the image to cover its bucket, and keep the overhang so that training can crop the latents at random.

        A side is kept to at most twice the bucket's, and to a multiple of the VAE's downsampling factor.
        """
        image, factor = read_image(row["image"]), self._spatial_factor
        width, height = bucket = self.reader.bucket_size(image)
        scale = max(width / image.width, height / image.height)
        kept_width, kept_height = (
            max(bucket_side, min(2 * bucket_side, math.floor(scale * side / factor) * factor))
            for bucket_side, side in zip(bucket, image.size, strict=True)
        )
        frames = as_tensor(self.reader.resize_and_crop(image, (kept_width, kept_height)))[None]
        return LoadedRow(frames, SampleShape(width, height, 1))


def _frame_indices(row: Row) -> list[int]:
    cells = row.get("indices", [])
    if bad := [text for text in cells if not (text.isdecimal() and len(text) < 9 and int(text) < _MAX_FRAME_INDEX)]:
        raise Unreadable(f'asks for the frame "{bad[0][:20]}"; expected a list of numbers below {_MAX_FRAME_INDEX}')
    return list(map(int, cells))


class PrecomputedCaptionEncoder(CaptionEncoder):
    """Takes a row's embeddings from its `text_fea` file. Rows without one, and the empty caption, are encoded."""

    reads = ("text", "text_fea")

    def __init__(self, text: BatchedPromptEncoder, width: int, *, pooled: bool = False) -> None:
        super().__init__(text, pooled=pooled)
        self._width = width

    def load(self, row: Row) -> LoadedRow[Any]:
        if "text_fea" not in row:
            return super().load(row)
        name, mask = ("pooled_prompt_embed", None) if self._pooled else ("prompt_embed", "prompt_attention_mask")
        return LoadedRow(precomputed_embedding(read_arrays(row["text_fea"]), name, mask, self._width))


class PyramidDataModule(CaptionedDataModule):
    """Caches each row's latents, token embeddings and pooled embedding."""

    def __init__(self, model: PyramidModel, buckets: Buckets, assets: Assets, device: torch.device) -> None:
        super().__init__(model.text, assets, device)
        self.latents = PyramidLatentEncoder(model, buckets, self.revisions, device)
        context, pooled = CaptionEncoder(self.text), CaptionEncoder(self.text, pooled=True)
        if model.stored_text:
            context = PrecomputedCaptionEncoder(self.text, model.text.width)
            pooled = PrecomputedCaptionEncoder(self.text, model.text.pooled_width, pooled=True)
        self.encoders = {"latents": self.latents, "context": context, "pooled": pooled}

    def dataset(self, data: PreparedData, stats: DatasetStats) -> PyramidDataset:
        # The sampler's default shape is that of the bucket with the most rows.
        width, height, frames, _ = max(data.groups, key=lambda group: group.stop - group.start).bucket
        return PyramidDataset(data, {**self.assets, "size": [width, height], "frames": frames})


class PyramidDataset(CaptionedDataset):
    """Assembles a `PyramidClip` from a row's cached features."""

    def __getitem__(self, row: int) -> PyramidClip:
        latents = self._data.features("latents", row)
        context, empty_context = self.caption_features("context", row)
        pooled, empty_pooled = self.caption_features("pooled", row)
        height, width = latents["size"].tolist()
        posterior = Posterior(latents["mean"], latents["deviation"])
        return PyramidClip(posterior, (height, width), Prompt(context, pooled), Prompt(empty_context, empty_pooled))

    def sampler_input(self, row: int) -> tuple[Prompt, Prompt]:
        clip = self[row]
        return clip.prompt, clip.empty_prompt
