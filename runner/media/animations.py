"""Animated WebP, PNG and AVIF, which Pillow decodes, and GIFs, which it encodes."""

from __future__ import annotations

from collections.abc import Iterator

from PIL import GifImagePlugin, Image, ImageSequence
from torch import Tensor

from runner.errors import Skipped
from runner.media.formats import ANIMATED_IMAGES
from runner.media.images import as_displayed, decoding_errors, open_image

_BROWSERS_SECONDS = 0.1
"""How long browsers show a frame whose duration is 10 ms or less."""


def is_image(data: bytes) -> bool:
    """Whether it is a JPEG, or in one of the formats that may be animated."""
    return data.startswith((b"\x89PNG", b"\xff\xd8\xff")) or data[8:12] in (b"WEBP", b"avif", b"avis")


def animation_frames(data: bytes) -> Iterator[tuple[float, Image.Image]]:
    """Each frame's seconds on the screen, and the open image at that frame."""
    with decoding_errors():
        picture = open_image(data, version=2)
        if picture.format not in ANIMATED_IMAGES or not getattr(picture, "is_animated", False):
            raise Skipped("a still image, but this model reads video")
        for number, frame in enumerate(ImageSequence.Iterator(picture)):
            # An APNG may begin with an image for viewers that show no animation.
            if number or not picture.info.get("default_image"):
                frame.load()
                milliseconds = frame.info.get("duration", 0)
                yield (milliseconds / 1000 if milliseconds > 10 else _BROWSERS_SECONDS), frame


def displayed(frame: Image.Image) -> Image.Image:
    with decoding_errors():
        return as_displayed(frame.copy(), version=2)


def write_gif(frames: Tensor, rate: float) -> bytes:
    """[T, 3, height, width] in uint8, each frame with its own palette.

    Frame by frame, since Pillow's `save` would merge equal frames, and tools that split a GIF count them.
    """
    images = [Image.fromarray(frame).quantize() for frame in frames.permute(0, 2, 3, 1).contiguous().numpy()]
    chunks, _ = GifImagePlugin.getheader(images[0].copy(), info={"loop": 0})
    for image in images:
        chunks += GifImagePlugin.getdata(image, duration=max(10, round(1000 / rate, -1)), include_color_table=True)
    return b"".join([*chunks, b";"])
