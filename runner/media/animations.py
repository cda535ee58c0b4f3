"""Decodes animated WebP, PNG and AVIF, and encodes GIF, with Pillow."""

from __future__ import annotations

from collections.abc import Iterator

from PIL import GifImagePlugin, Image, ImageSequence
from torch import Tensor

from runner.errors import Skipped
from runner.media.formats import ANIMATED_IMAGES
from runner.media.images import as_displayed, decoding_errors, open_image

_DEFAULT_FRAME_SECONDS = 0.1
"""How long browsers show a frame whose stated duration is 10 ms or less."""


def is_image(data: bytes) -> bool:
    """Whether the bytes are a JPEG, or in one of the image formats that can be animated."""
    return data.startswith((b"\x89PNG", b"\xff\xd8\xff")) or data[8:12] in (b"WEBP", b"avif", b"avis")


def animation_frames(data: bytes) -> Iterator[tuple[float, Image.Image]]:
    """Yield each frame's duration in seconds, with the open image positioned at that frame."""
    with decoding_errors():
        image = open_image(data, version=2)
        if image.format not in ANIMATED_IMAGES or not getattr(image, "is_animated", False):
            raise Skipped("a still image, but this model reads video")
        for number, frame in enumerate(ImageSequence.Iterator(image)):
            # An APNG may begin with a fallback image for viewers without animation, which is not a frame.
            if number or not image.info.get("default_image"):
                frame.load()
                milliseconds = frame.info.get("duration", 0)
                yield (milliseconds / 1000 if milliseconds > 10 else _DEFAULT_FRAME_SECONDS), frame


def displayed(frame: Image.Image) -> Image.Image:
    """Return a copy of an animation's current frame as a viewer shows it."""
    with decoding_errors():
        return as_displayed(frame.copy(), version=2)


def write_gif(frames: Tensor, rate: float) -> bytes:
    """Encode uint8 frames of shape [T, 3, height, width] as a GIF, with one palette per frame.

    The frames are written one by one, because Pillow's `save` would merge equal frames and change the frame count.
    """
    images = [Image.fromarray(frame).quantize() for frame in frames.permute(0, 2, 3, 1).contiguous().numpy()]
    chunks, _ = GifImagePlugin.getheader(images[0].copy(), info={"loop": 0})
    for image in images:
        chunks += GifImagePlugin.getdata(image, duration=max(10, round(1000 / rate, -1)), include_color_table=True)
    return b"".join([*chunks, b";"])
