"""Between files and pixels: a row's clip in its bucket's shape, and a sample's file."""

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

_PIXELS_IN_A_BATCH, _MOST_CLIPS_IN_A_BATCH = 1 << 22, 32


def clips_in_a_batch(pixels: int) -> int:
    """How many to encode at once, where each has so many pixels in all its frames."""
    return max(1, min(_MOST_CLIPS_IN_A_BATCH, _PIXELS_IN_A_BATCH // pixels))


class Shapes:
    truncations = ("The video of {rows} is cut to a length that model.pixel_frames and data.buckets.frames allow",)

    def __init__(self, model: VideoModel, stated: Buckets, fewest: int, resample: Image.Resampling) -> None:
        """A clip needs `fewest` latent frames."""
        self.buckets, self._most, self._resample = model.buckets(stated), model.pixel_frames, resample
        self._channels, self.space, self.time = model.vae.geometry
        self._fewest = 1 + (fewest - 1) * self.time
        self.identity = [self.buckets.dump(), self._most, self._fewest, model.vae.geometry]

    def batch_size(self, *, video: bool) -> int:
        return clips_in_a_batch(max(w * h for w, h in self.buckets.all_sizes()) * (self._most if video else 1))

    def fixed(self, *, video: bool) -> SampleShape | None:
        """The one shape that the buckets leave, if they do."""
        counts = set(self.buckets.frames or range(self._fewest, self._most + 1, self.time)) if video else {1}
        sizes = set(self.buckets.all_sizes())
        return SampleShape(*sizes.pop(), counts.pop()) if len(sizes) == len(counts) == 1 else None

    def size_for(self, picture: Image.Image) -> tuple[int, int]:
        size = self.buckets.size_for(*picture.size)
        assert size
        return size

    def fit(self, picture: Image.Image, size: tuple[int, int] | None = None) -> Image.Image:
        return cover(picture, size or self.size_for(picture), self._resample)

    def video(
        self, file: File, rate: Callable[[float], float] | None = None, indices: Sequence[int] = ()
    ) -> tuple[Tensor, SampleShape]:
        frames, sample_shape = self.frames(file, rate, indices)
        return as_pixels(frames), sample_shape

    def frames(
        self, file: File, rate: Callable[[float], float] | None = None, indices: Sequence[int] = ()
    ) -> tuple[Tensor, SampleShape]:
        """[F, 3, H, W] in uint8, which is a quarter of the size of its pixels."""
        video = read_video(file, max(indices) + 1 if indices else self._most, rate, self.fit)
        if indices and max(indices) >= len(video.frames):
            raise Unreadable(f"has {len(video.frames)} frames, but the row asks for number {max(indices)}")
        frames = video.frames[list(indices[: self._most])] if indices else video.frames
        own_rate, change = video.source_frames / video.source_seconds, ""
        if abs(own_rate / video.rate - 1) > 0.1:
            verb = "halved" if abs(own_rate / video.rate - 2) < 0.1 else "changed"
            change = f" after its frame rate was {verb} from {own_rate:.0f} to {video.rate:.0f} fps"
        count, (height, width) = self._frames_of(len(frames), change), frames.shape[2:]
        truncated = count < (len(indices) or frames_in(video.source_seconds, video.rate))
        return frames[:count], SampleShape(
            width, height, count, 0, video.source_frames, video.source_seconds, truncated
        )

    def stored_latents(self, file: File, cells: int) -> tuple[Tensor, SampleShape]:
        """Their sides must be multiples of `cells`."""
        latents = read_array(file)
        latents = latents[0] if latents.ndim == 5 and len(latents) == 1 else latents
        shape = list(latents.shape)
        if len(shape) != 4 or shape[0] != self._channels or 0 in shape or shape[2] % cells or shape[3] % cells:
            expected = f"[{self._channels}, frames, height, width] with sides that are multiples of {cells}"
            raise Unreadable(f"holds latents of {shape}, not of {expected}")
        stored = 1 + (shape[1] - 1) * self.time
        count = self._frames_of(stored)
        sample_shape = SampleShape(shape[3] * self.space, shape[2] * self.space, count, 0, stored, 0, count < stored)
        return latents[:, : (count - 1) // self.time + 1], sample_shape

    def _frames_of(self, available: int, change: str = "") -> int:
        available = min(available, self._most)
        count = self.buckets.frames_for(available - (available - 1) % self.time)
        if count is None or count < self._fewest:
            raise Skipped(f"fewer than {max(self._fewest, min(self.buckets.frames, default=1))} frames{change}")
        return count


def as_pixels(frames: Tensor) -> Tensor:
    """[F, 3, H, W] in uint8 to [3, F, H, W] in [-1, 1]."""
    return frames.transpose(0, 1) / 127.5 - 1


def image_pixels(picture: Image.Image) -> Tensor:
    return as_pixels(as_tensor(picture)[None])


def as_frames(pixels: Tensor) -> Tensor:
    return (127.5 * (pixels.nan_to_num() + 1)).round().clamp(0, 255).to(torch.uint8).transpose(0, 1)


def first_image(pixels: Tensor) -> Image.Image:
    return Image.fromarray(as_frames(pixels[:, :1])[0].permute(1, 2, 0).numpy())


def as_sample(pixels: Tensor, rate: float, note: str = "") -> GeneratedOutput:
    if pixels.shape[1] > 1:
        return GeneratedOutput(".mp4", write_video(as_frames(pixels), rate), note)
    first_image(pixels).save(file := io.BytesIO(), "PNG")
    return GeneratedOutput(".png", file.getvalue(), note)


def input_image(uri: str) -> Image.Image:
    if not (file := Location.of(uri)).exists():
        raise UserError(f"{file} does not exist.")
    try:
        return read_image(file)
    except Unreadable as reason:
        raise UserError(f"{file} {reason}.") from reason
