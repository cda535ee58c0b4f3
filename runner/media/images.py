"""Reads images as a viewer shows them: upright, in 8-bit sRGB, and with transparent pixels on white."""

import contextlib
import io
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps, PngImagePlugin, UnidentifiedImageError
from torch import Tensor

from runner.errors import Unreadable
from runner.media.files import File, reader_version
from runner.media.formats import image_formats

MAX_PIXELS = 1 << 28
_TOO_LARGE = f"has more than {MAX_PIXELS:,} pixels"
_FIRST_VERSION_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF")
_PILLOWS_TEXT_LIMIT = PngImagePlugin.MAX_TEXT_CHUNK
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, IndexError, NotImplementedError, struct.error)

# Pillow's default limit is below the resolution of some phone cameras. `open_image` enforces MAX_PIXELS instead.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS


def read_image(file: File) -> Image.Image:
    """Decode an image file as RGB. For an animation, return the first frame."""
    data, version = file.read(), reader_version(file)
    with decoding_errors():
        return as_displayed(open_image(data, version), version)


def open_image(data: bytes, version: int) -> Image.Image:
    """Open an image and check its size, without decoding it. `version` is the reader version."""
    # Image editors and generators store megabytes of text in a PNG.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY if version > 1 else _PILLOWS_TEXT_LIMIT
    image = Image.open(io.BytesIO(data), formats=image_formats() if version > 1 else _FIRST_VERSION_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Unreadable(_TOO_LARGE)
    return image


@contextlib.contextmanager
def decoding_errors() -> Iterator[None]:
    """Convert Pillow's errors inside the block to `Unreadable`."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise Unreadable(_TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise Unreadable("is not an image in a format that Pillow reads. Convert it to JPEG or PNG") from error
    except (*_DECODING_ERRORS, ImageCms.PyCMSError) as error:
        if "MAX_TEXT" in str(error):
            raise Unreadable("has too much metadata. Remove it, for example with: exiftool -all= FILE") from error
        raise Unreadable(f"cannot be decoded as an image ({error})") from error


def as_displayed(picture: Any, version: int) -> Image.Image:
    """Apply an image's EXIF orientation and color profile, and return it as 8-bit RGB on white."""
    picture = ImageOps.exif_transpose(picture)
    profile = picture.info.get("icc_profile")
    if picture.mode.startswith(("I", "F")):
        # Rescale 16-bit and float images, whose values Pillow would clip at 255.
        levels = np.asarray(picture, np.float32) * (255 if picture.mode == "F" else 1 / 257)
        picture = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    mode = {"CMYK": "CMYK", "L": "L", "LA": "L"}.get(picture.mode, "RGB")
    if profile and (version > 1 or mode == "CMYK") and (transform := _to_srgb(profile, mode)):
        alpha = picture.convert("RGBA").getchannel("A") if picture.has_transparency_data else None
        picture = transform.apply((picture.convert("RGBA") if alpha else picture).convert(mode))
        if alpha:
            picture.putalpha(alpha)
    return on_white(picture)


@lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> Any:
    """Return the transform from an ICC profile to sRGB.

    Returns None for sRGB itself, and for a profile that is corrupt or does not match the mode, which viewers ignore
    too.
    """
    try:
        embedded = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(embedded).startswith(("sRGB IEC", "sRGB built-in")):
            return None
        return ImageCms.buildTransform(embedded, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        if mode == "CMYK":
            raise
        return None


def on_white(picture: Image.Image) -> Image.Image:
    """Composite an image over a white background, and return it as RGB."""
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def cover(
    picture: Image.Image,
    size: tuple[int, int],
    resample: Image.Resampling = Image.Resampling.BICUBIC,
) -> Image.Image:
    """Resize an image with antialiasing until it covers `size`, given as (width, height), and center-crop the rest."""
    return ImageOps.fit(picture, size, resample)


def as_tensor(picture: Image.Image) -> Tensor:
    """Convert an RGB image to a uint8 tensor of shape [3, height, width]."""
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)
