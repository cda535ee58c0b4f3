"""Crops a row's image or video into the views that are trained on, and caches their latents.

A row has a view for each resolution, each window of a video, and each side of a flip.
"""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from runner.diffusion.clips import as_pixels
from runner.diffusion.family import Family, View
from runner.diffusion.pipeline import FrozenComponents
from runner.plugin import (
    BatchEncoder,
    Buckets,
    EncoderOverflow,
    Features,
    File,
    LoadedFile,
    LoadedRow,
    Row,
    SampleShape,
    Skipped,
    Unreadable,
    as_tensor,
    cover,
    frames_in,
    is_video,
    read_image,
    read_video,
)
from runner.recipes.diffusers.config import DiffusersModel
from runner.recipes.diffusers.family_rules import reference_files, reference_limit

Size = tuple[int, int]
_RESAMPLE = Image.Resampling.LANCZOS


class Crop(NamedTuple):
    """One view before the VAE."""

    frames: Tensor
    """uint8 [F, 3, H, W]."""
    mask: Tensor | None
    """uint8 [H, W]."""
    original_size: Size

    def flipped(self) -> Crop:
        return Crop(self.frames.flip(-1), None if self.mask is None else self.mask.flip(-1), self.original_size)

    @property
    def offset(self) -> Size:
        """How many pixels the center crop removed on the left and at the top, after scaling."""
        (width, height), size = self.original_size, self.frames.shape[-2:]
        scale = max(size[0] / height, size[1] / width)
        return round((width * scale - size[1]) / 2), round((height * scale - size[0]) / 2)


class Cropper:
    """Assigns images and videos to their buckets, and crops them."""

    def __init__(self, model: DiffusersModel, buckets: Buckets, family: Family) -> None:
        self._family, self._augment, self._fps = family, model.augment, model.fps
        self.max_frames = model.pixel_frames or family.frames
        if family.fixed_size:
            buckets = Buckets(sizes=[list(family.fixed_size)])
        elif not buckets.sizes:
            base = buckets.base or max(model.augment.resolutions, default=family.resolution)
            stride = buckets.stride or math.lcm(family.size_multiple, 16 if base < 540 else 32)
            buckets = buckets.model_copy(update={"base": base, "stride": stride})
        self.buckets, self._sizes = buckets, buckets.all_sizes()
        self.identity = [self._sizes, buckets.frames, self.max_frames, self._fps, self._augment.flip]
        self.identity += [self._augment.resolutions, self._augment.windows]

    def bucket(self, size: Size) -> Size:
        """Return the bucket whose aspect ratio is nearest."""
        return min(self._sizes, key=lambda bucket: abs(math.log(bucket[0] / bucket[1] * size[1] / size[0])))

    def sizes(self, bucket: Size) -> list[Size]:
        """Return the bucket's size at each resolution."""
        multiple, sizes = self._family.size_multiple, []
        for resolution in self._augment.resolutions:
            scale = 1 if resolution == self.buckets.base else resolution / math.sqrt(bucket[0] * bucket[1])
            width, height = (multiple * max(1, round(side * scale / multiple)) for side in bucket)
            sizes.append((width, height))
        return sizes or [bucket]

    def largest(self) -> tuple[int, int, int]:
        """Return the width, height and frame count of the largest view."""
        width, height = max((size for bucket in self._sizes for size in self.sizes(bucket)), key=math.prod)
        return width, height, max(self.buckets.frames, default=self.max_frames)

    @property
    def fixed_shape(self) -> SampleShape | None:
        """The shape of every row, if the buckets allow only one."""
        return SampleShape(*self._sizes[0], 1) if len(self._sizes) == self.max_frames == 1 else None

    def crops(self, row: Row) -> LoadedRow[list[list[Crop]]]:
        """Return the row's views for each resolution, with the shape of its bucket."""
        file = LoadedFile.of(row["media"])
        read = self._read_video if is_video(file) else self._read_image
        original_size, clips, shape = read(file)
        mask = _read_mask(row["mask"], original_size) if "mask" in row else None
        views = []
        for windows in clips:
            height, width = windows[0].shape[-2:]
            weights = torch.from_numpy(np.array(cover(mask, (width, height), Image.Resampling.BOX))) if mask else None
            crops = [Crop(frames, weights, original_size) for frames in windows]
            views.append([*crops, *(crop.flipped() for crop in crops if self._augment.flip)])
        return LoadedRow(views, shape)

    def _read_image(self, file: File) -> tuple[Size, list[list[Tensor]], SampleShape]:
        if self._family.takes_first_frame:
            raise Skipped("an image, and this model trains on videos")
        image = read_image(file)
        bucket = self.bucket(image.size)
        clips = [[as_tensor(cover(image, size, _RESAMPLE))[None]] for size in self.sizes(bucket)]
        return image.size, clips, SampleShape(*bucket, 1)

    def _read_video(self, file: File) -> tuple[Size, list[list[Tensor]], SampleShape]:
        if self._family.frames == 1:
            raise Skipped("a video, and this model trains on images")
        first = read_video(file, 1, self._fps)
        original_size, total = (
            (first.frames.shape[3], first.frames.shape[2]),
            frames_in(first.source_seconds, first.rate),
        )
        factor, available = self._family.temporal_factor, min(total, self.max_frames)
        count, least = (
            self.buckets.frames_for(available - (available - 1) % factor),
            1 + factor * self._family.takes_first_frame,
        )
        if count is None or count < least:
            raise Skipped(f"fewer than {max(least, min(self.buckets.frames, default=1))} frames")
        windows, bucket = self._augment.windows, self.bucket(original_size)
        starts = sorted({round(number * (total - count) / max(1, windows - 1)) for number in range(windows)})
        clips = [
            [
                read_video(file, count, self._fps, partial(cover, size=size, resample=_RESAMPLE), start).frames
                for start in starts
            ]
            for size in self.sizes(bucket)
        ]
        shape = SampleShape(
            *bucket,
            count,
            source_frames=first.source_frames,
            seconds=first.source_seconds,
            truncated=count * len(starts) < total,
        )
        return original_size, clips, shape


def _read_mask(file: File, size: Size) -> Image.Image:
    """Return a mask's loss weights in grayscale: its alpha channel if it has transparency, else its brightness."""
    loaded = LoadedFile.of(file)
    try:
        mask = read_image(loaded).convert("L")
    except Unreadable as reason:
        raise Unreadable(f"has a mask, {file.name}, that {reason}") from reason
    alpha = ImageOps.exif_transpose(Image.open(io.BytesIO(loaded.data))).convert("RGBA").getchannel("A")
    if abs(math.log(mask.width / mask.height * size[1] / size[0])) > 0.02:
        raise Unreadable(
            f"has {size[0]} by {size[1]} pixels, but its mask has another shape: {mask.width} by {mask.height}"
        )
    return alpha if np.array(alpha).min() < 255 else mask


def on_vae_device(components: FrozenComponents, pixels: Tensor) -> Tensor:
    """Return the pixels on the VAE's device and in its dtype."""
    return pixels.to(components.device, components.vae_dtype)


@torch.no_grad()
def encode_pixels(family: Family, components: FrozenComponents, pixels: Tensor) -> Tensor:
    """Return the normalized float32 latents of pixels [1, 3, F, H, W], on the CPU and without the batch axis."""
    latents = family.encode_pixels(components.vision, on_vae_device(components, pixels))[0].float().cpu()
    if not latents.isfinite().all():
        raise EncoderOverflow('The VAE gives latents that are not finite. Set model.vae_dtype = "fp32".')
    return latents.contiguous()


class ViewsEncoder(BatchEncoder[list[list[Crop]]]):
    """Caches each view as "RESOLUTION/VIEW/NAME": its "latents", any "mask", and what the family conditions on."""

    batch_size = 1
    truncations = ("Some frames of {rows} are in no window (model.pixel_frames, model.augment.windows)",)

    def __init__(self, model: DiffusersModel, cropper: Cropper, family: Family, components: FrozenComponents) -> None:
        self._model, self._cropper, self._family, self._components = model, cropper, family, components
        # Without an encoder for references, this one refuses the rows that have some.
        self.reads = ("media", "mask", *(() if reference_limit(model, family) else ("control",)))
        self.identity = ["views", self.reads, family.identity, components.vision_identity, cropper.identity]
        self.fixed_shape = cropper.fixed_shape

    def load(self, row: Row) -> LoadedRow[list[list[Crop]]]:
        if "control" in self.reads:
            reference_files(row, self._model, self._family)
        return self._cropper.crops(row)

    def encode_batch(self, batch: Sequence[LoadedRow[list[list[Crop]]]]) -> list[tuple[Features, SampleShape]]:
        return [(self._encode_views(views), shape) for views, shape in batch]

    def _encode_views(self, views: list[list[Crop]]) -> Features:
        return {
            f"{resolution}/{number}/{name}": values
            for resolution, crops in enumerate(views)
            for number, crop in enumerate(crops)
            for name, values in self._encode_crop(crop).items()
        }

    @torch.no_grad()
    def _encode_crop(self, crop: Crop) -> Features:
        pixels = on_vae_device(self._components, as_pixels(crop.frames)[None])
        condition = self._family.encode_condition(
            self._components.vision, View(pixels, crop.original_size, crop.offset)
        )
        features = {name: values.float().cpu().contiguous() for name, values in condition.items()}
        features["latents"] = latents = encode_pixels(self._family, self._components, pixels)
        if crop.mask is not None:
            features["mask"] = F.adaptive_avg_pool2d(crop.mask[None] / 255, (latents.shape[-2], latents.shape[-1]))[0]
        return features
