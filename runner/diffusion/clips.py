"""Reading images and videos into their buckets, and writing generated ones to files.

Two tensor layouts occur. "Frames" are uint8 [F, 3, H, W], as decoders give them. "Pixels" are float32 [3, F, H, W] in
[-1, 1], as VAEs take them. An image is a clip of one frame.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence

import torch
from PIL import Image
from torch import Tensor

from runner.diffusion.config import VideoModel
from runner.plugin import (
    Buckets,
    File,
    GeneratedOutput,
    Location,
    SampleShape,
    Skipped,
    Unreadable,
    UserError,
    as_tensor,
    cover,
    frames_in,
    read_array,
    read_image,
    read_video,
    write_video,
)

_MAX_BATCH_PIXELS = 1 << 22
_MAX_BATCH_SIZE = 32


def encoding_batch_size(pixels_per_clip: int) -> int:
    """Return how many clips to encode at once, given the number of pixels in all frames of one."""
    return max(1, min(_MAX_BATCH_SIZE, _MAX_BATCH_PIXELS // pixels_per_clip))


class ClipReader:
    """Reads a row's video, image or precomputed latents, and crops and truncates it to its bucket."""

    def __init__(
        self, model: VideoModel, buckets: Buckets, resample: Image.Resampling, min_latent_frames: int = 1
    ) -> None:
        self.buckets, self._vae, self._resample = model.buckets(buckets), model.vae, resample
        self._min_frames, self._max_frames = model.vae.pixel_frames(min_latent_frames), model.pixel_frames
        self.identity = [self.buckets.dump(), self._max_frames, self._min_frames, model.vae.geometry]

    def batch_size(self, *, video: bool) -> int:
        """Return how many videos or images of the largest bucket to encode at once."""
        area = max(width * height for width, height in self.buckets.all_sizes())
        return encoding_batch_size(area * (self._max_frames if video else 1))

    def fixed_shape(self, *, video: bool) -> SampleShape | None:
        """Return the shape of every clip if the buckets allow only one, and otherwise None."""
        valid_counts = range(self._min_frames, self._max_frames + 1, self._vae.temporal_factor)
        counts = set(self.buckets.frames or valid_counts) if video else {1}
        sizes = set(self.buckets.all_sizes())
        return SampleShape(*sizes.pop(), counts.pop()) if len(sizes) == len(counts) == 1 else None

    def bucket_size(self, image: Image.Image) -> tuple[int, int]:
        """Return the (width, height) of the image's bucket."""
        size = self.buckets.size_for(*image.size)
        assert size
        return size

    def resize_and_crop(self, image: Image.Image, size: tuple[int, int] | None = None) -> Image.Image:
        """Scale the image to cover `size`, by default its bucket's, and crop the center."""
        return cover(image, size or self.bucket_size(image), self._resample)

    def read_frames(
        self, file: File, target_fps: Callable[[float], float] | None = None, indices: Sequence[int] = ()
    ) -> tuple[Tensor, SampleShape]:
        """Decode a video's first frames, or those at `indices`. `target_fps` maps the file's frame rate to a new one.

        The frames stay uint8, so that a quarter as many bytes pass between processes.
        """
        video = read_video(file, max(indices) + 1 if indices else self._max_frames, target_fps, self.resize_and_crop)
        if indices and max(indices) >= len(video.frames):
            raise Unreadable(f"has {len(video.frames)} frames, but the row asks for number {max(indices)}")
        frames = video.frames[list(indices[: self._max_frames])] if indices else video.frames
        source_fps, fps_note = video.source_frames / video.source_seconds, ""
        if abs(source_fps / video.rate - 1) > 0.1:
            verb = "halved" if abs(source_fps / video.rate - 2) < 0.1 else "changed"
            fps_note = f" after its frame rate was {verb} from {source_fps:.0f} to {video.rate:.0f} fps"
        count, (height, width) = self._frames_to_keep(len(frames), fps_note), frames.shape[2:]
        truncated = count < (len(indices) or frames_in(video.source_seconds, video.rate))
        shape = SampleShape(
            width, height, count, source_frames=video.source_frames, seconds=video.source_seconds, truncated=truncated
        )
        return frames[:count], shape

    def read_latents(self, file: File, multiple: int) -> tuple[Tensor, SampleShape]:
        """Read precomputed latents [C, T, h, w], whose h and w must be multiples of `multiple`."""
        channels, spatial_factor, _ = self._vae.geometry
        latents = read_array(file)
        latents = latents[0] if latents.ndim == 5 and len(latents) == 1 else latents
        found = list(latents.shape)
        if len(found) != 4 or found[0] != channels or 0 in found or found[2] % multiple or found[3] % multiple:
            expected = f"[{channels}, frames, height, width] with sides that are multiples of {multiple}"
            raise Unreadable(f"holds latents of {found}, not of {expected}")
        available = self._vae.pixel_frames(found[1])
        count, height, width = self._frames_to_keep(available), found[2] * spatial_factor, found[3] * spatial_factor
        shape = SampleShape(width, height, count, source_frames=available, truncated=count < available)
        return latents[:, : self._vae.latent_frames(count)], shape

    def _frames_to_keep(self, available: int, fps_note: str = "") -> int:
        """Return the largest frame count that the model, the VAE and the buckets allow, or skip the row."""
        available = min(available, self._max_frames)
        count = self.buckets.frames_for(available - (available - 1) % self._vae.temporal_factor)
        if count is None or count < self._min_frames:
            raise Skipped(f"fewer than {max(self._min_frames, min(self.buckets.frames, default=1))} frames{fps_note}")
        return count


def as_pixels(frames: Tensor) -> Tensor:
    """Convert uint8 frames [F, 3, H, W] to pixels [3, F, H, W] in [-1, 1]."""
    return frames.transpose(0, 1) / 127.5 - 1


def image_pixels(image: Image.Image) -> Tensor:
    """Convert an image to pixels [3, 1, H, W] in [-1, 1]."""
    return as_pixels(as_tensor(image)[None])


def as_frames(pixels: Tensor) -> Tensor:
    """Convert pixels [3, F, H, W] in [-1, 1] to uint8 frames [F, 3, H, W]. NaN becomes gray."""
    return (127.5 * (pixels.nan_to_num() + 1)).round().clamp(0, 255).to(torch.uint8).transpose(0, 1)


def first_image(pixels: Tensor) -> Image.Image:
    """Return the first frame of pixels [3, F, H, W] as an 8-bit RGB image."""
    return Image.fromarray(as_frames(pixels[:, :1])[0].permute(1, 2, 0).numpy())


def as_output(pixels: Tensor, fps: float, note: str = "") -> GeneratedOutput:
    """Encode pixels [3, F, H, W] as an MP4 file, or as a PNG file if there is one frame."""
    if pixels.shape[1] > 1:
        return GeneratedOutput(".mp4", write_video(as_frames(pixels), fps), note)
    first_image(pixels).save(file := io.BytesIO(), "PNG")
    return GeneratedOutput(".png", file.getvalue(), note)


def read_input_image(uri: str) -> Image.Image:
    """Read an image that the user gave to a sampler. A missing or corrupt file raises `UserError`."""
    if not (file := Location.of(uri)).exists():
        raise UserError(f"{file} does not exist.")
    try:
        return read_image(file)
    except Unreadable as reason:
        raise UserError(f"{file} {reason}.") from reason
